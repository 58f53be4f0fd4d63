"""Real servers whose host copies finish late, and the tests' side of host_probes.py."""

import contextlib
import json
import tempfile
from collections import Counter
from pathlib import Path

import requests
from benchlib.server import (
    CPU_FLAGS,
    LAUNCH_SERVER,
    cpu_environment,
    free_port,
    running,
    serve,
)

from support import load
from support.server_flags import TWO_CORES

DELAY_S = 0.002


def _launch_line(flags, env):
    common = (
        "--chunked-prefill-size 128 --admin-api-key admin --enable-metrics "
        "--page-size 16 --enable-hierarchical-cache --hicache-write-policy"
    )
    ours = {
        "SGLANG_CPU_OMP_THREADS_BIND": "0|1|0|1",
        "SGLANG_TEST_RETRACT": "1",
        # In MiB on this platform, so that even a small pool has several registrations.
        "SGLANG_HICACHE_HOST_REGISTER_CHUNK_GB": "1",
        "CPU_PLATFORM_COPY_DELAY_S": str(DELAY_S),
        "CPU_PLATFORM_IMPORT": "support.probes support.host_probes",
    }
    words = *load.POOL, *common.split(), *flags.split()
    return words, load.PROBES | TWO_CORES | ours | env


@contextlib.contextmanager
def start(model, flags, ranks=2, caches=1, **env):
    """`flags` begin with the write policy."""
    words, env = _launch_line(flags, env)
    with tempfile.TemporaryDirectory() as storage:
        env.setdefault("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", storage)
        with serve(model, *words, env=env) as server:
            server.ranks, server.caches = ranks, caches
            yield server


@contextlib.contextmanager
def start_two_nodes(model, flags, ranks):
    """Yields the first node."""
    with tempfile.TemporaryDirectory() as folder:
        both = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/nodes"}
        flags += f" --nnodes 2 --dist-init-addr 127.0.0.1:{free_port()}"
        words, env = _launch_line(f"{flags} --node-rank 1", both)
        port = free_port()
        command = *LAUNCH_SERVER, "--model-path", model, *CPU_FLAGS, *words
        command += "--host", "127.0.0.1", "--port", port
        with (
            running(command, port, lambda _: True, lambda f: cpu_environment(f) | env),
            start(model, flags, ranks, **both) as server,
        ):
            yield server


def probe(server, name, *arguments):
    """Calls a function of host_probes.py on every rank, and returns their reports."""
    with tempfile.TemporaryDirectory() as folder:
        for cache in range(server.caches):
            rid = json.dumps(["host-probe", f"{folder}/{cache}", name, *arguments])
            route = {"routed_dp_rank": cache} if server.caches > 1 else {}
            server.generate([9], 1, rid=rid, **route)
        load.eventually(lambda: len(list(Path(folder).glob("*.*"))) == server.ranks)
        paths = sorted(Path(folder).glob("*.*"), key=lambda path: path.suffix)
        return [json.loads(path.read_text()) for path in paths]


def counts(server):
    """Each rank's, since the last probe. Most are of tokens."""
    return [Counter(report["counts"]) for report in probe(server, "report")]


def pools(server, index=0):
    """Each rank's host pool: the latents, or at 1 the recurrent states."""
    return [report["pools"][index] for report in probe(server, "report")]


def slow_down(server, writes=(), loads=(), delay_s=0.05):
    """Delays the copies of the ranks named, and no others."""
    delays = (
        [delay_s if rank in slow else DELAY_S for rank in range(server.ranks)]
        for slow in (writes, loads)
    )
    probe(server, "delay", *delays)


def change_storage(server, method, **body):
    """PUT attaches a backend, and DELETE detaches it. Both need an idle server."""
    load.flush(server)
    url = f"{server.url}/hicache/storage-backend"
    return requests.request(method, url, json=body, headers=load.ADMIN, timeout=60)


def set_write_policy(server, policy):
    """A running server takes one with a storage backend, and keeps it without."""
    body = {"hicache_storage_backend": "file", "hicache_write_policy": policy}
    change_storage(server, "PUT", **body).raise_for_status()
    change_storage(server, "DELETE").raise_for_status()
    assert {report["write_policy"] for report in probe(server, "report")} == {policy}
