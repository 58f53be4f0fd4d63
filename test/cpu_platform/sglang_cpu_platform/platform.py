"""The platform class, with torch stand-ins for the CUDA-only helpers."""

import importlib
import os

import torch

from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import PlatformCapabilities, SRTPlatform
from sglang.srt.runtime_context import get_observability

from . import cuda_runtime, host_copies, streams

# HiCache's copies finish this late, in the background.
COPY_DELAY_S = os.environ.get("CPU_PLATFORM_COPY_DELAY_S")
# "FIXED,EACH": a pass keeps the device busy for FIXED seconds, plus EACH for a token.
PASS_TIME_S = os.environ.get("CPU_PLATFORM_PASS_TIME_S")


class TorchCpuPlatform(CpuDeviceMixin, SRTPlatform):
    _enum = PlatformEnum.OOT
    capabilities = PlatformCapabilities(hicache_device_kernels=True)

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def is_pin_memory_available(self, device=None) -> bool:
        return False

    def init_backend(self) -> None:
        if COPY_DELAY_S or PASS_TIME_S:
            streams.install(float(COPY_DELAY_S or 0))

    def post_load_model(self, model: torch.nn.Module) -> None:
        _always_attend_to_latents()
        _attend_from_new_tokens_only()
        shim_hicache()
        _raise_pending_errors(model)
        if COPY_DELAY_S:
            _use_pools_in_stream_order()
        if PASS_TIME_S:
            _run_ahead_of_the_device(model, *map(float, PASS_TIME_S.split(",")))
        _shim_dp_attention()
        _skip_linear_attention(model)
        if get_observability().kv_canary != "none":
            _shim_canary()
        # Lets a test watch or break a scheduler from the inside.
        for module in os.environ.get("CPU_PLATFORM_IMPORT", "").split():
            importlib.import_module(module)


def _always_attend_to_latents() -> None:
    from sglang.srt.models.deepseek_common import attention_backend_handler as handler

    handler.AttentionBackendRegistry.register(
        "torch_native", lambda attention, batch: handler.AttnForwardMethod.MLA
    )


def _attend_from_new_tokens_only() -> None:
    """torch_native attends from the cached tokens too, so a hit would save no time."""
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

    def extend(self, query, output, keys, values, table, rows, ends, starts, *_, **how):
        done = 0
        for row, start, end in zip(rows, starts.tolist(), ends.tolist(), strict=True):
            new, slots = slice(done, done + end - start), table[row, :end]
            inputs = (query[new], keys[slots], values[slots])
            output[new] = torch.nn.functional.scaled_dot_product_attention(
                *(x.to(query.dtype).transpose(0, 1) for x in inputs),
                attn_mask=torch.ones(end - start, end, dtype=torch.bool).tril(start),
                scale=how["scaling"],
                enable_gqa=how["enable_gqa"],
            ).transpose(0, 1)
            done = new.stop

    TorchNativeAttnBackend._run_sdpa_forward_extend = extend


def _shim_dp_attention() -> None:
    from sglang.srt.distributed.parallel_state import GroupCoordinator as Group
    from sglang.srt.layers import dp_attention
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

    TorchNativeAttnBackend.get_cuda_graph_seq_len_fill_value = lambda self: 1
    Group.all_gather_into_tensor = Group._all_gather_into_tensor
    Group.reduce_scatter_tensor = Group._reduce_scatter_tensor
    dp_attention.memcpy_func = dp_attention.memcpy_cpu


def _skip_linear_attention(model: torch.nn.Module) -> None:
    """Its kernels need a GPU. Its states still take their slots in the tree."""
    for layer in model.modules():
        if type(layer).__name__ == "KimiDeltaAttention":
            layer.forward = lambda hidden_states, **_: torch.zeros_like(hidden_states)


def shim_hicache() -> None:
    cuda_runtime.install()
    host_copies.install()
    # Each read from storage asks for a pinned page, and only a GPU can pin.
    zeros = torch.zeros
    torch.zeros = lambda *args, pin_memory=False, **kwargs: zeros(*args, **kwargs)


def _raise_pending_errors(model: torch.nn.Module) -> None:
    # SGLang calls the outermost `forward` directly, which skips that module's hooks.
    for part in model.children():
        part.register_forward_pre_hook(lambda *_: cuda_runtime.runtime.check_launch())


def _run_ahead_of_the_device(model, fixed_s: float, token_s: float) -> None:
    """A launch returns once the model has computed, and the pass's events wait."""
    forward = model.forward

    def launch(input_ids, *args, **kwargs):
        seconds = fixed_s + token_s * len(input_ids)
        torch.cpu.current_stream().submit(lambda: None, seconds)
        return forward(input_ids, *args, **kwargs)

    model.forward = launch


def _use_pools_in_stream_order() -> None:
    """Makes each step that touches a pool wait for the copies that a GPU's kernel would
    wait for. Attention stores its new latents, waits for its layer's load, and then
    reads. Before that, a hybrid's prefill clears or copies recurrent states."""
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.mem_cache.memory_pool import MambaPool

    def in_order(step):
        def run(*args, **kwargs):
            streams.finish_earlier_work()
            return step(*args, **kwargs)

        return run

    for mode in ("extend", "decode"):
        for name in (f"forward_{mode}", f"_run_sdpa_forward_{mode}"):
            step = getattr(TorchNativeAttnBackend, name)
            setattr(TorchNativeAttnBackend, name, in_order(step))
    for name in ("clear_slots", "copy_from"):
        setattr(MambaPool, name, in_order(getattr(MambaPool, name)))


def _shim_canary() -> None:
    from sglang.srt.kv_canary.runner import canary_manager
    from sglang.srt.utils.phase_checker import SimplePhaseChecker

    empty = torch.empty
    torch.empty = lambda *args, pin_memory=False, **kwargs: empty(*args, **kwargs)
    canary_manager.create_device_stream = lambda device: torch.cpu.Stream()
    SimplePhaseChecker.update = lambda self, **phases: None
