"""Keeps this process off the machine's accelerators and its network."""

import contextlib
import os
import sys
from collections.abc import Iterator

_NO_GPUS = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
_ENVIRONMENT = {
    **_NO_GPUS,
    "OMP_NUM_THREADS": "1",
    # torch.distributed listens even with one rank.
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_RUST_SERVER": "0",
    "SGLANG_PLATFORM": "",
}


def hide_gpus() -> None:
    os.environ.update(_NO_GPUS)


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Isolates a block. On a machine with a GPU, enter it before importing SGLang."""
    before = {name: os.environ.get(name) for name in _ENVIRONMENT}
    os.environ.update(_ENVIRONMENT)
    from sglang.srt import platforms

    platform = platforms._current_platform
    isolate()
    try:
        yield
    finally:
        platforms._current_platform = platform
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def isolate(in_tree: bool = False) -> None:
    """Gives SGLang a platform with no device, for the rest of this process."""
    os.environ.update(_ENVIRONMENT)
    from sglang.srt import platforms
    from sglang.srt.platforms.cpu import CpuDeviceMixin
    from sglang.srt.platforms.device_mixin import PlatformEnum

    class NoDevice(CpuDeviceMixin, platforms.SRTPlatform):
        # SGLang builds DeepSeek-V4's pool neither out of its tree nor on a CPU.
        _enum = PlatformEnum.UNSPECIFIED if in_tree else PlatformEnum.OOT

        def get_default_attention_backend(self) -> str:
            return "torch_native"

        def support_mamba_cache_extra_buffer(self) -> bool:
            return True

        def is_pin_memory_available(self, device: object = None) -> bool:
            return False

    # Not an entry point: a server that sets SGLANG_PLATFORM drops the plugins of each
    # package that offers another platform, and would lose our flag.
    platforms._current_platform = NoDevice()


def rebind_platform() -> None:
    """Updates SGLang's modules, which keep the platform they were imported with."""
    from sglang.srt import platforms

    for name, module in list(sys.modules.items()):
        if name.startswith("sglang.") and "current_platform" in vars(module):
            vars(module)["current_platform"] = platforms.current_platform
