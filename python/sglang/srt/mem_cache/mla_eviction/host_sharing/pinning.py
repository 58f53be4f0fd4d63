"""Makes a group's shared buffers, and pins them as SGLang pins its own."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterator

import torch

from sglang.srt.layers import ple_host_table
from sglang.srt.mem_cache.pool_host import common
from sglang.srt.mem_cache.storage.mmap import mmap_allocator as pages

from .mapping import map_shared
from .peers import Peers

logger = logging.getLogger(__name__)

PROGRESS_INTERVAL_S = 15.0


def shared_buffer(
    peers: Peers,
    dims: tuple[int, ...],
    dtype: torch.dtype,
    cpus: set[int],
    from_hugetlb: bool = False,
) -> torch.Tensor:
    """With `from_hugetlb`, uses pages of SGLANG_HUGEPAGE_SIZE, with no fallback."""
    page_bytes = pages.hugepage_size_requested() if from_hugetlb else 0
    buffer = map_shared(peers, math.prod(dims) * dtype.itemsize, page_bytes, cpus)
    buffer = buffer.view(dtype).view(dims)
    return pages._track_hugepage_tensor(buffer) if page_bytes else buffer


def pin(buffer: torch.Tensor, granularity_bytes: int | None = None) -> None:
    """Pins the buffer. With `granularity_bytes`, a large buffer is pinned in several
    registrations, each of which starts at a multiple of that size."""
    try:
        common._cuda_host_register(buffer, granularity_bytes)
    except RuntimeError:
        # Otherwise the next kernel launch would raise the same CUDA error.
        ple_host_table._clear_cuda_last_error()
        raise


def unpin(buffer: torch.Tensor) -> None:
    if hasattr(buffer, common._CUDA_HOST_REGISTERED_RANGES_ATTR):
        common._cuda_host_unregister(buffer)


@contextlib.contextmanager
def logging_progress(size_bytes: int, expected_s: float) -> Iterator[None]:
    """Logs progress periodically, since the driver's calls can take minutes."""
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
