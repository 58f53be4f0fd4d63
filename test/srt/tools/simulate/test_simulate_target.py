"""Which runs hold a latency target, and the search for the highest load that does."""

import math

import pytest
from support.simulations import SECOND_A_PASS, inspect, request, scenario

from sglang_mla_eviction.tools.reports.simulate_report import describe, describe_nodes
from sglang_mla_eviction.tools.simulate.clients import Clients, Load
from sglang_mla_eviction.tools.simulate.figures import unserved_clients
from sglang_mla_eviction.tools.simulate.hardware import Speculation
from sglang_mla_eviction.tools.simulate.load_search import FROM_ESTIMATE, LoadSearch
from sglang_mla_eviction.tools.simulate.run import MaxLoad, find_max_loads
from sglang_mla_eviction.tools.simulate.run import run as simulate
from sglang_mla_eviction.tools.simulate.target import Target
from sglang_mla_eviction.tools.simulate.timeline import Timeline

TARGET = Target(5, 90)
QUICK = [(at_s, at_s + 1) for at_s in range(0, 1000, 10)]


def timeline_of(*clients, answer=1):
    """Of 1,000 s. A client has, for each turn, when it was sent and answered."""
    turns = [(client, *turn) for client, own in enumerate(clients) for turn in own]
    timeline = Timeline([request(0, 0, 1, answer)] * len(turns))
    timeline.client[:], timeline.sent_s[:], timeline.ended_s[:] = zip(
        *turns, strict=True
    )
    timeline.first_token_s[:], timeline.now_s = timeline.ended_s, 1000
    return timeline


@pytest.mark.parametrize(
    "slow",
    [
        pytest.param([(0, 6), (500, 506), (990, 991)], id="few turns, and late"),
        pytest.param([(0, 300), *QUICK[31:]], id="one long wait among quick ones"),
        pytest.param([*QUICK[:70], (700, math.nan)], id="a wait that has not ended"),
    ],
)
def test_busy_clients_do_not_outvote_those_that_wait(slow):
    timeline = timeline_of(*[QUICK] * 8, slow, slow)
    assert not TARGET.is_out_of_reach(timeline, len(timeline.sent_s))
    assert not TARGET.is_met(timeline)
    assert TARGET.is_met(timeline_of(*[QUICK] * 9, slow))


def test_waits_side_by_side_take_a_clients_time_once():
    assert TARGET.is_met(timeline_of([(0, 60)] * 3 + QUICK))


@pytest.mark.parametrize("target", [TARGET, Target(None, 50, 100), Target(2000, 90)])
def test_no_target_holds_while_a_client_is_never_served(target):
    starved = timeline_of(*[QUICK] * 20, [(0, math.nan)])
    assert unserved_clients(starved) == 1 and not target.is_met(starved)
    just_come = timeline_of(*[QUICK] * 20, [(999, math.nan)])
    assert unserved_clients(just_come) == 0 and target.is_met(just_come)


def test_tokens_of_the_warm_up_and_aborts_do_not_serve_a_client():
    timeline = timeline_of([(0, 1), (2, math.nan)], [(900, 910)], QUICK)
    timeline.start_s = 100
    timeline.first_token_s[2], timeline.aborted[2] = math.nan, True
    assert unserved_clients(timeline) == 2


def test_an_answer_that_cannot_end_in_time_misses_the_target():
    timeline = timeline_of([(0, 1)], answer=11)
    timeline.ended_s[0] = math.nan
    assert not Target(None, 90, 99_000).is_met(timeline)
    assert Target(None, 90, 101_000).is_met(timeline)


@pytest.mark.parametrize("count, owners", [(2, [0, 1, 0, 1]), (None, [0, 1, 2, 3])])
def test_a_client_owns_its_sessions_in_a_closed_loop_and_is_one_otherwise(
    count, owners
):
    requests = [request(0, 0, 1, 1, session) for session in (0, 1, 2, 3, None)]
    clients = Clients(requests, Load(clients=count))
    while not clients.is_over(now_s := clients.next_s):
        for sent in list(clients.act(now_s)):
            clients.end(sent.turn, now_s + 1, aborted=False)
    assert clients.timeline.client.tolist() == [*owners, -1]


