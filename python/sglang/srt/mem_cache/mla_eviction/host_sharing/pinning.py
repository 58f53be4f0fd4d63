"""Makes a group's shared buffers, and pins them as SGLang pins its own."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterator

import torch

from sglang.srt.environ import envs
from sglang.srt.mem_cache.pool_host import common
from sglang.srt.mem_cache.storage.mmap import mmap_allocator as pages

from .mapping import map_shared
from .peers import HostSharingError, Peers

logger = logging.getLogger(__name__)

PROGRESS_INTERVAL_S = 15.0


def huge_page_bytes() -> int:
    """The size that SGLANG_HUGEPAGE_SIZE and its mode ask for, or 0."""
    size = pages.hugepage_size_requested()
    return 0 if pages.hugepage_mode(size) == pages.HUGEPAGE_MODE_OFF else size


def largest_pin_bytes() -> int:
    """The most that SGLang pins in one call, where it can split a buffer."""
    return max(envs.SGLANG_HICACHE_HOST_REGISTER_CHUNK_GB.get(), 1) << 30


def shared_buffer(
    peers: Peers, dims: tuple[int, ...], dtype: torch.dtype, cpus: set[int]
) -> torch.Tensor:
    size_bytes = math.prod(dims) * dtype.itemsize
    if page_bytes := huge_page_bytes():
        try:
            buffer = map_shared(peers, size_bytes, page_bytes, cpus)
            return pages._track_hugepage_tensor(buffer.view(dtype).view(dims))
        except HostSharingError as error:
            if pages.hugepage_mode(page_bytes) == pages.HUGEPAGE_MODE_REQUIRED:
                raise
            logger.warning("No huge pages for the shared host pool (%s).", error)
    return map_shared(peers, size_bytes, 0, cpus).view(dtype).view(dims)


def pin(buffer: torch.Tensor, granularity_bytes: int | None = None) -> None:
    """No copy crosses a multiple of `granularity_bytes`, so calls can split there."""
    # SGLang gives none for a layer-first buffer, and one call of 512 GiB fails.
    is_by_layer = granularity_bytes is None and buffer.dim() > 2
    if is_by_layer and buffer.nbytes > largest_pin_bytes():
        granularity_bytes = buffer[0].nbytes
    common._cuda_host_register(buffer, granularity_bytes)


def unpin(buffer: torch.Tensor) -> None:
    if hasattr(buffer, common._CUDA_HOST_REGISTERED_RANGES_ATTR):
        common._cuda_host_unregister(buffer)


@contextlib.contextmanager
def logging_progress(size_bytes: int, expected_s: float) -> Iterator[None]:
    """Shows that start-up is alive, since the driver's calls can take minutes."""
    done, start = threading.Event(), time.monotonic()

    def report() -> None:
        while not done.wait(PROGRESS_INTERVAL_S):
            logger.info(
                "Mapping and pinning %.1f GB of shared host memory: %.0f s so far, of "
                "about %.0f.",
                size_bytes / 1e9,
                time.monotonic() - start,
                expected_s,
            )

    thread = threading.Thread(target=report, name="host-pool-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
