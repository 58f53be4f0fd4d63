"""`plan` for a whole node, from a launch line."""

import shlex

import pytest
from benchlib.settings import GLM
from support.commands import command
from support.inputs import DEEPSEEK_V3, model_folder
from support.models import DEEPSEEK_V4, FAMILIES, KIMI_LINEAR, load
from support.plans import RECIPE

from sglang_mla_eviction.config import FLAG
from sglang_mla_eviction.tools.simulate import run as simulate
from sglang_mla_eviction.tools.sizing.quantization import quantization_of
from sglang_mla_eviction.tools.sizing.weights import Shards, weight_bytes

ONE_GPU = Shards(1, 1, 1, 1, 1)


def gigabytes(config, shards=ONE_GPU, flag=None):
    model = load(config)
    return weight_bytes(model, quantization_of(model, flag), shards) / 1e9


@pytest.mark.parametrize(
    "config, billions",
    [
        (DEEPSEEK_V3, 671),
        (FAMILIES["DeepSeek-V2-Lite"][0] | {"vocab_size": 102_400}, 15.7),
        (KIMI_LINEAR | {"vocab_size": 163_840}, 48),
        (DEEPSEEK_V4, 284),
    ],
    ids=["V3", "V2-Lite", "Kimi-Linear", "V4-Flash"],
)
def test_the_parameters_are_as_published(config, billions):
    plain = {k: v for k, v in config.items() if k != "quantization_config"}
    assert gigabytes(plain) / 2 == pytest.approx(billions, rel=0.03)


def test_a_checkpoint_keeps_the_modules_that_it_lists_unquantized():
    def size(*ignore):
        weights = {"num_bits": 4, "type": "int", "group_size": 32}
        stated = {
            "quant_method": "compressed-tensors",
            "config_groups": {"group_0": {"weights": weights}},
            "ignore": ignore,
        }
        return gigabytes(DEEPSEEK_V3 | {"quantization_config": stated})

    spellings = (
        "re:.*self_attn.*",
        "language_model.model.layers.*.self_attn*",
        "self_attn",
    )
    (kept,) = {size(each) for each in spellings}
    # Attention has about 12.4 billion parameters, which grow from 4.5 bits to 16.
    assert kept - size() == pytest.approx(12.4 * (16 - 4.5) / 8, rel=0.02)
    assert size("layers.1") < size("model.layers.1*")


def test_the_checkpoints_format_wins_over_the_flag_and_an_unknown_one_is_named():
    fp8 = DEEPSEEK_V3 | {"quantization_config": {"quant_method": "fp8"}}
    assert gigabytes(fp8, flag="modelopt_fp4") == gigabytes(DEEPSEEK_V3, flag="fp8")
    assert gigabytes(fp8) == pytest.approx(673, rel=0.005)
    with pytest.raises(ValueError, match="quantized as gguf. Give `plan` --memory-gib"):
        gigabytes(DEEPSEEK_V3, flag="gguf")


