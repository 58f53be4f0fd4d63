"""Servers with a generated model, on this machine's GPUs or on the CPU platform."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from . import host_tier
from .server import Server, serve

_ROOT = Path(__file__).resolve().parents[2]
_LAUNCHER = sys.executable, "-m", "benchlib.launch"
_CPU_FLAGS = ("--page-size=16",)
# Triton's attention runs on every GPU, and keeps the cache in deterministic inference.
# The rest shortens start-up. Later flags win, so a caller can change any of them.
_GPU_FLAGS = (
    "--page-size=64",
    "--attention-backend=triton",
    "--sampling-backend=pytorch",
    "--grammar-backend=none",
    "--cuda-graph-backend-prefill=disabled",
    "--max-running-requests=64",
    "--sleep-on-idle",
)
_SHARED_DEVICE_FLAGS = (
    "--disable-custom-all-reduce",
    "--cuda-graph-backend-decode=disabled",
)
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": "127.0.0.1",
}
# So that two ranks on the CPU have a device each, and four have to share.
_CPU_DEVICES = 2


class Testbed:
    def __init__(self, folder: Path, on_cpu: bool, flags: Sequence[str] = ()):
        """Writes its models into `folder`, and gives `flags` to every server."""
        self._folder, self.on_cpu = folder, on_cpu
        self.devices = _CPU_DEVICES if on_cpu else torch.cuda.device_count()
        self.flags = [*(_CPU_FLAGS if on_cpu else _GPU_FLAGS), *flags]

    def model(self, layers: int) -> Path:
        """The CPU has one model, whatever `layers` is."""
        folder = self._folder / ("tiny" if self.on_cpu else f"{layers}-layers")
        if not folder.exists():
            # A machine with a GPU need not have installed the CPU platform.
            sys.path.append(str(_ROOT / "test/cpu_platform"))
            from sglang_cpu_platform.model import build_gpu_model, build_tiny_model

            if self.on_cpu:
                return build_tiny_model(folder)
            build_gpu_model(folder, layers)
            torch.cuda.empty_cache()
        return folder

    @contextlib.contextmanager
    def serve(
        self,
        layers: int,
        *flags: object,
        ranks: int = 1,
        hooks: Sequence[str] = (),
        env: dict[str, str] | None = None,
    ) -> Iterator[Server]:
        """`hooks` are modules of benchmark/ or test/srt that register SGLang hooks."""
        flags = *self.flags, f"--tp-size={ranks}", *flags
        env = _OFFLINE | (env or {})
        if self.on_cpu:
            env |= host_tier.one_core_a_rank()
        if ranks > self.devices:
            flags += _SHARED_DEVICE_FLAGS
            hooks = *hooks, "benchlib.shared_devices"
            env["DEVICE_COUNT"] = str(self.devices)
            env["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] = "0"
        env |= {"SERVER_HOOKS": " ".join(hooks), "PYTHONPATH": _python_path()}
        with serve(
            self.model(layers), *flags, launcher=_LAUNCHER, env=env, on_cpu=self.on_cpu
        ) as server:
            # SGLang only logs this, and would then serve without the hook.
            if "Failed to apply hooks" in server.log:
                raise RuntimeError(f"A hook did not apply:\n{server.log}")
            yield server


def _python_path() -> str:
    """Absolute, since a server runs in a folder of its own."""
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    folders = _ROOT / "benchmark", _ROOT / "test/srt", *inherited
    return os.pathsep.join(map(os.path.abspath, folders))
