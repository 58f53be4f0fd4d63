"""Who shares with whom, how large the tier gets, and when the ranks do not share."""

import os

import pytest
import torch
from support.harness import FLAG
from support.inputs import model_folder

from sglang_mla_eviction.config import parse_config
from sglang_mla_eviction.conflicts import why_conflicting
from sglang_mla_eviction.host_sharing import pinning, sizing, sockets
from sglang_mla_eviction.host_sharing.backends import why_backend_cannot_share
from sglang_mla_eviction.host_sharing.planning import (
    growth_beside_hugetlb,
    growth_on_device,
    rank_groups,
)
from sglang_mla_eviction.host_sharing.trial import PinningCost
from sglang_mla_eviction.model.capacity import Capacity
from sglang_mla_eviction.tools.replay.driver import publish_server_args

GB = 10**9


def test_the_default_follows_the_policy():
    def mode(**keys):
        return parse_config(keys).host_sharing_mode

    assert (mode(), mode(policy="lru")) == ("socket", "off")
    assert mode(policy="lru", host_sharing="machine") == "machine"
    with pytest.raises(ValueError, match="host_sharing"):
        mode(host_sharing=True)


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


def test_a_staging_buffer_is_not_shared():
    flags = FLAG, "--enable-hierarchical-cache", "--hicache-storage-backend=file"
    args = publish_server_args(model_folder(), *flags)
    assert why_conflicting("host_sharing", args) is None
    mode = "--hicache-host-memory-mode=buffer_only"
    args = publish_server_args(model_folder(), *flags, mode)
    assert "buffer_only" in why_conflicting("host_sharing", args)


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


def test_a_hybrids_states_fill_a_shared_tier_as_soon_as_stocks():
    def share_filled(growth, tokens, idle):
        capacity = Capacity(None, 1000, state_slots=10, host_growth=growth)
        capacity.set_host(2000 * growth, "write_back")
        return capacity.filled_tokens(tokens, 0, idle) / capacity.tokens

    assert share_filled(4, 100, 30) == share_filled(1, 100, 30) == 1
    assert share_filled(4, 3000, 1) == share_filled(1, 3000, 1) / 3
