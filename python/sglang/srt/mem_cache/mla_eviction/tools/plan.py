"""What a model's latents take and cost, from its config alone."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any

import torch
from transformers import PretrainedConfig

from sglang.srt.configs import model_config as configs
from sglang.srt.mem_cache import memory_pool

from ..latent import latent_layout, mla_layers, prefill_cost
from .driver import publish_server_args
from .tables import format_table

KV_DTYPES = {
    "bf16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
    "fp4": torch.float4_e2m1fn_x2,
}
# SGLang resolves its arguments for this name without asking for a GPU.
NO_MODEL = "dummy"
DEPTHS = (0, 4096, 32768, 131072)
# A config class fills these in from its namesake model when the file leaves them out.
_SHAPE_FIELDS = (
    "hidden_size",
    "num_attention_heads",
    "kv_lora_rank",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    ("num_hidden_layers", "num_layers"),
    ("intermediate_size", "ffn_hidden_size"),
)
_EXPERT_FIELDS = (
    ("n_routed_experts", "num_experts"),
    ("moe_intermediate_size", "expert_ffn_hidden_size"),
    ("num_experts_per_tok", "num_experts_per_token", "moe_topk"),
    ("first_k_dense_replace", "zero_expert_num"),
    ("n_shared_experts", "num_shared_experts", "zero_expert_num"),
    "q_lora_rank",
    "v_head_dim",
)


class NotMLA(ValueError):
    pass


@functools.cache
def load_mla_model(model_path: str) -> configs.ModelConfig:
    """Reads the config of a folder or hub name. It never runs the model's own code."""
    folder = Path(model_path)
    if folder.is_absolute() and not folder.exists():
        raise ValueError(f"There is no folder {model_path}.")
    if folder.is_dir() and not (folder / "config.json").is_file():
        raise ValueError(f"{model_path} has no config.json.")
    try:
        stated = PretrainedConfig.get_config_dict(model_path)[0]
    except OSError as error:
        # Only the parser's own error says what is wrong with the JSON, and where.
        if isinstance(cause := error.__context__, json.JSONDecodeError):
            raise ValueError(f"{error} {cause}") from None
        raise
    if not stated.get("architectures"):
        raise ValueError(f"The config of {model_path} lacks `architectures`.")
    publish_server_args(NO_MODEL, "--log-level", "error")
    try:
        model = configs.ModelConfig(model_path, trust_remote_code=False)
    except (AttributeError, TypeError) as error:
        raise ValueError(
            f"SGLang cannot load the config of {model_path}: {error}"
        ) from None
    if model.attention_arch != configs.AttentionArch.MLA:
        raise NotMLA(f"SGLang does not serve {stated['architectures'][0]} with MLA")

    stated |= stated.get("text_config") or {}
    sparse = any(getattr(model.hf_text_config, n, None) for n in _EXPERT_FIELDS[0])
    for field in (*_SHAPE_FIELDS, *(_EXPERT_FIELDS if sparse else ())):
        names = (field,) if isinstance(field, str) else field
        if stated.keys().isdisjoint(names):
            raise ValueError(f"The config of {model_path} lacks `{names[0]}`. Add it.")
    return model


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
    report: dict[str, Any] = {"version": 1, "model": model_path}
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


def describe(report: dict[str, Any]) -> str:
    if not report["active"]:
        return f"The flag would not be active: {report['reason']}."
    costs = report["flops_per_token_by_depth"]
    by_depth = format_table(
        ["Depth", "GFLOPs to recompute a token", "Against depth 0"],
        (
            [f"{int(depth):,}", f"{flops / 1e9:.4g}", f"{flops / costs['0']:.2f}x"]
            for depth, flops in costs.items()
        ),
    )
    return f"""The flag would be active for {report["model"]} with the installed SGLang.

Latent width:             {report["latent_width"]}
Bytes per token:          {report["bytes_per_token"]:,} ({report["kv_dtype"]})
Compression against MHA:  {report["compression_vs_mha"]}x
{f"Tokens in {report['memory_gib']:g} GiB:":26}{report["tokens_that_fit"]:,}

{by_depth}"""
