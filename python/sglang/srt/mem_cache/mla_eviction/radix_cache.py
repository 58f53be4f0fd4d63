"""The prefix cache: SGLang's unified radix tree, with our choice of victims."""

from __future__ import annotations

import functools
import logging
import weakref
from array import array
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
import xxhash

from sglang.srt.constants import is_health_check_request
from sglang.srt.mem_cache.base_prefix_cache import (
    InsertParams,
    InsertResult,
    MatchPrefixParams,
    MatchResult,
)
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_cache.component_type import (
    BASE_COMPONENT_TYPE as FULL,
)
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.utils.common import ceil_align
from sglang.srt.utils.rank_consensus_checker import rank_consensus

from .policy.learned import LearnedPolicy, Span

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req
    from sglang.srt.mem_cache.cache_init_params import CacheInitParams
    from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
    from sglang.srt.mem_cache.unified_cache.unified_tree_core_interface import (
        TreePathNodeInfo,
    )

    from .config import MLAEvictionConfig
    from .latent import LatentLayout
    from .policy.cost import PrefillCost
    from .policy.history import Visit

    Tracker = dict[ComponentType, int]

logger = logging.getLogger(__name__)
T = TypeVar("T")

# An eviction frees less than this share of the pool beyond its shortfall. A trim walks
# the whole key, which is too slow to repeat for every page that decode asks for.
SLACK = 0.01

# One rank may meet these alone, and the ranks would part ways if it fell back alone.
_RANK_LOCAL_ERRORS = (
    MemoryError,
    OSError,
    RecursionError,
    SystemError,
    torch.OutOfMemoryError,
    torch.AcceleratorError,
)


def _policy_step(method: Callable[..., T]) -> Callable[..., T | None]:
    """Skips `method` without a policy, and drops the policy if `method` hits a bug.

    Such a method must leave the tree as it found it, wherever it fails.
    """

    @functools.wraps(method)
    def guarded(self: MLARadixCache, *args: Any) -> T | None:
        if self._policy is None:
            return None
        try:
            return method(self, self._policy, *args)
        except _RANK_LOCAL_ERRORS:
            raise
        except Exception:
            self._policy, self._learns = None, False
            logger.exception(
                "MLA-aware eviction hit a bug. Evicting by stock LRU until restart."
            )
            return None

    return guarded


def namespace_hash(key: RadixKey) -> int:
    """Keys that cannot share cached tokens share no history either."""
    return xxhash.xxh3_64_intdigest(ascii((key.extra_key, key.cache_salt)).encode())


def _add_chain(policy: LearnedPolicy, chain: list[TreePathNodeInfo]) -> None:
    if chain:
        spans = [Span(info.node_id, info.path_end) for info in chain]
        policy.add_chain(chain[0].parent_id, spans)


class _Checkpoint(NamedTuple):
    """The request being inserted, and the depth at which its last insert ended."""

    req: Req
    previous_end: int


class _Walk(NamedTuple):
    """Totals for a walk's tracker: where it has to stop, and what should suffice."""

    quota: int
    shortfall: int


