"""Admission and the live switches on the real server, with closed-loop agents that
overflow its pool."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from benchlib import agents
from benchlib.server import serve
from support import load
from support.harness import FLAG
from support.hints import action, envelope
from support.server_flags import (
    COMMON,
    HICACHE,
    OFF,
    POOL_TOKENS,
    SERIAL,
    TWO_CORES,
    fallbacks,
)

from sglang_mla_eviction.config import CONFIG_FLAG

pytestmark = pytest.mark.slow
ON = (FLAG, CONFIG_FLAG, '{"admission": true, "hints": true}', "--enable-metrics")
HELD = "sglang:mla_admission_held_requests"
OLDEST_WAIT = "sglang:mla_admission_oldest_wait_seconds"
OVERRUN = "sglang:mla_admission_overrun"


def is_on(server):
    return load.is_active(server, "admission")


def switches(server):
    """Both, as /server_info and then as /metrics has them."""
    shown = load.is_active(server), is_on(server)
    gauges = (f"sglang:mla_{part}_active" for part in ("eviction", "admission"))
    assert shown == tuple(load.total(server, gauge) for gauge in gauges)
    return shown


def check_agents(server, stock_run, **fields):
    """Under the default bound."""
    turns = agents.run(server, **load.AGENTS, **fields)
    assert [turn.output for turn in turns] == stock_run.agents_outputs
    # Of 36,000 that could. They are twice too many for the pool, so stock hits few.
    assert sum(turn.cached_tokens for turn in turns) > 18_000
    assert is_on(server) and all(result["ok"] for result in load.audit(server))


def check_switching_on(server, stock_run):
    """From "policy": "lru", which must evict as stock does."""
    assert switches(server) == (False, False) and fallbacks(server) == [0, 0]
    for bad in (2, -1, 0.5, None):
        assert not load.update(server, learned=bad)
    assert not load.update(server, learned=1, admission=2)
    with pytest.raises(requests.HTTPError, match="401"):
        server.post("/set_internal_state", {"server_args": {"mla_eviction_learned": 1}})
    assert switches(server) == (False, False)

    assert load.send(server, prompts=load.PROMPTS[:40])[0] == stock_run.outputs[:40]
    assert load.probe_reports(server)[0][2]["trims"] == 0
    server.generate(prompt := [7] * 500, 1)
    assert load.update(server, learned=1) and switches(server) == (True, False)
    assert load.update(server, admission=1) and switches(server) == (True, True)
    assert server.generate(prompt, 1)["meta_info"]["cached_tokens"] == 496


def check_held_requests(server):
    """With no bound, the probes hold an "until-due" request at any machine's speed."""

    def hold(token):
        held = clients.submit(server.generate, [token] * 900, 2, rid="until-due")
        load.eventually(lambda: load.total(server, HELD))
        return held

    assert load.update(server, max_hold_s=0)
    with ThreadPoolExecutor(2) as clients:
        held = hold(8)
        busy = clients.submit(agents.run, server, 900, agents=8, turns=6, seed=1)
        # New conversations queue behind it.
        load.eventually(lambda: load.total(server, HELD) > 1)
        server.get("/health_generate")
        server.post("/abort_request", {"rid": "until-due"}, headers=load.ADMIN)
        assert held.result()["meta_info"]["finish_reason"]["type"] == "abort"
        whole_pool = server.generate([9] * (POOL_TOKENS - 64), 2)
        assert len(whole_pool["output_ids"]) == 2
        busy.result()

        held = hold(10)
        assert load.update(server, admission=0) and load.total(server, HELD) == 0
        assert len(held.result()["output_ids"]) == 2
    assert load.update(server, admission=1, max_hold_s=None)


def check_the_bound(server):
    def bound():
        (state,) = load.states(server)
        shown = load.total(server, "sglang:mla_admission_max_hold_seconds")
        return state["mla_eviction"]["max_hold_s"], shown

    def a_burst_overruns_it():
        """A fast machine can finish a burst between two scrapes."""
        with ThreadPoolExecutor(1) as background:
            burst = background.submit(agents.run, server, 900, 8, 1, next(seeds))
            load.eventually(lambda: burst.done() or load.total(server, OVERRUN))
            is_overrun = load.total(server, OVERRUN)
        return burst.result() and is_overrun

    seeds = itertools.count(2)
    assert not load.update(server, max_hold_s=-1) and bound() == (None, 270)
    assert load.update(server, max_hold_s=0) and bound() == (0, 0)
    assert load.update(server, max_hold_s=0.5) and bound() == (0.5, 0.5)
    load.eventually(a_burst_overruns_it)
    assert load.total(server, OVERRUN) == 0
    assert load.update(server, max_hold_s=None) and bound() == (None, 270)


