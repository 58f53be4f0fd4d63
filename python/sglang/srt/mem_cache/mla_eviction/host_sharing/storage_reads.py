"""Divides a storage read among the ranks that share the destination pool."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from sglang.srt.mem_cache.hicache_storage import (
    HiCacheFile,
    PoolName,
    PoolTransfer,
    count_pool_hits,
)

if TYPE_CHECKING:
    from sglang.srt.mem_cache.hicache_storage import HiCacheStorage

    from ..extension.host_pool_sharing import PageBatch


def read_own_share(
    batch: PageBatch,
    read: Callable[[PageBatch], int],
    backend: HiCacheStorage,
    position: int,
    ranks: int,
    private_pools: Collection[PoolName],
) -> int:
    """Reads the share of the batch that belongs to the rank at `position`.

    Returns the index in the batch of the first page that this rank failed to read, or
    else the batch's length. SGLang takes the minimum of all ranks' results before it
    uses a page, so a short or late read on one rank only shortens the hit.
    """
    pages = len(batch.keys)
    start, end = (pages * each // ranks for each in (position, position + 1))
    shared = [t for t in batch.sidecars if t.name not in private_pools]
    hits = pages
    if start < end:
        share = _slice(batch, start, end)._replace(sidecars=shared)
        if (own_hits := read(share)) < end - start:
            hits = start + own_hits
    if private := [t.name for t in batch.sidecars if t.name in private_pools]:
        whole = [
            PoolTransfer(name=name, host_indices=batch.host_indices, keys=batch.keys)
            for name in private
        ]
        results = backend.batch_get_v2(whole, extra_info=batch.extra_info)
        hits = min([hits, *count_pool_hits(results).values()])
    if isinstance(backend, HiCacheFile) and backend._evictor.enabled:
        _mark_as_used(backend, batch.keys, [PoolName.KV, *(t.name for t in shared)])
    return hits


def _slice(batch: PageBatch, start: int, end: int) -> PageBatch:
    page_tokens, info = len(batch.host_indices) // len(batch.keys), batch.extra_info
    if info.prefix_keys is not None:
        prefix_keys = info.prefix_keys + batch.keys[:start]
        info = dataclasses.replace(info, prefix_keys=prefix_keys)
    slots = batch.host_indices[start * page_tokens : end * page_tokens]
    return batch._replace(
        keys=batch.keys[start:end], host_indices=slots, extra_info=info
    )


def _mark_as_used(backend: HiCacheFile, keys: list[str], pools: list[PoolName]) -> None:
    """Marks all of the batch's files as recently used. The first rank evicts files by
    its own reads, and would otherwise not see the reads of the other ranks."""
    for key in keys:
        for pool in pools:
            for name in backend._get_component_keys(key, pool):
                path = os.path.join(backend.file_path, f"{name}.bin")
                backend._evictor.touch(name, path)