@pytest.mark.parametrize(
    "limit, whole, holds",
    [
        (0.37, False, 0.37),
        (23, True, 23),
        (3, True, 3),
        (0, True, None),
        (99, True, 40),
    ],
)
def test_a_search_ends_just_under_the_limit(limit, whole, holds):
    search = LoadSearch(8, 1 if whole else 0.01, 40, whole)
    while search.next:
        search.record(search.next if search.next <= limit else None)
    if whole:
        assert search.highest_met == holds and (search.lowest_missed is None) == (
            limit > 40
        )
    else:
        assert holds / 1.03 <= search.highest_met <= holds


@pytest.mark.parametrize("start", [2, 13, 64, 200])
def test_a_load_past_the_cliff_is_no_capacity_though_it_holds_the_target(start):
    search = LoadSearch(start, 1, 4096, is_integer=True)
    while load := search.next:
        search.record(load if load <= 12 else 2 if load <= 100 else None)
    assert (search.highest_met, search.lowest_missed) == (12, 13)


@pytest.mark.parametrize("start, limit", [(1, 4), (30, 41), (30, 19), (200, 190)])
def test_a_search_from_an_estimate_takes_few_runs(start, limit):
    search, runs = LoadSearch(start, 1, 4096, True, FROM_ESTIMATE), 0
    while load := search.next:
        search.record(load if load <= limit else None)
        runs += 1
    assert limit / 1.1 <= search.highest_met <= limit and runs <= 7


def test_a_timed_run_stops_only_once_it_has_clearly_missed():
    def has_missed(clients, duration_s):
        load = Load(clients=len(clients), duration_s=duration_s)
        return TARGET.is_clearly_missed(timeline_of(*clients), load)

    # A wait of 995 s is over a tenth of the shorter run, whatever follows it.
    stuck = [QUICK] * 8 + [[(0, math.nan)]] * 2
    assert has_missed(stuck, 9000) and not has_missed(stuck, 11_000)
    assert not has_missed([QUICK, *stuck[:9]], 9000)
    # Every request misses, which is twice the allowance after a fifth of the run.
    late = [[(at_s, at_s + 5.1) for at_s, _ in QUICK]] * 10
    assert has_missed(late, 4900) and not has_missed(late, 5100)


def test_nodes_are_whole_servers_and_whole_nodes():
    found = MaxLoad(
        trace="t",
        pool_tokens=1,
        load="clients",
        lru=None,
        ours=30,
        never_missed=["ours"],
        ratio=None,
        gpus=16,
    )
    assert found.nodes_for(61) == {"lru": None, "ours": 6}
    text = describe_nodes(61, 8, [found])
    assert "none holds | at most 6 |" in text and "keeps each on one node" in text


def test_a_lighter_load_that_misses_leaves_the_limit_as_it_was():
    search = LoadSearch(8, 1, 40, is_integer=True)
    while search.next:
        search.record(1 if search.next == 8 else None)
    assert (search.highest_met, search.lowest_missed) == (8, 9)


@pytest.mark.slow
def test_a_scheduler_that_starves_all_but_one_client_has_a_capacity_of_one():
    """`lpm` always prefers the client that it has just served."""
    requests = [request(0, 100 * n, 1, 2, n, 0) for n in range(4) for _ in range(400)]
    flags = "--schedule-policy=lpm", "--max-running-requests=1"
    load = Load(clients=2, duration_s=60)
    starving = scenario(requests, *flags, load=load, node=SECOND_A_PASS)
    (result,) = simulate([starving])
    assert result.requests > 20 and result.unserved_clients == 1
    text = describe(SECOND_A_PASS.hardware, Speculation(), [result])
    assert text.split("Clients never served")[1].splitlines()[2].endswith(" 1 |")
    (found,), runs = find_max_loads([[starving, starving]], TARGET)
    assert found.lru == 1 and {run.clients for run in runs} == {1}


@pytest.mark.slow
def test_a_target_may_be_on_either_time():
    scenarios = [scenario([request(0, 0, 1, 3)], node=SECOND_A_PASS)]
    (timeline,) = inspect(scenarios, lambda server: server.clients.timeline)
    times = (2, None), (2, 900), (None, 1100), (0.5, 1100)
    held = [Target(first_s, 100, gap_ms).is_met(timeline) for first_s, gap_ms in times]
    assert held == [True, False, True, False]
