"""The flag on SGLang's real HTTP server."""

import json
import shlex

import pytest
from support import load
from support.load import eventually, total

from sglang_mla_eviction.tools.cli.main import main
from sglang_mla_eviction.tools.replay.run import run as replay
from sglang_mla_eviction.tools.replay.scenario import POLICIES, ReplayScenario
from sglang_mla_eviction.tools.simulate.hardware import NODES, Hardware, with_figures
from sglang_mla_eviction.tools.traces.forms import read_trace

pytestmark = pytest.mark.slow


def saved(server, cache):
    return total(server, "sglang:mla_saved_tokens_total", cache=cache)


def test_the_savings_and_the_recording_are_right(
    server, stock_run, recordings, tiny_model
):
    """First, since it needs a server that has served nothing."""
    assert "policy=learned" in server.log and "census is on with torch" in server.log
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
    scenario = ReplayScenario(
        trace=trace,
        model_path=model,
        pool_tokens=load.POOL_TOKENS,
        page_size=16,
        policy=POLICIES["lru"],
        ms_per_token=1.0,
    )
    (result,) = replay([scenario])
    # Under LRU, since in so short a sample our own choices hang on single events.
    stock_hit_pct = 100 * stock_run.cached_tokens / (prompts + warm_up)
    assert result.hit_pct == pytest.approx(stock_hit_pct)


def test_the_server_says_what_it_runs(server):
    assert "impl=MLARadixCache" in server.log
    assert server.log.count("MLA-aware eviction: latent_width=576") == 1
    assert "bytes_per_token=4608 compression_vs_mha=2.2x pool_tokens=2048" in server.log
    info = server.get("/server_info").json()
    assert info["enable_mla_aware_eviction"] is True
    assert json.loads(info["mla_eviction_config"])["history_pools"] == 32


def test_without_the_flag_the_server_shows_no_trace_of_us(stock_run):
    assert "impl=UnifiedRadixCache" in stock_run.log
    assert "mla_" not in stock_run.metrics
    states = {*stock_run.info, *stock_run.info["internal_states"][0]}
    assert not [key for key in states if "mla" in key and "evict" in key]


def test_more_is_cached_and_outputs_are_the_same(server, stock_run):
    # What is learned outlasts a flush. A cold start can take a few rounds to earn the
    # net's trust, and other tests' load may have taught it something else.
    for _ in range(8):
        load.flush(server)
        outputs, cached = load.send(server, threads=1)
        assert outputs == stock_run.outputs
        if cached > 1.2 * stock_run.cached_tokens:
            break
    assert len({tuple(output) for output in outputs}) == len(outputs)
    assert cached > 1.2 * stock_run.cached_tokens


def test_mixed_load_leaks_no_pages(server, stock_run):
    load.stress(server, stock_run)
    assert load.audit(server)[0]["ok"]


def test_streamed_chat(server, stock_run):
    assert all(stock_run.chat_replies)
    assert load.chat(server) == stock_run.chat_replies


def test_calibrate_gives_figures_that_simulate_takes(server, tiny_model, capsys):
    words = ["calibrate", "--model-path", str(tiny_model), "--kv-dtype", "auto"]
    assert main([*words, "--server-url", server.url]) == 0
    flag, figures = shlex.split(capsys.readouterr().out.splitlines()[0])
    hardware = with_figures(NODES["h200"], figures).hardware
    assert (
        flag == "--hardware" and hardware.host_gb_s == NODES["h200"].hardware.host_gb_s
    )
    assert json.loads(figures).keys() == {
        *Hardware.__struct_fields__[:5],
        "prefill_pass_ms",
        "prefix_attention_tflops",
    }