@pytest.mark.slow
def test_the_published_pool_and_host_tier(plan):
    report = plan(
        f"{RECIPE} --tp 8 --hicache-size 270 --hicache-write-policy write_back"
    )
    (layout,) = report["layouts"]
    assert layout["sizes"]["pool_gib"] == pytest.approx(169.98, rel=0.02)
    assert (report["kv_dtype"], report["bytes_per_token"]) == ("fp8", 47_700)
    assert report["pool_tokens"] == pytest.approx(169.98 * 2**30 / 47_700, rel=0.02)
    assert report["stock_host_tokens"] == pytest.approx(6.0e6, rel=0.01)
    assert 3.8 < report["host_tokens"] / report["stock_host_tokens"] < 4
    cached = [layout[side]["contexts_cached"] for side in ("stock", "ours")]
    tiers = report["stock_host_tokens"], report["host_tokens"]
    assert cached == [(report["pool_tokens"] + host) // 219_000 for host in tiers]
    assert layout["ours"]["launch_line"].endswith(f"--enable-hierarchical-cache {FLAG}")
    assert (report["version"], report["estimated"]) == (1, True)


@pytest.mark.slow
def test_the_layouts_are_compared_and_their_commands_agree(plan, capsys, monkeypatch):
    report = plan(f"{RECIPE} --host-ram-gb 2000 --context-tokens 100000 {FLAG}")
    tp, dp, _ = report["layouts"]
    assert report["pool_tokens"] == tp["sizes"]["pool_tokens"]
    # Each GPU holds all of attention, and each rank other contexts.
    assert dp["sizes"]["weights_gib"] > tp["sizes"]["weights_gib"] + 20
    assert dp["stock"]["contexts_running"] == 8 * (
        dp["sizes"]["pool_tokens"] // 100_000
    )
    assert dp["ours"]["contexts_cached"] == dp["stock"]["contexts_cached"]
    assert tp["ours"]["contexts_cached"] > 2 * tp["stock"]["contexts_cached"]

    pairs = []
    monkeypatch.setattr(
        simulate,
        "find_max_loads",
        lambda each, *_, **__: pairs.extend(each) or ([], []),
    )
    for layout in (tp, dp):
        sizes = layout["sizes"]
        assert 1400 < sizes["host_gb"] < 1600
        assert (
            layout["ours"]["launch_line"] == f"{layout['stock']['launch_line']} {FLAG}"
        )
        status, text = command(capsys, *shlex.split(layout["simulate_command"])[1:])
        assert status == 0, text
        stock, _ = pairs.pop()
        assert (stock.pool_tokens, stock.ranks) == (
            sizes["pool_tokens"],
            sizes["ranks"],
        )
        assert stock.flags[-1] == f"--hicache-ratio={sizes['hicache_ratio']}"
    assert stock.routing == "fewest-sessions"


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "--speculative-algorithm EAGLE",
        "--speculative-algorithm NGRAM",
        "--max-total-tokens 500000 --host-ram-gb 2000",
        f"""{FLAG} --mla-eviction-config '{{"record_dir": "traces"}}'""",
    ],
)
def test_simulate_accepts_the_printed_command(plan, capsys, monkeypatch, line):
    (layout,) = plan(f"{RECIPE} --tp 8 {line}")["layouts"]
    assert ("assumption" in str(layout["notes"])) == ("speculative" in line)
    monkeypatch.setattr(simulate, "find_max_loads", lambda *_, **__: ([], []))
    status, text = command(capsys, *shlex.split(layout["simulate_command"])[1:])
    assert status == 0, text


@pytest.mark.slow
@pytest.mark.parametrize(
    "line, cause",
    [
        ("--context-length 4096", "No generated agent fits 4,096"),
        ("--dp-size 65", "at most 64"),
        ("--load-balance-method follow_bootstrap_room", "has rooms"),
    ],
)
def test_a_command_that_simulate_would_refuse_is_not_printed(capsys, line, cause):
    words = "--model-path", GLM, *f"{RECIPE} --tp 8 {line}".split()
    status, text = command(capsys, "plan", *words)
    assert status == 0 and cause in text and "sglang-mla-eviction simulate" not in text
    assert text.splitlines()[-1].startswith("sglang serve ")


@pytest.mark.slow
def test_a_pool_that_holds_no_context_is_warned_of(capsys):
    words = "--model-path", GLM, "--node", "h200", "--quantization", "fp8"
    text = command(capsys, "plan", *words)[1]
    assert text.count("Warning") == text.count("`simulate` gets --context-tokens") == 1
    assert "DP8 attention: Warning: no context of 219,000 tokens fits" in text


