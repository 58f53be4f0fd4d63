"""The limits on DCP that SGLang checks only as it builds the attention backend."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from sglang.srt.arg_groups.model_override_base import attention_backends_of
from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.configs.model_config import is_deepseek_dsa, is_deepseek_v4

if TYPE_CHECKING:
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator

    from .server_pool import Launch

_BLACKWELL_BACKENDS = "trtllm_mla", "cutedsl_mla"
_BACKENDS_WITHOUT_DRAFTS = "fa3", "trtllm_mla"
_DRAFTS_WITH_HICACHE = "DSPARK", "DFLASH"


def check_dcp(configurator: KVCacheConfigurator, launch: Launch, draft: object) -> None:
    """Raises ValueError if DCP would not run. `draft` is --speculative-algorithm."""
    if reason := _obstacle(configurator, launch, draft and str(draft).upper()):
        raise ValueError(f"SGLang cannot use --dcp-size here: {reason}.")


def _obstacle(
    configurator: KVCacheConfigurator, launch: Launch, draft: object
) -> str | None:
    config = configurator.model_config.hf_config
    args = resolving_view(configurator.server_args)
    backend = attention_backends_of(args)[1]
    if is_deepseek_v4(config):
        return "DeepSeek-V4's pool is never sharded"
    needs_blackwell = is_deepseek_dsa(config) or backend in _BLACKWELL_BACKENDS
    if needs_blackwell and launch.node.capability[0] < 10:
        return "this model's attention backend supports DCP only on Blackwell"
    if draft and backend in _BACKENDS_WITHOUT_DRAFTS:
        return f"the {backend} backend supports DCP only without speculative decoding"
    if draft and args.enable_hierarchical_cache and draft not in _DRAFTS_WITH_HICACHE:
        return f"with HiCache, the draft must be {' or '.join(_DRAFTS_WITH_HICACHE)}"
    if backend == "flashmla" and configurator.kv_cache_dtype == torch.float8_e4m3fn:
        return "the flashmla backend supports DCP only without fp8 KV"
    return None
