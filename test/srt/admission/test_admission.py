"""Admission in SGLang's real Scheduler, in simulated time."""

import numpy as np
import pytest
import sweep
from msgspec.structs import replace
from support.harness import FLAG, new_driver
from support.inputs import model_folder
from support.overload import (
    CONTEXT_BLOCKS,
    HOST,
    OFF,
    ON,
    POOL_TOKENS,
    agents,
    bounded,
    on_arrival,
    served,
)
from support.simulations import BLOCK, inspect, request, scenario

from sglang.srt.managers.schedule_policies.policy import SchedulePolicy
from sglang_mla_eviction.admission.controller import AdmissionController
from sglang_mla_eviction.config import config_of
from sglang_mla_eviction.conflicts import (
    ADMISSION_CONFLICTS,
    check_conflicts,
    why_conflicting,
)
from sglang_mla_eviction.tools.replay.driver import publish_server_args
from sglang_mla_eviction.tools.simulate import run as simulate
from sglang_mla_eviction.tools.simulate.clients import Load


@pytest.mark.parametrize(
    "flags, cause",
    [
        (("--disaggregation-mode=prefill", "--enable-pd-role-switch"), "role-switch"),
        (("--enable-unified-cache-external-linker",), "external-linker"),
    ],
)
def test_what_it_cannot_work_with_is_refused_only_if_it_is_asked_for(flags, cause):
    args = publish_server_args(model_folder(), FLAG, *flags)
    check_conflicts(args, config_of(args))
    assert cause in why_conflicting(ADMISSION_CONFLICTS, args)
    with pytest.raises(ValueError, match=f'"admission".*{cause}'):
        new_driver(64, flags=(*ON, *flags))


@pytest.mark.slow
def test_agents_that_overflow_the_pool_stop_thrashing():
    stock, off, ours = served(agents(), (), OFF, (FLAG,))
    assert not off.is_on and ours.is_on and ours.holds
    assert ours.prefill_flops.sum() < 0.5 * stock.prefill_flops.sum()
    assert ours.turn_s < 0.6 * stock.turn_s


@pytest.mark.slow
def test_the_default_bound_keeps_the_gain_when_turns_are_mostly_decode():
    requests = [
        request(0, 1000 * n, CONTEXT_BLOCKS + turn, 600 + 9 * n, n, 0.1)
        for n in range(12)
        for turn in range(10)
    ]
    stock, ours, unbounded = (
        np.nanmax(run.ended_s) for run in served(requests, (), (FLAG,), bounded(0))
    )
    assert stock - ours > 0.75 * (stock - unbounded) > 0.1 * stock


@pytest.mark.slow
def test_a_small_tenant_waits_no_longer_than_under_stock():
    chats = [request(20 + 12 * n, 50_000 + 1000 * n, CONTEXT_BLOCKS) for n in range(6)]
    chats = [replace(chat, namespace=1) for chat in chats]
    stock, ours = served([*agents(turns=30), *chats], (), (FLAG,))
    assert ours.waits_s[-6:].max() <= stock.waits_s[-6:].max() < ours.waits_s.max()
    assert ours.turn_s < 0.6 * stock.turn_s


@pytest.mark.slow
def test_a_salt_for_each_session_keeps_the_gain():
    salted = [replace(each, namespace=1 + each.session) for each in agents()]
    stock, ours = served(salted, (), (FLAG,))
    assert ours.holds and ours.turn_s < 0.6 * stock.turn_s


@pytest.mark.slow
def test_small_chunks_do_not_use_up_the_waits():
    small_chunks = *bounded(0), "--chunked-prefill-size", "512"
    usual, small = served(agents(turns=4), bounded(0), small_chunks)
    assert small.prefill_flops.sum() < 1.2 * usual.prefill_flops.sum()


def switch_on_later(server):
    server.run(lambda: server.clock.now_s > 20)
    server.scheduler.mla_eviction.features["admission"].switch(True)


def let_all_in_at_first(server):
    """Each turn is then warm as it arrives, and loses its context in the queue."""
    decide = AdmissionController._is_ready
    AdmissionController._is_ready = lambda *args: (
        server.clock.now_s < 20 or decide(*args)
    )
    server.scheduler.mla_eviction.features["admission"].switch(True)


