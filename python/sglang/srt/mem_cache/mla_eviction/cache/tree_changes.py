"""Publishes the nodes that come onto the device and leave it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from sglang.srt.mem_cache.unified_cache.component_type import (
    BASE_COMPONENT_TYPE as FULL,
)

from .. import events

if TYPE_CHECKING:
    from sglang.srt.mem_cache.radix_cache import RadixKey
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

    from ..extension.victim_choice import Tracker
    from .checkpoints import Checkpoint
    from .host import HostLeaves
    from .nodes import NodeReader
    from .requests import RequestLog
    from .splits import Splitter
    from .supervisor import PolicySupervisor

T = TypeVar("T")


class TreeChanges:
    """Publishes tree changes, and updates the node reader, splitter and host leaves."""

    def __init__(
        self,
        cache: UnifiedRadixCache,
        nodes: NodeReader,
        splitter: Splitter,
        supervisor: PolicySupervisor,
        requests: RequestLog,
        publish: Callable[[events.Event], None],
    ):
        self._cache, self._nodes, self._splitter = cache, nodes, splitter
        self._supervisor, self._requests, self._publish = supervisor, requests, publish
        # None unless the policy can choose the host's victims.
        self.host: HostLeaves | None = None

    @property
    def has_lower_tier(self) -> bool:
        return (
            self._cache.cache_controller is not None or self._cache.linker is not None
        )

    @property
    def policy_manages_only_tier(self) -> bool:
        """Whether the policy is on, the device is the only tier, and nodes hold only
        latents."""
        has_more = len(self._cache.components) > 1 or self.has_lower_tier
        return self._supervisor.is_active and not has_more

    @property
    def policy_manages_all_tiers(self) -> bool:
        """Whether the policy chooses every tier's victims, and nodes hold only latents.
        Only then may we split nodes, since a recurrent state or a sliding window is
        valid only at the end of its node."""
        has_host = self._supervisor.is_active and self.host is not None
        return has_host or self.policy_manages_only_tier

    def inserted(
        self, key: RadixKey, node: int, start_tokens: int, checkpoint: Checkpoint | None
    ) -> None:
        """Handles an insert whose first `start_tokens` were on the device already."""
        end_tokens = start_tokens
        if start_tokens < (length := len(key)):
            is_one_node = checkpoint is not None and self.policy_manages_only_tier
            end_tokens = self.arrived(node, start_tokens, length, is_one_node)
        request = None
        if checkpoint is not None:
            request = checkpoint.request
        elif not self.has_lower_tier:
            # With a lower tier, an insert outside a checkpoint is instead a load for a
            # request that is admitted later.
            request = self._requests.direct_insert(key)
        self._publish(events.PrefixStored(node, request, start_tokens))

        if start_tokens < end_tokens and self.policy_manages_all_tiers:
            depths = self._supervisor.ask(lambda policy: policy.split_depths(request))
            for depth in depths or ():
                if start_tokens < depth < end_tokens:
                    self._splitter.split(key, depth)
            self._splitter.prepare_trims(node, key, start_tokens)

    def arrived(
        self, node: int, start_tokens: int, end_tokens: int, is_one_node: bool = False
    ) -> int:
        """Publishes the new nodes on the path to `node`, and returns their end depth.
        That may be less than `end_tokens`, since the tree drops a key's partial
        page."""
        nodes, host = self._nodes, self.host
        # With a host tier, caching the path now saves a walk as each node is evicted.
        path = nodes.path if host is None else nodes.read
        if is_one_node:
            parent, spans = nodes.parent(node), [events.Span(node, end_tokens)]
        elif new := [s for s in path(node) if s.path_start >= start_tokens]:
            parent = new[0].parent_id
            spans = [events.Span(step.node_id, step.path_end) for step in new]
        else:
            return start_tokens
        if host is None:
            nodes.forget(parent)
        else:
            for span in spans:
                host.revived(span.node)
        self._publish(events.ChainArrived(parent, spans, start_tokens))
        return spans[-1].end_tokens

    def evict(self, step: Callable[..., T], node: int, tracker: Tracker) -> T:
        """Runs one of SGLang's eviction steps, and publishes an event if the node has
        left the device. Under write-back, the node may stay until its copy finishes."""
        nodes = self._nodes
        info, freed_tokens = nodes.info(node), tracker[FULL]
        result = step(node, tracker)
        if tracker[FULL] > freed_tokens:
            parent = events.Span(info.parent_id, info.path_start)
            if self.host is not None and nodes.is_host_only(node):
                self._publish(events.LeafLeft(node, parent, stays_on_host=True))
                self.host.demoted(node)
            else:
                nodes.leaf_left(info)
                self._splitter.pass_up(info)
                self._publish(events.LeafLeft(node, parent))
        return result
