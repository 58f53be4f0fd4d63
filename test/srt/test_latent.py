"""Bytes from real pools, and cost from each model family's config."""

import json
from pathlib import Path

import pytest
import torch
from harness import DEEPSEEK_V3, FLAG, model_folder, publish_server_args
from random_operations import Operations

from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.mem_cache import memory_pool
from sglang_mla_eviction.flops import mla_layers, prefill_cost
from sglang_mla_eviction.latent import latent_layout
from sglang_mla_eviction.sim.driver import Driver, build_cache

DSA = {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}
DEEPSEEK_V32 = DEEPSEEK_V3 | DSA | {"architectures": ["DeepseekV32ForCausalLM"]}
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
KIMI_LINEAR, DEEPSEEK_V4 = (
    json.loads(
        (Path(__file__).parents[2] / f"benchmark/{name}/config.json").read_text()
    )
    for name in ("kimi-linear", "deepseek-v4-flash")
)


def like_v3(architecture, model_type, hidden, layers, heads, dense, **fields):
    return DEEPSEEK_V3 | fields | {
        "architectures": [architecture],
        "model_type": model_type,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "intermediate_size": dense,
    }  # fmt: skip


def experts(first, width, routed, active, shared=1):
    return {
        "first_k_dense_replace": first,
        "moe_intermediate_size": width,
        "n_routed_experts": routed,
        "num_experts_per_tok": active,
        "n_shared_experts": shared,
    }


V2 = ("DeepseekV2ForCausalLM", "deepseek_v2")
GLM_HEADS = {"qk_nope_head_dim": 192, "v_head_dim": 256}
# Config; bf16 bytes per token; FLOPs per token of context; and the makers' rounded
# count of active parameters, less the embeddings and output head that it may include.
FAMILIES = {
    "DeepSeek-V2-Lite": (
        like_v3(*V2, 2048, 27, 16, 10944, q_lora_rank=None)
        | experts(1, 1408, 64, 6, 2),
        31_104, 2 * 27 * 16 * 320, 2.4e9 - 0.2e9,
    ),
    "DeepSeek-V2": (
        like_v3(*V2, 5120, 60, 128, 12288, **experts(1, 1536, 160, 6, 2)),
        69_120, 2 * 60 * 128 * 320, 21e9 - 0.5e9,
    ),
    "DeepSeek-V3": (DEEPSEEK_V3, 70_272, 2 * 61 * 128 * 320, 37e9 - 0.9e9),
    "DeepSeek-V3.2": (DEEPSEEK_V32, 78_324, 2 * 61 * 64 * 128, 37e9 - 0.9e9),
    "Kimi K2": (
        DEEPSEEK_V3 | {"num_attention_heads": 64} | experts(1, 2048, 384, 8),
        70_272, 2 * 61 * 64 * 320, 32e9 - 1.2e9,
    ),
    "GLM-4-MoE-Lite": (
        like_v3(
            "Glm4MoeLiteForCausalLM", "glm4_moe_lite", 2048, 47, 20, 10240,
            q_lora_rank=768, **GLM_HEADS, **experts(1, 1536, 64, 4),
        ),
        54_144, 2 * 47 * 20 * 512, 3.2e9,
    ),
    "GLM-5": (
        like_v3(
            "GlmMoeDsaForCausalLM", "glm_moe_dsa", 6144, 78, 64, 12288,
            q_lora_rank=2048, **GLM_HEADS, **DSA | {"index_n_heads": 32},
        ),
        100_152, 2 * 78 * 32 * 128, 40e9,
    ),
    "LongCat-Flash": (
        LATENT | {
            "architectures": ["LongcatFlashForCausalLM"], "model_type": "longcat_flash",
            "hidden_size": 6144, "num_layers": 28, "num_attention_heads": 64,
            "q_lora_rank": 1536, "v_head_dim": 128, "ffn_hidden_size": 12288,
            "expert_ffn_hidden_size": 2048, "n_routed_experts": 512, "moe_topk": 12,
            "zero_expert_num": 256, "dtype": "bfloat16",
        },
        64_512, 2 * 56 * 64 * 320, 27e9 - 0.8e9,
    ),
    "MiniCPM3": (
        {
            "architectures": ["MiniCPM3ForCausalLM"], "model_type": "llama",
            "hidden_size": 2560, "num_hidden_layers": 62, "num_attention_heads": 40,
            "q_lora_rank": 768, "kv_lora_rank": 256, "qk_nope_head_dim": 64,
            "qk_rope_head_dim": 32, "intermediate_size": 6400, "dtype": "bfloat16",
        },
        35_712, 2 * 62 * 40 * 160, 4e9 - 0.2e9,
    ),
    "Mistral Large 3": (
        like_v3(
            "MistralLarge3ForCausalLM", "deepseek_v3", 7168, 61, 128, 16384,
            **experts(3, 4096, 128, 4),
        ),
        70_272, 2 * 61 * 128 * 320, 39e9 - 0.9e9,
    ),
    "Kimi-Linear": (KIMI_LINEAR, 8_064, 2 * 7 * 32 * 320, 3e9 - 0.4e9),
}  # fmt: skip


