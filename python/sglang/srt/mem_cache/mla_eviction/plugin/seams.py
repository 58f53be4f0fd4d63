"""The parts of SGLang that we override, hook or call, and that it may change at will.

Each name is under `sglang.srt`. It has its parameters, or None if it is not called.
"""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Mapping

_CACHE = "mem_cache.unified_radix_cache.UnifiedRadixCache"
_RUST_CORE = "mem_cache.rust_tree_core.adapter.RustUnifiedTreeCore"
_PYTHON_CORE = "mem_cache.unified_cache.unified_tree_core.UnifiedTreeCore"
_CONTROLLER = "managers.data_parallel_controller.DataParallelController"
_SCHEDULER = "managers.scheduler.Scheduler"
_PARTS = "managers.scheduler_components"
_CHECKER = f"{_PARTS}.invariant_checker.SchedulerInvariantChecker"
_STATE = f"{_PARTS}.internal_state.SchedulerInternalStateController"
_LPM = "managers.schedule_policies.bounded_lpm"
_PLANNER = "managers.schedule_policies.planner.SchedulePlanner"
_CANARY = "kv_canary.pool_patcher"
_COLLECTOR = "observability.metrics_collector.SchedulerMetricsCollector"
_CORE_METHODS = {
    "collect_path_info": "end_node_ids",
    "match_prefix": "params",
    "match_full_device_prefix": "key",
    "full_evictable_size": "",
    "inc_full_pin": "node_id",
    "dec_full_pin": "node_id",
    "get_parent_node_id": "node_id",
    "is_full_device_evicted": "node_id",
    "insert_host": "node_id key host_value hash_value rotation_base",
    "walk_for_kv_canary": "unlocked_only swa_resident_only",
}

