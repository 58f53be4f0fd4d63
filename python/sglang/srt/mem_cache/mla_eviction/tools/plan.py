"""What a model's latents take and cost, from its config alone."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec
import torch

from sglang.srt.arg_groups.model_overrides.deepseek_v4 import DSV4_PAGE_SIZE
from sglang.srt.configs import model_config as configs
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool

from ..flops import mla_layers, prefill_cost
from ..latent import latent_layout
from ..sim.model import NotMLA, load_mla_model

_FP8, _FP4 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2
# SGLang's spellings for MLA pools, and two short ones. None is the model's own dtype.
KV_DTYPES = {
    "auto": None,
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp8", "fp8_e4m3"), _FP8),
    "fp8_e5m2": torch.float8_e5m2,
    **dict.fromkeys(("fp4", "nvfp4", "fp4_mx_block16"), _FP4),
}
DEPTHS = (0, 4096, 32768, 131072)


def _auto_dtype(model: configs.ModelConfig) -> torch.dtype:
    """As on the server, fp8 if a ModelOpt or fp8 checkpoint declares it."""
    stated = getattr(model.hf_config, "quantization_config", None)
    side_file = Path(model.model_path, "hf_quant_config.json")
    if not stated and side_file.is_file():
        stated = msgspec.json.decode(side_file.read_bytes(), type=dict).get(
            "quantization"
        )
    if not isinstance(stated, dict):
        return model.dtype
    declared = stated.get("kv_cache_quant_algo")
    if "quant_algo" in stated and (scheme := stated.get("kv_cache_scheme")):
        declared = scheme
        if isinstance(scheme, dict):
            declared = f"{scheme.get('type')}{scheme.get('num_bits')}"
    return _FP8 if str(declared).lower() in ("fp8", "float8") else model.dtype


def empty_pool(model: configs.ModelConfig, kv_dtype: str) -> Any:
    """SGLang's own pool for all of the model's layers, with no memory behind it."""
    if configs.is_deepseek_v4(model.hf_config):
        return _empty_compressed_pool(model, kv_dtype)
    layers, dtype = mla_layers(model), KV_DTYPES[kv_dtype] or _auto_dtype(model)
    if not layers:
        raise ValueError("The model's config gives it no full attention layers.")
    rank, rope = model.kv_lora_rank, model.qk_rope_head_dim
    shape = {"kv_lora_rank": rank, "qk_rope_head_dim": rope, "layer_num": len(layers)}
    shape |= {"size": 1 << 20, "page_size": 64, "dtype": dtype, "device": "meta"}
    if not configs.is_deepseek_dsa(config := model.hf_text_config):
        fp4 = dtype == _FP4
        pool = memory_pool.MLATokenToKVPoolFP4 if fp4 else memory_pool.MLATokenToKVPool
        return pool(**shape, enable_memory_saver=False)
    if kv_dtype == "auto":
        raise ValueError(
            "For DSA models --kv-dtype auto depends on the GPU. Use bf16 or fp8."
        )
    if dtype not in (torch.bfloat16, _FP8):
        raise ValueError(
            f"Cannot size a DSA model's pool in {kv_dtype}. Use bf16 or fp8."
        )
    return memory_pool.DSATokenToKVPool(
        **shape,
        enable_memory_saver=False,
        index_head_dim=configs.get_dsa_index_head_dim(config),
        skip_topk_layers=[configs.dsa_layer_skips_topk(config, i) for i in layers],
        # In fp8, each 128 values have a 4-byte scale, and the rope part stays bf16.
        kv_cache_dim=rank + rank // 32 + 2 * rope if dtype == _FP8 else rank + rope,
    )


def _empty_compressed_pool(model: configs.ModelConfig, kv_dtype: str) -> Any:
    """As on CUDA, where DeepSeek-V4's rows are fp8 whichever type is asked for."""
    if KV_DTYPES[kv_dtype] not in (None, torch.bfloat16, _FP8):
        raise ValueError(f"Cannot size DeepSeek-V4's pool in {kv_dtype}. Use fp8.")
    tokens, layers = 1 << 20, model.num_hidden_layers
    return DeepSeekV4TokenToKVPool(
        max_num_reqs=1,
        full_size=tokens,
        c4_size=tokens // 4,
        c128_size=tokens // 128,
        **dict.fromkeys(("swa_size", "page_size", "swa_page_size"), DSV4_PAGE_SIZE),
        **dict.fromkeys(("c4_state_pool_size", "c128_state_pool_size"), 1),
        **dict.fromkeys(("c4_state_dtype", "c128_state_dtype"), torch.float32),
        dtype=_FP8,
        qk_nope_head_dim=model.qk_nope_head_dim,
        qk_rope_head_dim=model.qk_rope_head_dim,
        indexer_head_dim=model.index_head_dim,
        layer_num=layers,
        compression_ratios=model.compress_ratios[:layers],
        device="meta",
        enable_memory_saver=False,
    )


def plan(model_path: str, kv_dtype: str, memory_gib: float) -> dict[str, Any]:
    if kv_dtype not in KV_DTYPES:
        raise ValueError(
            f"Cannot size an MLA pool with --kv-dtype {kv_dtype}. "
            f"Use one of: {', '.join(KV_DTYPES)}."
        )
    try:
        model = load_mla_model(model_path)
    except NotMLA as reason:
        return {"active": False, "reason": str(reason)}
    layout, cost = (
        latent_layout(empty_pool(model, kv_dtype), model),
        prefill_cost(model),
    )
    return {
        "active": True,
        "kv_dtype": "fp8" if configs.is_deepseek_v4(model.hf_config) else kv_dtype,
        "latent_width": layout.width,
        "bytes_per_token": layout.bytes_per_token,
        "compression_vs_mha": round(layout.compression, 1),
        "memory_gib": memory_gib,
        "tokens_that_fit": int(memory_gib * 2**30) // layout.bytes_per_token,
        "flops_per_token_by_depth": {str(d): cost.at_depth(d) for d in DEPTHS},
    }
