"""`plan` on the files and options that users have, and `--version`."""

import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.inputs import DEEPSEEK_V3, model_folder
from support.models import (
    DEEPSEEK_V4,
    DEEPSEEK_V32,
    DEEPSEEK_V41,
    FAMILIES,
    GLM_53_FLASH,
    KIMI_LINEAR,
    load,
    with_text,
)

from sglang.srt.arg_groups.choices import BUILT_IN_KV_CACHE_DTYPES
from sglang_mla_eviction import tools
from sglang_mla_eviction.model.flops import prefill_cost
from sglang_mla_eviction.plugin.compatibility import SUPPORTED_SGLANG
from sglang_mla_eviction.tools.cli.main import COMMANDS, main
from sglang_mla_eviction.tools.planning.latents import plan as report_of

MISTRAL_LARGE_3 = {
    "dim": 7168,
    "n_layers": 61,
    "n_heads": 128,
    "n_kv_heads": 128,
    "head_dim": 192,
    "hidden_dim": 16384,
    "vocab_size": 131072,
    "max_position_embeddings": 262144,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "llama_4_scaling": {"original_max_position_embeddings": 8192, "beta": 0.1},
    "moe": {
        "first_k_dense_replace": 3,
        "route_every_n": 1,
        "expert_hidden_dim": 4096,
        "num_experts": 128,
        "num_experts_per_tok": 4,
        "num_shared_experts": 1,
    },
}
V2_LITE = FAMILIES["DeepSeek-V2-Lite"][0]


@pytest.fixture
def plan(capsys):
    """The report, or the message that came with exit status 2."""

    def run(model, *options):
        folder = model_folder(model) if isinstance(model, dict | list) else model
        status = main(["plan", "--json", "--model-path", str(folder), *options])
        printed = capsys.readouterr()
        if status == 0:
            return json.loads(printed.out) | {"model": None}
        assert status == 2
        return printed.err

    return run


def mistral_folder(folder, params):
    (folder / "params.json").write_text(json.dumps(params))
    return folder


@pytest.mark.parametrize("more", [{}, {"vision_encoder": {"hidden_size": 1664}}])
def test_mistrals_own_format(plan, tmp_path, more):
    report = plan(mistral_folder(tmp_path, MISTRAL_LARGE_3 | more))
    assert report == plan(FAMILIES["Mistral Large 3"][0])
    assert report["bytes_per_token"] == 70_272


@pytest.mark.parametrize(
    "params, cause",
    [
        (MISTRAL_LARGE_3 | {"dim": -1}, "bad `dim`"),
        (MISTRAL_LARGE_3 | {"n_layers": 0}, "bad `n_layers`"),
        (MISTRAL_LARGE_3 | {"llama_4_scaling": {}}, "llama_4_scaling"),
    ],
)
def test_a_fault_in_mistrals_format_is_named_as_there(plan, tmp_path, params, cause):
    assert cause in plan(mistral_folder(tmp_path, params))


def test_a_language_config_takes_its_classs_defaults_as_on_the_server(plan):
    language = {k: v for k, v in V2_LITE.items() if not k.endswith("_head_dim")}
    del language["kv_lora_rank"]
    config = {"model_type": "deepseek_vl_v2", "language_config": language}
    assert plan(config) == plan(V2_LITE)
    assert plan(config)["bytes_per_token"] == 31_104
    language |= {"use_mla": False, "kv_lora_rank": None}
    assert "does not serve DeepseekVL2ForCausalLM" in plan(config)["reason"]


@pytest.mark.parametrize("config", [DEEPSEEK_V32, KIMI_LINEAR], ids=["DSA", "hybrid"])
@pytest.mark.parametrize(
    "field, value",
    [
        *(("num_hidden_layers", v) for v in ("61", 61.0, None, True, 0, 10**12)),
        *(("hidden_size", v) for v in (-7168, 10**30, [7168])),
        *(("moe_layer_freq", v) for v in ("1", [1, 1], -1)),
        ("num_attention_heads", 0),
        ("kv_lora_rank", None),
        ("qk_rope_head_dim", None),
        ("moe_intermediate_size", -1),
        ("index_topk", -1),
        ("architectures", "DeepseekV3ForCausalLM"),
    ],
)
def test_a_bad_value_is_named(plan, config, field, value):
    message = plan(config | {field: value})
    assert isinstance(message, str) and field in message


