"""A pool's tokens as memory."""

import argparse
import functools

import msgspec

from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.configs.model_config import is_deepseek_v4

from ..flops import prefill_cost
from ..latent import latent_layout
from ..sim.model import load_mla_model
from ..sim.serving.hardware import ModelCosts
from .plan import KV_DTYPES, empty_pool


class Kernels(msgspec.Struct, frozen=True, kw_only=True):
    """What decides a pool's layout, besides the model and the KV dtype."""

    node: str | None = None
    # SGLang's flags, by their own names. None is SGLang's default.
    attention_backend: str | None = None
    prefill_attention_backend: str | None = None
    decode_attention_backend: str | None = None
    dsa_prefill_backend: str | None = None
    dsa_decode_backend: str | None = None
    enable_deepseek_v4_fp4_indexer: bool = False
    mamba_ssm_dtype: str | None = None


SIZING_FLAGS = frozenset(Kernels.__struct_fields__) - {"node"}


def kernels_of(given: argparse.Namespace, node_name: str) -> Kernels:
    """From SGLang's parsed flags, and the name of one of `NODES`."""
    flags = {name: getattr(given, name) for name in SIZING_FLAGS}
    return Kernels(node=node_name, **flags)


@functools.cache
def bytes_per_token(model_path: str, kv_dtype: str = "bf16") -> int:
    """Over all layers. Each tensor-parallel GPU of a rank holds all of these bytes."""
    if kv_dtype not in KV_DTYPES:
        raise ValueError(
            f"Cannot size an MLA pool in {kv_dtype}. Use one of: "
            f"{', '.join(KV_DTYPES)}."
        )
    model = load_mla_model(model_path)
    return latent_layout(empty_pool(model, kv_dtype), model).bytes_per_token


def has_second_pool(model_path: str) -> bool:
    """Of recurrent states or a window, without which a prefix cannot be resumed."""
    model = load_mla_model(model_path)
    return bool(model.is_hybrid_swa or mambaish_config(model))


def pool_gib(tokens: int, model_path: str, kv_dtype: str = "bf16") -> float:
    return tokens * bytes_per_token(model_path, kv_dtype) / 2**30


@functools.cache
def model_costs(
    model_path: str,
    kv_dtype: str,
    kernels: Kernels = Kernels(),  # noqa: B008
) -> ModelCosts:
    model = load_mla_model(model_path)
    cost, whole = prefill_cost(model), bytes_per_token(model_path, kv_dtype)
    pool, hybrid = empty_pool(model, kv_dtype), mambaish_config(model)
    if is_deepseek_v4(model.hf_config):
        layers = pool.c4_kv_pool.kv_buffer if pool.c4_kv_pool else ()
        latents = sum(layer[0].nbytes for layer in layers) // pool.page_size
    elif model.is_hybrid_swa:
        raise ValueError(
            f"Cannot simulate {model_path}: its sliding-window layers have a pool of "
            "their own, which the simulation lacks."
        )
    else:
        latents = sum(rows.nbytes // len(rows) for rows in pool.kv_buffer if len(rows))
    state_bytes = hybrid.mamba2_cache_params.mamba_cache_per_req if hybrid else 0
    return ModelCosts(cost, whole, whole - latents if cost.top_k else 0, state_bytes)