class _LongInsert(NamedTuple):
    """The key that a trim needs, for new tokens from `start` on.

    It is kept only while those exceed the slack, so at most 1 / SLACK are ever held.
    """

    key: RadixKey
    start: int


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
        self._learns = config.policy == "learned"
        self._policy: LearnedPolicy | None = None
        self._checkpoint: _Checkpoint | None = None
        # Set while the policy, and not the core, chooses a walk's victims.
        self._walk: _Walk | None = None
        # The victim just chosen, so that its path is walked only once.
        self._victim: TreePathNodeInfo | None = None
        super().__init__(params)

    @property
    def policy_active(self) -> bool:
        return self._policy is not None

    def reset(self) -> None:
        super().reset()
        # Weak, because an aborted request can leave without telling the cache.
        self._visits: weakref.WeakKeyDictionary[Req, Visit] = (
            weakref.WeakKeyDictionary()
        )
        self._long_inserts: dict[int, _LongInsert] = {}
        pages = self.token_to_kv_pool_allocator.size // self.page_size
        self._slack_tokens = max(1, int(pages * SLACK)) * self.page_size
        if self._learns:
            self._policy = LearnedPolicy(
                self.cost,
                self.token_to_kv_pool_allocator.size,
                self.page_size,
                self.config.history_pools,
            )

    @property
    def _has_lower_tier(self) -> bool:
        return self.cache_controller is not None or self.linker is not None

    @property
    def _may_split(self) -> bool:
        # A recurrent state is only valid at the end of its node, and a lower tier
        # copies whole nodes.
        return len(self.components) == 1 and not self._has_lower_tier

    # ---- Requests ----

    def _match_tree(self, params: MatchPrefixParams) -> MatchResult:
        result = super()._match_tree(params)
        if params.req is not None:
            self._note_wanted(result.last_device_node)
        return result

    def touch_prefix(self, key: RadixKey) -> None:
        # As stock, which does not return the node.
        result = self.tree_core.match_prefix(MatchPrefixParams(key=key))
        self._apply_cache_actions(result.cache_actions)
        self._note_wanted(result.last_device_node)

    def checkpoint_into_tree(self, req: Req, *, up_to: int, **kwargs: Any) -> None:
        self._begin_visit(req)
        outer = self._checkpoint
        self._checkpoint = _Checkpoint(req, req.kv.cache_inserted_len)
        try:
            super().checkpoint_into_tree(req, up_to=up_to, **kwargs)
        finally:
            self._checkpoint = outer

    def claim_kv_row(self, req: Req) -> bool:
        # Every release starts here, also one that ends in a streaming session.
        self._end_visit(req)
        return super().claim_kv_row(req)

    @_policy_step
    def _note_wanted(self, policy: LearnedPolicy, node: int) -> None:
        policy.want(node)

    @_policy_step
    def _begin_visit(self, policy: LearnedPolicy, req: Req) -> None:
        """Once for each request, however often it is chunked or retracted."""
        if req in self._visits or is_health_check_request(req.rid):
            return
        key = RadixKey.from_req(req, req.origin_input_ids)
        self._visits[req] = policy.begin_visit(key.token_ids, namespace_hash(key))
        if req.finished():
            self._end_visit(req)

    @_policy_step
    def _end_visit(self, policy: LearnedPolicy, req: Req) -> None:
        visit = self._visits.get(req)
        if visit is not None and visit.running:
            # The last token sampled has no KV.
            policy.end_visit(visit, req.output_ids[:-1])

    # ---- Nodes that come onto the device ----

    @rank_consensus(same_params=["len(params.key)"], same_results=["result.prefix_len"])
    def insert(self, params: InsertParams) -> InsertResult:
        if self._policy is None:
            return super().insert(params)
        key, resident = params.key, None
        if self._only_repeats_a_split(key):
            return InsertResult(prefix_len=len(key))
        if self.cache_controller is not None:
            # The result's prefix_len would count the host-only nodes that it revives.
            resident = self.tree_core.match_full_device_prefix(key)[0]
        result = super().insert(params)
        if result.last_device_node is not None and not result.rotation_tail_declined:
            start = result.prefix_len if resident is None else resident
            for depth in self._note_insert(key, result.last_device_node, start) or ():
                self._split_at(key, depth)
        return result

    def _only_repeats_a_split(self, key: RadixKey) -> bool:
        """A checkpoint's second insert splits the path at the end of the prompt. Mostly
        the last checkpoint ended just there, and the walk would be for nothing."""
        if self._checkpoint is None or not self._may_split:
            return False
        req, previous_end = self._checkpoint
        return previous_end == len(key) < req.kv.cache_inserted_len

    def _commit_load_back(self, node_id: int, *transfer: Any) -> None:
        loaded = [node for node in self._path(node_id) if node.full_value_len is None]
        super()._commit_load_back(node_id, *transfer)
        self._note_load_back(loaded)

    @_policy_step
    def _note_load_back(
        self, policy: LearnedPolicy, chain: list[TreePathNodeInfo]
    ) -> None:
        _add_chain(policy, chain)

    @_policy_step
    def _note_insert(
        self, policy: LearnedPolicy, key: RadixKey, node: int, start: int
    ) -> list[int]:
        """Returns the depths at which the new tokens should be split."""
        path = self._path(node) if start < len(key) else ()
        _add_chain(policy, [info for info in path if info.path_start >= start])
        visit = None
        if self._checkpoint is not None:
            visit = self._visits.get(self._checkpoint.req)
        elif not self._has_lower_tier:
            # With a lower tier this is a load, and its request follows.
            visit = policy.begin_visit(key.raw_token_ids(), namespace_hash(key))
            policy.end_visit(visit, array("q"))
        policy.use(node, visit)

        if not path or not self._may_split:
            return []
        if len(key) - start > self._slack_tokens:
            self._long_inserts[node] = _LongInsert(key, start)
        borders = policy.borders(visit) if visit else ()
        return [depth for depth in borders if start < depth < path[-1].path_end]

    def _split_at(self, key: RadixKey, depth: int) -> None:
        """The tail keeps the node's id."""
        super().touch_prefix(
            RadixKey(
                key.token_ids,
                key.extra_key,
                is_bigram=self.tree_core.is_eagle,
                limit=depth + self.tree_core.is_eagle,
                cache_salt=key.cache_salt,
                media_identity=key.media_identity,
            )
        )

    # ---- Nodes that leave the device ----

    def _evict_device_leaf(self, node_id: int, tracker: Tracker) -> Any:
        return self._follow(super()._evict_device_leaf, node_id, tracker)

    def _demote(self, node_id: int, tracker: Tracker) -> None:
        self._follow(super()._demote, node_id, tracker)

    def _drop_subtree_no_host(self, node_id: int, tracker: Tracker) -> bool:
        return self._follow(super()._drop_subtree_no_host, node_id, tracker)

    def _follow(self, step: Callable[..., T], node: int, tracker: Tracker) -> T:
        """Goes by what `step` did: a write-back victim may well stay on the device."""
        info, self._victim = self._victim, None
        if info is None or info.node_id != node:
            info = self._path(node)[-1]
        before = tracker[FULL]
        result = step(node, tracker)
        if tracker[FULL] > before:
            self._follow_departure(info)
        return result

    def _follow_departure(self, info: TreePathNodeInfo) -> None:
        insert = self._long_inserts.pop(info.node_id, None)
        if insert and info.path_start - insert.start > self._slack_tokens:
            self._long_inserts[info.parent_id] = insert
        self._note_departure(info)

    @_policy_step
    def _note_departure(self, policy: LearnedPolicy, info: TreePathNodeInfo) -> None:
        policy.remove_leaf(info.node_id, Span(info.parent_id, info.path_start))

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
        walk = super()._evict_device_walk
        # Under write-back a parent becomes a leaf only as a walk ends, so walk again.
        while ct == FULL and self._policy is not None:
            before, self._walk = tracker[ct], _Walk(walk_quota, request_cnt)
            try:
                if self.is_write_back:
                    walk(ct, walk_quota, request_cnt, tracker, target_reached, *rest)
                else:
                    self._walk_without_heap(tracker, target_reached)
            finally:
                self._walk = None
                self._end_walk()
            if tracker[ct] >= walk_quota or target_reached(ct):
                return
            if tracker[ct] == before:
                break
        walk(ct, walk_quota, request_cnt, tracker, target_reached, *rest)

    def _walk_without_heap(
        self, tracker: Tracker, target_reached: Callable[[ComponentType], bool]
    ) -> None:
        """Stock's loop first sorts every leaf, and is needed only to batch copies."""
        while (node := self._evict_device_next_node(FULL, tracker)[0]) is not None:
            self._evict_device_leaf(node, tracker)
            if target_reached(FULL):
                break

    def _evict_device_next_node(
        self, component_type: ComponentType, tracker: Tracker
    ) -> tuple[int | None, bool]:
        if self._walk is None:
            return super()._evict_device_next_node(component_type, tracker)
        victim = self._next_victim() if tracker[FULL] < self._walk.quota else None
        if victim is None:
            return None, False
        if insert := self._long_inserts.get(victim.node_id):
            missing = max(1, self._walk.shortfall - tracker[FULL])
            missing = ceil_align(missing, self.page_size)
            cut = victim.path_end - (missing + self._slack_tokens - self.page_size)
            if cut > victim.path_start:
                self._split_at(insert.key, cut)
                victim = self._path(victim.node_id)[-1]
        self._victim = victim
        return victim.node_id, True

    @_policy_step
    def _next_victim(self, policy: LearnedPolicy) -> TreePathNodeInfo | None:
        while (node := policy.next_victim()) is not None:
            info = self._path(node)[-1]
            # Sessions' nodes are left to the stock walk, which comes last.
            if self._is_unlocked(policy, info) and not self._is_in_session(node):
                return info
        return None

    @_policy_step
    def _end_walk(self, policy: LearnedPolicy) -> None:
        policy.end_walk()

    def _is_unlocked(self, policy: LearnedPolicy, info: TreePathNodeInfo) -> bool:
        """Asks the tree, since evicting a wrong node poisons the Rust core for good."""
        node = info.node_id
        # The tree's count includes children that are only on the host.
        childless = info.num_children == 0 or (
            self.cache_controller is not None and policy.is_leaf(node)
        )
        if info.full_value_len is None or not childless:
            raise RuntimeError(f"The policy offered {info}, which is no device leaf.")
        core, evictable = self.tree_core, self.tree_core.full_evictable_size()
        core.inc_full_pin(node)
        unlocked = core.full_evictable_size() < evictable
        core.dec_full_pin(node)
        return unlocked

    def _is_in_session(self, node: int) -> bool:
        return self.enable_session_radix_cache and bool(
            self.components[FULL].session_ref(self.tree_core.node_by_id(node))
        )

    def _path(self, node: int) -> tuple[TreePathNodeInfo, ...]:
        return self.tree_core.collect_path_info([node])[0]
