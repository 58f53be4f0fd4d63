"""One real server from its cold start until it is broken, part by part.

Neither can be undone, so the steps are one test.
"""

import json
import math

import load
import pytest
from harness import FLAG
from load import eventually, total

from sglang_cpu_platform.server import serve
from sglang_mla_eviction.sim.replay import POLICIES, replay
from sglang_mla_eviction.traces.forms import read_trace

pytestmark = pytest.mark.slow


def test_the_evidence_is_right_and_faults_stay_local(tiny_model, stock_run, tmp_path):
    config = json.dumps({"record_dir": str(tmp_path)})
    flags = (FLAG, "--mla-eviction-config", config, *load.POOL, "--page-size", 16)
    with serve(tiny_model, *flags, "--enable-metrics", env=load.PROBES) as server:
        check_evidence_and_recording(server, stock_run, tmp_path, tiny_model)
        check_a_census_fault_turns_off_the_census_alone(server)
        check_a_policy_bug_falls_back_to_stock_and_shows(server, stock_run)
        check_a_metrics_fault_leaves_the_server_running(server, stock_run)


def saved(server, cache):
    return total(server, "sglang:mla_saved_tokens_total", cache=cache)


def check_evidence_and_recording(server, stock_run, recordings, tiny_model):
    assert "policy=learned census=torch" in server.log
    assert "Traceback" not in server.log
    server.get("/health_generate")
    _, cached = load.send(server, threads=1)
    prompts = sum(map(len, load.PROMPTS))
    warm_up = total(server, "sglang:mla_prompt_tokens_total") - prompts
    assert 0 < warm_up < 20
    assert saved(server, "actual") == cached < saved(server, "never_evict")
    assert saved(server, "lru") == pytest.approx(
        stock_run.cached_tokens, abs=prompts / 50
    )
    assert (
        0
        < total(server, "sglang:mla_saved_flops_total", cache="actual")
        < total(server, "sglang:mla_prompt_flops_total")
    )
    assert total(server, "sglang:mla_eviction_age_seconds_count") > 50

    (path,) = recordings.iterdir()
    eventually(lambda: len(path.read_text().splitlines()) == len(load.PROMPTS) + 1)
    trace, model = read_trace(path), str(tiny_model)
    result = replay(trace, model, load.POOL_TOKENS, "lru", POLICIES["lru"], 16, 1.0)
    # Under LRU, since in so short a sample our own choices hang on single events.
    stock_hit_pct = 100 * stock_run.cached_tokens / (prompts + warm_up)
    assert result.hit_pct == pytest.approx(stock_hit_pct)


def check_a_census_fault_turns_off_the_census_alone(server):
    def evictable_bytes():
        return total(server, "sglang:mla_latent_bytes", state="evictable")

    load.inject(server, "break_census")
    eventually(lambda: math.isnan(total(server, "sglang:mla_latent_mismatch_bytes")))
    assert evictable_bytes()
    load.flush(server)
    eventually(lambda: not evictable_bytes())
    assert server.log.count("census failed, and is off") == 1
    assert total(server, "sglang:mla_eviction_active") == 1


def check_a_policy_bug_falls_back_to_stock_and_shows(server, stock_run):
    load.inject(server, "break_policy")
    assert load.send(server)[0] == stock_run.outputs
    assert server.log.count("hit a bug") == 1
    eventually(lambda: total(server, "sglang:mla_eviction_active") == 0)


def check_a_metrics_fault_leaves_the_server_running(server, stock_run):
    load.inject(server, "break_metrics")
    eventually(lambda: "metrics failed, and are off" in server.log)
    assert load.send(server, prompts=load.PROMPTS[:4])[0] == stock_run.outputs[:4]
