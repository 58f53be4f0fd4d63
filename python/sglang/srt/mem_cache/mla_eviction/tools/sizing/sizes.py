"""A token's bytes and FLOPs, given the model, KV dtype, GPU and SGLang's flags."""

from __future__ import annotations

import argparse
import functools

import msgspec
import torch

from sglang.srt.configs import model_config as configs
from sglang.srt.configs.hybrid_arch import mambaish_config

from ...model.flops import decode_flops, mla_layers, prefill_cost
from ..simulate.hardware import DEFAULT_NODE, ModelCosts
from .model_config import load_mla_model
from .nodes import NODE_MEMORY
from .quantization import stated_quantization
from .server_pool import Launch, PoolBytes, measure_pool

_FP8, _FP4 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2
# SGLang's spellings for MLA pools, and two short ones. None is the model's own dtype.
KV_DTYPES = {
    "auto": None,
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp8", "fp8_e4m3"), _FP8),
    "fp8_e5m2": torch.float8_e5m2,
    **dict.fromkeys(("fp4", "nvfp4", "fp4_mx_block16"), _FP4),
}
# The only KV dtypes that SGLang accepts for a model with sparse attention.
_SPARSE_DTYPES = {None: "auto", torch.bfloat16: "bfloat16", _FP8: "fp8_e4m3"}


class Kernels(msgspec.Struct, frozen=True, kw_only=True):
    """What decides a pool's layout, besides the model and the KV dtype."""

    # With None the GPU is unknown, and sizes are Hopper's.
    node: str | None = None
    # Whether each request's attention heads are split across several GPUs.
    splits_heads: bool = True
    has_host_tier: bool = False
    # SGLang's flags, by their own names and with its defaults.
    dsa_prefill_backend: str | None = None
    dsa_decode_backend: str | None = None
    dsv4_attn_backend: str = "auto"
    enable_fp4_indexer: bool = False
    enable_deepseek_v4_fp4_indexer: bool = False
    mamba_ssm_dtype: str | None = None


# --attention-backend is not a sizing flag: no CUDA backend changes a pool's rows.
SIZING_FLAGS = frozenset(Kernels.__struct_fields__[3:])


def name_of(dtype: torch.dtype) -> str:
    """Returns the dtype's first name in `KV_DTYPES`, or `auto` if it has none."""
    return next((name for name, each in KV_DTYPES.items() if each == dtype), "auto")


def kernels_of(given: argparse.Namespace, node_name: str, gpus: int) -> Kernels:
    """Picks the kernels from SGLang's parsed flags, for a replica of `gpus`."""
    return Kernels(
        node=node_name,
        splits_heads=given.attn_dp_size < gpus,
        has_host_tier=given.enable_hierarchical_cache,
        **{name: getattr(given, name) for name in SIZING_FLAGS},
    )


_DEFAULTS = Kernels()


def pool_bytes(
    model_path: str, kv_dtype: str, kernels: Kernels = _DEFAULTS
) -> PoolBytes:
    return _pool_bytes(model_path, kv_dtype, kernels)


# Separate from `pool_bytes`, so that calls with and without the default argument share
# a cache entry.
@functools.cache
def _pool_bytes(model_path: str, kv_dtype: str, kernels: Kernels) -> PoolBytes:
    return measure_pool(pool_launch(model_path, kv_dtype, kernels))


