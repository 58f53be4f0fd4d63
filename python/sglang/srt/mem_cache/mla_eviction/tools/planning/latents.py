"""The memory and prefill FLOPs of a model's tokens, from its config alone."""

from __future__ import annotations

from sglang.srt.configs.model_config import is_deepseek_v4

from ...model.flops import prefill_cost
from ..sizing.model_config import NotMLA, load_mla_model
from ..sizing.sizes import Kernels, layout_note, other_layouts, pool_bytes

DEPTHS = (0, 4096, 32768, 131072)


def plan(
    model_path: str, kv_dtype: str, memory_gib: float, kernels: Kernels | None = None
) -> dict[str, object]:
    """Returns the report. Without `kernels` the GPU is unknown, so the report also
    lists the GPUs on which the sizes differ."""
    try:
        layout = pool_bytes(model_path, kv_dtype, kernels or Kernels()).layout
    except NotMLA as reason:
        return {"active": False, "reason": str(reason)}
    model = load_mla_model(model_path)
    cost = prefill_cost(model)
    return {
        "active": True,
        "kv_dtype": "fp8" if is_deepseek_v4(model.hf_config) else kv_dtype,
        "latent_width": layout.width,
        "bytes_per_token": layout.bytes_per_token,
        "bytes_per_token_elsewhere": {}
        if kernels
        else other_layouts(model_path, kv_dtype),
        "layout_note": None if kernels else layout_note(model_path, kv_dtype),
        "compression_vs_mha": round(layout.compression, 1),
        "memory_gib": memory_gib,
        "tokens_that_fit": int(memory_gib * 2**30) // layout.bytes_per_token,
        "flops_per_token_by_depth": {str(d): cost.at_depth(d) for d in DEPTHS},
    }
