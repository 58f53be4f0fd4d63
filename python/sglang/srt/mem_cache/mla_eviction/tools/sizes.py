"""A pool's tokens as memory."""

import functools

from sglang.srt.configs.hybrid_arch import mambaish_config

from ..latent import latent_layout
from ..sim.model import load_mla_model
from .plan import KV_DTYPES, empty_pool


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