@pytest.mark.slow
@pytest.mark.parametrize("change", [switch_on_later, let_all_in_at_first])
def test_a_pool_that_is_thrashing_recovers(change):
    no_pauses = [
        request(0, 1000 * n, CONTEXT_BLOCKS, 2, n, 0.0)
        for n in range(9)
        for _ in range(12)
    ]
    (off,) = served(no_pauses, OFF, load=Load(clients=9))
    (on,) = served(no_pauses, OFF, load=Load(clients=9), change=change)
    assert on.is_on and not np.isnan(on.ended_s).any()
    assert on.prefill_flops.sum() < 0.6 * off.prefill_flops.sum()


@pytest.mark.slow
def test_with_room_on_the_device_or_the_host_nothing_is_held():
    (device,) = served(agents(turns=4), ON, pool_tokens=4 * POOL_TOKENS)
    (host,) = served(agents(turns=4), (*ON, *HOST))
    assert device.is_on and host.is_on
    assert device.holds == host.holds == 0


@pytest.mark.matrix
@pytest.mark.parametrize("policy", [policy.value for policy in SchedulePolicy])
def test_it_works_under_each_schedule_policy(policy):
    (stock,), (ours,) = (
        served(agents(), flags) for flags in ((), (*ON, "--schedule-policy", policy))
    )
    assert ours.is_on and ours.holds and not ours.aborted.any()
    assert ours.prefill_flops.sum() < 0.5 * stock.prefill_flops.sum()


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["fcfs", "lpm", "shortest-prefill-first"])
def test_held_requests_are_served_in_turn_while_warm_ones_overload_the_server(policy):
    # Each of these comes before the last has been prefilled, so some always wait.
    warm = [request(0.03 * i, 1000 * (i % 2), CONTEXT_BLOCKS, 120) for i in range(150)]
    cold = [request(1.5, 1000 * n, CONTEXT_BLOCKS) for n in range(2, 6)]
    whole_pool = request(1.5, 9000, POOL_TOKENS // 2 // BLOCK - 1)
    flags = (*ON, "--max-running-requests", "2", "--schedule-policy", policy)
    (ours,) = served(
        [*warm, *cold, whole_pool], flags, pool_tokens=POOL_TOKENS // 2, load=Load()
    )
    assert ours.is_on and not ours.aborted.any()
    first_s = ours.first_token_s[len(warm) :]
    assert len(first_s) == 5 and (np.diff(first_s) > 0).all()
    assert first_s[-1] < np.sort(ours.first_token_s)[-20]


@pytest.mark.slow
def test_a_long_prefill_keeps_its_chunk_if_nobody_can_cut_in():
    chunk_tokens, filled = 8192, []

    def watch(server):
        scheduler = server.scheduler
        forward = scheduler.model_worker.forward_batch_generation

        def watching(batch, **more):
            if batch.forward_mode.is_extend() and scheduler.chunked_req:
                filled.append(batch.extend_num_tokens / chunk_tokens)
            return forward(batch, **more)

        scheduler.model_worker.forward_batch_generation = watching

    short = [request(0, 90_000 + 2 * n, 1, 20, 100 + n % 12, 0.1) for n in range(240)]
    requests, flags = [*agents(turns=3), *short], (*ON, "--max-running-requests", "3")
    run = scenario(requests, *flags, pool_tokens=POOL_TOKENS, load=Load(clients=24))
    (filled,) = inspect([run], lambda server: filled, watch)
    assert len(filled) > 20 and np.mean(filled) > 0.98


@pytest.mark.slow
def test_a_higher_priority_is_not_held_for_lower_ones():
    late = [request(8, 50_000 + 1000 * n, CONTEXT_BLOCKS) for n in range(2)]
    requests = [*agents(), *late]

    def give_priority(index, sent):
        sent.priority = 0 if index == len(requests) - 1 else None

    flags = (*ON, "--enable-priority-scheduling")
    (ours,) = served(requests, flags, change=on_arrival(give_priority))
    without, with_priority = ours.first_token_s[-2:] - 8
    assert ours.is_on and with_priority < without / 3


@pytest.mark.slow
def test_held_requests_time_out_and_the_rest_go_on(monkeypatch):
    monkeypatch.setenv("SGLANG_REQ_WAITING_TIMEOUT", "8")
    (ours,) = served(agents(), ON)
    assert ours.is_on and 0 < ours.aborted.mean() < 0.5
    assert not np.isnan(ours.ended_s).any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", ["arrived", "time_passed", "_verdict", "admitted", "_reserve"]
)
@pytest.mark.falls_back("admission")
def test_a_bug_falls_back_to_stock_admission(method, capfd):
    def break_later(server):
        works = getattr(AdmissionController, method)

        def breaks(*args, **more):
            if server.clock.now_s > 5:
                raise KeyError("injected")
            return works(*args, **more)

        setattr(AdmissionController, method, breaks)

    (ours,) = served(agents(8, 3), ON, change=break_later)
    assert not ours.is_on and not ours.aborted.any()
    assert not np.isnan(ours.ended_s).any()
    assert capfd.readouterr().err.count("admission hit a bug") == 1


