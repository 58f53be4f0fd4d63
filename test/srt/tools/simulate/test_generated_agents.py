"""The built-in workload, and `simulate` with neither a trace nor a pool."""

import json
from statistics import fmean

import numpy as np
import pytest
from benchlib.settings import GLM
from support.commands import command, rows_of, write
from support.simulations import MODEL, agents, request, scenario

from sglang_mla_eviction.tools.simulate import run as simulate
from sglang_mla_eviction.tools.simulate.clients import Clients, Load
from sglang_mla_eviction.tools.simulate.estimates import likely_clients
from sglang_mla_eviction.tools.simulate.hardware import Hardware, NodeType
from sglang_mla_eviction.tools.workloads.coding_agents import LOAD, coding_agents


@pytest.fixture(scope="module")
def requests():
    return coding_agents(1 << 20).requests


def prompts(requests):
    return [each.input_length for each in requests]


def test_the_statistics_are_those_that_agentx_published(requests):
    mains = [each for each in requests if each.parent is None]
    subs = [each for each in requests if each.parent is not None]
    answers = [each.output_length for each in requests]
    found = [
        *np.percentile(prompts(requests), (50, 90)),
        *(
            fmean(prompts(requests)),
            np.median(prompts(mains)),
            np.median(prompts(subs)),
        ),
        *np.percentile(answers, (50, 90)),
        *(fmean(answers), len(subs) / len(requests)),
    ]
    published = 142e3, 550e3, 219e3, 254e3, 64e3, 444, 2659, 1077, 0.425
    assert found == pytest.approx(published, rel=0.1)


def test_the_options_set_the_mean_prompt_and_the_median_pause():
    requests = coding_agents(163_840, 120_000, pause_s=3, seed=1).requests
    assert fmean(prompts(requests)) == pytest.approx(120_000, rel=0.01)
    assert max(each.input_length + each.output_length for each in requests) < 163_840
    pauses = [each.delay_ms for each in requests if each.parent is None]
    assert np.median(pauses) == pytest.approx(3000, rel=0.05)

    latest, seen, compactions = {}, set(), 0
    for each in requests:
        before, latest[each.session] = latest.get(each.session), each.blocks
        if before is not None and each.blocks[0] == before[0]:
            assert np.array_equal(each.blocks[: len(before)], before)
        else:
            assert each.blocks[0] not in seen
            seen.add(each.blocks[0])
            compactions += before is not None
    assert compactions


def test_a_seed_decides_the_sessions(requests):
    again, other = (coding_agents(1 << 20, seed=seed).requests for seed in (0, 1))
    assert prompts(again) == prompts(requests) != prompts(other)


def first_turns(requests, load):
    return [sent.request for sent in Clients(requests, load).act(0)]


def test_clients_begin_with_the_contexts_of_a_long_run(requests):
    """Each sends its main context first, also if it joins during a sub-agent."""
    mean = fmean(each.input_length for each in requests if each.parent is None)
    for by_length, low, high in ((True, 0.9, 1.2), (False, 0.4, 0.75)):
        load = Load(clients=64, duration_s=1, joins_by_length=by_length)
        mains = [each for each in first_turns(requests, load) if each.parent is None]
        assert len(mains) == 64 and low < fmean(prompts(mains)) / mean < high


def test_the_warm_up_may_count_from_the_last_clients_start():
    load = Load(
        clients=4, warm_up_s=5, duration_s=9, ramp_s=2, warms_up_after_ramp=True
    )
    clients = Clients(agents(), load)
    assert (clients.timeline.start_s, clients.end_s) == (11, 20)


def test_the_first_guess_is_bound_by_the_cache_or_by_the_gpus():
    turns = [request(0, 100 * i, 8, 1, i, 9) for i in range(4)]
    # A prompt takes about a second, and a client is away for nine.
    slow = NodeType(
        Hardware(
            **dict.fromkeys(Hardware.__struct_fields__[:6], 1e9)
            | {"pass_ms": 1, "prefill_tflops": 290}
        ),
        8192,
    )
    server = scenario(turns, node=slow)
    assert [likely_clients(server, n * 4096) for n in (0, 3, 100)] == [1, 3, 10]
    assert likely_clients(server.replace(replicas=2), 3 * 4096) == 6


@pytest.mark.slow
def test_a_search_needs_only_a_model_and_counts_the_nodes(capsys):
    line = (
        "--node b300 --quantization modelopt_fp4 --max-total-tokens 32768 --agents 100 "
        "--context-tokens 8192 --pause 2 --warm-up 2 --duration 10 "
        "--max-running-requests 1 --first-token-target 2"
    )
    status, text = command(
        capsys, "simulate", "--model-path", GLM, *line.split(), "--json"
    )
    assert status == 0, text
    report = json.loads(text)
    (found,), (nodes,) = report["capacity"], report["nodes"]
    assert nodes == {side: -(-100 // found[side]) for side in ("lru", "ours")}
    assert found["never_missed"] == [] and report["agents"] == 100


@pytest.mark.slow
def test_the_pool_and_the_host_tier_are_plans(capsys, tmp_path):
    line = "--node h200 --quantization fp8 --hicache-size 9 --mem-fraction-static 0.59"
    words = "--model-path", MODEL, *line.split(), "--json"
    plan = json.loads(command(capsys, "plan", *words, "--tp", 8)[1])
    trace = write(tmp_path / "chat.jsonl", rows_of([request(0, 0, 2)]))
    report = json.loads(command(capsys, "simulate", trace, *words)[1])
    sizes = [(run["pool_tokens"], run["host_tokens"]) for run in report["results"]]
    tiers = plan["stock_host_tokens"], plan["host_tokens"]
    assert report["plan"] == plan["layouts"][0]["sizes"]
    assert sizes == [
        pytest.approx((plan["pool_tokens"], host), rel=0.005) for host in tiers
    ]


def test_generated_agents_have_a_usual_load_that_options_change(capsys, monkeypatch):
    runs = []
    monkeypatch.setattr(simulate, "run", lambda each, _: runs.extend(each) or [])
    words = "simulate", "--model-path", MODEL, "--pool-tokens", 65536, "--clients", 3
    assert command(capsys, *words, "--tp-size", 8)[0] == 0
    assert command(capsys, *words, "--warm-up", 7, "--longest-pause", 5)[0] == 0
    usual, changed = runs[0].load, runs[2].load
    assert usual.start_s == LOAD.warm_up_s + 2 * usual.ramp_s > LOAD.warm_up_s
    assert (usual.longest_pause_s, runs[0].tp_size) == (300, 8)
    assert (changed.start_s, changed.ramp_s, changed.longest_pause_s) == (7, 0, 5)
    assert max(prompts(runs[0].trace.requests)) < 65536


@pytest.mark.parametrize(
    "line, cause",
    [
        ("--pool-tokens 65536 --context-tokens 60000", "at most 80% of the 65,536"),
        ("--pool-tokens 65536 --host-ram-gb 100", "only where the pool is estimated"),
        ("--agents 9 --clients 1 2", "one load"),
        ("trace.jsonl --pause 3", "shape the generated agents"),
        ("--node h100", "The model does not fit"),
    ],
)
def test_bad_input_is_named(capsys, line, cause):
    status, message = command(capsys, "simulate", "--model-path", MODEL, *line.split())
    assert status == 2 and cause in message
