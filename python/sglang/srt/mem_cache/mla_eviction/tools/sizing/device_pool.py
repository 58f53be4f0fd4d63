"""Estimates the pool size that a launch line gives, by SGLang's rules and with no GPU.

A server measures the free memory before and after it loads the weights. Only those two
figures are our own estimates.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from types import SimpleNamespace

import msgspec
import torch

from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.mem_cache import kv_cache_configurator
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.runtime_context import get_exec, get_parallel, get_schedule
from sglang.srt.server_args import ServerArgs

from ..workers import run_in_workers
from .dcp import check_dcp
from .quantization import quantization_of
from .server_pool import Launch, configurator_for, refusals_as_errors
from .weights import Shards, weight_bytes

_GIB = 1 << 30
# The memory that the CUDA context and NCCL take before the weights load, from logs of
# eight H200s.
_CONTEXT_GIB = 2.5
# The flags that are passed to SGLang for the estimate. Other flags might import a
# library that needs a GPU.
_RESOLVED = re.compile(
    r"(tp|attn_dp|dcp|ep|page|chunked_prefill|moe_dense_tp|max_mamba_cache)_size|nnodes"
    r"|mem_fraction_static|max_(total_tokens|running_requests|prefill_tokens)"
    r"|context_length|moe_a2a_backend|enable_dp_lm_head|disable_overlap_schedule"
    r"|(disable_\w+_)?cuda_graph(_max_bs\w*|_bs\w*)?|swa_full_tokens_ratio|language_only"
    r"|mamba_(full_memory_ratio|radix_cache_strategy)"
    r"|disaggregation_(mode|decode_extra_slots|decode_enable_radix_cache)"
)
# SGLang also needs these flags to decide whether DCP can run.
_RESOLVED_UNDER_DCP = re.compile(r"(prefill_|decode_)?attention_backend")
_READ_HERE = "quantization", "ep_num_redundant_experts"
_SPECULATIVE = re.compile(r"speculative_(algorithm|num_\w+|eagle_topk)")


class DoesNotFit(ValueError):
    """The launch line needs more memory than the node has."""


class DevicePool(msgspec.Struct, frozen=True, kw_only=True):
    """What each GPU of a data-parallel rank holds. Under DCP, the tokens and the page
    size are those of the whole rank."""

    mem_fraction_static: float
    # None if the memory for KV was given.
    weight_bytes: int | None
    quantization: str | None
    draft_layers: int
    kv_dtype: torch.dtype
    page_size: int
    tokens: int
    # The bytes of all those tokens, including a draft's KV and DeepSeek-V4's window.
    token_bytes: int
    # A hybrid's recurrent states.
    state_bytes: int
    state_slots: int
    max_running_requests: int
    context_tokens: int


# Layouts that differ only in their host or storage tier share an estimate, which saves
# starting a worker for each.
_estimates: dict[str, DevicePool] = {}


def sizes_the_pool(name: str) -> bool:
    """Whether the estimate depends on the field of ServerArgs with that name."""
    own = *_READ_HERE, "hicache_host_memory_fraction"
    return name in own or bool(_RESOLVED.fullmatch(name))


def has_own_draft(flags: Mapping[str, object]) -> bool:
    """Whether the flags speculate with the model's own MTP layers."""
    algorithm = str(flags.get("speculative_algorithm")).upper()
    has_other = flags.get("speculative_draft_model_path") is not None
    return algorithm in ("EAGLE", "NEXTN") and not has_other


def estimate_pool(
    launch: Launch, flags: Mapping[str, object], kv_gib: float | None = None
) -> DevicePool:
    """`flags` are fields of ServerArgs. `kv_gib` overrides the estimate of the memory
    that is left for KV after the weights."""
    has_dcp = flags.get("dcp_size", 1) != 1
    resolved = {
        name: value
        for name, value in flags.items()
        if name in ServerArgs.__struct_fields__
        and (
            _RESOLVED.fullmatch(name)
            or (has_own_draft(flags) and _SPECULATIVE.fullmatch(name))
            or (has_dcp and _RESOLVED_UNDER_DCP.fullmatch(name))
        )
    }
    if has_dcp and launch.unchecked["enable_hierarchical_cache"]:
        resolved["enable_hierarchical_cache"] = True
    launch = msgspec.structs.replace(launch, flags=launch.flags | resolved)
    own = {name: flags.get(name) for name in (*_READ_HERE, "speculative_algorithm")}
    if (key := repr((launch, own, kv_gib))) not in _estimates:
        (_estimates[key],) = run_in_workers(
            lambda *_: _estimate(launch, own, kv_gib), [launch], jobs=1
        )
    return _estimates[key]


