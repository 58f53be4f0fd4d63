"""Admission in SGLang's real Scheduler, in simulated time."""

import os
import sys

import numpy as np
import pytest
from harness import FLAG, new_driver
from simulations import BLOCK, cell, inspect, request

import sglang_mla_eviction
from sglang.srt.managers.schedule_policies.policy import SchedulePolicy
from sglang_mla_eviction.admission.planner import AdmissionPlanner
from sglang_mla_eviction.config import CONFIG_FLAG
from sglang_mla_eviction.policy.admission.gate import Gate, Verdict
from sglang_mla_eviction.sim.serving.clients import Load
from sglang_mla_eviction.tools.cells import run_cells
from sglang_mla_eviction.tools.simulate import start

ON = (FLAG, CONFIG_FLAG, '{"admission": true}')
HOST = ("--enable-hierarchical-cache", "--hicache-ratio", "4")
POOL_TOKENS, CONTEXT_BLOCKS = 131_072, 40


def agents(sessions=12, turns=8):
    """About five of their contexts fit the pool."""
    return [
        request(0, 1000 * n, CONTEXT_BLOCKS + turn, 40 + 9 * n, n, 0.1)
        for n in range(sessions)
        for turn in range(turns)
    ]


def served(requests, *flag_sets, change=lambda server: None, **options):
    """Each run's timeline, with its number of holds and whether admission lasted."""
    verdicts = []

    def count_holds(server):
        decide = Gate.verdict
        Gate.verdict = lambda *args: verdicts.append(decide(*args)) or verdicts[-1]
        change(server)

    def look(server):
        timeline, planner = server.clients.timeline, server.scheduler.schedule_planner
        timeline.holds = verdicts.count(Verdict.HOLD)
        timeline.is_on = isinstance(planner, AdmissionPlanner)
        timeline.turn_s = (timeline.ended_s - timeline.sent_s).mean()
        return timeline

    options = {"pool_tokens": POOL_TOKENS, "load": Load(clients=12)} | options
    cells = [cell(requests, *flags, **options) for flags in flag_sets]
    return inspect(cells, look, count_holds)


def on_arrival(change):
    """Changes each request on its way to the Scheduler."""

    def install(server):
        build = server._request
        server._request = lambda index: change(index, sent := build(index)) or sent

    return install


@pytest.mark.parametrize(
    "flags, cause",
    [
        (("--pp-size", 2), "--pp-size"),
        (("--disaggregation-mode", "prefill"), "--disaggregation-mode"),
        ((*HOST, "--hicache-storage-backend", "file"), "--hicache-storage-backend"),
    ],
)
def test_what_it_cannot_work_with_is_refused(flags, cause):
    with pytest.raises(ValueError, match=f'"admission".*{cause}'):
        new_driver(64, flags=(*ON, *flags))


@pytest.mark.slow
def test_agents_that_overflow_the_pool_stop_thrashing():
    stock, flag, ours = served(agents(), (), (FLAG,), ON)
    assert not flag.is_on and ours.is_on and ours.holds
    assert ours.prefill_flops.sum() < 0.5 * stock.prefill_flops.sum()
    assert ours.turn_s < 0.6 * stock.turn_s


@pytest.mark.slow
def test_small_chunks_do_not_use_up_the_waits():
    usual, small = served(agents(turns=4), ON, (*ON, "--chunked-prefill-size", "512"))
    assert small.prefill_flops.sum() < 1.2 * usual.prefill_flops.sum()


def switch_on_later(server):
    server.run(lambda: server.clock.now_s > 20)
    server.scheduler.mla_admission.switch(True)


def let_all_in_at_first(server):
    """Each turn is then warm as it arrives, and loses its context in the queue."""
    decide = Gate.goes_at_once
    Gate.goes_at_once = lambda *args: server.clock.now_s < 20 or decide(*args)
    server.scheduler.mla_admission.switch(True)