def test_a_config_must_be_an_object(plan):
    assert "must hold a JSON object" in plan([])


def test_another_kind_of_model_may_use_the_names_otherwise(plan):
    llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    assert plan(llama | {"moe_topk": [8, 8]})["active"] is False


def test_moe_layer_freq_may_list_the_layers(plan):
    listed = plan(
        DEEPSEEK_V3 | {"moe_layer_freq": [1, 0] * 30 + [1], "n_shared_experts": 2}
    )
    assert listed == plan(DEEPSEEK_V3 | {"moe_layer_freq": 2, "n_shared_experts": 2})
    assert listed["active"] and listed != plan(DEEPSEEK_V3 | {"n_shared_experts": 2})


@pytest.mark.parametrize("memory", ["1e308", "inf", "nan", "-1"])
def test_an_absurd_memory_is_named(plan, capsys, memory):
    with pytest.raises(SystemExit, match="2"):
        plan(DEEPSEEK_V3, "--memory-gib", memory)
    assert "argument --memory-gib: must be" in capsys.readouterr().err


def test_each_of_sglangs_dtypes_is_sized_or_refused_by_name(plan):
    sizes = {}
    for dtype in BUILT_IN_KV_CACHE_DTYPES:
        if isinstance(report := plan(DEEPSEEK_V3, "--kv-dtype", dtype), str):
            assert f"--kv-dtype {dtype}. Use one of" in report
        else:
            sizes[dtype] = report["bytes_per_token"]
    assert sizes == {
        **dict.fromkeys(("auto", "bf16", "bfloat16"), 70_272),
        **dict.fromkeys(("fp8_e4m3", "fp8_e5m2"), 35_136),
        **dict.fromkeys(("nvfp4", "fp4_mx_block16"), 19_764),
    }


def test_the_dtypes_of_a_dsa_pool(plan):
    assert plan(DEEPSEEK_V32, "--kv-dtype", "fp8_e4m3")["bytes_per_token"] == 48_068
    assert plan(DEEPSEEK_V32, "--kv-dtype", "bfloat16")["bytes_per_token"] == 78_324
    for dtype in ("auto", "fp8_e5m2", "nvfp4"):
        assert "Use bf16 or fp8" in plan(DEEPSEEK_V32, "--kv-dtype", dtype)


@pytest.mark.slow
def test_the_installed_command_prints_all_of_its_output_and_its_status(tmp_path):
    command = Path(sys.executable).with_name("sglang-mla-eviction"), "plan", "--json"
    done, refused = (
        subprocess.run((*command, "--model-path", model), capture_output=True)
        for model in (model_folder(DEEPSEEK_V3), tmp_path)
    )
    assert (done.returncode, refused.returncode) == (0, 2)
    assert json.loads(done.stdout)["bytes_per_token"] == 70_272
    assert str(tmp_path) in refused.stderr.decode() and b"leaked" not in done.stderr