@pytest.mark.slow
@pytest.mark.falls_back("admission")
def test_simulate_refuses_a_run_in_which_admission_fell_back(monkeypatch):
    monkeypatch.setattr(AdmissionController, "admitted", None)
    with pytest.raises(RuntimeError, match="Admission hit a bug"):
        simulate.run([scenario(agents(2, 2), *ON, load=Load(clients=2))])


@pytest.mark.slow
def test_equal_priorities_get_admission():
    flags = ("--enable-priority-scheduling", "--default-priority-value", "3")

    def give_priority(_, sent):
        sent.priority = 3

    stock, ours = served(
        agents(), flags, (*ON, *flags), change=on_arrival(give_priority)
    )
    assert ours.holds and ours.prefill_flops.sum() < 0.5 * stock.prefill_flops.sum()


@pytest.mark.matrix
def test_a_tighter_bound_costs_throughput_and_an_impossible_one_is_as_stock():
    # By the last turns, the held contexts take 25 s to prefill with no pause at all.
    runs = served(agents(turns=24), (), *map(bounded, (1, 30, 40, 0)))
    stock, impossible, tight, loose, free = runs
    assert tight.waits_s.max() < 30 < loose.waits_s.max() < 40 < free.waits_s.max()
    assert free.turn_s < loose.turn_s < tight.turn_s < stock.turn_s
    assert impossible.turn_s < 1.02 * stock.turn_s
    assert impossible.waits_s.max() < 1.1 * stock.waits_s.max()


@pytest.mark.slow
@pytest.mark.parametrize("whose", ["server", "clients"])
def test_timeouts_break_fewer_conversations_than_under_stock(whose, monkeypatch):
    load = Load(clients=24, tries=2, timeout_s=15 if whose == "clients" else np.inf)
    if whose == "server":
        monkeypatch.setenv("SGLANG_REQ_WAITING_TIMEOUT", "15")
    stock, ours = served(agents(30), (), ON, load=load)
    assert ours.is_on and 2 * sum(ours.failed_sessions) < sum(stock.failed_sessions)


@pytest.mark.matrix
def test_a_slice_of_the_random_sweep():
    ratios = [
        each.ratio("turns_per_min") for each in sweep.against_stock(range(4), 150)
    ]
    assert min(ratios) > 0.95 and max(ratios) > 1.2


def test_the_default_bound_grows_out_of_a_thrash_in_which_no_warm_turn_gets_through():
    """All agents start at once, so the first bound is no more than their prefills."""
    requests = [
        request(0, 1000 * session, 32, 20, session, 0.2)
        for session in range(24)
        for _ in range(12)
    ]
    flags, load = ("--enable-hierarchical-cache",), Load(clients=24)
    stock, ours = simulate.run(
        [scenario(requests, *flags, *own, load=load) for own in ((), (FLAG,))]
    )
    assert ours.turns_per_min > 3 * stock.turns_per_min