@pytest.mark.slow
@pytest.mark.parametrize("change", [switch_on_later, let_all_in_at_first])
def test_a_pool_that_is_thrashing_recovers(change):
    no_pauses = [
        request(0, 1000 * n, CONTEXT_BLOCKS, 2, n, 0.0)
        for n in range(9)
        for _ in range(12)
    ]
    (off,) = served(no_pauses, (FLAG,), load=Load(clients=9))
    (on,) = served(no_pauses, (FLAG,), load=Load(clients=9), change=change)
    assert on.is_on and on.prefill_flops.sum() < 0.6 * off.prefill_flops.sum()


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
    warm = [request(0.01 * i, 1000 * (i % 2), CONTEXT_BLOCKS, 20) for i in range(400)]
    cold = [request(1.5, 1000 * n, CONTEXT_BLOCKS) for n in range(2, 6)]
    whole_pool = request(1.5, 9000, POOL_TOKENS // 2 // BLOCK - 1)
    flags = (*ON, "--max-running-requests", "2", "--schedule-policy", policy)
    (ours,) = served(
        [*warm, *cold, whole_pool], flags, pool_tokens=POOL_TOKENS // 2, load=Load()
    )
    assert ours.is_on and not ours.aborted.any()
    first_s = ours.first_token_s[len(warm) :]
    assert len(first_s) == 5 and (np.diff(first_s) > 0).all()
    assert first_s[-1] < np.sort(ours.first_token_s)[-50]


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
    run = cell(requests, *flags, pool_tokens=POOL_TOKENS, load=Load(clients=24))
    (filled,) = inspect([run], lambda server: filled, watch)
    assert len(filled) > 20 and np.mean(filled) > 0.98


@pytest.mark.slow
def test_an_explicit_priority_is_never_held():
    late = [request(8, 50_000 + 1000 * n, CONTEXT_BLOCKS) for n in range(2)]
    requests = [*agents(), *late]

    def give_priority(index, sent):
        sent.priority = 0 if index == len(requests) - 1 else None

    flags = (*ON, "--enable-priority-scheduling")
    (ours,) = served(requests, flags, change=on_arrival(give_priority))
    without, with_priority = ours.first_token_s[-2:] - 8
    assert ours.is_on and with_priority < without / 3


@pytest.mark.slow
def test_held_requests_time_out_and_the_rest_go_on():
    def time_out(server):
        os.environ["SGLANG_REQ_WAITING_TIMEOUT"] = "8"

    (ours,) = served(agents(), ON, change=time_out)
    assert ours.is_on and 0 < ours.aborted.mean() < 0.5
    assert not np.isnan(ours.ended_s).any()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["goes_at_once", "verdict", "leave", "_flops"])
def test_a_bug_falls_back_to_stock_admission(method, capfd):
    def break_later(server):
        works = getattr(Gate, method)

        def breaks(*args, **more):
            if server.clock.now_s > 5:
                raise KeyError("injected")
            return works(*args, **more)

        setattr(Gate, method, breaks)

    (ours,) = served(agents(8, 3), ON, change=break_later)
    assert not ours.is_on and not ours.aborted.any()
    assert not np.isnan(ours.ended_s).any()
    assert capfd.readouterr().err.count("admission hit a bug") == 1


@pytest.mark.slow
def test_a_pass_takes_as_many_of_our_steps_with_any_line():
    ours = os.path.dirname(sglang_mla_eviction.__file__)
    folders = f"{ours}/admission", f"{ours}/policy"

    def steps_in_a_pass(server):
        """Once all have arrived, and the first ones decode."""
        scheduler, steps = server.scheduler, []

        def count(frame, *_):
            if frame.f_code.co_filename.startswith(folders):
                steps.append(1)
            return count

        server.run(lambda: len(scheduler.running_batch.reqs) > 3)
        for trace in (None, count):
            scheduler.running_batch.batch_is_full = False
            sys.settrace(trace)
            planner = scheduler.schedule_planner
            planner.calc_priority(scheduler.waiting_queue, scheduler.running_batch.reqs)
            next(planner.admission_candidates(scheduler.waiting_queue), None)
            sys.settrace(None)
        return len(planner.gate.line), len(steps)

    def waiting(count):
        requests = [request(0, 2 * n, 2, 500) for n in range(count)]
        return cell(requests, *ON, "--chunked-prefill-size", "1024")

    few, many = run_cells(
        lambda each, _: steps_in_a_pass(start(each)), [waiting(110), waiting(10_010)]
    )
    assert few[0] >= 100 and many[0] >= 10_000
    assert few[1] == many[1] > 0
