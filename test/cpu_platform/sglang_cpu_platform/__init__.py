"""An SGLang platform that runs every layer in plain torch, for servers with no GPU."""

import os

NAME = "torch_cpu"


def activate() -> str | None:
    """Only on request, so that it never displaces an accelerator."""
    if os.environ.get("SGLANG_PLATFORM") != NAME:
        return None
    return "sglang_cpu_platform.platform:TorchCpuPlatform"
