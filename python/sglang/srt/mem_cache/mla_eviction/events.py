"""The events that the cache publishes. This file imports neither SGLang nor torch.

Subscribers only listen: none of them may change the tree.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec


class Request(msgspec.Struct, eq=False, weakref=True):
    """The same object represents a request for its whole life. Subscribers must hold it
    only by weak reference, because an aborted request can leave without telling the
    cache."""

    prompt: array
    # Requests that cannot share cached tokens have different namespaces.
    namespace: int
    device_hit_tokens: int = 0
    # Loaded from the host or from storage.
    lower_tier_hit_tokens: int = 0
    # True for tokens that were inserted into the tree without a real request.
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
    """Like PrefixWanted, but for the path across both the device and the host. Only
    published if the policy manages the host."""

    node: int


class PrefixRefreshed(msgspec.Struct, frozen=True):
    """The scheduler has moved a waiting request's tokens up in the LRU order."""

    tokens: array
    namespace: int


class RequestAdmitted(msgspec.Struct, frozen=True):
    """Published once per request, however often it is matched, chunked or retracted."""

    request: Request
    # SGLang's Req, to which no subscriber may keep a reference. None for a direct
    # insert.
    req: Any = None


class RequestReleased(msgspec.Struct, frozen=True):
    """Published once for each admitted request, when it first releases its tokens."""

    request: Request
    # The generated tokens that have KV, which excludes the last sampled token.
    answer: array


class RequestFinished(msgspec.Struct, frozen=True):
    """A request has finished. Also published for a request that never reached the tree,
    such as a turn of a streaming session."""

    request: Request
    output: array
    # From time.perf_counter, so the value differs between ranks.
    arrival_s: float
    priority: int | None = None


class ChainArrived(msgspec.Struct, frozen=True):
    """The nodes of `chain` are now on the device, below `parent`, which was already on
    the device."""

    parent: int
    chain: Sequence[Span]
    start_tokens: int


class PrefixStored(msgspec.Struct, frozen=True):
    """An insert has ended at `node`. `request` is None for a health check or a load."""

    node: int
    request: Request | None
    # How much of the insert was on the device already.
    found_tokens: int


class LeafLeft(msgspec.Struct, frozen=True):
    """`node` has left the device, for the host or for good."""

    node: int
    parent: Span
    # Can only be True if the policy manages the host.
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
    """A hybrid model's full host pool has freed `count` tokens or state slots."""

    is_state_pool: bool
    count: int


class SessionClosed(msgspec.Struct, frozen=True):
    """A radix session no longer refers to `nodes`. Other sessions still may."""

    nodes: Sequence[int]


class Flushed(msgspec.Struct, frozen=True):
    """The tree is empty, and its node ids mean nothing any more."""


class CapacityChanged(msgspec.Struct, frozen=True):
    """A storage backend was attached or detached. The write policy may have changed."""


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
# A handler receives events of the type that it is registered for.
Handler = Callable[[Any], None]
Handlers = Mapping[type[Event], Handler]
OnFailure = Callable[[Exception], None]


def reraise(error: Exception) -> None:
    """The `on_failure` for a subscriber whose failure must stop the server."""
    raise error


class Events:
    """Calls the subscribers' handlers, in the order in which they subscribed."""

    def __init__(self) -> None:
        self._subscribers: dict[OnFailure, list[tuple[type[Event], Handler]]] = {}
        self._by_type: dict[type[Event], list[tuple[Handler, OnFailure]]] = {}

    def subscribe(self, handlers: Handlers, on_failure: OnFailure) -> None:
        """Adds handlers to the subscription that `on_failure` identifies. If a handler
        raises, `on_failure` is called and the subscription ends, unless `on_failure`
        raises too."""
        self._subscribers.setdefault(on_failure, []).extend(handlers.items())
        self._index()

    def replace(self, handlers: Handlers, on_failure: OnFailure) -> None:
        """Like `subscribe`, but drops the subscription's existing handlers. The
        subscription keeps its place in the calling order."""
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
        # Build new lists, since `publish` may be iterating over an old list.
        self._by_type = {}
        for on_failure, handlers in self._subscribers.items():
            for event_type, handle in handlers:
                self._by_type.setdefault(event_type, []).append((handle, on_failure))