@pytest.mark.slow
def test_a_layout_that_does_not_fit_is_named_beside_one_that_does(capsys):
    line = "--node h200 --quantization fp8 --mem-fraction-static 0.64"
    status, text = command(
        capsys, "plan", "--model-path", model_folder(), *line.split()
    )
    assert status == 0 and "Estimated, with no GPU" in text
    assert "TP8 with DP8 attention: The model does not fit" in text
    assert text.count("sglang serve ") == 4 and "--attn-dp-size" not in text
    assert text.splitlines()[-1].startswith("sglang-mla-eviction simulate ")


@pytest.mark.slow
def test_sglangs_own_rules_size_what_the_line_leaves_out(plan):
    line = "--node b200 --tp 8 --quantization modelopt_fp4 --enable-hierarchical-cache"
    usual = plan(line)["layouts"][0]
    # Write-through has a copy of the pool's tokens on the host.
    assert (
        usual["stock"]["contexts_cached"]
        == usual["sizes"]["stock_host_tokens"] // 219_000
    )
    assert 0.8 < usual["sizes"]["mem_fraction_static"] < 0.9
    more = "--speculative-algorithm NEXTN --max-total-tokens 500000 --host-ram-gb 300"
    sizes = plan(f"{line} {more}")["layouts"][0]["sizes"]
    assert (sizes["pool_tokens"], sizes["max_running_requests"]) == (499_968, 48)
    assert sizes["weights_gib"] > usual["sizes"]["weights_gib"]
    assert sizes["hicache_ratio"] < usual["sizes"]["hicache_ratio"] == 2
    assert sizes["host_gb"] == pytest.approx(0.8 * 0.95 * (300 - 10.74), rel=0.001)


@pytest.mark.slow
def test_a_hybrids_states_take_their_share_of_the_memory_given(plan):
    config = KIMI_LINEAR | {"max_position_embeddings": 1 << 20}
    report = plan("--tp 1 --memory-gib 19", config)
    # SGLang gives the states 0.9 times what the latents get.
    gib = report["pool_tokens"] * report["bytes_per_token"] / 2**30
    assert gib == pytest.approx(10, rel=0.01) and report["host_tokens"] == 0
    assert (
        f"--pool-tokens {report['pool_tokens']} "
        in report["layouts"][0]["simulate_command"]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "line, causes",
    [
        ("--node h100", ["(bfloat16) take about 17", "of the 77.1 GiB"]),
        (f"{RECIPE} --tp 8 --hicache-size 400", ["takes 3,39", "3,080 GB of RAM"]),
        (f"{RECIPE} --tp 16", ["needs --nnodes 2"]),
        ("--tp 8 --attn-dp-size 3", ["must divide"]),
        ("--tp 8 --mem-fraction-static 1.5", ["mem-fraction-static"]),
        ("--pp-size 2 --no-such-flag", ["--pp-size", "--no-such-flag"]),
        ("--context-tokens 2000000", ["context of 1,048,576"]),
    ],
)
def test_what_cannot_run_is_named_with_its_numbers(plan, line, causes):
    message = plan(line)
    assert isinstance(message, str) and all(each in message for each in causes), message


def test_a_model_without_mla_has_no_plan(plan):
    llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    assert plan("--node b300", llama)["active"] is False


def test_a_disk_adds_the_contexts_that_fit_it_beyond_the_cached_ones(plan):
    line = f"{RECIPE} --context-tokens 100000 --hicache-storage-backend fast_file"
    report = plan(f"{line} --storage-gb 20000")
    stored = int(20e12 / report["bytes_per_token"] / 100_000)
    *layouts, dcp = report["layouts"]
    assert "HiCache only on ROCm" in dcp["error"]
    for layout in layouts:
        assert "--storage-gb 20000" in layout["simulate_command"]
        assert layout["sizes"]["write_policy"] == "write_through"
        for side in (layout["stock"], layout["ours"]):
            kept = side["contexts_cached"] + side["contexts_added_by_storage"]
            assert kept == pytest.approx(stored, abs=1)
    assert report["host_tokens"] > 3 * report["stock_host_tokens"]
    assert "needs --hicache-storage-backend" in plan(f"{RECIPE} --storage-gb 20000")
