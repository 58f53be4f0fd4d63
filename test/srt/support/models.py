"""Each model family's config, and its real pool."""

import torch

from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.mem_cache import memory_pool
from sglang_mla_eviction.tools.replay.driver import publish_server_args
from support.inputs import DEEPSEEK_V3, model_folder

DSA = {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}
DEEPSEEK_V32 = DEEPSEEK_V3 | DSA | {"architectures": ["DeepseekV32ForCausalLM"]}
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
KIMI_LINEAR = {
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "architectures": ["KimiLinearForCausalLM"],
    "model_type": "kimi_linear",
    "dtype": "bfloat16",
    "hidden_size": 2304,
    "num_hidden_layers": 27,
    "num_attention_heads": 32,
    "v_head_dim": 128,
    "q_lora_rank": None,
    "mla_use_nope": True,
    "intermediate_size": 9216,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1024,
    "num_experts": 256,
    "num_experts_per_token": 8,
    "num_shared_experts": 1,
    "linear_attn_config": {
        "full_attn_layers": [4, 8, 12, 16, 20, 24, 27],
        "kda_layers": [
            1,
            2,
            3,
            5,
            6,
            7,
            9,
            10,
            11,
            13,
            14,
            15,
            17,
            18,
            19,
            21,
            22,
            23,
            25,
            26,
        ],
        "num_heads": 32,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
    },
}
_MXFP4 = {"num_bits": 4, "type": "float", "group_size": 32}
_K3_ATTENTION_LAYERS = [*range(4, 93, 4), 93]
KIMI_K3 = {
    "architectures": ["KimiK3ForConditionalGeneration"],
    "model_type": "kimi_k3",
    "dtype": "bfloat16",
    "text_config": KIMI_LINEAR | {
        "hidden_size": 7168, "num_hidden_layers": 93, "intermediate_size": 33792,
        "num_attention_heads": 96, "num_key_value_heads": 96, "q_lora_rank": 1536,
        "num_experts": 896, "num_experts_per_token": 16, "num_shared_experts": 2,
        "moe_intermediate_size": 3072, "routed_expert_hidden_size": 3584,
        "max_position_embeddings": 1 << 20,
        "linear_attn_config": {
            "full_attn_layers": _K3_ATTENTION_LAYERS,
            "kda_layers": sorted({*range(1, 94)} - {*_K3_ATTENTION_LAYERS}),
            "num_heads": 96, "head_dim": 128, "short_conv_kernel_size": 4,
        },
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "config_groups": {"experts": {"weights": _MXFP4}},
            "ignore": ["re:.*self_attn.*", "re:.*shared_experts.*", "re:.*lm_head.*"],
        },
    },
}  # fmt: skip
DEEPSEEK_V4 = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "max_position_embeddings": 1 << 20,
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_lora_rank": 1024,
    "o_groups": 8,
    "sliding_window": 128,
    "compress_ratios": [
        0,
        0,
        4,
        128,
        4,
        128,
        4,
        128,
        4,
        128,
        4,
        128,
        4,
        128,
        4,
        128,
        4,
        128,
        4,
        128,
        4,
        128,
        4,
        128,
        4,
        128,
        4,
        128,
        4,
        128,
        4,
        128,
        4,
        128,
        4,
        128,
        4,
        128,
        4,
        128,
        4,
        128,
        4,
        0,
    ],
    "index_topk": 512,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
}
DEEPSEEK_V41 = {
    "architectures": ["DeepseekV41ForCausalLM"],
    "model_type": "deepseek_v41",
    "dtype": "bfloat16",
    "text_config": {
        "hidden_size": 5120,
        "num_hidden_layers": 40,
        "num_attention_heads": 64,
        "num_key_value_heads": 1,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "q_lora_rank": 1280,
        "o_lora_rank": 1024,
        "o_groups": 8,
        "sliding_window": 128,
        "compress_ratios": [0] * 2 + [2] * 18 + [1] * 20 + [0] * 3,
        "kv_source_layer_ids": [2, 8, 14, 20],
        "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
        "candidate_source_layer_id": 20,
        "candidate_topk_blocks": 2048,
        "candidate_block_size": 8,
        "index_topk": 512,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "moe_intermediate_size": 2304,
        "n_routed_experts": 384,
        "n_shared_experts": 1,
        "num_experts_per_tok": 6,
        "hc_mult": 4,
    },
}
GLM_53_FLASH = {
    "architectures": ["Glm5NextForConditionalGeneration"],
    "model_type": "glm5_next",
    "text_config": {
        "dtype": "bfloat16",
        "hidden_size": 4096,
        "num_hidden_layers": 45,
        "num_attention_heads": 64,
        "num_key_value_heads": 64,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 256,
        "qk_rope_head_dim": 0,
        "v_head_dim": 256,
        "linear_attn_config": {
            "full_attn_layers": list(range(3, 45, 4)),
            "kda_layers": [layer for layer in range(45) if layer % 4 != 3],
            "num_heads": 64,
            "head_dim": 128,
            "short_conv_kernel_size": 4,
        },
        "index_topk": 2048,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_kpool": 4,
        "index_kpool_compress": True,
        "intermediate_size": 12288,
        "first_k_dense_replace": 3,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 288,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
    },
}


def with_text(config, **fields):
    return config | {"text_config": config["text_config"] | fields}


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