def _estimate(
    launch: Launch, flags: Mapping[str, object], kv_gib: float | None
) -> DevicePool:
    with refusals_as_errors(launch):
        configurator = configurator_for(launch)
    model, fraction = configurator.model_config, get_schedule().mem_fraction_static
    if (dcp_size := get_parallel().dcp_size) > 1:
        check_dcp(configurator, launch, flags.get("speculative_algorithm"))
    if not 0 < fraction <= 1:
        raise ValueError(
            f"--mem-fraction-static must be above 0 and at most 1, and is {fraction:g}."
        )
    free_gib = launch.node.gpu_mib / 1024 - _CONTEXT_GIB
    draft_layers = configurator.spec_aux_config.eagle_draft_num_layers or 0
    weights = quantization = None
    if kv_gib is None:
        quantization, weights = _weights(model, flags, draft_layers)
        kv_gib = fraction * free_gib - weights / _GIB
        if kv_gib <= 0:
            raise DoesNotFit(
                f"The model does not fit. Its weights ({quantization}) take about "
                f"{weights / _GIB:,.1f} GiB on each GPU. --mem-fraction-static "
                f"{fraction:g} allows {fraction * free_gib:.1f} of the {free_gib:.1f} "
                "GiB that are free. Use more GPUs, or smaller weights. If the config "
                "does not state their format, pass --quantization."
            )
    with refusals_as_errors(launch):
        tokens, token_bytes, running = _size(configurator, free_gib, kv_gib)
    hybrid = configurator.mambaish_config
    state = hybrid.mamba2_cache_params.mamba_cache_per_req if hybrid else 0
    state_slots = get_schedule().max_mamba_cache_size if hybrid else 0
    return DevicePool(
        mem_fraction_static=fraction,
        weight_bytes=weights,
        quantization=quantization,
        draft_layers=draft_layers,
        kv_dtype=configurator.kv_cache_dtype,
        page_size=configurator.page_size * dcp_size,
        tokens=tokens * dcp_size,
        token_bytes=token_bytes,
        state_bytes=state * state_slots,
        state_slots=state_slots,
        max_running_requests=running,
        context_tokens=model.context_len,
    )


def _weights(
    model: ModelConfig, flags: Mapping[str, object], draft_layers: int
) -> tuple[str, int]:
    parallel = get_parallel()
    gpus, attention = parallel.tp_size, parallel.attn_tp_size
    shards = Shards(
        attention=attention,
        experts=gpus,
        # With all-to-all dispatch, each GPU holds the shared experts unsharded.
        shared_experts=gpus if get_exec().moe.moe_a2a_backend == "none" else 1,
        dense_mlp=parallel.moe_dense_tp_size or gpus,
        output_head=attention if parallel.enable_dp_lm_head else gpus,
    )
    flag, redundant = flags.get("quantization"), flags.get("ep_num_redundant_experts")
    assert isinstance(flag, str | None) and isinstance(redundant, int | None)
    kind = quantization_of(model, flag)
    return kind.name, weight_bytes(model, kind, shards, draft_layers, redundant or 0)


def _size(
    configurator: KVCacheConfigurator, free_gib: float, kv_gib: float
) -> tuple[int, int, int]:
    """Returns the pool's tokens, their bytes, and the requests that may run at once."""
    slack_gib = free_gib * (1 - get_schedule().mem_fraction_static)
    kv_cache_configurator.get_available_gpu_memory = lambda *_, **__: kv_gib + slack_gib
    with get_parallel().override(world_group=SimpleNamespace(cpu_group=None)):
        budget_bytes = configurator._profile_available_bytes(free_gib)
    tokens = configurator.config_from_budget(budget_bytes).max_total_num_tokens
    running = configurator.resolve_max_num_reqs(tokens)
    # --max-total-tokens may leave some of the budget unused.
    KVCacheConfigurator._apply_token_constraints = lambda _, capacity: capacity
    most_tokens = configurator.config_from_budget(budget_bytes).max_total_num_tokens
    return tokens, budget_bytes * tokens // most_tokens, running
