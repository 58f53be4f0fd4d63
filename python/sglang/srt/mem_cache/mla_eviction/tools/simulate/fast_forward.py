"""Skips the decode passes in which the Scheduler would have nothing to decide."""

from __future__ import annotations

import numpy as np

from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.schedule_policies import planner
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.common import evict_from_tree_cache
from sglang.srt.runtime_context import mamba_track_grid
from sglang.srt.utils.common import ceil_align

# Bounds how late SGLang notices a timeout.
MAX_PASSES = 256
# Bounds the extra delay of a request that is held although the batch has room.
_MAX_PASSES_WHILE_HELD = 16


def skippable_passes(scheduler: Scheduler, batch: ScheduleBatch, most: int) -> int:
    """Counts the passes after this one that can be skipped, if no request arrives or
    ends. The count is lower if the pool is so full that SGLang may retract requests."""
    if (
        scheduler.chunked_req is not None
        or scheduler._prefill_decode_interval_remaining
    ):
        return 0
    is_held = _plans_prefills(scheduler, batch)
    passes = min(most, _MAX_PASSES_WHILE_HELD if is_held else MAX_PASSES)
    cache, allocator = scheduler.tree_cache, scheduler.token_to_kv_pool_allocator
    # SGLang saves a recurrent state, or slides a window, when a request reaches one of
    # these boundaries.
    if cache.supports_mamba():
        passes = min(
            passes, _passes_to_boundary(batch, mamba_track_grid(cache.page_size))
        )
    if cache.supports_swa():
        return min(passes, _passes_to_boundary(batch, cache.page_size))
    # Before each pass, SGLang frees room for one page per request.
    spare_tokens = scheduler.page_size * len(batch.reqs)
    room_tokens = allocator.available_size() + cache.evictable_size() - spare_tokens
    while passes and _new_tokens(scheduler, batch, passes).sum() > room_tokens:
        passes //= 2
    return passes


def _passes_to_boundary(batch: ScheduleBatch, grid_tokens: int) -> int:
    """Counts the passes before any request reaches a multiple of `grid_tokens`."""
    return max(0, int((-_lengths(batch) % grid_tokens).min()) - 1)


def _new_tokens(scheduler: Scheduler, batch: ScheduleBatch, passes: int) -> np.ndarray:
    page, lengths = scheduler.page_size, _lengths(batch)
    return ceil_align(lengths + passes, page) - ceil_align(lengths, page)


def _lengths(batch: ScheduleBatch) -> np.ndarray:
    return np.array([req.kv.kv_allocated_len for req in batch.reqs])


def skip_passes(scheduler: Scheduler, batch: ScheduleBatch, passes: int) -> int:
    """Advances the batch by `passes` decode passes. The caller appends their tokens.

    Returns the number of passes skipped, which is 0 if the cache cannot free the room.
    """
    if not passes:
        return 0
    page, lengths = scheduler.page_size, _lengths(batch)
    counts = _new_tokens(scheduler, batch, passes)
    slots, allocator = np.empty(0, np.int64), scheduler.token_to_kv_pool_allocator
    if total := int(counts.sum()):
        evict_from_tree_cache(scheduler.tree_cache, total + page * len(lengths))
        if (taken := allocator.alloc(total)) is None:
            return 0
        slots = taken.numpy()

    table = scheduler.req_to_token_pool.req_to_token.numpy()
    start = 0
    for req, length, count in zip(batch.reqs, lengths, counts, strict=True):
        row, page_end = table[req.kv.req_pool_idx], ceil_align(length, page)
        row[length:page_end] = row[length - 1] + (
            steps := np.arange(page_end - length) + 1
        )
        if scheduler.tree_cache.supports_swa():
            window = allocator.full_to_swa_index_mapping.numpy()
            window[row[length:page_end]] = window[row[length - 1]] + steps
        row[page_end : page_end + count] = slots[start : start + count]
        start += count
        req.kv.allocate_decode(passes)
        req.decode_batch_idx += passes
    if batch.mamba_decode_batch_idx_cpu is not None:
        batch.mamba_decode_batch_idx_cpu = [req.decode_batch_idx for req in batch.reqs]
    batch.seq_lens = batch.seq_lens + passes
    batch.seq_lens_cpu = batch.seq_lens_cpu + passes
    batch.orig_seq_lens = batch.orig_seq_lens + passes
    _count_passes(scheduler, batch, passes)
    return passes


def _plans_prefills(scheduler: Scheduler, batch: ScheduleBatch) -> bool:
    return bool(len(scheduler.waiting_queue)) and (
        not batch.batch_is_full or scheduler.enable_priority_preemption
    )


def _count_passes(scheduler: Scheduler, batch: ScheduleBatch, passes: int) -> None:
    scheduler.forward_ct += passes
    ratio = scheduler.new_token_ratio_tracker
    ratio.current = max(ratio.min, ratio.current - passes * ratio.decay)
    if _plans_prefills(scheduler, batch):
        # If a skipped pass would have refreshed the waiting requests' prefixes, the
        # next real pass does so.
        stock_planner = scheduler.stock_planner
        calls = stock_planner._waiting_prefix_refresh_calls
        until_refresh = -calls % planner.WAITING_PREFIX_REFRESH_INTERVAL
        stock_planner._waiting_prefix_refresh_calls += min(passes, until_refresh)