# These can be looked up before SGLang has set up its environment.
ARGUMENT_SEAMS: dict[str, str | None] = {
    "arg_groups.arg_utils.A": None,
    "arg_groups.arg_utils.NS": None,
    "server_args.reject_removed_kwargs": "server_args_class kwargs",
    "server_args.ServerArgs.add_cli_args": "parser",
    "server_args.ServerArgs.from_cli_args": "args",
    "server_args.ServerArgs.resolve_once": "",
    "plugins.hook_registry.HookRegistry._apply_target": "target hooks",
}
SEAMS: dict[str, str | None] = {
    **ARGUMENT_SEAMS,
    "entrypoints.engine.Engine.server_args_class": None,
    "mem_cache.registry.create_unified_radix_cache": "ctx cache_class",
    f"{_CACHE}.reset": "",
    f"{_CACHE}.insert": "params",
    f"{_CACHE}._match_tree": "params",
    f"{_CACHE}._apply_cache_actions": "actions",
    f"{_CACHE}.touch_prefix": "key",
    f"{_CACHE}.checkpoint_into_tree": "req up_to kwargs",
    f"{_CACHE}.claim_kv_row": "req",
    f"{_CACHE}.release_radix_session": "session_id",
    f"{_CACHE}._commit_load_back": "node_id device_indices kv_xfer comp_xfers",
    f"{_CACHE}._evict_device_walk": "ct walk_quota request_cnt tracker target_reached "
    "demand satisfied",
    f"{_CACHE}._evict_device_next_node": "component_type tracker",
    f"{_CACHE}._evict_device_leaf": "node_id tracker",
    f"{_CACHE}._demote": "node_id tracker",
    f"{_CACHE}._drop_subtree_no_host": "node_id tracker",
    f"{_CACHE}.init_hicache": "server_args params",
    f"{_CACHE}.attach_storage_backend": None,
    f"{_CACHE}.detach_storage_backend": "",
    f"{_CACHE}.load_back": "node_id mem_quota req",
    f"{_CACHE}.evict_host": "num_tokens component_type",
    f"{_CACHE}.inc_host_lock_ref": "node_id",
    f"{_CACHE}.dec_host_lock_ref": "node_id params",
    f"{_CACHE}.all_values_flatten": "",
    f"{_CACHE}.session_records": "",
    f"{_CACHE}.transfers_in_flight": "",
    **{
        f"{core}.{method}": parameters
        for core in (_RUST_CORE, _PYTHON_CORE)
        for method, parameters in _CORE_METHODS.items()
    },
    # Sessions run on the Python core.
    f"{_PYTHON_CORE}.node_by_id": "node_id",
    "mem_cache.unified_cache.components.base.TreeComponent.session_ref": "node",
    f"{_SCHEDULER}.init_invariant_checker": "",
    f"{_SCHEDULER}.on_idle": "",
    f"{_SCHEDULER}.get_init_info": "",
    f"{_CONTROLLER}.init_dispatcher": "",
    f"{_CONTROLLER}.send_control_message": "obj",
    f"{_CONTROLLER}._routable_workers": "",
    f"{_CONTROLLER}.refresh_load_budget": "",
    f"{_CONTROLLER}._send_to_worker": "slot obj",
    f"{_SCHEDULER}.get_admission_cap": "",
    f"{_SCHEDULER}.get_prefill_adder_class": "",
    f"{_SCHEDULER}._get_new_batch_prefill_raw": "prefill_delayer_single_pass "
    "running_batch",
    f"{_SCHEDULER}._coalesce_pending_tokens": "",
    f"{_SCHEDULER}._abort_on_queued_limit": "recv_req",
    f"{_SCHEDULER}._abort_unavailable": "req message",
    f"{_SCHEDULER}._poll_timeout_aborts": "",
    "managers.tokenizer_manager.TokenizerManager.__init__": "server_args port_args",
    "entrypoints.http_server.ORJSONRequest.json": "",
    f"{_CHECKER}.register": "check",
    f"{_CHECKER}._requests_owning_rows": "",
    f"{_PARTS}.internal_state._UpdateHandler": "validate apply accepts_none",
    f"{_PARTS}.internal_state.UpdateRejected": None,
    f"{_STATE}._update_handlers": "",
    f"{_STATE}.get_internal_state": "recv_req",
    f"{_LPM}.UnifiedRadixCache": None,
    f"{_LPM}.BoundedLpmAdmission._should_start_batch": "waiting_queue",
    f"{_PLANNER}.calc_priority": "waiting running_reqs processed_tokens "
    "bootstrap_queue",
    f"{_PLANNER}.chunked_req_limit": "chunked_req waiting_queue budget page_size "
    "processed_tokens",
    f"{_PLANNER}.bounded_lpm_active": None,
    f"{_PLANNER}.admission_candidates": "waiting",
    f"{_PLANNER}.allows_admission": "req",
    f"{_PLANNER}.mark_admission_skipped": "req",
    f"{_PLANNER}.retire_waiting_members": "reqs",
    f"{_PLANNER}.poll_storage_prefetches": "waiting_queue",
    f"{_PLANNER}.waiting_queue_prefix_matched": "waiting_queue",
    f"{_PARTS}.prefill_admission.PrefillAdder.rem_total_tokens": None,
    f"{_PARTS}.prefill_admission.CLIP_MAX_NEW_TOKENS": None,
    f"{_PARTS}.request_list.IndexedReqList.set_on_leave": "callback",
    "beam_search.beam_group.BeamGroup.extra_uncached_tokens": "",
    "beam_search.beam_group.BeamGroup.num_member_rows": None,
    "beam_search.fork.StagedOrphans.old_mapping": None,
    f"{_COLLECTOR}._counter_cls": None,
    f"{_COLLECTOR}._gauge_cls": None,
    f"{_COLLECTOR}._histogram_cls": None,
    f"{_CANARY}.api.register_pool_attacher": "pool_class attacher",
    "kv_canary.radix_cache_walker.walk_radix_cache_for_canary": "radix_cache "
    "unlocked_only swa_resident_only",
    # The simulated host tier replaces this one.
    "mem_cache.pool_host.common._cuda_host_register": None,
}


def moved_seams(seams: Mapping[str, str | None] = SEAMS) -> list[str]:
    """The names that the installed SGLang lacks, or gives other parameters."""
    return [name for name, wanted in seams.items() if not _is_in_place(name, wanted)]


def _is_in_place(name: str, parameters: str | None) -> bool:
    try:
        target = pkgutil.resolve_name(f"sglang.srt.{name}")
        if parameters is None:
            return True
        found = inspect.signature(target).parameters
    except (AttributeError, ImportError, TypeError):
        return False
    return [word for word in found if word != "self"] == parameters.split()
