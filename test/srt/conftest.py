import os

import pytest

# Before anything imports SGLang. The kernel's tests run without it, on any device.
os.environ.setdefault("SGLANG_PLATFORM", "torch_cpu")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from sglang_cpu_platform.model import build_tiny_model

    return build_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def stock_run(tiny_model):
    """One stock server's replies, which every other server must reproduce."""
    import load

    return load.stock_run(tiny_model)
