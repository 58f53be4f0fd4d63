"""Keeps each copy to or from a host pool within one CUDA registration.

A large pool is pinned in several `cudaHostRegister` calls, and CUDA refuses a copy that
spans two registrations. A single page never spans two, but the transfer kernels merge
neighbouring pages into one copy.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch

    from sglang.srt.mem_cache.pool_host.base import HostKVCache

# By a buffer's storage address: the first page of each registration after the first.
_first_pages: dict[int, list[int]] = {}


def note_registrations(
    buffer: torch.Tensor, ranges: Sequence[tuple[int, int]], page_bytes: int | None
) -> None:
    """`ranges` has the address and the size of each registration of `buffer`."""
    storage = buffer.untyped_storage().data_ptr()
    if len(ranges) < 2 or page_bytes is None:
        _first_pages.pop(storage, None)
        return
    # Page numbers start again in each layer of a layer-first buffer, and in V after K.
    part = buffer
    while part[0].nbytes > page_bytes:
        part = part[0]
    _first_pages[storage] = [
        (address - buffer.data_ptr()) % part.nbytes // page_bytes
        for address, _ in ranges[1:]
    ]


def split_at_registrations(
    pool: HostKVCache, host_indices: torch.Tensor, device_indices: torch.Tensor
) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
    """Returns the host and device indices of each part of a transfer."""
    page_tokens = pool.logical_page_size
    # Indices that are on the device, or that cover a partial page, go to a kernel that
    # does not merge pages.
    if not _first_pages or not host_indices.is_cpu or len(host_indices) % page_tokens:
        return [(host_indices, device_indices)]
    first_pages = [
        page
        for buffer in pool.get_hybrid_pool_buffer()
        for page in _first_pages.get(buffer.untyped_storage().data_ptr(), ())
    ]
    pages = host_indices.numpy()[::page_tokens] // page_tokens
    cuts = (np.flatnonzero(np.isin(pages[1:], first_pages)) + 1) * page_tokens
    return zip(
        host_indices.tensor_split(cuts.tolist()),
        device_indices.tensor_split(cuts.tolist()),
        strict=True,
    )
