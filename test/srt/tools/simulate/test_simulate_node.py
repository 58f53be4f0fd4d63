"""The simulator's clients, and its ranks."""

import signal

import msgspec
import numpy as np
import pytest
import sweep
from benchlib.workloads import closed_loop
from support.harness import FLAG
from support.simulations import MODEL, SECOND_A_PASS, agents, inspect, request, scenario

from sglang_mla_eviction.tools.simulate.clients import Cancel, Clients, Load
from sglang_mla_eviction.tools.simulate.fitting import Timed, fit
from sglang_mla_eviction.tools.simulate.hardware import (
    NODES,
    Speculation,
    Work,
    step_seconds,
)
from sglang_mla_eviction.tools.simulate.run import run as simulate
from sglang_mla_eviction.tools.sizing.sizes import model_costs

ONE_AT_A_TIME = "--max-running-requests=1"


def timelines(*scenarios):
    return inspect(scenarios, lambda server: server.clients.timeline)


def test_sub_agents_run_beside_each_other_and_their_parent_waits():
    def turn(session, delay_s, parent=None):
        return msgspec.structs.replace(
            request(0, 0, 1, 1, session, delay_s), parent=parent
        )

    requests = [turn(0, None), turn(1, 0, 0), turn(2, 0, 0), turn(2, 5, 0), turn(0, 2)]
    clients = Clients(requests, Load(clients=1))
    while not clients.is_over(now_s := clients.next_s):
        for sent in list(clients.act(now_s)):
            clients.end(sent.turn, now_s + 1, aborted=False)
    assert clients.timeline.sent_s.tolist() == [0, 1, 1, 7, 10]


def test_a_client_times_out_tries_again_and_then_gives_its_session_up():
    requests = [request(0, 0, 1, 1, session, 0) for session in (0, 0, 1)]
    clients, acts = Clients(requests, Load(clients=1, timeout_s=10, tries=2)), []
    while not clients.is_over(now_s := clients.next_s):
        acts += [
            (now_s, isinstance(act, Cancel), act.turn) for act in clients.act(now_s)
        ]
    assert acts[:5] == [(0, 0, 0), (10, 1, 0), (12, 0, 0), (22, 1, 0), (22, 0, 2)]
    assert clients.timeline.failed_sessions == [False, False]


@pytest.mark.slow
def test_a_retry_is_an_abort_and_then_the_same_prompt_under_a_new_id():
    def listen(server):
        server.heard, receive = [], server.rank.recv_requests

        def recv_requests(*args, **kwargs):
            server.heard += (messages := receive(*args, **kwargs))
            return messages

        server.rank.recv_requests = recv_requests

    def look(server):
        return [(m.rid, getattr(m, "input_ids", None)) for m in server.heard[1:]]

    # The last of its blocks is its own.
    waits = msgspec.structs.replace(request(1, 100, 1), input_length=700)
    options = {"load": Load(idle_timeout_s=20, tries=2), "node": SECOND_A_PASS}
    queue = scenario([request(0, 0, 1, 30), waits], ONE_AT_A_TIME, **options)
    ((first, abort, second),) = inspect([queue], look, listen)
    assert abort == (first[0], None) and not second[0].startswith(first[0])
    assert second[1] == first[1] and len(first[1]) == 700


@pytest.mark.slow
def test_keep_alives_defeat_an_idle_timeout_and_not_a_deadline():
    def queue(**timeouts):
        requests = [request(0, 0, 1, 30), request(1, 100, 1)]
        load = Load(**timeouts)
        return scenario(requests, ONE_AT_A_TIME, load=load, node=SECOND_A_PASS)

    idle = queue(idle_timeout_s=20)
    ends = [
        (idle, 21),
        (idle.with_plugin(), 31),
        (idle.with_plugin('{"policy": "lru"}'), 21),
        (queue(idle_timeout_s=5).with_plugin(), 6),
        (queue(idle_timeout_s=20, timeout_s=25).with_plugin(), 26),
    ]
    found = timelines(*(each for each, _ in ends))
    assert [t.ended_s[1] for t in found] == pytest.approx([s for _, s in ends], abs=1.1)
    assert [t.aborted[1] for t in found] == [True, False, True, True, True]


def test_the_fit_finds_the_figures_that_made_the_times():
    costs, true = model_costs(MODEL, "bf16"), NODES["h200"].hardware
    works = [
        Work([(start, start + new)]) for start in (0, 50_000) for new in (512, 8192)
    ]
    works += [
        Work((), [tokens] * batch) for tokens in (99, 50_000) for batch in (1, 16)
    ]
    times = [step_seconds(true, costs, Speculation(), 1, [work]) for work in works]
    samples = [Timed([w], seconds) for w, seconds in zip(works, times, strict=True)]
    found, errors = fit(costs, samples, true.host_gb_s)
    assert msgspec.structs.astuple(found)[:6] == msgspec.structs.astuple(true)[:6]
    assert abs(errors).max() < 1e-6