def test_the_version_needs_no_sglang():
    script = """
import sys
sys.modules["sglang"] = sys.modules["torch"] = None  # makes their import fail
from sglang_mla_eviction.tools.cli.main import main
main(["--version"])
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    version = importlib.metadata.version("sglang-mla-eviction")
    assert printed == f"sglang-mla-eviction {version}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_without_sglang_a_command_says_what_to_install(command, tmp_path):
    (tmp_path / "sglang_mla_eviction").symlink_to(Path(tools.__file__).parents[1])
    script = (
        "from sglang_mla_eviction.tools.cli.main import main; raise SystemExit(main())"
    )
    # With no site-packages.
    words = sys.executable, "-S", "-B", "-c", script, command
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and f"pip install sglang=={SUPPORTED_SGLANG}" in line


def test_with_sglang_alone_missing_the_advice_is_the_same(plan, monkeypatch):
    monkeypatch.setitem(sys.modules, "sglang.version", None)
    assert "pip install sglang==" in plan(DEEPSEEK_V3)


def test_a_field_that_the_config_class_derives_need_not_be_stated(plan):
    hy4 = DEEPSEEK_V32 | {"architectures": ["HYV4ForCausalLM"], "model_type": "hy_v4"}
    stated = plan(hy4 | {"first_k_dense_replace": 1})
    del hy4["first_k_dense_replace"]
    assert stated["active"] and plan(hy4) == stated


def test_a_field_that_nothing_supplies_is_named(plan):
    config = {k: v for k, v in DEEPSEEK_V4.items() if k != "compress_ratios"}
    assert "compress_ratios" in plan(config)


def test_values_are_checked_also_if_the_class_supplies_the_latent(plan):
    config = {k: v for k, v in DEEPSEEK_V3.items() if k != "kv_lora_rank"}
    assert "bad `intermediate_size`" in plan(config | {"intermediate_size": -1})


def test_auto_is_fp8_if_the_checkpoint_declares_it():
    scheme = {"type": "float", "num_bits": 8}
    declared = {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "kv_cache_scheme": scheme,
    }
    folder = model_folder(DEEPSEEK_V3 | {"quantization_config": declared})
    assert report_of(str(folder), "auto", 40)["bytes_per_token"] == 35_136


def test_a_full_rank_gate_is_a_fifth_projection():
    def flops(config):
        return report_of(str(model_folder(config)), "bf16", 40)[
            "flops_per_token_by_depth"
        ]["0"]

    linear = KIMI_LINEAR["linear_attn_config"]
    gated = KIMI_LINEAR | {"linear_attn_config": linear | {"use_full_rank_gate": True}}
    weights = KIMI_LINEAR["hidden_size"] * linear["num_heads"] * linear["head_dim"]
    assert flops(gated) - flops(KIMI_LINEAR) == 2 * len(linear["kda_layers"]) * weights


def test_v4s_compressed_latents_are_sized_and_priced(plan):
    # 21 layers keep a row and an index for every 4 tokens, and 20 a row for every 128.
    least = 21 * (584 + 132) / 4 + 20 * 584 / 128
    assert least <= plan(DEEPSEEK_V4)["bytes_per_token"] < 1.05 * least
    cost = prefill_cost(load(DEEPSEEK_V4))
    assert cost.per_token == pytest.approx(2 * 13e9, rel=0.06)
    assert 1.3 < cost.at_depth(100_000) / cost.at_depth(0) < 1.8
    for bad in ({"compress_ratios": None}, {"o_groups": 0}):
        assert next(iter(bad)) in plan(DEEPSEEK_V4 | bad)


def test_v41_is_active_and_its_sources_alone_take_bytes(plan):
    report = plan(DEEPSEEK_V41)
    # Three layers keep a row and an fp4 key for every 2 tokens, and one for each.
    least = (3 / 2 + 1) * (584 + 68)
    assert report["active"] and least <= report["bytes_per_token"] < 1.01 * least
    assert report["bytes_per_token_elsewhere"] == {"Blackwell with DP attention": 890}


@pytest.mark.parametrize(
    "config, field, value",
    [
        (DEEPSEEK_V41, "kv_source_layer_ids", [2, 8]),
        (DEEPSEEK_V41, "index_source_layer_ids", []),
        (DEEPSEEK_V41, "candidate_block_size", "8"),
        (DEEPSEEK_V41, "o_groups", 0),
        (GLM_53_FLASH, "index_kpool", 0),
    ],
)
def test_a_bad_value_in_a_text_config_is_named(plan, config, field, value):
    message = plan(with_text(config, **{field: value}))
    assert isinstance(message, str) and field in message


def test_an_unknown_compress_ratio_keeps_the_stock_cache(plan):
    report = plan(with_text(DEEPSEEK_V41, compress_ratios=[8] * 40))
    assert not report["active"] and "compress ratio of 8" in report["reason"]


def test_pooled_index_keys_take_a_quarter_of_the_bytes(plan):
    assert plan(GLM_53_FLASH)["bytes_per_token"] == 11 * (1024 + 132 // 4) == 11_627


def test_the_layout_is_named_where_it_depends_on_the_gpu(plan, capsys):
    report = plan(DEEPSEEK_V32, "--kv-dtype", "fp8")
    assert report["bytes_per_token_elsewhere"] == {"Blackwell": 43_188}
    assert plan(DEEPSEEK_V32)["layout_note"] is None
    for dtype in ("fp8", "bf16"):
        folder = str(model_folder(DEEPSEEK_V32))
        assert main(["plan", "--model-path", folder, "--kv-dtype", dtype]) == 0
        text = capsys.readouterr().out
        assert ("Hopper" in text) == ("43,188 on Blackwell" in text) == (dtype == "fp8")
