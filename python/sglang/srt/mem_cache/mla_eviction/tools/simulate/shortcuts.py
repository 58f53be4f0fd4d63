"""Spares the Scheduler work that changes no result.

With long contexts, most of a run's CPU time goes into copying tokens and slots.
"""

from __future__ import annotations

import ctypes

from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.mem_cache.radix_cache import RadixKey

# glibc's parameter numbers for `mallopt`, and its largest allowed mmap threshold.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _MOST_HEAP_BYTES = -1, -3, 32 << 20


def take_shortcuts() -> None:
    """Patches SGLang and the allocator, for the rest of this process."""
    _keep_freed_memory()
    # `move_indices` sorts slots for a copy between tiers, but nothing is copied here.
    HiCacheController.move_indices = lambda _, host, device: (host, device)
    page_aligned = RadixKey.page_aligned

    def aligned_without_copy(key: RadixKey, page_size: int) -> RadixKey:
        # Every prefill chunk ends on a page boundary, so the key needs no trimmed copy.
        # SGLang skips that copy only for a page size of 1.
        is_whole = not key.is_bigram and len(key.token_ids) == len(key)
        return page_aligned(
            key, 1 if is_whole and not len(key) % page_size else page_size
        )

    RadixKey.page_aligned = aligned_without_copy


def _keep_freed_memory() -> None:
    """Each pass frees megabytes, which the next pass would otherwise fault in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _MOST_HEAP_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 8 * _MOST_HEAP_BYTES)
