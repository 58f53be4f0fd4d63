"""The events that the cache publishes. This file imports neither SGLang nor torch.

Subscribers only listen: none of them may change the tree.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec


class Request(msgspec.Struct, eq=False, weakref=True):
    """One object for a request's whole life. Key state by it weakly, because an
    aborted request can leave without telling the cache."""

    prompt: array
    # Keys that cannot share cached tokens have different namespaces.
    namespace: int
    device_hit_tokens: int = 0
    # Loaded from the host or from storage.
    lower_tier_hit_tokens: int = 0
    # Tokens that were inserted into the tree with no request behind them.
    is_direct_insert: bool = False

    @property
    def hit_tokens(self) -> int:
        return self.device_hit_tokens + self.lower_tier_hit_tokens


class Span(msgspec.Struct, frozen=True, gc=False):
    """A tree node and the depth at which it ends."""

    node: int
    end_tokens: int


class PrefixWanted(msgspec.Struct, frozen=True):
    """A waiting request will use the path to `node`. May be published many times."""

    node: int


class HostPrefixWanted(msgspec.Struct, frozen=True):
    """As PrefixWanted, for the path on both tiers, if the policy manages the host."""

    node: int


class PrefixRefreshed(msgspec.Struct, frozen=True):
    """The scheduler has moved a waiting request's tokens up in the LRU order."""

    tokens: array
    namespace: int


class RequestAdmitted(msgspec.Struct, frozen=True):
    """Once for each request, however often it is matched, chunked or retracted."""

    request: Request
    # SGLang's own, which no subscriber may keep. None for a direct insert.
    req: Any = None


class RequestReleased(msgspec.Struct, frozen=True):
    """Once for each admitted request, when it first gives up its tokens."""

    request: Request
    # The generated tokens that have KV, which the last one sampled has not.
    answer: array


class RequestFinished(msgspec.Struct, frozen=True):
    """Also for one that never reached the tree, as a streaming session's turns."""

    request: Request
    output: array
    # On the clock of time.perf_counter. Ranks differ in it.
    arrival_s: float
    priority: int | None = None


class ChainArrived(msgspec.Struct, frozen=True):
    """`chain` has come onto the device, below `parent`, which already was."""

    parent: int
    chain: Sequence[Span]
    start_tokens: int


class PrefixStored(msgspec.Struct, frozen=True):
    """An insert has ended at `node`. A health check's or a load's has no request."""

    node: int
    request: Request | None
    # How much of the insert was on the device already.
    found_tokens: int


class LeafLeft(msgspec.Struct, frozen=True):
    """`node` has left the device, for the host or for good."""

    node: int
    parent: Span
    # Only if the policy manages the host.
    stays_on_host: bool = False


class HostNodeSeen(msgspec.Struct, frozen=True):
    """A node is only on the host. A leaf has no child on either tier."""

    span: Span
    is_leaf: bool


class HostNodeLeft(msgspec.Struct, frozen=True):
    """A host-only node is gone. `parent` is None if stock dropped a whole subtree."""

    node: int
    parent: int | None
    parent_is_host_only: bool


class HostPoolEvicted(msgspec.Struct, frozen=True):
    """A hybrid's host pool was full, and has freed this many tokens or state slots."""

    is_state_pool: bool
    count: int


class SessionClosed(msgspec.Struct, frozen=True):
    """A radix session no longer refers to `nodes`. Another one still may."""

    nodes: Sequence[int]


class Flushed(msgspec.Struct, frozen=True):
    """The tree is empty, and its node ids mean nothing any more."""


class CapacityChanged(msgspec.Struct, frozen=True):
    """A storage backend has come or gone, and the write policy may have changed."""


class Closing(msgspec.Struct, frozen=True):
    """The event loop has ended. The host pools and the storage backend are still there,
    and this is the one event whose subscribers may write to them."""


class PolicyStopped(msgspec.Struct, frozen=True):
    """A bug has stopped the eviction policy until restart."""


Event = (
    PrefixWanted
    | HostPrefixWanted
    | PrefixRefreshed
    | RequestAdmitted
    | RequestReleased
    | RequestFinished
    | ChainArrived
    | PrefixStored
    | LeafLeft
    | HostNodeSeen
    | HostNodeLeft
    | HostPoolEvicted
    | SessionClosed
    | Flushed
    | CapacityChanged
    | Closing
    | PolicyStopped
)
# Takes the type of event that it is listed under.
Handler = Callable[[Any], None]
Handlers = Mapping[type[Event], Handler]
OnFailure = Callable[[Exception], None]


def reraise(error: Exception) -> None:
    """The `on_failure` of subscribers without which the server must not go on."""
    raise error


class Events:
    """Calls the subscribers' handlers, in the order in which they subscribed."""

    def __init__(self) -> None:
        self._subscribers: dict[OnFailure, list[tuple[type[Event], Handler]]] = {}
        self._by_type: dict[type[Event], list[tuple[Handler, OnFailure]]] = {}

    def subscribe(self, handlers: Handlers, on_failure: OnFailure) -> None:
        """Adds to the subscription that `on_failure` names. The first of its handlers
        to raise ends it, unless `on_failure` raises in turn."""
        self._subscribers.setdefault(on_failure, []).extend(handlers.items())
        self._index()

    def replace(self, handlers: Handlers, on_failure: OnFailure) -> None:
        """As `subscribe`, but drops that subscription's other handlers. It keeps its
        place in the order."""
        self._subscribers[on_failure] = list(handlers.items())
        self._index()

    def unsubscribe(self, on_failure: OnFailure) -> None:
        self._subscribers.pop(on_failure, None)
        self._index()

    def publish(self, event: Event) -> None:
        for handle, on_failure in self._by_type.get(type(event), ()):
            try:
                handle(event)
            except Exception as error:
                on_failure(error)
                self.unsubscribe(on_failure)

    def _index(self) -> None:
        # New lists, since `publish` may be going through an old one.
        self._by_type = {}
        for on_failure, handlers in self._subscribers.items():
            for event_type, handle in handlers:
                self._by_type.setdefault(event_type, []).append((handle, on_failure))