@pytest.mark.slow
def test_a_killed_rank_gives_an_error_that_names_the_likely_cause():
    def kill_ranks(server):
        server.rank.recv_requests = lambda *_, **__: signal.raise_signal(signal.SIGKILL)

    two_ranks = scenario([request(0, 0, 1, 1)], attn_dp_size=2)
    with pytest.raises(ChildProcessError, match="If memory ran out, lower --jobs"):
        inspect([two_ranks], lambda _: None, kill_ranks)


@pytest.mark.slow
def test_ranks_in_step_wait_for_each_other_and_ranks_apart_do_not():
    requests = [request(0, 0, 1, 200), request(0.2, 100, 100)]
    alone, apart, together = timelines(
        scenario(requests[:1]),
        scenario(requests, replicas=2),
        scenario(requests, attn_dp_size=2),
    )
    assert apart.rank.tolist() == together.rank.tolist() == [0, 1]
    assert apart.ended_s[0] == pytest.approx(alone.ended_s[0])
    # Each gets half of the chunk, so the prefill has 13 passes.
    assert (
        together.ended_s[0] > together.ended_s[1] > apart.ended_s[1] > apart.ended_s[0]
    )


@pytest.mark.slow
def test_speculation_divides_the_time_between_tokens():
    options = {"node": SECOND_A_PASS, "speculation": Speculation(2.5, 0, 4)}
    (result,) = simulate([scenario([request(0, 0, 1, 11)], **options)])
    assert (result.first_token_s, result.inter_token_ms) == pytest.approx((1, 400))


@pytest.mark.slow
def test_a_timed_run_plays_sessions_again_and_counts_those_that_never_began():
    requests = [request(0, 100 * n, 4, 5, n, 0) for n in range(3)]
    load = Load(clients=1, warm_up_s=10, duration_s=50)
    never_ends = [request(0, 100 * n, 1, 4000, n, 0) for n in range(1, 3)]
    queue = ([request(0, 0, 1, 1), *never_ends], ONE_AT_A_TIME)
    again, stuck = simulate(
        [
            scenario(requests, load=load, node=SECOND_A_PASS),
            scenario(*queue, load=Load(clients=2, duration_s=50), node=SECOND_A_PASS),
        ]
    )
    assert again.requests in (10, 11) and again.hit_pct == 0
    assert again.tokens_per_s_per_gpu == pytest.approx(2053 / 5 / 8, rel=0.11)
    assert (stuck.requests, stuck.first_token_max_s) == (1, 50)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [{"replicas": 4}, {"attn_dp_size": 4}])
def test_placement_hits_as_a_sticky_router_does_and_fills_the_ranks_evenly(shape):
    requests, options = agents(11, 5, 20), {"load": Load(clients=11), **shape}
    stock, sticky, ours = timelines(
        scenario(requests, **options),
        scenario(requests, routing="sticky-random", **options),
        scenario(requests, FLAG, **options),
    )
    assert (
        ours.hit_tokens.sum() == sticky.hit_tokens.sum() > 1.5 * stock.hit_tokens.sum()
    )
    assert sorted(np.bincount(ours.rank)) == [10, 15, 15, 15]


@pytest.mark.slow
def test_load_reports_lag_as_on_a_server():
    """Rank 0 ends its long request at once, and reports that only 15 passes later."""
    decodes = [request(0, 0, 1, 90), request(0, 100, 8, 90), request(0, 200, 12, 2)]
    requests = [*decodes, request(8, 300, 1), request(40, 400, 1)]
    options = {"replicas": 2, "node": SECOND_A_PASS, "routing": "total_tokens"}
    skipping, stepping = timelines(
        scenario(requests, **options), scenario(requests, fast_forward=False, **options)
    )
    assert list(skipping.rank) == list(stepping.rank) == [0, 1, 0, 1, 0]


@pytest.mark.matrix
def test_a_slice_of_the_random_sweep_of_placement():
    methods, mix = ("round_robin", "total_tokens"), closed_loop.rank_mix
    gains = sweep.against_stock(
        range(2), 150, sweep.PLACEMENT_ALONE, None, mix, methods
    )
    ratios = [gain.ratio("turns_per_min") for gain in gains]
    assert min(ratios) > 0.95 and max(ratios) > 1.05
