"""Times start-up's mapping and pinning, for stock's private pools and our shared one.

All the processes use the first GPU. On the CPU platform nothing is really registered.
"""

import os
import tempfile
import time
from statistics import median
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from sglang.srt.mem_cache.pool_host import common
from sglang.srt.mem_cache.storage.mmap.mmap_allocator import alloc_mmap
from sglang_mla_eviction.host_sharing.mapping import map_shared
from sglang_mla_eviction.host_sharing.peers import Peers
from sglang_mla_eviction.host_sharing.pinning import pin, unpin
from sglang_mla_eviction.host_sharing.trial import free_device_bytes, kernel_bytes

RUNS = 3
_LOAD_BYTES, _GRANULARITY_BYTES = 256 << 20, 2 << 20


class Cost(NamedTuple):
    map_s: float
    pin_s: float
    device_bytes_a_rank: float
    kernel_bytes: int
    load_bytes_per_s: float


def measure(ranks: int, rank_bytes: int, on_cpu: bool) -> list[dict[str, str]]:
    """A row for each kind of pool, with the medians of RUNS runs."""
    results = mp.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = f"file://{folder}/rendezvous", ranks, rank_bytes, on_cpu, results
        mp.spawn(_run_rank, arguments, ranks)
    return [_row(name, costs) for name, costs in results.get().items()]


def _row(name: str, costs: list[Cost]) -> dict[str, str]:
    cost = Cost(*map(median, zip(*costs, strict=True)))
    return {
        "Pool": name,
        "Map, s": f"{cost.map_s:.2f}",
        "Pin and lock, s": f"{cost.pin_s:.2f}",
        "Device MB a rank": f"{cost.device_bytes_a_rank / 1e6:.0f}",
        "Kernel MB in all": f"{cost.kernel_bytes / 1e6:.0f}",
        "Loads, GB/s": f"{cost.load_bytes_per_s / 1e9:.1f}",
    }


def _run_rank(rank, rendezvous, ranks, rank_bytes, on_cpu, results):
    if on_cpu:
        from sglang_cpu_platform import cuda_runtime

        cuda_runtime.install()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", rendezvous, world_size=ranks, rank=rank)
    peers = Peers(dist.group.WORLD, timeout_s=600)
    # Also creates the device's context, which is no cost of pinning.
    device = "cpu" if on_cpu else "cuda:0"
    target = torch.ones(min(_LOAD_BYTES, rank_bytes), dtype=torch.uint8, device=device)
    pools = {
        "Stock's, one for each rank": (
            lambda: alloc_mmap((rank_bytes,), torch.uint8),
            common._cuda_host_register,
        ),
        "Ours, shared": (lambda: map_shared(peers, ranks * rank_bytes), pin),
    }
    costs = {name: [] for name in pools}
    for _ in range(1 + RUNS):
        for name, steps in pools.items():
            costs[name].append(_measure_pool(peers, target, *steps))
    if peers.is_writer:
        # A virtual machine is slower with RAM that it has never used.
        results.put({name: runs[1:] for name, runs in costs.items()})
    dist.destroy_process_group()


def _measure_pool(peers, target, allocate, register) -> Cost:
    """Each `peers.run` ends when the slowest rank has, as start-up's steps do."""

    def used_bytes():
        dist.barrier()
        return peers.run(lambda: (-free_device_bytes(target.device), kernel_bytes()))

    before, start = used_bytes(), time.perf_counter()
    buffer, mapped = peers.run(allocate), time.perf_counter()
    peers.run(lambda: register(buffer, _GRANULARITY_BYTES))
    pinned, after = time.perf_counter(), used_bytes()
    rate = peers.run(lambda: _load_rate(buffer, target) if peers.is_writer else 0)
    unpin(buffer)
    device_bytes = (after[0] - before[0]) / len(peers.ranks)
    return Cost(
        mapped - start, pinned - mapped, device_bytes, after[1] - before[1], rate
    )


def _load_rate(buffer, target) -> float:
    synchronize = torch.get_device_module(target.device).synchronize
    synchronize()
    start = time.perf_counter()
    target.copy_(buffer[: len(target)], non_blocking=True)
    synchronize()
    return len(target) / (time.perf_counter() - start)
