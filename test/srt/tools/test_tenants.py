"""Namespaces and priorities, from a recording to the simulated Scheduler."""

import json

import pytest
from support.commands import command
from support.harness import follow, new_driver
from support.inputs import fresh
from support.simulations import MODEL, inspect
from support.trace_files import row

from sglang_mla_eviction.observe.recorder import Recorder
from sglang_mla_eviction.tools.cli import scenarios
from sglang_mla_eviction.tools.simulate.clients import Load
from sglang_mla_eviction.tools.simulate.run import Scenario
from sglang_mla_eviction.tools.traces.conversations import with_sessions
from sglang_mla_eviction.tools.traces.forms import read_trace

SENT = [(None, None), ("a", 3), ("b", 0), ("a", -1)]
RECORDED = {"block_size": 512, "server": {"pool_tokens": 4096, "page_size": 16}}


@pytest.fixture
def recording(tmp_path):
    driver, prompt = new_driver(4096, page=16), fresh(161)
    recorder = follow(driver.cache, Recorder(driver.cache, tmp_path, 1 << 20, rank=0))
    for salt, priority in SENT:
        driver.serve(prompt, cache_salt=salt, priority=priority)
    recorder.wait()
    return recorder.path


def watch_the_queue(server):
    add, server.queued = server.scheduler._add_request_to_queue, []

    def adding(req):
        server.queued.append((req.cache_salt, req.priority))
        add(req)

    server.scheduler._add_request_to_queue = adding


@pytest.mark.slow
def test_both_reach_the_scheduler_and_a_lap_is_no_new_tenant(recording):
    trace = read_trace(recording)
    once = Scenario(trace=trace, model_path=MODEL, pool_tokens=4096, page_size=16)
    laps = once.replace(trace=with_sessions(trace), load=Load(clients=1, duration_s=1))
    first, repeated = inspect([once, laps], lambda s: s.queued, watch_the_queue)
    (default, a, b, a_again), priorities = zip(*first, strict=True)
    assert default is None and a == a_again and len({default, a, b}) == 3
    assert priorities == (None, 3, 0, -1)
    assert len(repeated) > 3 * len(first) and set(repeated) == set(first)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--enable-priority-scheduling",)])
def test_simulate_says_when_priorities_have_no_effect(
    recording, capsys, monkeypatch, flags
):
    told = []
    monkeypatch.setattr(scenarios.logger, "warning", lambda text, _: told.append(text))
    words = "simulate", recording, "--model-path", MODEL, "--json", "--jobs", 1, *flags
    results = json.loads(command(capsys, *words)[1])["results"]
    assert [result["requests"] for result in results] == [len(SENT)] * 2
    assert ("--enable-priority-scheduling" in "".join(told)) == (not flags)


@pytest.mark.parametrize(
    "field, value",
    [
        *(("namespace", value) for value in (-1, 1.5, "acme", [1])),
        *(("priority", value) for value in ("high", 0.5, True, 2**63)),
    ],
)
def test_a_bad_value_is_named_but_only_in_a_recording(save, field, value):
    rows = [row([1], timestamp=0), row([2], timestamp=1, **{field: value})]
    _, request = read_trace(save(rows)).requests
    assert (request.namespace, request.priority) == (0, None)
    with pytest.raises(ValueError, match=rf"trace.jsonl.* line 2: .*{field}"):
        read_trace(save([each | RECORDED for each in rows]))
