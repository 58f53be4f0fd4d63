"""The memory behind a shared pool, its cost, and what happens when there is none."""

import mmap
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.harness import FLAG, publish_server_args
from support.inputs import model_folder
from support.models import KIMI_LINEAR
from support.simulations import MODEL
from support.two_ranks import (
    LATENT,
    POOL_TOKENS,
    host_sizes,
    keep_cudas_rules,
    on_two_ranks,
    start_sharing,
    start_sparse,
)

from sglang.srt.environ import envs
from sglang.srt.mem_cache.pool_host.common import HostTensorAllocator
from sglang.srt.mem_cache.storage.mmap import tensor_uses_hugepage
from sglang_mla_eviction.host_sharing import mapping, trial
from sglang_mla_eviction.host_sharing.peers import HostSharingError
from sglang_mla_eviction.host_sharing.planning import why_flags_rule_out_sharing

pytestmark = pytest.mark.slow

MIB = 1 << 20
STOCK_TOKENS = (int(1.1 * POOL_TOKENS) // 64 + 1) * 64
LATENT_BYTES = STOCK_TOKENS * 576 * 2


def shared_mappings():
    """This process's part of /proc/self/smaps for each shared buffer."""
    parts = re.split(r"\n(?=\w+-\w+ )", Path("/proc/self/smaps").read_text())
    return [part for part in parts if mapping.FILE_NAME in part]


def pinned_bytes(runtime):
    return sum(runtime.registrations.values())


def test_a_pool_is_on_huge_pages_where_the_kernel_grants_them():
    def work(peers):
        collapse, granted = mapping._collapse, []
        mapping._collapse = lambda part: granted.append(collapse(part)) or granted[-1]
        buffer = mapping.map_shared(peers, 128 * MIB)
        buffer[-1 - peers.index] = 7
        is_granted = peers.gather(granted) == [[True], [True]]
        assert not buffer[:-2].any() and buffer[-2:].tolist() == [7, 7]
        assert buffer.data_ptr() % (2 * MIB) == 0
        huge_kib = re.findall(r"ShmemPmdMapped: +(\d+)", "".join(shared_mappings()))
        return is_granted, sum(map(int, huge_kib)) << 10

    (is_granted, huge_bytes), _ = on_two_ranks(work)
    if not is_granted:
        pytest.skip("This kernel grants no huge pages.")
    assert huge_bytes == 128 * MIB


@pytest.mark.parametrize(
    "is_granted, seconds, tries", [(False, 0.6, 2), (True, 0.6, 2), (True, 0.05, 3)]
)
def test_a_rank_stops_asking_for_huge_pages_that_come_slowly(
    is_granted, seconds, tries, monkeypatch
):
    calls, stripes = [], list(torch.ones(3, 64 * MIB, dtype=torch.uint8))
    monkeypatch.setattr(mapping, "time", SimpleNamespace(monotonic=lambda: sum(calls)))
    monkeypatch.setattr(
        mapping, "_collapse", lambda _: calls.append(seconds) or is_granted
    )
    mapping._fault_in(stripes)
    assert len(calls) == tries
    assert not any(stripe[::4096].any() for stripe in stripes)


def run_trial(peers, size_bytes, device_bytes, kernel_bytes):
    """Where each pinned byte takes these shares of a device and of the machine."""
    runtime = keep_cudas_rules()
    start_sharing(peers, MODEL)
    trial.FULL_TRIAL_BYTES, step = 8 * MIB, 2 * MIB
    before = pinned_bytes(runtime)

    def taken(share):
        return int((pinned_bytes(runtime) - before) * share)

    trial.free_device_bytes = lambda _: (1 << 30) - taken(device_bytes) // step * step
    trial.kernel_bytes = lambda: taken(2 * kernel_bytes)
    cost = trial.run_trial(peers, peers, size_bytes, torch.device("cpu"), set())
    assert pinned_bytes(runtime) == before
    return cost.device_bytes, cost.ram_bytes


@pytest.mark.parametrize(
    "size_bytes, shares, expected",
    [
        (9 * MIB, (1 / 4, 1 / 16), (1 / 4, 1 / 16)),
        # The device's steps hide the cost, and the kernel's figures do not move.
        (9 * MIB, (1 / 512, 0), (8 / 4096, 56 / 4096)),
        (4 * MIB, (1 / 2, 1 / 16), (8 / 4096, 56 / 4096)),
    ],
)
def test_the_trial_measures_pinning_or_takes_the_known_cost(
    size_bytes, shares, expected
):
    costs = on_two_ranks(lambda peers: run_trial(peers, size_bytes, *shares))
    assert costs == [expected] * 2


def test_the_kernels_figure_follows_page_tables():
    before = trial.kernel_bytes()
    memory = mmap.mmap(-1, 64 << 30, mmap.MAP_PRIVATE, mmap.PROT_READ)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    # Each read takes one page of page tables, and no other memory.
    assert not any(memory[:: 2 * MIB])
    assert trial.kernel_bytes() - before > 64 * MIB


def test_a_failed_trial_leaves_no_error_pending():
    def work(peers):
        runtime = keep_cudas_rules()
        start_sharing(peers, MODEL)
        if peers.index:
            runtime.limit_bytes = pinned_bytes(runtime)
        with pytest.raises(HostSharingError, match="rank 1: cudaHostRegister failed"):
            trial.run_trial(peers, peers, 0, torch.device("cpu"), set())
        runtime.check_launch()

    on_two_ranks(work)


def check_stocks_pools(runtime, server, cache):
    """Returns why the ranks do not share."""
    assert cache.host_sharing.tier is None and not shared_mappings()
    assert host_sizes(cache)["kv"] == STOCK_TOKENS
    pools = [entry.host_pool for entry in cache.host_pool_group.entries]
    buffers = [buffer for pool in pools for buffer in pool.get_hybrid_pool_buffer()]
    assert pinned_bytes(runtime) == sum(buffer.nbytes for buffer in buffers)
    server.run()
    return cache.host_sharing.reason


@pytest.mark.parametrize(
    "start, limit_bytes",
    [
        # The latents are pinned by then, and the indexer is not.
        (lambda peers: start_sparse(peers, "page_first_direct"), 2.1 * LATENT_BYTES),
        # The cache's own pool would fit, but not beside a draft's.
        (
            lambda peers: start_sharing(peers, MODEL, draft_bytes=16 * MIB, **LATENT),
            2.1 * LATENT_BYTES,
        ),
    ],
    ids=["indexer", "draft"],
)
def test_both_ranks_keep_stocks_pools_if_one_cannot_pin_ours(start, limit_bytes):
    def work(peers):
        runtime = keep_cudas_rules()
        if peers.index:
            runtime.limit_bytes = limit_bytes
        return check_stocks_pools(runtime, *start(peers))

    for reason in on_two_ranks(work):
        assert "could not share" in reason and "rank 1: cudaHostRegister" in reason


def test_a_group_frees_its_private_pools_too_when_another_group_fails():
    def work(peers):
        runtime, gather = keep_cudas_rules(), peers.gather
        failures = ["ranks [2, 3] could not share"]

        def with_another_group(value):
            is_built = len(runtime.registrations) > 2 and value is None
            return [*gather(value), failures.pop() if is_built and failures else None]

        world = type(peers)(peers.index, None)
        world.gather = with_another_group
        model, flag = str(model_folder(KIMI_LINEAR)), "--max-mamba-cache-size=40"
        started = start_sharing(peers, model, flag, world=world, **LATENT)
        return check_stocks_pools(runtime, *started)

    assert on_two_ranks(work) == ["ranks [2, 3] could not share"] * 2


def test_the_room_for_a_draft_is_given_back():
    def work(peers):
        runtime = keep_cudas_rules()
        _, cache = start_sharing(peers, MODEL, draft_bytes=16 * MIB, **LATENT)
        return pinned_bytes(runtime), cache.host_sharing.tier.shared_bytes

    assert on_two_ranks(work) == [(2 * LATENT_BYTES, 2 * LATENT_BYTES)] * 2


def free_huge_pages():
    path = Path("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages")
    return int(path.read_text()) if path.exists() else 0


@pytest.mark.parametrize("fits", [True, False])
def test_a_pool_that_was_budgeted_in_hugetlb_pages_takes_no_plain_ram(fits):
    if fits != (free_huge_pages() > LATENT_BYTES // MIB + 2):
        pytest.skip(f"This machine has {free_huge_pages()} free huge pages.")

    def work(peers):
        runtime = keep_cudas_rules()
        envs.SGLANG_HUGEPAGE_SIZE.set("2MB")
        # As when they are on a NUMA node that these ranks may not use.
        HostTensorAllocator.free_hugetlb_bytes = classmethod(lambda _: 1 << 30)
        server, cache = start_sharing(peers, MODEL, **LATENT)
        if not fits:
            assert "No space left" in check_stocks_pools(runtime, server, cache)
        return tensor_uses_hugepage(
            cache.host_pool_group.anchor_entry.host_pool.kv_buffer
        )

    assert on_two_ranks(work) == [fits] * 2


def test_a_staging_buffer_is_not_shared():
    flags = FLAG, "--enable-hierarchical-cache", "--hicache-storage-backend=file"
    publish_server_args(model_folder(), *flags)
    assert why_flags_rule_out_sharing() is None
    mode = "--hicache-host-memory-mode=buffer_only"
    publish_server_args(model_folder(), *flags, mode)
    assert "buffer_only" in why_flags_rule_out_sharing()
