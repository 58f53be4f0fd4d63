"""Checks that each page of the pool has exactly one owner. This syncs the device."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..fallback import log_fallback
from .rows import beams_in_use, pages_are_sharded, rows_in_use

if TYPE_CHECKING:
    from sglang.srt.beam_search.beam_group import BeamGroup
    from sglang.srt.managers.scheduler_components.invariant_checker import (
        SchedulerInvariantChecker,
    )
    from sglang.srt.mem_cache.allocator import BaseTokenToKVPoolAllocator

    from ..radix_cache import MLARadixCache

logger = logging.getLogger(__name__)

AUDIT_KEY = "mla_eviction_audit"
# How many pages are listed for each kind of fault. The count includes all pages.
MAX_NAMED_PAGES = 32


class Auditor:
    """Audits when an operator asks, and keeps the result for /server_info."""

    def __init__(self, cache: MLARadixCache | None, checker: SchedulerInvariantChecker):
        self._cache, self._checker = cache, checker
        self._result: dict[str, Any] | None = None

    def add_to_state(self, state: dict[str, Any]) -> None:
        state[AUDIT_KEY] = self._result

    def audit(self) -> None:
        cache = self._cache
        if cache is None or pages_are_sharded(cache.token_to_kv_pool_allocator):
            reason = "The audit needs MLARadixCache, and pages that are not sharded."
            self._result = {"ok": False, "error": reason}
            return
        try:
            self._result = audit_pages(self._checker)
        except Exception as error:
            log_fallback("the audit", "It has no result.", error)
            self._result = {"ok": False, "error": repr(error)}


def audit_pages(checker: SchedulerInvariantChecker) -> dict[str, Any]:
    cache, rows, beams = checker.tree_cache, rows_in_use(checker), beams_in_use(checker)
    allocator, page_size = cache.token_to_kv_pool_allocator, cache.page_size
    pool, free_pages = _pool_and_free_pages(allocator)

    def pages_of(slots: torch.Tensor) -> np.ndarray:
        return slots[::page_size].cpu().numpy().astype(np.int64) // page_size

    owners = {
        "the free list": free_pages.cpu().numpy(),
        "the tree": pages_of(cache.all_values_flatten()),
    }
    for name, group in beams.items():
        owners[name] = _beam_pages(group, cache.req_to_token_pool.req_to_token)
    borrowed = [np.empty(0, np.int64)]
    for name, row in rows.items():
        pages = pages_of(
            cache.req_to_token_pool.req_to_token[row.table_row, : row.allocated_tokens]
        )
        prefix, owners[name] = np.split(pages, [row.locked_tokens // page_size])
        borrowed.append(prefix)

    owned = np.concatenate(list(owners.values()))
    inside = (owned >= pool.start) & (owned < pool.stop)
    counts = np.bincount(owned[inside], minlength=pool.stop)
    faults = {
        "no_owner": np.flatnonzero(counts[pool.start :] == 0) + pool.start,
        "two_owners": np.flatnonzero(counts > 1),
        "outside_pool": np.unique(owned[~inside]),
        "prefix_not_cached": np.setdiff1d(np.concatenate(borrowed), owners["the tree"]),
    }

    result: dict[str, Any] = {"time": time.time(), "pages": len(pool)}
    result["ok"] = not any(len(pages) for pages in faults.values())
    for fault, pages in faults.items():
        named = pages[:MAX_NAMED_PAGES].tolist()
        result[fault] = {"count": len(pages), "pages": named}
        if named:
            described = "; ".join(_describe(page, owners) for page in named)
            logger.error("KV audit: %s in %d pages: %s", fault, len(pages), described)
    if result["ok"]:
        logger.info("KV audit: each of %d pages has one owner.", len(pool))
    return result


def _pool_and_free_pages(
    allocator: BaseTokenToKVPoolAllocator,
) -> tuple[range, torch.Tensor]:
    """Returns the latent pool's page range and its free pages, as the page ids that the
    tree and the request table use."""
    if allocator.pools_share_memory:
        band = allocator.full_attn_allocator
        return range(band.min_page_index, band.num_pages), band.free_virtual_ids
    latents = allocator.full_attn_allocator if allocator.has_window_pool else allocator
    return range(1, latents.size // latents.page_size + 1), latents.get_all_free_pages()


def _beam_pages(group: BeamGroup, table: torch.Tensor) -> np.ndarray:
    """Returns the pages that a beam group holds outside its request's row. With beam
    search, a page is a single slot."""
    decoded = table[group.all_rows, group.prompt_len : group.leader.kv.kv_allocated_len]
    # A pruned beam's slots are in no row, and are freed a step later.
    held = [decoded, *(pruned.old_mapping for pruned in group.pending_orphans)]
    slots = np.concatenate([part.cpu().numpy().ravel() for part in held])
    return np.setdiff1d(slots, decoded[0].cpu().numpy())


def _describe(page: int, owners: Mapping[str, np.ndarray]) -> str:
    names = [name for name, pages in owners.items() for _ in pages[pages == page]]
    return f"page {page} ({', '.join(names) or 'nobody'})"
