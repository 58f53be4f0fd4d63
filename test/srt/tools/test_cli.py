"""`plan`, and `replay` on one cache."""

import json
import logging

import pytest
from benchlib.workloads import fixed
from support.commands import ROWS, command, lines
from support.inputs import DEEPSEEK_V3, model_folder
from support.models import DEEPSEEK_V32
from support.released import FIRST

import sglang.version
from sglang_mla_eviction import tools
from sglang_mla_eviction.tools.replay.run import run as replay
from sglang_mla_eviction.tools.replay.scenario import POLICIES, ReplayScenario


@pytest.mark.parametrize("config", [DEEPSEEK_V3, DEEPSEEK_V32])
@pytest.mark.slow
def test_replay_counts_hits_and_requests_that_do_not_fit(tmp_path, capsys, config):
    (path := tmp_path / "trace.jsonl").write_text(lines(ROWS))
    words = [
        "replay",
        path,
        "--model-path",
        model_folder(config),
        "--pool-tokens",
        8192,
    ]
    results = json.loads(command(capsys, *words, "--json")[1])["results"]
    assert len(results) == 6
    for result in results:
        assert (result["requests"], result["too_large"]) == (3, 1)
        assert result["hit_pct"] == pytest.approx(100 * 1024 / (1024 + 600 + 1500))
        assert result["by_prompt_length"].keys() == {"0-1k", "1k-4k"}
        longer = result["by_prompt_length"]["1k-4k"]
        assert longer["hit_pct"] == pytest.approx(100 * 1024 / (1024 + 1500))
        assert longer["requests"] == 2 and 0 < longer["flops_saved_pct"] < 41
    _, table = command(capsys, *words, "--plot", tmp_path / "plot.png")
    assert "too large for 8,192 tokens, and left out: 1" in table
    assert "| 0-1k | 1k-4k |" in table
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_replay_gives_the_config_to_ours(tiny_model, capsys):
    def replayed(config):
        words = ["replay", FIRST / "recording.jsonl", "--model-path", tiny_model]
        words += ["--pool-tokens", 1024, "--page-size", 16, "--policies", "ours", "lru"]
        return command(capsys, *words, "--json", "--mla-eviction-config", config)

    def hits(config):
        return {r["hit_pct"] for r in json.loads(replayed(config)[1])["results"]}

    assert (len(hits('{"policy": "lru"}')), len(hits("{}"))) == (1, 2)
    status, error = replayed('{"cost_weight": 2}')
    assert status == 2 and "<= 1.0 - at `$.cost_weight`" in error


def saved(trace, pool_tokens, name):
    scenario = ReplayScenario(
        trace=trace,
        model_path=str(model_folder()),
        pool_tokens=pool_tokens,
        policy=POLICIES[name],
    )
    return replay([scenario])[0].flops_saved_pct


@pytest.mark.slow
def test_ours_lies_between_lru_and_the_ceilings():
    trace = fixed.chat(800)
    names = ("lru", "ours", "clairvoyant", "never-evict")
    lru, ours, clairvoyant, never = (saved(trace, 400_000, name) for name in names)
    assert 1.2 * lru < ours < clairvoyant <= never
    assert saved(trace, 400_000, "evict-less") is None


@pytest.mark.parametrize(
    "config, dtype, size",
    [
        (DEEPSEEK_V3, "bf16", 70_272),
        (DEEPSEEK_V3, "fp4", 19_764),
        (DEEPSEEK_V32, "fp8", 48_068),
    ],
)
def test_plan_sizes_a_model(capsys, config, dtype, size):
    words = ["plan", "--model-path", model_folder(config), "--kv-dtype", dtype]
    report = json.loads(command(capsys, *words, "--memory-gib", 10, "--json")[1])
    assert (report["active"], report["bytes_per_token"]) == (True, size)
    assert report["tokens_that_fit"] == (10 << 30) // size
    assert f"{size:,} ({dtype})" in command(capsys, *words)[1]


def test_plan_says_when_the_flag_would_not_be_active(capsys, monkeypatch):
    llama = model_folder({"architectures": ["LlamaForCausalLM"], "model_type": "llama"})
    assert (
        "not be active: SGLang does not"
        in command(capsys, "plan", "--model-path", llama)[1]
    )
    monkeypatch.setattr(sglang.version, "__version__", "0.5.23")
    assert "0.5.23 is installed" in command(capsys, "plan", "--model-path", llama)[1]


@pytest.mark.parametrize(
    "field", ["kv_lora_rank", "num_hidden_layers", "num_experts_per_tok"]
)
def test_plan_names_each_number_that_the_config_class_supplies(
    capsys, caplog, monkeypatch, field
):
    def report(config):
        words = "plan", "--json", "--model-path", model_folder(config)
        return json.loads(command(capsys, *words)[1]) | {"model": None}

    handlers = [caplog.handler]
    monkeypatch.setattr(logging.getLogger(tools.__name__), "handlers", handlers)
    assert report({k: v for k, v in DEEPSEEK_V3.items() if k != field}) == report(
        DEEPSEEK_V3
    )
    assert f"`{field}` is {DEEPSEEK_V3[field]}" in caplog.text


def test_plan_says_why_it_cannot_read_a_config(capsys, tmp_path):
    def error(folder):
        return command(capsys, "plan", "--model-path", folder)[1]

    assert "There is no folder" in error(tmp_path / "typo")
    assert "has no config.json" in error(tmp_path)
    (tmp_path / "config.json").write_text('{\n"hidden_size": 7168,\n}')
    assert "line 3" in error(tmp_path)
