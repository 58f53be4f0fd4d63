"""Who shares with whom, how large the tier gets, and when the ranks do not share."""

import os

import pytest
import torch

from sglang_mla_eviction.host_sharing import pinning, sizing, sockets
from sglang_mla_eviction.host_sharing.backends import why_backend_cannot_share
from sglang_mla_eviction.host_sharing.planning import (
    growth_beside_hugetlb,
    growth_on_device,
    rank_groups,
)
from sglang_mla_eviction.host_sharing.trial import PinningCost

GB = 10**9


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
@pytest.mark.parametrize("shared, private", [(47_700, 0), (3_899, 0), (35_136, 4_096)])
def test_the_group_takes_the_ram_that_stock_would(ranks, shared, private):
    overhead = sizing.BOOKKEEPING_BYTES + (shared + private) * 56 / 4096
    stock = ranks * (shared + private + overhead)
    growth = sizing.host_growth(ranks, shared, private)
    assert growth * (shared + ranks * (private + overhead)) == pytest.approx(stock)
    assert growth > 0.85 * ranks or private


def test_ranks_are_grouped_by_location_whatever_their_order():
    assert rank_groups("abbaab") == [[0, 3, 4], [1, 2, 5]]


def test_a_gpus_socket_is_its_numa_nodes(tmp_path, monkeypatch):
    for cpu in range(8):
        (tmp_path / f"node/node{cpu // 2}/cpu{cpu}").mkdir(parents=True)
        (topology := tmp_path / f"cpu/cpu{cpu}/topology").mkdir(parents=True)
        (topology / "physical_package_id").write_text(f"{cpu // 4}\n")
    monkeypatch.setattr(sockets, "_SYSTEM", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(1, 7)))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)

    def near(*nodes):
        query = "_query_numa_node_for_gpu"
        monkeypatch.setattr(sockets.numa_utils, query, lambda _: nodes)
        cpus = sockets.local_cpus(torch.device("cuda"))
        return cpus, sockets.sockets_of(cpus)

    assert [near(0), near(1), near(3)] == [({1}, (0,)), ({2, 3}, (0,)), ({6}, (1,))]
    assert near() == (set(range(1, 7)), (0, 1))


def test_pinning_may_take_a_tenth_of_the_free_device_memory():
    cost = PinningCost(device_bytes=2e6 / GB)
    growth = growth_on_device(300 * GB, cost, 12 * GB)
    assert growth.factor == pytest.approx(3) and "device memory" in growth.limit
    assert growth_on_device(300 * GB, cost, 0).factor == float("inf")


def test_pinning_hugetlb_pages_must_fit_the_plain_ram_that_is_left():
    def growth(plain_gb, hugetlb_gb):
        cost = PinningCost(ram_bytes=0.01)
        return growth_beside_hugetlb(300 * GB, cost, plain_gb * GB, hugetlb_gb * GB)

    assert growth(6, 300).factor == pytest.approx(3)
    assert growth(-1, 300).factor < 1
    assert growth(400, 0).factor == float("inf")


def test_a_long_pinning_is_logged_as_it_goes(monkeypatch, caplog):
    monkeypatch.setattr(pinning, "PROGRESS_INTERVAL_S", 0.001)
    caplog.set_level("INFO", pinning.logger.name)
    pinning.logger.addHandler(caplog.handler)
    with pinning.logging_progress(1340 * GB, 134):
        for _ in range(10**6):
            if caplog.messages:
                break
            os.sched_yield()
    pinning.logger.removeHandler(caplog.handler)
    assert "1340.0 GB" in caplog.messages[0] and "about 134" in caplog.messages[0]


@pytest.mark.parametrize(
    "backend, config, reason",
    [
        ("fast_file", {}, None),
        ("mooncake", {"master_server_address": "127.0.0.1:1"}, None),
        (
            "mooncake",
            {"client_server_address": "127.0.0.1:1", "standalone_storage": True},
            "standalone_storage",
        ),
        ("shm", {}, "the shm backend cannot"),
    ],
)
def test_a_backend_that_brings_its_own_memory_is_named(backend, config, reason):
    found = why_backend_cannot_share(backend, config)
    assert reason in found if reason else found is None


@pytest.mark.parametrize("context_tokens", [None, 1, 8000, 50_000, 1 << 24])
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_a_hybrids_two_pools_take_the_ram_that_stocks_would(ranks, context_tokens):
    tier = sizing.HybridTier(4e6, 900, 700_000, 160, 27_648, 56 << 20)
    even = sizing.host_growth(ranks, tier.token_bytes)
    states = tier.state_growth(even, context_tokens)
    tokens = tier.token_growth(even, states)

    def ram(copies, tokens, slots):
        own = tokens * (sizing.BOOKKEEPING_BYTES + tier.token_bytes * 56 / 4096)
        own += slots * tier.state_bytes * (1 + 56 / 4096)
        return copies * tokens * tier.token_bytes + ranks * own

    ours = tokens * tier.tokens, states * tier.state_slots
    assert ram(1, *ours) == pytest.approx(ram(ranks, *tier[:2]), rel=1e-4)
    assert ours[0] >= 349_999 and ours[1] >= 160
    if context_tokens is None:
        assert tokens >= 1 and states >= 1
    elif context_tokens in (8000, 50_000):
        assert ours[0] / context_tokens == pytest.approx(ours[1] / 2)
