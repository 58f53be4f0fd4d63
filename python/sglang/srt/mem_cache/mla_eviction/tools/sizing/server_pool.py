"""Measures the pool that SGLang would build on a GPU, without a GPU or any allocation.

SGLang's own code resolves the flags and builds the pool, so every config field that
SGLang reads takes effect. Both steps change SGLang's globals, so they run in a worker
process.
"""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator

import msgspec
import torch

from sglang.srt.arg_groups import memory_hook
from sglang.srt.arg_groups.model_override_base import model_config_of
from sglang.srt.arg_groups.model_overrides import kimi_k3
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.configs import model_config as configs
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.layers.attention.dsv4 import unified_kv_gate
from sglang.srt.mem_cache import deepseek_v4_memory_pool as compressed
from sglang.srt.mem_cache import kv_cache_configurator
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator, _PoolSizes
from sglang.srt.mem_cache.memory_pool import KVCache, ReqToTokenPool
from sglang.srt.model_executor.model_runner_components.layer_setup import (
    resolve_layer_indices,
)
from sglang.srt.model_executor.model_runner_components.spec_aux_hidden_state import (
    SpecAuxHiddenStateConfig,
)
from sglang.srt.runtime_context import (
    SpawnRanks,
    get_model,
    get_parallel,
    get_schedule,
    get_spec,
    override_platform,
    publish,
)
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.utils import device

from ...extension.mla_pools import LatentPool, latent_pool
from ...model.latent import LatentLayout, latent_layout
from ..isolation import isolate, rebind_platform
from ..workers import run_in_workers
from .model_config import NotMLA
from .nodes import NodeMemory

# Enough tokens that the pool's padding pages add less than a byte per token.
_TOKENS = 1 << 20


class Launch(msgspec.Struct, frozen=True, kw_only=True):
    model_path: str
    node: NodeMemory
    # Fields of ServerArgs that SGLang checks, and derives its defaults from.
    flags: dict[str, object]
    # Fields that are set after SGLang's checks, which might refuse them for this GPU.
    unchecked: dict[str, object]
    # With None, SGLang chooses between bf16 and fp8 by `flags`.
    dtype: torch.dtype | None


class PoolBytes(msgspec.Struct, frozen=True, kw_only=True):
    layout: LatentLayout
    # The bytes per token that sparse attention reads only for selected tokens.
    selected_bytes_per_token: int
    # A hybrid's recurrent state, over all its layers and heads.
    state_bytes: int
    # SGLang's --mamba-full-memory-ratio for this model.
    state_memory_ratio: float


def measure_pool(launch: Launch) -> PoolBytes:
    """Builds the pool in a worker. Raises ValueError if SGLang would not start, and
    NotMLA if it would keep the stock cache."""
    return run_in_workers(lambda each, _: _measure(each), [launch], jobs=1)[0]


@contextlib.contextmanager
def refusals_as_errors(launch: Launch) -> Iterator[None]:
    try:
        yield
    # SGLang raises errors of any type for bad flags, including AssertionError.
    except Exception as error:
        raise ValueError(
            f"SGLang builds no pool for {launch.model_path} on an "
            f"SM{''.join(map(str, launch.node.capability))} GPU: {error}"
        ) from error


def _measure(launch: Launch) -> PoolBytes:
    with refusals_as_errors(launch):
        configurator = configurator_for(launch)
        kv_cache = _build_pool(configurator)
    model = configurator.model_config
    if (pool := latent_pool(kv_cache)) is None:
        name = type(kv_cache).__name__
        raise NotMLA(f"SGLang keeps this model in a {name}, which cannot be sized")
    hybrid = mambaish_config(model)
    return PoolBytes(
        layout=latent_layout(pool, model),
        selected_bytes_per_token=_selected_bytes(pool),
        state_bytes=hybrid.mamba2_cache_params.mamba_cache_per_req if hybrid else 0,
        state_memory_ratio=get_schedule().mamba_full_memory_ratio,
    )


