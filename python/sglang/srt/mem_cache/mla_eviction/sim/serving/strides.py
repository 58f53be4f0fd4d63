"""Skips the decode passes in which the Scheduler would have nothing to decide."""

from __future__ import annotations

from typing import Any

import numpy as np

from sglang.srt.managers.schedule_policies import planner
from sglang.srt.mem_cache.common import evict_from_tree_cache
from sglang.srt.utils.common import ceil_align

# Bounds how late SGLang sees a timeout.
MAX_PASSES = 256
# Bounds how late a request that was held back, with room in the batch, gets its turn.
_MAX_PASSES_WHILE_HELD = 16


def skippable_passes(scheduler: Any, batch: Any) -> int:
    """After the current one, if no request arrives or ends."""
    if (
        scheduler.chunked_req is not None
        or scheduler._prefill_decode_interval_remaining
    ):
        return 0
    return _MAX_PASSES_WHILE_HELD if _ranks_its_queue(scheduler, batch) else MAX_PASSES


def skip_passes(scheduler: Any, batch: Any, passes: int) -> int:
    """Leaves the batch as that many more passes would, but for their tokens.

    Returns how many it skipped: fewer if the pool is so full that SGLang may retract.
    """
    cache, allocator = scheduler.tree_cache, scheduler.token_to_kv_pool_allocator
    page = scheduler.page_size
    lengths = np.array([req.kv.kv_allocated_len for req in batch.reqs])
    # SGLang makes room for a page a request before each pass.
    spare_tokens = page * len(lengths)
    room_tokens = allocator.available_size() + cache.evictable_size() - spare_tokens

    def new_tokens(passes: int) -> np.ndarray:
        return ceil_align(lengths + passes, page) - ceil_align(lengths, page)

    while passes and new_tokens(passes).sum() > room_tokens:
        passes //= 2
    if not passes:
        return 0
    counts = new_tokens(passes)
    slots = np.empty(0, np.int64)
    if total := int(counts.sum()):
        evict_from_tree_cache(cache, total + spare_tokens)
        if (taken := allocator.alloc(total)) is None:
            return 0
        slots = taken.numpy()

    table = scheduler.req_to_token_pool.req_to_token.numpy()
    start = 0
    for req, length, count in zip(batch.reqs, lengths, counts, strict=True):
        row, border = table[req.kv.req_pool_idx], ceil_align(length, page)
        row[length:border] = np.arange(1, border - length + 1) + row[length - 1]
        row[border : border + count] = slots[start : start + count]
        start += count
        req.kv.allocate_decode(passes)
        req.decode_batch_idx += passes
    batch.seq_lens = batch.seq_lens + passes
    batch.seq_lens_cpu = batch.seq_lens_cpu + passes
    batch.orig_seq_lens = batch.orig_seq_lens + passes
    _count_passes(scheduler, batch, passes)
    return passes


def _ranks_its_queue(scheduler: Any, batch: Any) -> bool:
    return bool(len(scheduler.waiting_queue)) and (
        not batch.batch_is_full or scheduler.enable_priority_preemption
    )


def _count_passes(scheduler: Any, batch: Any, passes: int) -> None:
    scheduler.forward_ct += passes
    ratio = scheduler.new_token_ratio_tracker
    ratio.current = max(ratio.min, ratio.current - passes * ratio.decay)
    if _ranks_its_queue(scheduler, batch):
        # A refresh of the waiting prefixes that was skipped comes with the next pass.
        ranker = scheduler.schedule_planner
        calls = ranker._waiting_prefix_refresh_calls
        until_refresh = -calls % planner.WAITING_PREFIX_REFRESH_INTERVAL
        ranker._waiting_prefix_refresh_calls += min(passes, until_refresh)
