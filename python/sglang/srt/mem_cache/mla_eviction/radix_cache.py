"""The prefix cache: SGLang's unified radix tree, with our choice of victims."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

from sglang.srt.mem_cache.base_prefix_cache import (
    CacheRequestHandle,
    InsertParams,
    InsertResult,
    MatchPrefixParams,
    MatchResult,
)
from sglang.srt.mem_cache.unified_cache.cache_action import MambaEvictExcessPathStates
from sglang.srt.mem_cache.unified_cache.component_type import (
    BASE_COMPONENT_TYPE as FULL,
)
from sglang.srt.utils.rank_consensus_checker import rank_consensus

from . import events
from .cache.batched_frees import BatchedFrees, Frees
from .cache.checkpoints import Checkpoint
from .cache.host import HostLeaves
from .cache.nodes import NodeReader
from .cache.pools import device_capacity
from .cache.requests import RequestLog, namespace_hash
from .cache.splits import Splitter
from .cache.state_advice import StateAdvice
from .cache.superseded_states import SupersededStates
from .cache.supervisor import PolicySupervisor
from .cache.tree_changes import TreeChanges
from .cache.victims import evictable_leaves
from .cache.walk import DeviceWalk, wait_for_oldest_storage_write
from .eviction.learned import LearnedScorer
from .eviction.policy import EvictionPolicy
from .extension.mla_pools import host_state_pool
from .extension.victim_choice import HostVictims, Tracker, VictimChoosingCache
from .model.capacity import Capacity
from .ranks import RankGroup
from .reuse.history import PrefixHistory
from .reuse.tracker import ReuseTracker

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req
    from sglang.srt.mem_cache.cache_init_params import CacheInitParams
    from sglang.srt.mem_cache.radix_cache import RadixKey
    from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
    from sglang.srt.server_args import ServerArgs

    from .config import MLAEvictionConfig
    from .eviction.queued_prefixes import QueuedPrefixes
    from .eviction.scorer import Scorer
    from .host_sharing.plan import SharingPlan
    from .model.cost import PrefillCost
    from .model.latent import LatentLayout


class MLARadixCache(VictimChoosingCache):
    """Evicts the leaf that saves the least prefill per page and unit of time held.

    The tree core, its eviction steps and every other component are SGLang's own, and
    SGLang's LRU walk frees whatever the policy cannot. The overrides come first, in the
    order of a request's life. The methods that the features call are at the end.
    """

    # ---- Set-up ----

    def __init__(
        self,
        params: CacheInitParams,
        *,
        config: MLAEvictionConfig,
        cost: PrefillCost,
        layout: LatentLayout,
    ):
        self.config, self.cost, self.layout = config, cost, layout
        self.ranks = RankGroup(params)
        self.capacity = device_capacity(params, cost, self.ranks)
        self.pool_tokens = self.capacity.device_tokens
        self.events = events.Events()
        self.supervisor = PolicySupervisor(self.events, config.policy == "learned")
        self.requests = RequestLog(self.events)
        # Set by the cache factory, after the host pools are built.
        self.host_sharing: SharingPlan | None = None
        # Set by admission, to control when a request's storage lookup starts.
        self.may_prefetch: Callable[[CacheRequestHandle], bool] | None = None
        self._host_tokens = self._host_state_slots = 0
        self._superseded: SupersededStates | None = None
        # SGLang's checkpoint calls `insert`, which has no parameter for the request.
        self._checkpoint: Checkpoint | None = None
        self._device_frees = BatchedFrees(super()._drain_device_frees)
        self._host_frees = BatchedFrees(super()._drain_host_frees)
        # SGLang's constructor calls `reset`, before the parts below exist.
        self._cleared_on_reset: list[Any] = []
        super().__init__(params)

        self.nodes = NodeReader(self.tree_core)
        self.splitter = Splitter(
            super().touch_prefix,
            self.tree_core.is_eagle,
            self.page_size,
            self.pool_tokens,
        )
        parts = self.nodes, self.splitter, self.supervisor, self.requests
        self._changes = TreeChanges(self, *parts, self.events.publish)
        self._cleared_on_reset += self.requests, self.nodes, self.splitter
        by_lru = self.supports_mamba() and params.eviction_policy == "lru"
        by_lru &= not self.capacity.states_share_memory
        self._state_advice = StateAdvice(self.pool_tokens, applies=by_lru)
        self.use_scorer(LearnedScorer(cost.weighted(config.cost_weight)))

    def init_hicache(self, server_args: ServerArgs, params: CacheInitParams) -> None:
        super().init_hicache(server_args, params)
        if (controller := self.cache_controller) is not None:
            states = host_state_pool(pools := controller.mem_pool_host)
            self._host_tokens, self._host_state_slots = self.ranks.smallest(
                pools.logical_size, 0 if states is None else states.size
            )
            if states is not None and self.host_memory_mode == "cache":
                self._superseded = SupersededStates(
                    states, self.capacity.state_slots, self._cap_path_states
                )
                self._cleared_on_reset.append(self._superseded)
        self._update_capacity()
        # SGLang has special host eviction rules for other components, for sessions and
        # for selective writes. In those cases SGLang keeps choosing the host's victims.
        if (
            (policy := self.supervisor.policy) is not None
            and self.host_memory_mode == "cache"
            and not self.capacity.host_is_selective
            and len(self.components) == 1
            and not self.enable_session_radix_cache
        ):
            parts = self.nodes, self.splitter, self.supervisor, self.events
            self._changes.host = HostLeaves(self.tree_core, HostVictims(self), *parts)
            self._cleared_on_reset.append(self.host)
            self.use_scorer(policy.scorer)

    def attach_storage_backend(self, *args: Any, **kwargs: Any) -> tuple[bool, str]:
        result = super().attach_storage_backend(*args, **kwargs)
        self._update_capacity()
        return result

    def detach_storage_backend(self) -> tuple[bool, str]:
        result = super().detach_storage_backend()
        self._update_capacity()
        return result

    def reset(self) -> None:
        super().reset()
        for part in self._cleared_on_reset:
            part.clear()
        self.events.publish(events.Flushed())

    def release_host_resources(self) -> None:
        self.events.publish(events.Closing())
        super().release_host_resources()

    # ---- A request waits ----

    def _match_tree(self, params: MatchPrefixParams) -> MatchResult:
        result = super()._match_tree(params)
        if params.req is not None:
            self.keep_for_waiting(result)
        return result

    def touch_prefix(self, key: RadixKey) -> None:
        # A copy of SGLang's method, because the original does not return the match.
        result = self.tree_core.match_prefix(MatchPrefixParams(key=key))
        self._apply_cache_actions(result.cache_actions)
        self.keep_for_waiting(result)
        tokens = key.raw_token_ids()
        self.events.publish(events.PrefixRefreshed(tokens, namespace_hash(key)))

    def prefetch_from_storage(
        self, request: CacheRequestHandle, *args: Any, **kwargs: Any
    ) -> bool | None:
        if self.may_prefetch is not None and not self.may_prefetch(request):
            return None
        return super().prefetch_from_storage(request, *args, **kwargs)

    def on_host_inserted(self, result: InsertResult) -> None:
        if self.host is not None and result.inserted_host_node is not None:
            self.host.prefetched(result.inserted_host_node)

    # ---- The request's tokens come onto the device ----

    def load_back(self, node_id: int, *args: Any, **kwargs: Any) -> bool:
        with self.host.loading(node_id) if self.host else contextlib.nullcontext():
            return super().load_back(node_id, *args, **kwargs)

    def _commit_load_back(self, node_id: int, *transfer: Any) -> None:
        loaded = [s for s in self.nodes.path(node_id) if s.full_value_len is None]
        super()._commit_load_back(node_id, *transfer)
        if loaded:
            self._changes.arrived(node_id, loaded[0].path_start, loaded[-1].path_end)

    def checkpoint_into_tree(self, req: Req, *, up_to: int, **kwargs: Any) -> None:
        checkpoint = Checkpoint(self, req, self.requests.checkpoint(req), up_to)
        changes = self._changes
        if changes.policy_manages_only_tier and checkpoint.is_wasted_on_answer(
            self.supervisor
        ):
            stored = req.last_node, checkpoint.request, req.kv.cache_inserted_len
            self.events.publish(events.PrefixStored(*stored))
            return
        outer, self._checkpoint = self._checkpoint, checkpoint
        try:
            if not (changes.policy_manages_all_tiers and checkpoint.try_fast_insert()):
                super().checkpoint_into_tree(req, up_to=up_to, **kwargs)
        finally:
            self._checkpoint = outer

    @rank_consensus(same_params=["len(params.key)"], same_results=["result.prefix_len"])
    def insert(self, params: InsertParams) -> InsertResult:
        # With a host tier, `prefix_len` also counts tokens that were only on the host.
        key, checkpoint = params.key, self._checkpoint
        if self.cache_controller is None:
            result = super().insert(params)
            resident_tokens = result.prefix_len
        elif checkpoint is not None and self._changes.policy_manages_all_tiers:
            # The key is page-aligned and the insert evicts nothing, so the tree's
            # growth tells how many tokens were new. A match would read the whole
            # context again.
            before_tokens = self._device_tokens()
            result = super().insert(params)
            resident_tokens = len(key) - (self._device_tokens() - before_tokens)
        else:
            resident_tokens = self.tree_core.match_full_device_prefix(key)[0]
            result = super().insert(params)
        node = result.last_device_node
        if node is not None and not result.rotation_tail_declined:
            self._changes.inserted(key, node, resident_tokens, checkpoint)
        return result

    # ---- The request ends ----

    def claim_kv_row(self, req: Req) -> bool:
        # Every release starts here, even if a streaming session then keeps the KV.
        self.requests.release(req)
        if self._superseded is not None:
            self._superseded.turn_ending(req.last_node)
        return super().claim_kv_row(req)

    def on_release(self, req: Req, *, checkpointed: bool) -> None:
        super().on_release(req, checkpointed=checkpointed)
        if self._superseded is not None:
            is_root = self.tree_core.is_root
            self._superseded.turn_ended(req.last_node, is_root, self.policy_active)

    def release_radix_session(self, session_id: str) -> int:
        leaves = self.components[FULL]._session_leaves.get(session_id, ())
        nodes = [step.node_id for leaf in leaves for step in self.nodes.path(leaf.id)]
        self.events.publish(events.SessionClosed(nodes))
        return super().release_radix_session(session_id)

    # ---- Eviction from the device ----

    def _evict_device_walk(
        self,
        ct: ComponentType,
        walk_quota: int,
        request_cnt: int,
        tracker: Tracker,
        target_reached: Callable[[ComponentType], bool],
        demand: Tracker | None,
        satisfied: Callable[[], bool] | None,
    ) -> None:
        frees, earlier_tokens = self._device_frees, tracker[FULL]
        walk = DeviceWalk(ct, walk_quota, request_cnt, tracker, target_reached, frees)
        arguments = ct, walk_quota, request_cnt, tracker, walk.is_target_reached
        # `satisfied` and write-back both read the number of free slots between victims,
        # so with either, frees cannot be deferred.
        may_batch = satisfied is None and not self.is_write_back
        with frees.batch(may_batch and self._changes.policy_manages_all_tiers):
            super()._evict_device_walk(*arguments, demand, satisfied)
        while walk.is_blocked_by_storage(self):
            wait_for_oldest_storage_write(self)
            super()._evict_device_walk(*arguments, demand, satisfied)
        self._state_advice.count(tracker[FULL] - earlier_tokens, ct != FULL)

    @property
    def chooses_victims(self) -> bool:
        return self.policy_active

    def device_victims(
        self, tracker: Tracker, quota_tokens: int, shortfall_tokens: int
    ) -> Generator[int, None, None]:
        leaves = evictable_leaves(
            self.supervisor, self.nodes, self.has_lower_tier, self._is_in_session
        )
        try:
            while tracker[FULL] < quota_tokens:
                if (node := next(leaves, None)) is None:
                    return
                # A leaf that moves to the host stays cached, so it is not trimmed.
                if self.host is None:
                    missing_tokens = max(1, shortfall_tokens - tracker[FULL])
                    self.splitter.trim(self.nodes.info(node), missing_tokens)
                yield node
        finally:
            self.supervisor.ask(lambda policy: policy.device.end_walk())

    def _evict_device_leaf(self, node_id: int, tracker: Tracker) -> Any:
        return self._changes.evict(super()._evict_device_leaf, node_id, tracker)

    def _demote_backed_up(self, node_ids: list[int], tracker: Tracker) -> None:
        with self._device_frees.batch(self._changes.policy_manages_all_tiers):
            super()._demote_backed_up(node_ids, tracker)

    def _demote(self, node_id: int, tracker: Tracker) -> None:
        self._changes.evict(super()._demote, node_id, tracker)

    def _drop_subtree_no_host(self, node_id: int, tracker: Tracker) -> bool:
        # SGLang refuses to drop a subtree that has a host lock in it.
        with self.host.unlocked() if self.host else contextlib.nullcontext():
            return self._changes.evict(super()._drop_subtree_no_host, node_id, tracker)

    def _drain_device_frees(self, device_frees: Frees) -> None:
        self._device_frees.free(device_frees)

    # ---- Eviction from the host ----

    def evict_host(self, num_tokens: int, component_type: ComponentType = FULL) -> int:
        if self.host is not None:
            self.host.forget_dropped()
        if self.host is None or not self.policy_active:
            freed = super().evict_host(num_tokens, component_type)
            self.events.publish(events.HostPoolEvicted(component_type != FULL, freed))
            return freed
        with self._host_frees.batch():
            return self.host.evict(num_tokens)

    def _drain_host_frees(self, host_frees: Frees) -> None:
        self._host_frees.free(host_frees)

    # ---- For the features ----

    @property
    def policy_active(self) -> bool:
        """Whether the policy chooses the victims."""
        return self.supervisor.is_active

    @property
    def host(self) -> HostLeaves | None:
        """None unless the policy can choose the host's victims."""
        return self._changes.host

    @property
    def has_lower_tier(self) -> bool:
        return self._changes.has_lower_tier

    @property
    def has_storage_below_host(self) -> bool:
        """Whether there is storage, and the host is a cache, not a staging buffer."""
        return self.capacity.has_storage and self.host_memory_mode == "cache"

    def use_scorer(
        self,
        scorer: Scorer,
        queued: QueuedPrefixes | None = None,
        uses_lru_guard: bool = True,
    ) -> None:
        """Gives an empty cache a new policy, which evicts by `scorer`."""
        capacity, page, config = self.capacity, self.page_size, self.config
        if self.host is None:
            capacity = Capacity(capacity.cost, capacity.device_tokens)
        reuse = ReuseTracker(PrefixHistory(capacity.tokens, page, config.history_pools))
        policy = EvictionPolicy(
            scorer,
            reuse,
            capacity,
            page,
            config,
            queued,
            uses_lru_guard,
            self.host is not None,
        )
        self.supervisor.install(policy)

    def switch_policy(self, on: bool) -> None:
        """Turns the policy on or off. While off, it tracks the tree and learns."""
        if on == self.supervisor.is_switched_on:
            return
        self.supervisor.is_switched_on = on
        self.supervisor.ask(EvictionPolicy.reset_after_switch)
        if self.host is not None:
            self.host.review_all()

    def keep_for_waiting(self, match: MatchResult) -> None:
        """Tells the policy that a waiting request will use the matched prefix."""
        self.events.publish(events.PrefixWanted(match.last_device_node))
        if self._superseded is not None:
            self._superseded.keep(match.best_match_node)
        if self.host is not None:
            self.events.publish(events.HostPrefixWanted(match.best_match_node))

    # ---- Helpers ----

    def _update_capacity(self) -> None:
        if (controller := self.cache_controller) is None:
            return
        if self.host_memory_mode == "cache":
            policy = controller.write_policy
            self.capacity.set_host(self._host_tokens, policy, self._host_state_slots)
        self.capacity.has_storage = bool(self.enable_storage)
        self.events.publish(events.CapacityChanged())

    def _device_tokens(self) -> int:
        return self.full_evictable_size() + self.full_protected_size()

    def _cap_path_states(self, node: int) -> None:
        if self.nodes.exists(node):
            self._apply_cache_actions([MambaEvictExcessPathStates(node)])

    def _is_in_session(self, node: int) -> bool:
        return self.enable_session_radix_cache and bool(
            self.components[FULL].session_ref(self.tree_core.node_by_id(node))
        )
