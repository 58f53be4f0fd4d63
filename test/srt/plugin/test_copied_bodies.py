"""SGLang's functions whose work we copy, skip or stand in for must not change unseen.

When one does, read the change against the file that is named here, and then put in the
new digest.
"""

import ast
import hashlib
import re
from pathlib import Path

import pytest

import sglang.srt

SCHEDULER = "managers/scheduler.py"
CACHE = "mem_cache/unified_radix_cache.py"
CONTROLLER = "managers/data_parallel_controller.py"
HICACHE = "managers/cache_controller.py"
HYBRID = "mem_cache/hybrid_cache/hybrid_cache_controller.py"
HOST_POOL = "mem_cache/pool_host/base.py"
PARTS = "managers/scheduler_components"
# By our file: SGLang's file and function, and the digest of its code.
BODIES = {
    "radix_cache.py": [
        (CACHE, "touch_prefix", "da46156c"),
        (CACHE, "checkpoint_into_tree", "4f550245"),
        (CACHE, "_drain_device_frees", "716d5882"),
        (CACHE, "_drain_host_frees", "edaf269f"),
        (CACHE, "_demote_backed_up", "36b601fb"),
        (CACHE, "_evict_components", "f6c0ee36"),
    ],
    "cache/checkpoints.py": [
        (CACHE, "_checkpoint_into_tree", "f239cc48"),
        ("mem_cache/unified_cache/components/full.py", "FullComponent", "647f7d64"),
    ],
    "extension/victim_choice.py": [
        (CACHE, "_evict_device_walk", "dc4c824c"),
        (CACHE, "evict_host", "f256c48d"),
    ],
    "plugin/admission_hook.py": [
        (SCHEDULER, "get_new_batch_prefill", "8767d6b2"),
        (SCHEDULER, "_get_new_batch_prefill_raw", "59245bb7"),
        (SCHEDULER, "_coalesce_pending_tokens", "3e2e17bd"),
        (SCHEDULER, "_abort_on_queued_limit", "5533157d"),
        (SCHEDULER, "init_schedule_planner", "200c8b89"),
    ],
    "plugin/dispatch_hook.py": [
        (CONTROLLER, "init_dispatcher", "66b1cf0e"),
        (CONTROLLER, "maybe_external_dp_rank_routing", "8fdaa3db"),
    ],
    "plugin/hooks.py": [
        ("kv_canary/radix_cache_walker.py", "walk_radix_cache_for_canary", "1b3fc378"),
    ],
    "admission/chunk_sharing.py": [
        (f"{PARTS}/prefill_admission.py", "add_one_req", "9d55950f"),
    ],
    "plugin/host_pool_hook.py": [
        (HICACHE, "start_writing", "1acdfafd"),
        (HICACHE, "start_loading", "010db929"),
        (CACHE, "_try_alloc_storage_hit", "3de9dbb7"),
        (HOST_POOL, "_allocate_host_buffer", "34358fc3"),
        (HOST_POOL, "_merge_release_slots", "999f597e"),
        ("mem_cache/memory_pool_host.py", "_merge_release_slots", "999f597e"),
        ("mem_cache/pool_host/common.py", "alloc_with_host_register", "0930b932"),
    ],
    "host_sharing/tier.py": [
        (HOST_POOL, "host_memory_preflight", "54bf39be"),
        ("mem_cache/hicache_auto_size.py", "auto_size_hicache", "a6f6d39b"),
        (HYBRID, "_l2_transfers", "da176190"),
        (HYBRID, "should_backup", "aabf06fa"),
        ("mem_cache/hicache_storage.py", "is_storage_writer", "58083e08"),
        (HYBRID, "_reduce_prefetch_ack", "09e0803e"),
        (CACHE, "_drain_ack_prefetch", "27113d83"),
    ],
    "host_sharing/storage_reads.py": [
        (HICACHE, "_page_transfer", "01a9d8f7"),
        (HICACHE, "_page_transfer_kv_batch", "030c5ffc"),
    ],
    "storage/lookups.py": [
        (SCHEDULER, "_prefetch_kvcache", "29f68058"),
        (SCHEDULER, "_prefetch_after_device_hit_loss", "5f405d40"),
        (CACHE, "check_prefetch_progress", "786a6a60"),
    ],
    # A new way to change the weights would have its handler there.
    "plugin/storage_hook.py": [(SCHEDULER, "init_request_dispatcher", "50b8690b")],
    "clock.py": [
        (SCHEDULER, "ingest_requests", "3661eb87"),
        (f"{PARTS}/request_receiver.py", "_broadcast_reqs_across_ranks", "dc50146f"),
    ],
    "tools/simulate": [
        (SCHEDULER, "_on_step_launch", "daca62ab"),
        (SCHEDULER, "_should_defer_prefill", "77038e2e"),
        (SCHEDULER, "init_ipc_channels", "cf5124ed"),
        (HYBRID, "_storage_hit_query", "18c703c8"),
        ("managers/schedule_batch.py", "prepare_for_decode", "2ab6c444"),
        ("mem_cache/allocator/paged.py", "alloc_extend_naive", "ea974c1e"),
        (f"{PARTS}/new_token_ratio_tracker.py", "NewTokenRatioTracker", "c35ab7c3"),
    ],
}


def digest(file, function):
    """Comments and formatting do not count."""
    tree = ast.parse(Path(sglang.srt.__path__[0], file).read_text())
    found = [n for n in ast.walk(tree) if getattr(n, "name", None) == function]
    assert found, f"{file} has no {function}."
    return hashlib.sha256("".join(map(ast.unparse, found)).encode()).hexdigest()[:8]


@pytest.mark.parametrize("ours", BODIES)
def test_what_we_copy_has_not_changed(ours):
    assert [(*place, digest(*place)) for *place, _ in BODIES[ours]] == BODIES[ours]


def test_no_new_copy_goes_round_the_order_of_a_shared_host_pool():
    call = r"\.submit_(device_to_host|host_to_device)\("
    callers = {
        node.name
        for path in Path(sglang.srt.__path__[0]).rglob("*.py")
        if re.search(call, text := path.read_text())
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.FunctionDef) and re.search(call, ast.unparse(node))
    }
    ordered = {"start_writing", "start_loading"}
    # A decode server does not share, and recurrent states are each rank's own.
    others = {"_submit_backup_copy", "start_restore_kv_cache", "_backup_mamba_slot"}
    assert callers == ordered | others
