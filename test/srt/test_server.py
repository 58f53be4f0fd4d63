"""The flag on SGLang's real HTTP server."""

import sys
from pathlib import Path

import load
import pytest

from sglang_cpu_platform.server import serve

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tiny_model, stock_run, tmp_path_factory):
    """Started by `sglang serve`, with the flags in a YAML file."""
    config = tmp_path_factory.mktemp("yaml") / "server.yaml"
    config.write_text(
        "enable-mla-aware-eviction: true\nmla-eviction-config: {history_pools: 32}\n"
    )
    flags = (
        *load.POOL,
        "--page-size",
        16,
        "--chunked-prefill-size",
        64,
        "--admin-api-key",
        "admin",
    )
    launcher = (Path(sys.executable).with_name("sglang"), "serve")
    with serve(tiny_model, "--config", config, *flags, launcher=launcher) as server:
        yield server


def test_the_server_says_what_it_runs(server):
    assert "impl=MLARadixCache" in server.log
    assert server.log.count("MLA-aware eviction: latent_width=576") == 1
    assert "bytes_per_token=4608 compression_vs_mha=2.2x pool_tokens=2048" in server.log
    info = server.get("/server_info").json()
    assert info["enable_mla_aware_eviction"] is True
    assert info["mla_eviction_config"] == '{"history_pools": 32}'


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
