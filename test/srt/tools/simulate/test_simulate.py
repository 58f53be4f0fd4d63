"""SGLang's real Scheduler in simulated time."""

import msgspec
import numpy as np
import psutil
import pytest
import torch
from support.harness import FLAG
from support.inputs import model_folder
from support.models import DEEPSEEK_V32
from support.simulations import MODEL, SECOND_A_PASS, agents, inspect, request, scenario

from sglang.srt.mem_cache.allocator.paged import alloc_extend_naive
from sglang_mla_eviction.plugin.seams import moved_seams
from sglang_mla_eviction.tools.simulate.clients import Clients, Load
from sglang_mla_eviction.tools.simulate.flags import SIMULATED, parse_flags
from sglang_mla_eviction.tools.simulate.hardware import (
    NodeType,
    Speculation,
    Work,
    step_seconds,
)
from sglang_mla_eviction.tools.simulate.run import run as simulate
from sglang_mla_eviction.tools.simulate.scheduler import assign_prefill_slots
from sglang_mla_eviction.tools.simulate.seams import SIMULATOR_SEAMS
from sglang_mla_eviction.tools.sizing.sizes import model_costs
from sglang_mla_eviction.tools.traces.tokens import VOCABULARY, prompt_and_answer


def timeline_and_counts(server):
    scheduler = server.scheduler
    refreshes = scheduler.stock_planner._waiting_prefix_refresh_calls // 32
    counts = scheduler.forward_ct, scheduler.processed_tokens_counter, refreshes
    return server.clients.timeline, counts


# ---- The parts ----


def test_no_seam_has_moved():
    assert moved_seams(SIMULATOR_SEAMS) == []
    assert SIMULATED - vars(parse_flags([])).keys() == set()


@pytest.mark.parametrize("page", [1, 4, 64])
def test_slots_are_the_ones_that_sglang_would_assign(page):
    random = np.random.default_rng(page)
    for _ in range(50):
        starts = torch.tensor(random.integers(0, 200, 5))
        ends = starts + torch.tensor(random.integers(1, 200, 5))
        last = (2000 + torch.arange(5)) * page + (starts - 1) % page
        free = torch.tensor(random.permutation(1000) + 1)
        ours, theirs = torch.zeros(2, int((ends - starts).sum()), dtype=torch.int64)
        assign_prefill_slots(starts, ends, last, free, ours, page, "cpu")
        alloc_extend_naive(starts, ends, last, free, theirs, page, "cpu")
        assert ours.tolist() == theirs.tolist()


def test_each_hardware_figure_prices_its_own_part():
    costs = model_costs(MODEL, "bf16")
    free = msgspec.structs.replace(SECOND_A_PASS.hardware, pass_ms=0)

    def seconds(name, **work):
        hardware = msgspec.structs.replace(free, **{name: 1})
        return step_seconds(hardware, costs, Speculation(), 1, [Work(**work)])

    weights_s = costs.prefill.per_token / 1e12
    attention_s = costs.prefill.per_context_token / 1e12
    span, approx = [(1000, 1002)], pytest.approx
    assert seconds("prefill_tflops", prefills=span) == approx(2 * weights_s)
    assert seconds("attention_tflops", prefills=span) == approx(2001 * attention_s)
    assert seconds("decode_tflops", decodes=[5, 7, 9]) == approx(3 * weights_s)
    assert seconds("memory_gb_s", decodes=[400, 600]) == approx(0.070272)
    assert seconds("host_gb_s", loaded_tokens=1000) == approx(0.070272)


def test_sparse_attention_reads_its_index_and_few_latents():
    costs = model_costs(str(model_folder(DEEPSEEK_V32)), "bf16")
    assert costs.decode_bytes(100_000) == 2048 * 70_272 + 100_000 * 61 * 132


def test_a_client_takes_the_next_session_when_its_own_ends():
    requests = [request(0, 0, 1, 1, s, d) for s, d in ((0, None), (1, None), (0, 5))]
    clients = Clients([*requests, request(40, 0, 1)], Load(rate=2, clients=1))
    sent = []
    while not clients.is_over(0):
        ((index, *_),) = clients.act(now_s := clients.next_s)
        sent.append((index, now_s))
        clients.end(index, now_s + 1, aborted=False)
    assert sent == [(0, 0), (2, 6), (1, 7), (3, 20)]


def test_laps_share_no_prefix():
    def start(block, lap):
        return tuple(prompt_and_answer(request(0, block, 1), 0, 4, lap)[0][:2])

    # The block whose first token in lap 0 is that of block 0 in lap 1.
    twin = start(0, 1)[0] - 1
    assert start(twin, 0)[0] == start(0, 1)[0]
    starts = [start(block, lap) for block in (0, 1, twin) for lap in range(-500, 500)]
    assert len(set(starts)) == len(starts)
    assert all(0 < token < VOCABULARY for each in starts for token in each)


# ---- The Scheduler ----


@pytest.mark.slow
def test_namespaces_share_nothing_and_priorities_order_the_queue():
    requests = [
        msgspec.structs.replace(request(0, 0, 4), namespace=space, priority=priority)
        for space, priority in ((0, 1), (7, None), (7, 9))
    ]
    plain = ("--max-running-requests=1", "--disable-overlap-schedule")
    ranked = (*plain, "--enable-priority-scheduling", "--default-priority-value=5")
    sides = (plain, ranked, (*ranked, "--schedule-low-priority-values-first"))
    scenarios = [scenario(requests, *flags, node=SECOND_A_PASS) for flags in sides]
    found = inspect(scenarios, lambda server: server.clients.timeline)
    orders = [timeline.first_token_s.argsort().tolist() for timeline in found]
    assert orders == [[0, 1, 2], [2, 1, 0], [0, 1, 2]]
    assert (found[0].hit_tokens > 0).tolist() == [False, False, True]


