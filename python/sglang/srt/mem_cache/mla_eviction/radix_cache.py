"""The prefix cache: SGLang's unified radix tree, with our choice of victims."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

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
from .cache.batched_frees import BatchFreeingCache
from .cache.checkpoints import key_tokens, try_fast_checkpoint
from .cache.guard import PolicyGuard
from .cache.host import HostLeaves
from .cache.nodes import NodeReader
from .cache.pools import device_capacity, host_state_pool
from .cache.requests import RequestLog, namespace_hash
from .cache.splits import Splitter
from .cache.state_advice import StateAdvice
from .cache.superseded_states import SupersededStates
from .cache.victims import evictable_leaves
from .eviction.learned import LearnedScorer
from .eviction.policy import EvictionPolicy
from .extension.victim_choice import HostVictims, Tracker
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
    from .model.cost import PrefillCost
    from .model.latent import LatentLayout

T = TypeVar("T")


class _Checkpoint(NamedTuple):
    """The checkpoint in progress. A health check's has no request."""

    request: events.Request | None


class MLARadixCache(BatchFreeingCache):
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
        self.ranks = RankGroup(params)
        self.capacity = device_capacity(params, cost, self.ranks)
        # The host pools' tokens and state slots.
        self._host_sizes = [0, 0]
        self._superseded: SupersededStates | None = None
        self._resumed_node: int | None = None
        self.pool_tokens = self.capacity.device_tokens
        self.events = events.Events()
        self.guard = PolicyGuard(self.events, config.policy == "learned")
        self.requests = RequestLog(self.events)
        # None unless the policy can choose the host's victims.
        self.host: HostLeaves | None = None
        # Host sharing's `Plan`, which the cache factory leaves here for the feature.
        self.host_sharing: Any = None
        # Lets admission choose when a request's lookup in storage starts.
        self.may_prefetch: Callable[[CacheRequestHandle], bool] | None = None
        # Stock's checkpoint and stock's walk call back into this class, and have no
        # parameter that could say what they are working on.
        self._checkpoint: _Checkpoint | None = None
        self._walks_states = False
        # What `reset` clears. Stock's constructor calls that before the others exist.
        self._tree_followers: list[Any] = []
        super().__init__(params)
        self.nodes = NodeReader(self.tree_core)
        self.splitter = Splitter(
            super().touch_prefix,
            self.tree_core.is_eagle,
            self.page_size,
            self.pool_tokens,
        )
        by_lru = self.supports_mamba() and params.eviction_policy == "lru"
        by_lru &= not self.capacity.states_share_memory
        self._state_advice = StateAdvice(self.pool_tokens, applies=by_lru)
        self._tree_followers += self.requests, self.nodes, self.splitter
        self.use_scorer(LearnedScorer(cost.weighted(config.cost_weight)))

    def init_hicache(self, server_args: ServerArgs, params: CacheInitParams) -> None:
        super().init_hicache(server_args, params)
        if (controller := self.cache_controller) is not None:
            states = host_state_pool(pools := controller.mem_pool_host)
            slots = 0 if states is None else states.size
            self._host_sizes = self.ranks.smallest(pools.logical_size, slots)
            if states is not None and self.host_memory_mode == "cache":
                self._superseded = SupersededStates(
                    states, self.capacity.state_slots, self._cap_path_states
                )
                self._tree_followers.append(self._superseded)
        self._measure_capacity()
        # Other components, sessions and selective writes have their own rules there.
        if (
            (policy := self.guard.policy) is not None
            and self.host_memory_mode == "cache"
            and not self.capacity.host_is_selective
            and len(self.components) == 1
            and not self.enable_session_radix_cache
        ):
            victims = HostVictims(self)
            self.host = host = HostLeaves(
                self.tree_core,
                victims,
                self.nodes,
                self.splitter,
                self.guard,
                self.events.publish,
            )
            self._tree_followers.append(host)
            # Otherwise stock could never free the host pool again.
            unlock: events.Handlers = {
                events.PolicyStopped: lambda _: victims.unlock_all()
            }
            self.events.subscribe(unlock, events.reraise)
            self.use_scorer(policy.scorer)

    def attach_storage_backend(self, *args: Any, **kwargs: Any) -> tuple[bool, str]:
        result = super().attach_storage_backend(*args, **kwargs)
        self._measure_capacity()
        return result

    def detach_storage_backend(self) -> tuple[bool, str]:
        result = super().detach_storage_backend()
        self._measure_capacity()
        return result

    def prefetch_from_storage(
        self, request: CacheRequestHandle, *args: Any, **kwargs: Any
    ) -> bool | None:
        if self.may_prefetch is not None and not self.may_prefetch(request):
            return None
        return super().prefetch_from_storage(request, *args, **kwargs)

    def release_host_resources(self) -> None:
        self.events.publish(events.Closing())
        super().release_host_resources()

    @property
    def has_storage_below_host(self) -> bool:
        """Whether there is storage, and the host is a cache and not just its buffer."""
        return self.capacity.has_storage and self.host_memory_mode == "cache"

    def _measure_capacity(self) -> None:
        if (controller := self.cache_controller) is None:
            return
        if self.host_memory_mode == "cache":
            tokens, slots = self._host_sizes
            self.capacity.set_host(tokens, controller.write_policy, slots)
        self.capacity.has_storage = bool(self.enable_storage)
        self.events.publish(events.CapacityChanged())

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
        self.guard.install(policy)

    def switch_policy(self, on: bool) -> None:
        """Turns the policy on or off. While off, it follows the tree and learns."""
        if on == self.guard.is_switched_on:
            return
        self.guard.is_switched_on = on
        self.guard.ask(EvictionPolicy.reset_after_switch)
        if self.host is not None:
            self.host.review_all()

    @property
    def policy_active(self) -> bool:
        """Whether the policy chooses the victims."""
        return self.guard.is_active

    def reset(self) -> None:
        super().reset()
        for part in self._tree_followers:
            part.clear()
        self.events.publish(events.Flushed())

    @property
    def has_lower_tier(self) -> bool:
        return self.cache_controller is not None or self.linker is not None

    @property
    def _is_simple_tree(self) -> bool:
        """Whether the policy runs one tier, whose nodes have latents alone."""
        has_more = len(self.components) > 1 or self.has_lower_tier
        return self.policy_active and not has_more

    @property
    def _runs_plain_nodes(self) -> bool:
        # A recurrent state or a window is only valid at the end of its node.
        return self._is_simple_tree or (self.policy_active and self.host is not None)

    # ---- Requests ----

    def _match_tree(self, params: MatchPrefixParams) -> MatchResult:
        result = super()._match_tree(params)
        if params.req is not None:
            self.keep_for_waiting(result)
        return result

    def touch_prefix(self, key: RadixKey) -> None:
        # As stock, which does not return the node.
        result = self.tree_core.match_prefix(MatchPrefixParams(key=key))
        self._apply_cache_actions(result.cache_actions)
        self.keep_for_waiting(result)
        tokens = key.raw_token_ids()
        self.events.publish(events.PrefixRefreshed(tokens, namespace_hash(key)))

    def keep_for_waiting(self, match: MatchResult) -> None:
        """Tells the policy that a waiting request will use the matched prefix."""
        self.events.publish(events.PrefixWanted(match.last_device_node))
        if self._superseded is not None:
            self._superseded.keep(match.best_match_node)
        if self.host is not None:
            self.events.publish(events.HostPrefixWanted(match.best_match_node))

    def checkpoint_into_tree(self, req: Req, *, up_to: int, **kwargs: Any) -> None:
        outer, request = self._checkpoint, self.requests.checkpoint(req)
        if request is not None and self._skips_answer(req, request, up_to):
            found_tokens = req.kv.cache_inserted_len
            self.events.publish(
                events.PrefixStored(req.last_node, request, found_tokens)
            )
            return
        self._checkpoint = _Checkpoint(request)
        try:
            if not (self._runs_plain_nodes and try_fast_checkpoint(self, req, up_to)):
                super().checkpoint_into_tree(req, up_to=up_to, **kwargs)
        finally:
            self._checkpoint = outer

    def _skips_answer(self, req: Req, request: events.Request, up_to: int) -> bool:
        """Whether to skip storing a finished request's answer, which walks the whole
        context. That is wasted if it fills no page, or would be evicted at once."""
        if (
            not req.finished()
            or not self._is_simple_tree
            or self.enable_session_radix_cache
        ):
            return False
        prompt_tokens = key_tokens(self, len(request.prompt))
        end_tokens = key_tokens(self, up_to)
        if not 0 < prompt_tokens == req.kv.cache_inserted_len:
            return False
        return end_tokens == prompt_tokens or bool(
            self.guard.ask(
                lambda policy: policy.would_be_evicted_at_once(request, end_tokens)
            )
        )

    def claim_kv_row(self, req: Req) -> bool:
        # Every release starts here, also one that ends in a streaming session.
        self.requests.release(req)
        self._resumed_node = req.last_node
        return super().claim_kv_row(req)

    def on_release(self, req: Req, *, checkpointed: bool) -> None:
        super().on_release(req, checkpointed=checkpointed)
        resumed = self._resumed_node
        if self._superseded is None or resumed is None or resumed == req.last_node:
            return
        if not self.tree_core.is_root(resumed):
            self._superseded.turn_ended(resumed, req.last_node, self.policy_active)

    def _cap_path_states(self, node: int) -> None:
        if self.nodes.exists(node):
            self._apply_cache_actions([MambaEvictExcessPathStates(node)])

    def release_radix_session(self, session_id: str) -> int:
        leaves = self.components[FULL]._session_leaves.get(session_id, ())
        nodes = [step.node_id for leaf in leaves for step in self.nodes.path(leaf.id)]
        self.events.publish(events.SessionClosed(nodes))
        return super().release_radix_session(session_id)

    # ---- Nodes that come onto the device ----

    @rank_consensus(same_params=["len(params.key)"], same_results=["result.prefix_len"])
    def insert(self, params: InsertParams) -> InsertResult:
        # With a host tier, prefix_len also counts the host-only nodes that are revived.
        key = params.key
        if self.cache_controller is None:
            result = super().insert(params)
            resident_tokens = result.prefix_len
        elif self._checkpoint is not None and self._runs_plain_nodes:
            # The key is of whole pages, and nothing leaves the device. So no match is
            # needed, which would read the whole context again.
            before_tokens = self._device_tokens()
            result = super().insert(params)
            resident_tokens = len(key) - (self._device_tokens() - before_tokens)
        else:
            resident_tokens = self.tree_core.match_full_device_prefix(key)[0]
            result = super().insert(params)
        if result.last_device_node is not None and not result.rotation_tail_declined:
            self._after_insert(key, result.last_device_node, resident_tokens)
        return result

    def _device_tokens(self) -> int:
        return self.full_evictable_size() + self.full_protected_size()

    def _after_insert(self, key: RadixKey, node: int, start_tokens: int) -> None:
        end_tokens = start_tokens
        if start_tokens < (length := len(key)):
            end_tokens = self._publish_chain(node, start_tokens, length)
        request = None
        if self._checkpoint is not None:
            request = self._checkpoint.request
        elif not self.has_lower_tier:
            # With a lower tier this is a load, and its request follows.
            request = self.requests.direct_insert(key)
        self.events.publish(events.PrefixStored(node, request, start_tokens))

        if start_tokens < end_tokens and self._runs_plain_nodes:
            for depth in (
                self.guard.ask(lambda policy: policy.split_depths(request)) or ()
            ):
                if start_tokens < depth < end_tokens:
                    self.splitter.split(key, depth)
            self.splitter.prepare_trims(node, key, start_tokens)

    def load_back(self, node_id: int, *args: Any, **kwargs: Any) -> bool:
        if self.host is None:
            return super().load_back(node_id, *args, **kwargs)
        self.host.loading = node_id
        try:
            return super().load_back(node_id, *args, **kwargs)
        finally:
            self.host.loading = None

    def on_host_inserted(self, result: InsertResult) -> None:
        if self.host is not None and result.inserted_host_node is not None:
            self.host.prefetched(result.inserted_host_node)

    def _commit_load_back(self, node_id: int, *transfer: Any) -> None:
        loaded = [s for s in self.nodes.path(node_id) if s.full_value_len is None]
        super()._commit_load_back(node_id, *transfer)
        if loaded:
            self._publish_chain(node_id, loaded[0].path_start, loaded[-1].path_end)

    def _publish_chain(self, node: int, start_tokens: int, end_tokens: int) -> int:
        """Announces the new nodes down to `node`, and returns where they really end:
        the tree drops a key's partial page."""
        # Caching the path now spares each of its nodes a walk as it leaves either tier.
        path = self.nodes.path if self.host is None else self.nodes.read
        if self._checkpoint is not None and self._is_simple_tree:
            # One node of whole pages, which spares us the walk from the root.
            parent, spans = self.nodes.parent(node), [events.Span(node, end_tokens)]
        elif new := [s for s in path(node) if s.path_start >= start_tokens]:
            parent = new[0].parent_id
            spans = [events.Span(step.node_id, step.path_end) for step in new]
        else:
            return start_tokens
        if self.host is None:
            self.nodes.forget(parent)
        else:
            for span in spans:
                self.host.revived(span.node)
        self.events.publish(events.ChainArrived(parent, spans, start_tokens))
        return spans[-1].end_tokens

    # ---- Nodes that leave the device ----

    def _evict_device_leaf(self, node_id: int, tracker: Tracker) -> Any:
        return self._run_step(super()._evict_device_leaf, node_id, tracker)

    def _demote(self, node_id: int, tracker: Tracker) -> None:
        self._run_step(super()._demote, node_id, tracker)

    def _drop_subtree_no_host(self, node_id: int, tracker: Tracker) -> bool:
        # Stock declines to drop a subtree that has a host lock in it.
        with self.host.unlocked() if self.host else contextlib.nullcontext():
            return self._run_step(super()._drop_subtree_no_host, node_id, tracker)

    def _run_step(self, step: Callable[..., T], node: int, tracker: Tracker) -> T:
        """Runs an eviction step, and announces the node if it has left the device.
        A write-back victim may stay until its copy has landed."""
        info, freed_tokens = self.nodes.info(node), tracker[FULL]
        result = step(node, tracker)
        if tracker[FULL] > freed_tokens:
            self._state_advice.count(tracker[FULL] - freed_tokens, self._walks_states)
            parent = events.Span(info.parent_id, info.path_start)
            if self.host is not None and self.nodes.is_host_only(node):
                self.events.publish(events.LeafLeft(node, parent, stays_on_host=True))
                self.host.demoted(node)
            else:
                self.nodes.leaf_left(info)
                self.splitter.pass_up(info)
                self.events.publish(events.LeafLeft(node, parent))
        return result

    # ---- Choosing victims ----

    @property
    def chooses_victims(self) -> bool:
        return self.policy_active

    def device_victims(
        self, tracker: Tracker, quota_tokens: int, shortfall_tokens: int
    ) -> Generator[int, None, None]:
        leaves = evictable_leaves(
            self.guard, self.nodes, self.has_lower_tier, self._is_in_session
        )
        try:
            while tracker[FULL] < quota_tokens:
                if (node := next(leaves, None)) is None:
                    return
                # What goes to the host is not lost, and is trimmed there.
                if self.host is None:
                    missing_tokens = max(1, shortfall_tokens - tracker[FULL])
                    self.splitter.trim(self.nodes.info(node), missing_tokens)
                yield node
        finally:
            self.guard.ask(lambda policy: policy.device.end_walk())

    def _evict_device_walk(
        self,
        ct: ComponentType,
        walk_quota: int,
        request_cnt: int,
        tracker: Tracker,
        target_reached: Callable[[ComponentType], bool],
        *rest: Any,
    ) -> None:
        self._walks_states = ct != FULL
        arguments = ct, walk_quota, request_cnt, tracker, target_reached
        super()._evict_device_walk(*arguments, *rest)
        # Pages are locked on the host until storage has them. If they fill it, a leaf
        # can be neither copied nor dropped, and the allocation would fail.
        while (
            self.is_write_back
            and self.ongoing_backup
            and tracker[ct] < walk_quota
            and not target_reached(ct)
            and self.tree_core.component_evictable_size(ct)
        ):
            self._wait_for_storage_write()
            super()._evict_device_walk(*arguments, *rest)

    def _wait_for_storage_write(self) -> None:
        """Waits for the oldest one. All ranks have the same writes, in one order."""
        self._drain_storage_control_queues_impl(
            n_storage_hit=0,
            n_ack_prefetch=0,
            n_backup=1,
            n_release=0,
            extra_release_counts=None,
            log_metrics=True,
        )

    def _is_in_session(self, node: int) -> bool:
        return self.enable_session_radix_cache and bool(
            self.components[FULL].session_ref(self.tree_core.node_by_id(node))
        )

    def evict_host(self, num_tokens: int, component_type: ComponentType = FULL) -> int:
        if self.host is not None:
            self.host.forget_dropped()
        if self.host is None or not self.policy_active:
            freed = super().evict_host(num_tokens, component_type)
            self.events.publish(events.HostPoolEvicted(component_type != FULL, freed))
            return freed
        with self._batched_host_frees():
            return self.host.evict(num_tokens)
