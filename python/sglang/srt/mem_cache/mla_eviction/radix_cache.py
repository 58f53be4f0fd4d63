"""The prefix cache: SGLang's unified radix tree, with our choice of victims."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from sglang.srt.mem_cache.base_prefix_cache import (
    InsertParams,
    InsertResult,
    MatchPrefixParams,
    MatchResult,
)
from sglang.srt.mem_cache.unified_cache.component_type import (
    BASE_COMPONENT_TYPE as FULL,
)
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.utils.rank_consensus_checker import rank_consensus

from .cache import events
from .cache.guard import PolicyGuard
from .cache.nodes import NodeReader
from .cache.requests import RequestLog, namespace_hash
from .cache.splits import Splitter
from .cache.victims import victims
from .policy.eviction import EvictionPolicy
from .policy.learned import LearnedScorer

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req
    from sglang.srt.mem_cache.cache_init_params import CacheInitParams
    from sglang.srt.mem_cache.radix_cache import RadixKey
    from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

    from .cache.victims import Tracker
    from .config import MLAEvictionConfig
    from .latent import LatentLayout
    from .policy.cost import PrefillCost

T = TypeVar("T")


class _Checkpoint(NamedTuple):
    req: Req
    request: events.Request | None
    previous_end_tokens: int


class MLARadixCache(UnifiedRadixCache):
    """Evicts the leaf that saves the least prefill per page and unit of time held.

    The tree core, its eviction steps and every other component stay stock. Whatever
    the policy cannot free, a stock walk then does.
    """

    def __init__(
        self,
        params: CacheInitParams,
        *,
        config: MLAEvictionConfig,
        cost: PrefillCost,
        layout: LatentLayout,
    ):
        self.config, self.cost, self.layout = config, cost, layout
        self.pool_tokens: int = params.token_to_kv_pool_allocator.size
        self.events = events.Events()
        self.guard = PolicyGuard(self.events)
        # Stock's checkpoint and stock's walk call back into this class, and have no
        # parameter that could say what they are working on.
        self._checkpoint: _Checkpoint | None = None
        self._victims: Iterator[int] | None = None
        super().__init__(params)

        if config.policy == "learned":
            self.guard.install(
                EvictionPolicy(
                    LearnedScorer(cost), self.pool_tokens, self.page_size, config
                )
            )

    @property
    def policy_active(self) -> bool:
        return self.guard.policy is not None

    def reset(self) -> None:
        """Stock's constructor calls this too."""
        super().reset()
        self.requests = RequestLog(self.events)
        self.nodes = NodeReader(self.tree_core)
        self.splitter = Splitter(self, self.pool_tokens)
        self.events.publish(events.Flushed())

    @property
    def _has_lower_tier(self) -> bool:
        return self.cache_controller is not None or self.linker is not None

    @property
    def _may_split(self) -> bool:
        # A recurrent state is only valid at the end of its node, and a lower tier
        # copies whole nodes.
        whole_nodes = len(self.components) > 1 or self._has_lower_tier
        return self.policy_active and not whole_nodes

    # ---- Requests ----

    def _match_tree(self, params: MatchPrefixParams) -> MatchResult:
        result = super()._match_tree(params)
        if params.req is not None:
            self.events.publish(events.PrefixWanted(result.last_device_node))
        return result

    def touch_prefix(self, key: RadixKey) -> None:
        # As stock, which does not return the node.
        result = self.tree_core.match_prefix(MatchPrefixParams(key=key))
        self._apply_cache_actions(result.cache_actions)
        self.events.publish(events.PrefixWanted(result.last_device_node))
        tokens = key.raw_token_ids()
        self.events.publish(events.PrefixRefreshed(tokens, namespace_hash(key)))

    def checkpoint_into_tree(self, req: Req, *, up_to: int, **kwargs: Any) -> None:
        outer, request = self._checkpoint, self.requests.checkpoint(req)
        self._checkpoint = _Checkpoint(req, request, req.kv.cache_inserted_len)
        try:
            super().checkpoint_into_tree(req, up_to=up_to, **kwargs)
        finally:
            self._checkpoint = outer

    def claim_kv_row(self, req: Req) -> bool:
        # Every release starts here, also one that ends in a streaming session.
        self.requests.release(req)
        return super().claim_kv_row(req)

    # ---- Nodes that come onto the device ----

    @rank_consensus(same_params=["len(params.key)"], same_results=["result.prefix_len"])
    def insert(self, params: InsertParams) -> InsertResult:
        key, resident_tokens = params.key, None
        if self._only_repeats_a_split(key):
            return InsertResult(prefix_len=len(key))
        if self.cache_controller is not None:
            # The result's prefix_len would count the host-only nodes that it revives.
            resident_tokens = self.tree_core.match_full_device_prefix(key)[0]
        result = super().insert(params)
        if result.last_device_node is not None and not result.rotation_tail_declined:
            start = result.prefix_len if resident_tokens is None else resident_tokens
            self._after_insert(key, result.last_device_node, start)
        return result

    def _only_repeats_a_split(self, key: RadixKey) -> bool:
        """A checkpoint's second insert splits the path at the end of the prompt. Mostly
        the last checkpoint ended just there, and the walk would be for nothing."""
        if self._checkpoint is None or not self._may_split:
            return False
        req, _, previous_end_tokens = self._checkpoint
        return previous_end_tokens == len(key) < req.kv.cache_inserted_len

    def _after_insert(self, key: RadixKey, node: int, start_tokens: int) -> None:
        path = self.nodes.path(node) if start_tokens < len(key) else ()
        self._publish_chain([step for step in path if step.path_start >= start_tokens])
        request = None
        if self._checkpoint is not None:
            request = self._checkpoint.request
        elif not self._has_lower_tier:
            # With a lower tier this is a load, and its request follows.
            request = self.requests.direct_insert(key)
        self.events.publish(events.PrefixStored(node, request))

        if path and self._may_split:
            self.splitter.remember(node, key, start_tokens)
            for depth in self.guard.ask(lambda policy: policy.borders(request)) or ():
                if start_tokens < depth < path[-1].path_end:
                    self.splitter.split(key, depth)

    def _commit_load_back(self, node_id: int, *transfer: Any) -> None:
        path = self.nodes.path(node_id)
        super()._commit_load_back(node_id, *transfer)
        self._publish_chain([step for step in path if step.full_value_len is None])

    def _publish_chain(self, chain: Sequence[Any]) -> None:
        if chain:
            self.nodes.child_arrived(chain[0].parent_id)
            spans = [events.Span(step.node_id, step.path_end) for step in chain]
            self.events.publish(events.ChainArrived(chain[0].parent_id, spans))

    # ---- Nodes that leave the device ----

    def _evict_device_leaf(self, node_id: int, tracker: Tracker) -> Any:
        return self._follow(super()._evict_device_leaf, node_id, tracker)

    def _demote(self, node_id: int, tracker: Tracker) -> None:
        self._follow(super()._demote, node_id, tracker)

    def _drop_subtree_no_host(self, node_id: int, tracker: Tracker) -> bool:
        return self._follow(super()._drop_subtree_no_host, node_id, tracker)

    def _follow(self, step: Callable[..., T], node: int, tracker: Tracker) -> T:
        """Goes by what `step` did: a write-back victim may well stay on the device."""
        info, freed_tokens = self.nodes.info(node), tracker[FULL]
        result = step(node, tracker)
        if tracker[FULL] > freed_tokens:
            self.nodes.leaf_left(info)
            self.splitter.pass_up(info)
            parent = events.Span(info.parent_id, info.path_start)
            self.events.publish(events.LeafLeft(node, parent))
        return result

    # ---- Choosing victims ----

    def _evict_device_walk(
        self,
        ct: ComponentType,
        walk_quota: int,
        request_cnt: int,
        tracker: Tracker,
        target_reached: Callable[[ComponentType], bool],
        *rest: Any,
    ) -> None:
        arguments = (ct, walk_quota, request_cnt, tracker, target_reached, *rest)
        # Under write-back a parent becomes a leaf only as a walk ends, so walk again.
        while ct == FULL and self.policy_active:
            freed_tokens = tracker[ct]
            self._victims = victims(self, tracker, walk_quota, request_cnt)
            try:
                if self.is_write_back:
                    super()._evict_device_walk(*arguments)
                else:
                    # Stock's loop first sorts every leaf, and only batches copies.
                    for node in self._victims:
                        self._evict_device_leaf(node, tracker)
                        if target_reached(ct):
                            break
            finally:
                self._victims = None
                self.guard.ask(lambda policy: policy.end_walk())
            if tracker[ct] >= walk_quota or target_reached(ct):
                return
            if tracker[ct] == freed_tokens:
                break
        super()._evict_device_walk(*arguments)

    def _evict_device_next_node(
        self, component_type: ComponentType, tracker: Tracker
    ) -> tuple[int | None, bool]:
        if self._victims is None:
            return super()._evict_device_next_node(component_type, tracker)
        node = next(self._victims, None)
        return node, node is not None