@pytest.mark.slow
def test_times_follow_from_the_passes():
    """Three chunks and four decodes; then a full hit but for the last page."""
    requests = [request(0, 0, 40, 5), request(50, 0, 40, 1), request(60, 0, 200)]
    (result,) = simulate([scenario(requests, node=SECOND_A_PASS, load=Load(rate=0.5))])
    whole = model_costs(MODEL, "bf16").prefill.of_prefix
    assert (result.requests, result.too_large) == (2, 1)
    assert result.first_token_max_s == pytest.approx(3)
    assert result.first_token_s == pytest.approx((3 + 1) / 2)
    assert result.turn_s == pytest.approx((7 + 1) / 2)
    assert result.turns_per_min == pytest.approx(2 / (101 / 60))
    assert result.flops_saved_pct == pytest.approx(50 * whole(20416) / whole(20480))


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags, page",
    [
        ((FLAG, "--max-running-requests=3"), 64),
        (
            (
                FLAG,
                '--mla-eviction-config={"admission":true}',
                "--max-running-requests=3",
            ),
            64,
        ),
        (("--enable-mixed-chunk", "--chunked-prefill-size=2048"), 1),
    ],
)
def test_skipped_passes_change_nothing(flags, page):
    scenarios = [
        scenario(
            agents(),
            *flags,
            page_size=page,
            load=Load(clients=5),
            fast_forward=fast_forward,
        )
        for fast_forward in (True, False)
    ]
    (quick, counts), (full, full_counts) = inspect(scenarios, timeline_and_counts)
    assert counts == full_counts
    assert quick.prefill_flops.tolist() == full.prefill_flops.tolist()
    assert quick.first_token_s == pytest.approx(full.first_token_s)
    assert quick.ended_s == pytest.approx(full.ended_s)


@pytest.mark.slow
def test_a_retracted_request_pays_for_its_prefill_again():
    requests = [request(0, 100 * i, 2, 4000) for i in range(6)]
    flags = ("--schedule-conservativeness=0.1",)
    roomy, tight = simulate(
        [scenario(requests, *flags, pool_tokens=n) for n in (65536, 16384)]
    )
    assert roomy.flops_saved_pct == 0 > tight.flops_saved_pct
    assert tight.requests == 6 and tight.turn_s > roomy.turn_s


@pytest.mark.slow
def test_a_host_tier_saves_prefill_and_its_loads_take_time():
    requests = [request(100 * i, 100 * (i % 4), 16) for i in range(12)]
    host = ("--enable-hierarchical-cache", "--hicache-size=3")
    hardware = msgspec.structs.replace(SECOND_A_PASS.hardware, host_gb_s=0.1)
    more = {"pool_tokens": 20480, "node": NodeType(hardware, 8192)}
    alone, backed = simulate(
        [scenario(requests, **more), scenario(requests, *host, **more)]
    )
    assert (alone.host_tokens, alone.flops_saved_pct) == (0, 0)
    assert backed.host_tokens == pytest.approx(3e9 / 70_272, abs=64)
    assert backed.flops_saved_pct > 60
    assert backed.first_token_max_s == pytest.approx(1 + 8128 * 70_272 / 1e8)


@pytest.mark.slow
def test_time_passes_while_requests_wait_and_nothing_runs():
    def hold_until(seconds):
        def change(server):
            scheduler = server.scheduler
            scheduler._should_defer_prefill = lambda _: server.clock.now_s < seconds

        return change

    scenarios = [scenario([request(0, 0, 1), request(20, 5, 1)], node=SECOND_A_PASS)]
    ((timeline, _),) = inspect(scenarios, timeline_and_counts, hold_until(30))
    assert timeline.sent_s.tolist() == [0, 20]
    assert timeline.first_token_s == pytest.approx([31, 31], rel=0.02)
    with pytest.raises(ValueError, match="2 requests waiting"):
        inspect(scenarios, timeline_and_counts, hold_until(np.inf))


@pytest.mark.slow
def test_aborted_requests_are_counted_apart(monkeypatch):
    burst = [request(0, 100 * i, 1, 9) for i in range(5)]
    (full,) = simulate([scenario(burst, "--max-queued-requests=2")])
    assert (full.requests, full.aborted) == (2, 3)
    # SGLang reads the simulated clock: each request takes nine seconds.
    monkeypatch.setenv("SGLANG_REQ_WAITING_TIMEOUT", "20")
    (late,) = simulate(
        [scenario(burst, "--max-running-requests=1", node=SECOND_A_PASS)]
    )
    assert (late.requests, late.aborted) == (3, 2)


@pytest.mark.slow
def test_the_cache_is_priced_by_the_real_model_and_sockets_are_loopback():
    def look(server):
        sockets = psutil.Process().net_connections("inet")
        return server.scheduler.tree_cache.cost, {s.laddr.ip for s in sockets}

    model = str(model_folder(DEEPSEEK_V32))
    ours = scenario([request(0, 0, 1)], FLAG, "--enable-metrics", model=model)
    ((cost, addresses),) = inspect([ours], look)
    assert cost == model_costs(model, "bf16").prefill
    assert addresses <= {"127.0.0.1", "::1"}