def _emulate_gpu(node: NodeMemory) -> None:
    """Hides this machine's GPU, and makes SGLang's probes report `node`'s GPU."""
    major, minor = node.capability
    logging.disable(logging.WARNING)
    isolate(in_tree=True)
    torch.cuda.is_available = lambda: False
    # This variable selects a pool that only ROCm has.
    os.environ.pop("SGLANG_HACK_FLASHMLA_BACKEND", None)
    for probe in (*vars(device).values(), *vars(unified_kv_gate).values()):
        if hasattr(probe, "cache_clear"):
            probe.cache_clear()
    rebind_platform()
    is_blackwell = major == 10
    override_platform(
        is_cuda=True,
        is_hip=False,
        device_sm=10 * major + minor,
        device_capability=(major, minor),
        **dict.fromkeys(("is_sm90", "is_hopper_with_cuda_12_3"), major == 9),
        **dict.fromkeys(("is_sm100", "is_sm100_or_sm110"), is_blackwell),
        is_blackwell=is_blackwell,
    ).install()

    class Arch:
        def is_sm(self, asked: int) -> bool:
            return asked == major

    # These probes bypass SGLang's platform object.
    torch.cuda.get_device_capability = lambda device=None: (major, minor)
    device.is_sm100_supported = lambda: is_blackwell
    compressed.current_arch = Arch
    kv_cache_configurator.is_float4_e2m1fn_x2 = lambda d: d == torch.float4_e2m1fn_x2
    kimi_k3._require_kimi_k3_cutedsl_dcp_support = lambda: None
    memory_hook.get_device_memory_capacity = lambda _: node.gpu_mib


def _resolve(launch: Launch) -> ServerArgs:
    args = ServerArgs(
        model_path=launch.model_path,
        device="cuda",
        skip_tokenizer_init=True,
        **launch.flags,
    )
    args.resolve_once()
    declare_resolution(args, __name__, **launch.unchecked)
    publish(args, role="scheduler", ranks=SpawnRanks(world_rank=0))
    return args


def configurator_for(launch: Launch) -> KVCacheConfigurator:
    """Returns SGLang's pool configurator, for a server with one pipeline stage. Call
    this only in a worker, since it changes SGLang's globals."""
    _emulate_gpu(launch.node)
    args = _resolve(launch)
    model = model_config_of(args)
    algorithm = SpeculativeAlgorithm.from_string(get_spec().speculative_algorithm)
    draft_layers = None if algorithm.is_none() else model.num_nextn_predict_layers or 1
    if (dtype := launch.dtype) is None:
        is_fp8 = get_model().kv_cache_dtype == "fp8_e4m3"
        dtype = torch.float8_e4m3fn if is_fp8 else torch.bfloat16
    weightless, page_size = torch.nn.Module(), get_schedule().page_size
    return KVCacheConfigurator(
        device="meta",
        gpu_id=0,
        attn_dp_size=get_parallel().attn_dp_size,
        pp_size=1,
        model=weightless,
        model_config=model,
        server_args=args,
        kv_cache_dtype=dtype,
        model_dtype=model.dtype,
        page_size=page_size,
        spec_algorithm=algorithm,
        spec_aux_config=SpecAuxHiddenStateConfig(eagle_draft_num_layers=draft_layers),
        is_draft_worker=False,
        post_capture_kv_active=False,
        is_hybrid_swa=model.is_hybrid_swa,
        is_hybrid_swa_compress=model.is_hybrid_swa_compress,
        use_mla_backend=model.attention_arch == configs.AttentionArch.MLA,
        layer_info=resolve_layer_indices(
            model=weightless, model_config=model, is_draft_worker=False
        ),
        **dict.fromkeys(("pp_group", "sliding_window_size")),
        **dict.fromkeys(("forward_stream", "req_to_token_pool", "memory_pool_config")),
        **dict.fromkeys(("sampling_params_pool", "token_to_kv_pool_allocator")),
    )


def _build_pool(configurator: KVCacheConfigurator) -> KVCache:
    model, page_size = configurator.model_config, configurator.page_size
    sizes = _PoolSizes(
        max_total_num_tokens=_TOKENS,
        max_running_requests=1,
        full_max_total_num_tokens=_TOKENS,
        swa_max_total_num_tokens=page_size,
        c4_max_total_num_tokens=_TOKENS // 4,
        c128_max_total_num_tokens=_TOKENS // 128,
        **dict.fromkeys(("c4_state_pool_size", "c128_state_pool_size"), 1),
        **dict.fromkeys(("c4_state_dtype", "c128_state_dtype"), torch.float32),
    )
    return configurator._build_token_to_kv_pool(
        sizes=sizes,
        is_dsa_model=configs.is_deepseek_dsa(model.hf_config),
        is_compressed_kv_model=configs.is_deepseek_v4(model.hf_config),
        req_to_token_pool=ReqToTokenPool(1, page_size, "cpu", False),
    )


def _selected_bytes(pool: LatentPool) -> int:
    if not isinstance(pool, compressed.DeepSeekV4TokenToKVPool):
        return sum(rows[0].nbytes for rows in pool.kv_buffer if len(rows))
    # Layers whose ratio has no index read all their latents, so they are not counted.
    pages = (pool.kv_pools[ratio].kv_buffer for ratio in pool.index_pools)
    return sum(layer[0].nbytes for each in pages for layer in each) // pool.page_size
