"""Starts SGLang's real HTTP server on loopback, and talks to it."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import requests

LAUNCH_SERVER = (sys.executable, "-m", "sglang.launch_server")
CPU_FLAGS = ("--device", "cpu", "--dtype", "float32", "--sleep-on-idle")
# Long enough for a real model to load.
GPU_START_TIMEOUT_S = 3600
# Under overload, a request can queue for minutes.
REPLY_TIMEOUT_S = 900
# Below the kernel's ephemeral ports and SGLang's own choices. A server binds its port
# late, and derives more from it, so a client's connection could take one of those.
PORTS = range(12_000, 21_000)


def cpu_environment(folder: Path) -> dict[str, str]:
    """Selects the platform in test/cpu_platform, and listens on loopback only."""
    return {
        **os.environ,
        "SGLANG_PLATFORM": "torch_cpu",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "SGLANG_EXTERNAL_MODEL_PACKAGE": "sglang_cpu_platform.models",
        "GLOO_SOCKET_IFNAME": "lo",
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/rendezvous",
    }


def free_port() -> int:
    # Not the global generator, which may be seeded alike in every test worker.
    for port in random.SystemRandom().sample(PORTS, 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise RuntimeError(f"Found no free port on loopback in {PORTS}.")


def greedy(prompt: list[int], new_tokens: int) -> dict:
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    return {"input_ids": prompt, "sampling_params": sampling}


class Server:
    def __init__(self, url: str, log_path: Path):
        self.url = url
        self.folder, self._log_path = log_path.parent, log_path

    @property
    def log(self) -> str:
        return self._log_path.read_text(errors="replace")

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)

    def terminate(self) -> None:
        """Sends SIGTERM, as an orchestrator does, and waits for the server to exit."""
        self.process.terminate()
        self.process.wait(300)

    def answers(self, route: str) -> bool:
        try:
            return self.get(route).ok
        except requests.RequestException:
            return False

    def get(self, route: str, **options) -> requests.Response:
        response = requests.get(self.url + route, timeout=120, **options)
        response.raise_for_status()
        return response

    def post(self, route: str, body: dict, **options) -> requests.Response:
        response = requests.post(
            self.url + route, json=body, timeout=REPLY_TIMEOUT_S, **options
        )
        response.raise_for_status()
        return response

    def flush_cache(self) -> None:
        self.post("/flush_cache?timeout=60", {})

    def states(self) -> list[dict]:
        """One for each data-parallel rank."""
        return self.get("/server_info").json()["internal_states"]

    def check_flag_is_in_effect(self) -> None:
        state = self.states()[0]["mla_eviction"]
        statuses = {feature["status"] for feature in state["features"].values()}
        if not state["active"] or "failed" in statuses:
            raise RuntimeError(f"The flag was not in effect:\n{self.log[-3000:]}")

    def generate(self, prompt: list[int], new_tokens: int, **fields) -> dict:
        return self.post("/generate", greedy(prompt, new_tokens) | fields).json()


@contextlib.contextmanager
def running(command, port, is_ready, env=None, timeout_s=300):
    """Yields a Server once `is_ready`, or raises with its log. Ends its processes on
    exit. `env` is a function of the folder that it runs in."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        server = Server(f"http://127.0.0.1:{port}", folder / "log")
        with open(folder / "log", "w") as log:
            process = subprocess.Popen(
                [str(word) for word in command],
                env=env and env(folder),
                stdout=log,
                stderr=log,
                cwd=folder,
                start_new_session=True,
            )
        server.process, server.pid = process, process.pid
        try:
            start = time.monotonic()
            while not is_ready(server):
                if process.poll() is not None or time.monotonic() > start + timeout_s:
                    raise RuntimeError(
                        f"The server did not start:\n{server.log[-6000:]}"
                    )
                time.sleep(0.2)
            server.start_up_s = time.monotonic() - start
            yield server
        finally:
            if "Traceback" in server.log:
                print(f"The server's log ends:\n{server.log[-6000:]}", file=sys.stderr)
            server.kill()
            process.wait()


def serve(model, *flags, launcher=LAUNCH_SERVER, env=None, on_cpu=True):
    """Starts SGLang through `running`."""
    port = free_port()
    command = [*launcher, "--model-path", model, "--host", "127.0.0.1", "--port", port]
    command += [*(CPU_FLAGS if on_cpu else ()), *flags]

    def environment(folder):
        return {**(cpu_environment(folder) if on_cpu else os.environ), **(env or {})}

    return running(
        command,
        port,
        lambda server: "ready to roll" in server.log,
        environment,
        300 if on_cpu else GPU_START_TIMEOUT_S,
    )
