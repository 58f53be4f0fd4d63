"""Tries a small shared buffer at start-up, and measures what pinning it costs."""

from __future__ import annotations

import secrets
import time
from pathlib import Path
from typing import NamedTuple

import torch

from sglang.srt.mem_cache.storage.mmap import hugetlb_pool_free_bytes
from sglang.srt.runtime_context import get_parallel

from .peers import Peers
from .pinning import pin, shared_buffer, unpin
from .sizing import PINNING_DEVICE_SHARE, PINNING_RAM_SHARE

# A smaller trial cannot measure memory use: a device allocates in steps of 2 MiB, and
# other processes add noise to the kernel's counters.
FULL_TRIAL_BYTES = 4 << 30
_PROBE_BYTES = 1 << 20


class PinningCost(NamedTuple):
    """What each byte of a shared buffer costs one rank."""

    seconds: float = 0
    device_bytes: float = PINNING_DEVICE_SHARE
    ram_bytes: float = PINNING_RAM_SHARE


def free_device_bytes(device: torch.device) -> int:
    """Returns 0 if the device has no memory of its own."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


def kernel_bytes() -> int:
    """Returns the bytes in the kernel's page tables and in vmalloc memory, where the
    driver keeps its page tables."""
    lines = map(str.split, Path("/proc/meminfo").read_text().splitlines())
    names = "PageTables:", "VmallocUsed:"
    return sum(int(line[1]) << 10 for line in lines if line[0] in names)


def run_trial(
    world: Peers, peers: Peers, pool_bytes: int, device: torch.device, cpus: set[int]
) -> PinningCost:
    """Tests a shared buffer, and returns the cost of pinning it.

    Each group's writer fills both ends of the buffer from its device, and every rank
    copies them to its own device. All ranks must pass the same `pool_bytes`. If a step
    fails on any rank, all ranks of `world` raise HostSharingError.
    """
    size_bytes = min(max(pool_bytes, 2 * _PROBE_BYTES), FULL_TRIAL_BYTES)
    node_ranks = world.gather(node := get_parallel().node_rank).count(node)
    has_hugetlb = all(
        world.gather(hugetlb_pool_free_bytes() >= node_ranks * size_bytes)
    )
    random = torch.Generator().manual_seed(peers.gather(secrets.randbits(32))[0])
    pattern = torch.randint(
        256, (2, _PROBE_BYTES), generator=random, dtype=torch.uint8, device="cpu"
    )

    def used_bytes() -> tuple[int, int]:
        return -free_device_bytes(device), kernel_bytes()

    def write() -> None:
        if peers.is_writer:
            for end, part in zip(ends, pattern.to(device), strict=True):
                end.copy_(part)

    def read() -> None:
        found = torch.stack([end.to(device) for end in ends])
        if not torch.equal(found.cpu(), pattern):
            raise ValueError("the bytes read differ from what the first rank wrote")

    before, start = world.run(used_bytes), time.monotonic()
    dims = (size_bytes,)
    buffer = world.run(
        lambda: shared_buffer(peers, dims, torch.uint8, cpus, has_hugetlb)
    )
    ends = buffer[:_PROBE_BYTES], buffer[-_PROBE_BYTES:]
    try:
        world.run(lambda: pin(buffer))
        seconds, after = time.monotonic() - start, world.run(used_bytes)
        world.run(write)
        world.run(read)
    finally:
        unpin(buffer)
    if size_bytes < FULL_TRIAL_BYTES:
        return PinningCost(seconds / size_bytes)
    # Never report less than the default costs, since the real pool may get fewer huge
    # pages than the trial did.
    return PinningCost(
        seconds / size_bytes,
        max((after[0] - before[0]) / size_bytes, PINNING_DEVICE_SHARE),
        max((after[1] - before[1]) / size_bytes / node_ranks, PINNING_RAM_SHARE),
    )
