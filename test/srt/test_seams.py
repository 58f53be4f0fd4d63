"""Each private part of SGLang that we rely on, with its parameters."""

import inspect
import pkgutil

import pytest

CACHE = "mem_cache.unified_radix_cache.UnifiedRadixCache"
CORE = "mem_cache.rust_tree_core.adapter.RustUnifiedTreeCore"
PARTS = "managers.scheduler_components"
STATE = f"{PARTS}.internal_state.SchedulerInternalStateController"
LPM = "managers.schedule_policies.bounded_lpm.BoundedLpmAdmission"
SEAMS = {
    f"{CACHE}._match_tree": "params",
    f"{CACHE}._apply_cache_actions": "actions",
    f"{CACHE}.touch_prefix": "key",
    f"{CACHE}.checkpoint_into_tree": "req up_to kwargs",
    f"{CACHE}.claim_kv_row": "req",
    f"{CACHE}._commit_load_back": "node_id device_indices kv_xfer comp_xfers",
    f"{CACHE}._evict_device_walk": "ct walk_quota request_cnt tracker target_reached "
    "demand satisfied",
    f"{CACHE}._evict_device_next_node": "component_type tracker",
    f"{CACHE}._evict_device_leaf": "node_id tracker",
    f"{CACHE}._demote": "node_id tracker",
    f"{CACHE}._drop_subtree_no_host": "node_id tracker",
    f"{CORE}.collect_path_info": "end_node_ids",
    f"{CORE}.match_full_device_prefix": "key",
    f"{CORE}.inc_full_pin": "node_id",
    f"{CORE}.walk_for_kv_canary": "unlocked_only swa_resident_only",
    "mem_cache.registry.create_unified_radix_cache": "ctx cache_class",
    "plugins.hook_registry.HookRegistry._apply_target": "target hooks",
    "server_args.reject_removed_kwargs": "server_args_class kwargs",
    "server_args.ServerArgs.resolve_once": "",
    "managers.scheduler.Scheduler.init_invariant_checker": "",
    "managers.scheduler.Scheduler.on_idle": "",
    f"{PARTS}.invariant_checker.SchedulerInvariantChecker._requests_owning_rows": "",
    f"{PARTS}.internal_state._UpdateHandler": "validate apply accepts_none",
    f"{STATE}._update_handlers": "",
    f"{STATE}.get_internal_state": "recv_req",
    f"{LPM}._should_start_batch": "waiting_queue",
    "kv_canary.radix_cache_walker.walk_radix_cache_for_canary": "radix_cache "
    "unlocked_only swa_resident_only",
}


@pytest.mark.parametrize("seam", SEAMS)
def test_the_seam_has_not_moved(seam):
    advice = f"SGLang's {seam} has moved or changed. See docs/contributing.md."
    try:
        target = pkgutil.resolve_name(f"sglang.srt.{seam}")
    except (AttributeError, ImportError):
        pytest.fail(advice)
    parameters = [
        name for name in inspect.signature(target).parameters if name != "self"
    ]
    assert parameters == SEAMS[seam].split(), advice
