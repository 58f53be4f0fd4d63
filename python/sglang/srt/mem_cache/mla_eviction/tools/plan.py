"""What a model's latents take and cost, from its config alone."""

from __future__ import annotations

from typing import Any

import torch

from sglang.srt.configs import model_config as configs
from sglang.srt.mem_cache import memory_pool

from ..flops import mla_layers, prefill_cost
from ..latent import latent_layout
from ..sim.model import NotMLA, load_mla_model
from .reports import JSON_VERSION

KV_DTYPES = {
    "bf16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
    "fp4": torch.float4_e2m1fn_x2,
}
DEPTHS = (0, 4096, 32768, 131072)


def empty_pool(model: configs.ModelConfig, kv_dtype: str) -> Any:
    """SGLang's own pool for all of the model's layers, with no memory behind it."""
    layers, dtype = mla_layers(model), KV_DTYPES[kv_dtype]
    rank, rope = model.kv_lora_rank, model.qk_rope_head_dim
    shape = {"kv_lora_rank": rank, "qk_rope_head_dim": rope, "layer_num": len(layers)}
    shape |= {"size": 1 << 20, "page_size": 64, "dtype": dtype, "device": "meta"}
    if not configs.is_deepseek_dsa(config := model.hf_text_config):
        fp4 = kv_dtype == "fp4"
        pool = memory_pool.MLATokenToKVPoolFP4 if fp4 else memory_pool.MLATokenToKVPool
        return pool(**shape, enable_memory_saver=False)
    if kv_dtype == "fp4":
        raise ValueError("SGLang has no fp4 pool for DSA models. Use bf16 or fp8.")
    return memory_pool.DSATokenToKVPool(
        **shape,
        enable_memory_saver=False,
        index_head_dim=configs.get_dsa_index_head_dim(config),
        skip_topk_layers=[configs.dsa_layer_skips_topk(config, i) for i in layers],
        # In fp8, each 128 values have a 4-byte scale, and the rope part stays bf16.
        kv_cache_dim=rank + rope
        if kv_dtype == "bf16"
        else rank + rank // 32 + 2 * rope,
    )


def plan(model_path: str, kv_dtype: str, memory_gib: float) -> dict[str, Any]:
    report: dict[str, Any] = {"version": JSON_VERSION, "model": model_path}
    try:
        model = load_mla_model(model_path)
    except NotMLA as reason:
        return report | {"active": False, "reason": str(reason)}
    layout, cost = (
        latent_layout(empty_pool(model, kv_dtype), model),
        prefill_cost(model),
    )
    return report | {
        "active": True,
        "kv_dtype": kv_dtype,
        "latent_width": layout.width,
        "bytes_per_token": layout.bytes_per_token,
        "compression_vs_mha": round(layout.compression, 1),
        "memory_gib": memory_gib,
        "tokens_that_fit": int(memory_gib * 2**30) // layout.bytes_per_token,
        "flops_per_token_by_depth": {str(d): cost.at_depth(d) for d in DEPTHS},
    }
