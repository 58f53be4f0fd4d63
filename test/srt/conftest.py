import gzip
import logging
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


@pytest.fixture
def notes(caplog):
    """Returns the readers' warnings so far."""
    logging.getLogger().addHandler(caplog.handler)
    caplog.set_level(logging.WARNING, "sglang_mla_eviction.traces")
    return lambda: [r.message for r in caplog.records if ".traces." in r.name]


@pytest.fixture
def save(tmp_path):
    from test_tools import lines

    def save(content, name="trace.jsonl"):
        data = lines(content) if isinstance(content, list) else content
        data = data.encode() if isinstance(data, str) else data
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes(gzip.compress(data, 1) if name.endswith(".gz") else data)
        return path

    return save
