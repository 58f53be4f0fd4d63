"""Builds SGLang's Scheduler around a model whose pools take next to no memory."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from sglang.srt import platforms
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.ipc_channels import SchedulerIpcChannels
from sglang.srt.mem_cache import kv_cache_builder
from sglang.srt.mem_cache.allocator import paged
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator

# The Scheduler imports it late, which would cost each worker a second.
from sglang.srt.model_executor import model_runner  # noqa: F401
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.sampling.sampling_params_pool import SamplingParamsPool
from sglang.srt.server_args import PortArgs, prepare_server_args

from ..replay.hicache import pretend_host_tier
from .models.weightless import EntryClass
from .slots import assign_prefill_slots
from .smallest import smallest_like

_FIXED_FLAGS = (
    *("--device", "cpu", "--load-format", "dummy", "--skip-tokenizer-init"),
    # Its own work takes no simulated time, which is all that overlap would buy.
    "--disable-overlap-schedule",
    *("--hicache-io-backend", "direct"),
    *("--watchdog-timeout", "1e9"),
)


def build_scheduler(model: ModelConfig, flags: Sequence[str], frontend: Any) -> Any:
    """`frontend` takes the place of the sockets to the tokenizer and detokenizer."""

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
            # Admission stands in for it later.
            self.stock_planner = self.schedule_planner

        def init_request_receiver(self) -> None:
            self.request_receiver = frontend

    _do_without_a_device()
    _do_without_weights()
    _price_the_cache_by(model)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(smallest_like(model)))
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


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _do_without_a_device() -> None:
    torch.set_num_threads(1)
    # Workers would all bind themselves to the same cores.
    bootstrap._bind_threads_if_cpu = bootstrap._init_cpu_threads_env = _nothing
    pretend_host_tier()
    paged.alloc_extend_naive = assign_prefill_slots
    # A hybrid's decode pass asks for it whatever the platform says.
    torch.Tensor.pin_memory = lambda tensor: tensor
    ATTENTION_BACKENDS["dsv4"] = ATTENTION_BACKENDS["torch_native"]
    # Modules keep the platform that they were imported with.
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang.") and "current_platform" in vars(module):
            vars(module)["current_platform"] = platforms.current_platform
    # So that --max-total-tokens alone sizes the pool.
    KVCacheConfigurator._profile_available_bytes = lambda *_, **__: 1 << 40


def _do_without_weights() -> None:
    # Saves importing every model that SGLang has, unless that is done already.
    os.environ["SGLANG_EXTERNAL_MODEL_PACKAGE"] = f"{__package__}.models"
    from sglang.srt.models.registry import ModelRegistry

    ModelRegistry.models.update({each.__name__: each for each in EntryClass})
    # Nothing is sampled, and preparing for it would take a tenth of a run.
    SamplingParamsPool.admit = Scheduler._set_sampling_launch_state = _nothing


def _price_the_cache_by(model: ModelConfig) -> None:
    create = kv_cache_builder.create_tree_cache
    kv_cache_builder.create_tree_cache = lambda ctx: create(
        dataclasses.replace(ctx, model_config=model)
    )
