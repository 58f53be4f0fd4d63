"""Keeps this process off the machine's accelerators and its network."""

import os

_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    # torch.distributed listens even with one rank.
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_RUST_SERVER": "0",
    "SGLANG_PLATFORM": "",
    "SGLANG_EXTERNAL_MODEL_PACKAGE": f"{__package__}.models",
}


def isolate() -> None:
    """On a machine with a GPU, call it before anything imports SGLang."""
    os.environ.update(_ENVIRONMENT)
    from sglang.srt import platforms
    from sglang.srt.platforms.cpu import CpuDeviceMixin
    from sglang.srt.platforms.device_mixin import PlatformEnum

    class NoDevice(CpuDeviceMixin, platforms.SRTPlatform):
        _enum = PlatformEnum.OOT

        def get_default_attention_backend(self) -> str:
            return "torch_native"

        def is_pin_memory_available(self, device: object = None) -> bool:
            return False

    # Not an entry point: a server that sets SGLANG_PLATFORM drops the plugins of each
    # package that offers another platform, and would lose our flag.
    platforms._current_platform = NoDevice()