def check_a_retry(server):
    """With no bound, only the patience that its first try showed can release it."""
    assert load.update(server, max_hold_s=0)
    with ThreadPoolExecutor(1) as client:
        first = client.submit(server.generate, [6] * 900, 2, rid="until-due-1")
        load.eventually(lambda: load.total(server, OLDEST_WAIT) > 1)
        assert load.total(server, "sglang:mla_admission_queued_prefill_seconds") > 0
        server.post("/abort_request", {"rid": "until-due-1"}, headers=load.ADMIN)
    assert first.result()["meta_info"]["finish_reason"]["type"] == "abort"
    assert len(server.generate([6] * 900, 2, rid="until-due-2")["output_ids"]) == 2
    load.eventually(lambda: load.total(server, OLDEST_WAIT) == 0)
    assert load.update(server, max_hold_s=None)


def check_hints(server):
    def chat(seconds):
        body = {
            "model": "tiny",
            "messages": [{"role": "user", "content": load.CHATS[1]}],
            "max_tokens": 2,
            "custom_params": {"mla_eviction_retain_seconds": seconds},
        }
        server.post("/v1/chat/completions", body)

    for seconds in (0, 30, "soon"):
        server.generate(load.PROMPTS[1], 2, kv_hints=envelope(action(seconds=seconds)))
        chat(seconds)
    counted = load.samples(server, "sglang:mla_hints_total")
    outcomes = {labels["outcome"]: count for labels, count in counted}
    assert outcomes == {"applied": 4, "malformed": 2, "over_share": 0}


@pytest.mark.falls_back("eviction")
def test_switching_on_and_then_all_that_can_happen_to_a_held_request(
    tiny_model, stock_run
):
    env = load.PROBES | {
        "SGLANG_TEST_RETRACT": "1",
        "SGLANG_TEST_RETRACT_INTERVAL": "50",
    }
    with serve(tiny_model, *COMMON, *OFF, env=env) as server:
        check_switching_on(server, stock_run)
        check_agents(server, stock_run)
        assert load.total(server, "sglang:mla_admission_hold_seconds_count") > 0
        check_held_requests(server)
        check_the_bound(server)
        check_a_retry(server)

        with load.flipping(server, "learned", "admission"):
            load.stress(server, stock_run)
        assert "Testing retraction" in server.log and load.audit(server)[0]["ok"]
        assert switches(server) == (True, True) and fallbacks(server) == [0, 0]

        check_hints(server)
        load.inject(server, "break_policy")
        assert load.send(server)[0] == stock_run.outputs
        load.eventually(lambda: fallbacks(server) == [1, 0])
        assert not load.update(server, learned=1)
        assert load.update(server, admission=0) and load.update(server, admission=1)
        check_agents(server, stock_run)
        assert "a bug has stopped" in server.log and switches(server) == (False, True)


@pytest.mark.matrix
def test_ranks_that_skip_receives_release_a_held_request_by_its_bound(
    tiny_model, stock_run
):
    """Only the first rank has a waiting timeout, which must bound both."""

    def keep_decoding():
        while not held.done():
            server.generate([7] * 20, 60)

    flags = "--tp-size", 2, "--scheduler-recv-interval", 30
    env = load.PROBES | TWO_CORES | {"FIRST_RANKS_TIMEOUT": "600"}
    with serve(tiny_model, *COMMON, *ON, *flags, env=env) as server:
        with load.flipping(server, "learned", "admission"):
            assert load.send(server)[0] == stock_run.outputs
        assert load.update(server, max_hold_s=8)
        with ThreadPoolExecutor(1) as client:
            held = client.submit(server.generate, [8] * 1100, 2, rid="until-due")
            keep_decoding()
        assert len(held.result()["output_ids"]) == 2 and is_on(server)
        # The digest covers the victims, each admission's time, and the head's deadline.
        first, second = load.probe_reports(server, 2)
        assert first[1] == second[1] and first[2]["victims"] > 20
        for *_, counts in (first, second):
            assert counts["released_by_bound"] == 1 and not counts["missed_ticks"]
        assert first[2]["ticks"] + second[2]["ticks"] > 30


@pytest.mark.matrix
@pytest.mark.parametrize(
    "flags, ranks",
    [
        ("--tp-size 2", 2),
        ("--pp-size 2", 2),
        (f"{SERIAL} --schedule-policy lpm --enable-mixed-chunk", 1),
        (f"{HICACHE} write_through --hicache-ratio 1.25", 1),
    ],
)
def test_agents_in_other_setups(flags, ranks, tiny_model, stock_run):
    env = load.PROBES | TWO_CORES if ranks > 1 else load.PROBES
    with serve(tiny_model, *COMMON, *ON, *flags.split(), env=env) as server:
        check_agents(server, stock_run)
        # The digest covers each rank's victims, and its admissions with their times.
        reports = load.probe_reports(server, ranks)
        assert len({digest for _, digest, _ in reports}) == 1
        assert all(counts["admitted"] > 40 for _, _, counts in reports)
        assert load.total(server, "sglang:mla_admission_hold_seconds_count") > 0


@pytest.mark.matrix
def test_each_rank_of_dp_attention_holds_for_itself(tiny_model, stock_run):
    flags = ("--tp-size", 2, "--attn-dp-size", 2)
    with serve(tiny_model, *COMMON, *ON, *flags, env=TWO_CORES) as server:
        check_agents(server, stock_run, routed_dp_rank=1)
        assert load.total(server, "sglang:mla_admission_hold_seconds_count") > 0
