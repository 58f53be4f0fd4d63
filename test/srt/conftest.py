import gzip
import importlib.util
import logging
import os
import re
import sys
from pathlib import Path

import pytest

# So that a failed check shows its values, as one in a test module does.
pytest.register_assert_rewrite("support.host_sharing_checks")


def pytest_configure(config):
    # Before anything imports SGLang. The kernel's tests run without it, on any device.
    if config.option.markexpr != "gpu":
        os.environ.setdefault("SGLANG_PLATFORM", "torch_cpu")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from sglang_cpu_platform.model import build_tiny_model

    return build_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def stock_run(tiny_model):
    """One stock server's replies, which every other server must reproduce."""
    from support import load

    return load.stock_run(tiny_model)


@pytest.fixture(scope="session")
def recordings(tmp_path_factory):
    return tmp_path_factory.mktemp("recordings")


@pytest.fixture(scope="session")
def server(tiny_model, stock_run, recordings, tmp_path_factory):
    """Started by `sglang serve`, with our flags in a YAML file."""
    from benchlib.server import serve
    from support import load

    config = tmp_path_factory.mktemp("yaml") / "server.yaml"
    config.write_text(
        "enable-mla-aware-eviction: true\n"
        f"mla-eviction-config: {{history_pools: 32, record_dir: {recordings}}}\n"
    )
    flags = ("--config", config, *load.POOL, "--page-size", 16, "--enable-metrics")
    flags += ("--admin-api-key", "admin", "--enable-streaming-session")
    env = load.PROBES | {"SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "0"}
    launcher = (Path(sys.executable).with_name("sglang"), "serve")
    with serve(tiny_model, *flags, launcher=launcher, env=env) as server:
        yield server


@pytest.fixture(autouse=True)
def audit_every_cache(request, monkeypatch):
    """Each cache that a test drives is audited at its end, running requests and all."""
    if "support.harness" not in sys.modules or request.node.get_closest_marker(
        "breaks_cache"
    ):
        yield
        return
    from support.harness import Driver, MLARadixCache, audit

    running, switched = {}, set()
    switch_policy = MLARadixCache.switch_policy

    def switching(cache, on):
        if on != cache.supervisor.is_switched_on:
            switched.add(cache)
        switch_policy(cache, on)

    monkeypatch.setattr(MLARadixCache, "switch_policy", switching)

    def follow(step):
        def following(driver, req):
            result = step(driver, req)
            if isinstance(driver.cache, MLARadixCache):
                reqs = {req, *running.get(driver, ())}
                running[driver] = [each for each in reqs if each.kv.holds_kv]
            return result

        return following

    for name in ("admit", "finish", "abort"):
        monkeypatch.setattr(Driver, name, follow(getattr(Driver, name)))
    yield
    for driver, reqs in running.items():
        reqs = [req for req in reqs if req.kv.holds_kv]
        audit(driver, reqs, was_switched=driver.cache in switched)


@pytest.fixture(scope="session")
def server_logs():
    """The open log of each server that a test or a fixture has started."""
    logs = []
    with pytest.MonkeyPatch.context() as patch:
        if importlib.util.find_spec("sglang_mla_eviction"):
            from benchlib.server import Server

            build = Server.__init__

            def building(server, url, log_path):
                build(server, url, log_path)
                log_path.touch()
                logs.append(log_path.open(errors="replace"))

            patch.setattr(Server, "__init__", building)
        yield logs
    for log in logs:
        log.close()


@pytest.fixture(autouse=True)
def fail_on_fallback(request, server_logs, tmp_path_factory):
    """A feature that falls back fails the test, unless its `falls_back` mark names it.
    That holds in this process, in its forks and in servers."""
    path = tmp_path_factory.getbasetemp() / "fallbacks.log"
    handler = logging.FileHandler(path, "a")
    start, logger = path.stat().st_size, logging.getLogger("sglang_mla_eviction")
    logger.addHandler(handler)
    yield
    logger.removeHandler(handler)
    handler.close()
    text = path.read_bytes()[start:].decode() + "".join(f.read() for f in server_logs)
    expected = {
        n for mark in request.node.iter_markers("falls_back") for n in mark.args
    }
    for found in re.finditer(r"MLA eviction: (.+) hit a bug", text):
        assert found[1] in expected, text[found.start() :][:4000]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes all tests with a server, so that only one runs at a time. The
    others go file by file, and share their fixtures."""
    # They break the shared server for good.
    items.sort(key=lambda item: item.path.name == "test_server_faults.py")
    for item in items:
        has_server = item.path.name.startswith(("test_server", "test_engine"))
        has_server |= "stock_run" in item.fixturenames
        item.add_marker(
            pytest.mark.xdist_group("servers" if has_server else item.path.stem)
        )


@pytest.fixture
def notes(caplog):
    """Returns the readers' warnings so far."""
    logging.getLogger().addHandler(caplog.handler)
    caplog.set_level(logging.WARNING, "sglang_mla_eviction.tools.traces")
    return lambda: [r.message for r in caplog.records if ".traces." in r.name]


@pytest.fixture
def save(tmp_path):
    from support.commands import lines

    def save(content, name="trace.jsonl"):
        data = lines(content) if isinstance(content, list) else content
        data = data.encode() if isinstance(data, str) else data
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes(gzip.compress(data, 1) if name.endswith(".gz") else data)
        return path

    return save
