"""Times agents that are twice too many for the pool on real CPU servers: with one and
two pipeline stages, and on a prefill server."""

import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path

import agents

from sglang_cpu_platform.model import build_tiny_model
from sglang_cpu_platform.server import free_port, serve
from sglang_mla_eviction.config import CONFIG_FLAG, FLAG
from sglang_mla_eviction.tools.reports.tables import format_table

POOL_TOKENS, AGENTS, TURNS, SEEDS = 8192, 16, 6, 3
STOCK = {"Stock": ()}
LPM = {"Stock, `lpm`": ("--schedule-policy", "lpm")}
OURS = {"Admission": (FLAG, CONFIG_FLAG, '{"admission": true}')}


def setups(folder):
    """Each with its flags, its environment, and the settings to compare."""
    prefill = (
        *(
            "--disaggregation-mode",
            "prefill",
            "--disaggregation-transfer-backend",
            "nixl",
        ),
        *("--disaggregation-bootstrap-port", free_port()),
    )
    to_files = {
        "CPU_PLATFORM_IMPORT": "sglang_cpu_platform.file_transfer",
        "TRANSFER_DIR": folder,
    }
    cores = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
    return {
        "One stage": ((), {}, STOCK | OURS),
        "`--pp-size 2`": (("--pp-size", 2), cores, STOCK | OURS),
        "Prefill server": (prefill, to_files, STOCK | LPM | OURS),
    }


def measure(server, is_prefill):
    rooms, turns, start = itertools.count(1), [], time.perf_counter()

    def fields(_):
        room = {"bootstrap_host": "127.0.0.1", "bootstrap_room": next(rooms)}
        return room if is_prefill else {}

    for seed in range(SEEDS):
        server.post("/flush_cache?timeout=60", {})
        turns += agents.run(
            server, POOL_TOKENS // 9, AGENTS, TURNS, seed, fields_of=fields
        )
    waits = [turn.first_token_s for turn in turns]
    hit = sum(t.cached_tokens for t in turns) / sum(t.prompt_tokens for t in turns)
    return [
        f"{60 * len(turns) / (time.perf_counter() - start):.0f}",
        f"{100 * hit:.0f}",
        *(f"{f(waits):.2f}" for f in (statistics.mean, statistics.median, max)),
    ]


def main():
    rows, sizes = [], ("--max-total-tokens", POOL_TOKENS, "--page-size", 16)
    with tempfile.TemporaryDirectory() as folder:
        model = build_tiny_model(Path(folder))
        for setup, (flags, env, settings) in setups(folder).items():
            for setting, own in settings.items():
                with serve(model, *sizes, *flags, *own, env=env) as server:
                    rows.append([setup, setting, *measure(server, "prefill" in flags)])
    header = ["Server", "Setting", "Turns a minute", "Hit, %", "First token, s: mean"]
    print(f"On {os.cpu_count()} CPU cores:\n")
    print(format_table([*header, "median", "longest"], rows))


if __name__ == "__main__":
    main()