def load(config):
    publish_server_args(model_folder())
    return ModelConfig(str(model_folder(config)))


def new_pool(kind, layers=61, rank=512, rope=64, tokens=1 << 20):
    shape = {"size": tokens, "page_size": 64, "layer_num": layers, "device": "meta"}
    shape |= {"kv_lora_rank": rank, "qk_rope_head_dim": rope}
    shape["enable_memory_saver"] = False
    dtype = torch.float8_e4m3fn if "fp8" in kind else torch.bfloat16
    if kind == "fp4":
        return memory_pool.MLATokenToKVPoolFP4(dtype=torch.float4_e2m1fn_x2, **shape)
    if "dsa" in kind:
        width = 656 if "fp8" in kind else rank + rope
        return memory_pool.DSATokenToKVPool(
            dtype=dtype, index_head_dim=128, kv_cache_dim=width, **shape
        )
    return memory_pool.MLATokenToKVPool(dtype=dtype, **shape)


POOL_BYTES = {
    "bf16": 70_272,
    "fp8": 35_136,
    "fp4": 19_764,
    "dsa bf16": 78_324,
    "dsa fp8": 48_068,
}


@pytest.mark.parametrize("kind", POOL_BYTES)
def test_bytes_per_token_come_from_the_pool(kind):
    model = load(DEEPSEEK_V3)
    layout = latent_layout(new_pool(kind), model)
    assert (layout.width, layout.bytes_per_token) == (576, POOL_BYTES[kind])
    assert layout.pool_bytes == POOL_BYTES[kind] << 20
    assert layout.mha_bytes_per_token == 61 * 128 * 320 * 2


@pytest.mark.parametrize("kind", POOL_BYTES)
def test_each_kind_of_pool_evicts_by_its_models_cost(kind):
    model = load(DEEPSEEK_V32 if "dsa" in kind else DEEPSEEK_V3)
    args = publish_server_args(model_folder(), "--page-size", 64, FLAG)
    cache = build_cache(args, 1024, 1024, new_pool(kind, tokens=1024), model)
    assert bool(cache.cost.top_k) == ("dsa" in kind)
    walk = Operations(Driver(cache), seed=0)
    walk.run(1000)
    assert walk.evicted


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gets_its_own_bytes_and_cost(family):
    config, bytes_per_token, per_context_token, active_parameters = FAMILIES[family]
    model = load(config)
    cost = prefill_cost(model)
    assert cost.per_context_token == per_context_token
    assert cost.per_token == pytest.approx(2 * active_parameters, rel=0.06)
    kind = "dsa" if cost.top_k else "bf16"
    layers = len(mla_layers(model))
    pool = new_pool(kind, layers, model.kv_lora_rank, model.qk_rope_head_dim)
    assert latent_layout(pool, model).bytes_per_token == bytes_per_token


def test_kimi_k3s_narrow_experts_and_output_gate_count():
    def weights_added(**fields):
        with_fields, plain = (load(KIMI_LINEAR | more) for more in (fields, {}))
        return (prefill_cost(with_fields).per_token - prefill_cost(plain).per_token) / 2

    experts_saved, projections = 8 * 3 * 1024 * (2304 - 768), 2 * 2304 * 768
    narrow = weights_added(routed_expert_hidden_size=768)
    assert narrow == 26 * (projections - experts_saved)
    assert weights_added(mla_use_output_gate=True) == 7 * 2304 * 32 * 128


def test_a_rank_with_no_latents_builds_the_same_cache_as_the_others():
    pool = new_pool("bf16", layers=0, tokens=1024)
    args = publish_server_args(model_folder(), "--page-size", 64, FLAG)
    cache = build_cache(args, 1024, 1024, pool)
    assert cache.policy_active
    assert (cache.layout.pool_bytes, cache.layout.compression) == (0, 1)


def test_sparse_attention_has_the_flatter_curve():
    dense, sparse = prefill_cost(load(DEEPSEEK_V3)), prefill_cost(load(DEEPSEEK_V32))
    assert dense.at_depth(100_000) / dense.at_depth(0) == pytest.approx(8, abs=0.1)
    assert sparse.at_depth(100_000) / sparse.at_depth(0) == pytest.approx(2.5, abs=0.1)


@pytest.mark.parametrize(
    "family, field",
    [("MiniCPM3", "qk_nope_head_dim"), ("Kimi-Linear", "moe_intermediate_size")],
)
def test_a_missing_field_is_named(family, field):
    config = {k: v for k, v in FAMILIES[family][0].items() if k != field}
    with pytest.raises(ValueError, match=f"`{field}`.*config lacks it"):
        prefill_cost(load(config))
