"""Configs for the smallest model that has the same kinds of pool as the real model.

The Scheduler counts tokens and slots, so their sizes in bytes change none of its
decisions.
"""

from __future__ import annotations

from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.configs.model_config import ModelConfig, is_deepseek_v4

from ..traces.tokens import END_OF_TEXT, VOCABULARY

_LATENTS: dict[str, object] = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "bos_token_id": END_OF_TEXT,
    "eos_token_id": END_OF_TEXT,
    "max_position_embeddings": 1 << 30,
    **dict.fromkeys(("num_hidden_layers", "first_k_dense_replace"), 1),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 1),
    **dict.fromkeys(("hidden_size", "kv_lora_rank", "v_head_dim"), 2),
    **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim"), 2),
}
_WITH_STATES = _LATENTS | {
    "architectures": ["KimiLinearForCausalLM"],
    "model_type": "kimi_linear",
    "num_hidden_layers": 2,
    # Unified memory needs rows of at least 16 bytes.
    "kv_lora_rank": 6,
    "linear_attn_config": {
        "kda_layers": [1],
        "full_attn_layers": [2],
        "num_heads": 1,
        "head_dim": 8,
        "short_conv_kernel_size": 4,
    },
}
# SGLang's DeepSeek-V4 pool supports only this row width.
_WITH_WINDOW = _LATENTS | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "head_dim": 512,
    "qk_nope_head_dim": 448,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "compress_ratios": [128],
}
# V4.1, whose window pool SGLang sizes by the running requests and not by a ratio.
_WITH_SOURCES = _WITH_WINDOW | {
    "model_type": "deepseek_v41",
    "compress_ratios": [2],
    **dict.fromkeys(("kv_source_layer_ids", "index_source_layer_ids"), (0,)),
}


def tiny_config_like(model: ModelConfig) -> dict[str, object]:
    if is_deepseek_v4(model.hf_config):
        is_v41 = model.hf_config.model_type == _WITH_SOURCES["model_type"]
        kind = _WITH_SOURCES if is_v41 else _WITH_WINDOW
        return kind | {"sliding_window": model.window_size}
    return _WITH_STATES if mambaish_config(model) else _LATENTS