def pool_launch(model_path: str, kv_dtype: str, kernels: Kernels) -> Launch:
    """Returns the minimal launch from which SGLang can lay out such a pool."""
    if kv_dtype not in KV_DTYPES:
        raise ValueError(
            f"Cannot size an MLA pool with --kv-dtype {kv_dtype}. "
            f"Use one of: {', '.join(KV_DTYPES)}."
        )
    model, dtype = load_mla_model(model_path), KV_DTYPES[kv_dtype]
    # Only validates. Unlike SGLang's error, this one names the missing or bad field.
    prefill_cost(model)
    if not mla_layers(model):
        raise ValueError("The model's config gives it no full attention layers.")
    flags: dict[str, object] = {"mamba_ssm_dtype": kernels.mamba_ssm_dtype}
    if configs.is_deepseek_v4(model.hf_config):
        if dtype not in _SPARSE_DTYPES:
            raise ValueError(f"Cannot size DeepSeek-V4's pool in {kv_dtype}. Use fp8.")
        # DeepSeek-V4's rows are fp8, whichever dtype is requested.
        dtype = None
        flags["dsv4_attn_backend"] = kernels.dsv4_attn_backend
        flags["tp_size"] = 2 if kernels.splits_heads else 1
    elif configs.is_deepseek_dsa(model.hf_config):
        if dtype is None and kernels.node is None:
            raise ValueError(
                "For DSA models --kv-dtype auto depends on the GPU. Use bf16 or fp8."
            )
        if dtype not in _SPARSE_DTYPES:
            raise ValueError(
                f"Cannot size a DSA model's pool in {kv_dtype}. Use bf16 or fp8."
            )
        flags["kv_cache_dtype"] = _SPARSE_DTYPES[dtype]
        flags["dsa_prefill_backend"] = kernels.dsa_prefill_backend
        flags["dsa_decode_backend"] = kernels.dsa_decode_backend
    elif dtype is None:
        dtype = _auto_dtype(model)
    return Launch(
        model_path=model_path,
        node=NODE_MEMORY[kernels.node or DEFAULT_NODE],
        flags=flags,
        unchecked={
            "enable_fp4_indexer": kernels.enable_fp4_indexer,
            "enable_deepseek_v4_fp4_indexer": kernels.enable_deepseek_v4_fp4_indexer,
            # With a host tier, a layer that reuses another layer's latents still gets
            # rows of its own.
            "enable_hierarchical_cache": kernels.has_host_tier,
        },
        dtype=dtype,
    )


def _auto_dtype(model: configs.ModelConfig) -> torch.dtype:
    """Resolves `auto` as the server does: fp8 if the checkpoint declares it."""
    stated = stated_quantization(model)
    declared = stated.get("kv_cache_quant_algo")
    if "quant_algo" in stated and (scheme := stated.get("kv_cache_scheme")):
        declared = scheme
        if isinstance(scheme, dict):
            declared = f"{scheme.get('type')}{scheme.get('num_bits')}"
    return _FP8 if str(declared).lower() in ("fp8", "float8") else model.dtype


def bytes_per_token(
    model_path: str, kv_dtype: str = "bf16", kernels: Kernels = _DEFAULTS
) -> int:
    """Sums over all layers. Each tensor-parallel GPU of a rank holds a full copy."""
    return pool_bytes(model_path, kv_dtype, kernels).layout.bytes_per_token


def other_layouts(model_path: str, kv_dtype: str) -> dict[str, int]:
    """Returns bytes per token on the GPUs whose default layout is not Hopper's."""
    model = load_mla_model(model_path)
    if not prefill_cost(model).top_k:
        return {}
    others = {"Blackwell": Kernels(node="b200")}
    if configs.is_deepseek_v4(model.hf_config):
        others["Blackwell with DP attention"] = Kernels(node="b200", splits_heads=False)
    sizes = {
        name: bytes_per_token(model_path, kv_dtype, kernels)
        for name, kernels in others.items()
    }
    hopper = bytes_per_token(model_path, kv_dtype)
    return {name: size for name, size in sizes.items() if size != hopper}


def layout_note(model_path: str, kv_dtype: str) -> str | None:
    """Returns a note for a report with no GPU given, if the sizes depend on the GPU."""
    if not (others := other_layouts(model_path, kv_dtype)):
        return None
    hopper = bytes_per_token(model_path, kv_dtype)
    sizes = ", and ".join(f"{size:,} on {name}" for name, size in others.items())
    return (
        f"Sizes are for SGLang's default layout on Hopper, where a token takes "
        f"{hopper:,} bytes. It takes {sizes}."
    )


def has_second_pool(model_path: str) -> bool:
    """Whether resuming a prefix also takes recurrent states or a sliding window."""
    model = load_mla_model(model_path)
    return bool(model.is_hybrid_swa or mambaish_config(model))


def pool_gib(tokens: float, model_path: str, kv_dtype: str = "bf16") -> float:
    return tokens * bytes_per_token(model_path, kv_dtype) / 2**30


@functools.cache
def model_costs(
    model_path: str, kv_dtype: str, kernels: Kernels = _DEFAULTS
) -> ModelCosts:
    model = load_mla_model(model_path)
    cost = prefill_cost(model)
    pool = pool_bytes(model_path, kv_dtype, kernels)
    whole = pool.layout.bytes_per_token
    index = whole - pool.selected_bytes_per_token if cost.top_k else 0
    return ModelCosts(cost, decode_flops(model), whole, index, pool.state_bytes)
