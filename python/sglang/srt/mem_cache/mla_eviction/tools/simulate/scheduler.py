"""Builds SGLang's Scheduler around a model whose pools take next to no memory."""

from __future__ import annotations

import dataclasses
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.managers.req import Req
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.ipc_channels import SchedulerIpcChannels
from sglang.srt.mem_cache import kv_cache_builder
from sglang.srt.mem_cache.allocator import paged
from sglang.srt.mem_cache.base_prefix_cache import BasePrefixCache
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.mem_cache.pool_host import rocm_budget
from sglang.srt.mem_cache.registry import TreeCacheBuildContext

# The Scheduler imports this module lazily, which would cost each worker a second.
from sglang.srt.model_executor import model_runner  # noqa: F401
from sglang.srt.runtime_context import (
    SpawnRanks,
    get_disagg,
    get_exec,
    publish,
)
from sglang.srt.sampling.sampling_params_pool import SamplingParamsPool
from sglang.srt.server_args import PortArgs, prepare_server_args

from ..isolation import rebind_platform
from ..replay.hicache import pretend_host_tier
from .bootstrap import SimulatedBootstrap
from .models.weightless import EntryClass
from .rank import Rank
from .shortcuts import take_shortcuts
from .storage_threads import patch_out_the_threads
from .tiny_config import tiny_config_like

_FIXED_FLAGS = (
    *("--device", "cpu", "--load-format", "dummy", "--skip-tokenizer-init"),
    # The Scheduler's CPU work takes no simulated time, so overlap would gain nothing.
    "--disable-overlap-schedule",
    *("--hicache-io-backend", "direct"),
    *("--watchdog-timeout", "1e9"),
)


def build_scheduler(
    model: ModelConfig, flags: Sequence[str], frontend: Rank, is_prefill: bool
) -> Scheduler:
    """Builds a Scheduler that talks to `frontend` in place of its sockets."""
    mode = "prefill" if is_prefill else "null"

    class WithoutSockets(Scheduler):
        def init_ipc_channels(self, port_args: PortArgs) -> None:
            self.load_snapshot_writer = self.recv_from_tokenizer = None
            self.ipc_channels = SchedulerIpcChannels(
                recv_from_tokenizer=None,
                send_to_tokenizer=frontend,
                send_to_detokenizer=frontend,
                send_metrics_from_scheduler=None,
            )

        def init_schedule_planner(self) -> None:
            super().init_schedule_planner()
            # Admission replaces `schedule_planner` later.
            self.stock_planner = self.schedule_planner

        def init_invariant_checker(self) -> None:
            if is_prefill:
                bootstrap = SimulatedBootstrap(self, frontend.on_sender)
                self.disagg_prefill_bootstrap_queue = bootstrap
            # Our features start here.
            with get_disagg().override(disaggregation_mode=mode):
                super().init_invariant_checker()

        def _add_request_to_queue(self, req: Req, is_retracted: bool = False) -> None:
            with get_disagg().override(disaggregation_mode=mode):
                super()._add_request_to_queue(req, is_retracted)

        def init_request_receiver(self) -> None:
            self.request_receiver = frontend

    _patch_out_the_device()
    _patch_out_the_weights()
    patch_out_the_threads()
    take_shortcuts()
    _give_cache_the_real_config(model)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(tiny_config_like(model)))
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/ranks"
        layout = "page_first_direct" if mambaish_config(model) else "layer_first"
        own = "--model-path", folder, "--hicache-mem-layout", layout
        try:
            args = prepare_server_args([*flags, *_FIXED_FLAGS, *own])
            args.resolve_once()
            args.check_server_args()
            publish(args, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
            return WithoutSockets(args, PortArgs("", "", "", 0, "", None, None))
        # SGLang checks many of its flags with assertions.
        except AssertionError as error:
            raise ValueError(f"SGLang refuses these flags: {error}") from error


def size_host_states(ratio: float) -> None:
    """Sizes a hybrid's host states by `ratio`, whatever --hicache-ratio says."""
    rocm_budget.mamba_host_ratio = lambda hicache_ratio: ratio


def _nothing(*_: object, **__: object) -> None:
    pass


def _patch_out_the_device() -> None:
    torch.set_num_threads(1)
    # Workers would all bind themselves to the same cores.
    bootstrap._bind_threads_if_cpu = bootstrap._init_cpu_threads_env = _nothing
    pretend_host_tier()
    paged.alloc_extend_naive = assign_prefill_slots
    # A hybrid's decode pass pins memory on every platform.
    torch.Tensor.pin_memory = lambda tensor: tensor
    ATTENTION_BACKENDS["dsv4"] = ATTENTION_BACKENDS["torch_native"]
    rebind_platform()
    # So that --max-total-tokens alone sizes the pool.
    KVCacheConfigurator._profile_available_bytes = lambda *_, **__: 1 << 40


def _patch_out_the_weights() -> None:
    # Avoids importing all of SGLang's models, unless they are imported already.
    os.environ["SGLANG_EXTERNAL_MODEL_PACKAGE"] = f"{__package__}.models"
    from sglang.srt.models.registry import ModelRegistry

    ModelRegistry.models.update({each.__name__: each for each in EntryClass})
    # Nothing is sampled, and preparing to sample would take a tenth of a run's time.
    SamplingParamsPool.admit = Scheduler._set_sampling_launch_state = _nothing


def _give_cache_the_real_config(model: ModelConfig) -> None:
    create = kv_cache_builder.create_tree_cache

    def create_as_on_a_gpu(ctx: TreeCacheBuildContext) -> BasePrefixCache:
        # SGLang has turned V4.1's decoder replay off for the CPU.
        with get_exec().features.override(enable_decoder_swa_bounded_replay=None):
            return create(dataclasses.replace(ctx, model_config=model))

    kv_cache_builder.create_tree_cache = create_as_on_a_gpu


def assign_prefill_slots(
    prefix_lens: torch.Tensor,
    seq_lens: torch.Tensor,
    last_loc: torch.Tensor,
    free_pages: torch.Tensor,
    out_indices: torch.Tensor,
    page_size: int,
    device: object,
) -> None:
    """A faster replacement for SGLang's `alloc_extend_naive`. Each request fills its
    last page, and then takes the next free pages."""
    out, pages, offsets = out_indices.numpy(), free_pages.numpy(), np.arange(page_size)
    requests = prefix_lens.tolist(), seq_lens.tolist(), last_loc.tolist()
    for start, end, last_slot in zip(*requests, strict=True):
        tokens, left_in_page = end - start, -start % page_size
        count = max(0, -((left_in_page - tokens) // page_size))
        fresh = (pages[:count, None] * page_size + offsets).ravel()
        slots = np.concatenate([last_slot + 1 + offsets[:left_in_page], fresh])
        out[:tokens] = slots[:tokens]
        out, pages = out[tokens:], pages[count:]
