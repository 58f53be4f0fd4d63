"""Compares `simulate` with a real CPU server, on pass times measured on that server.

It takes about five minutes, and needs the machine to itself.
"""

import asyncio
import functools
import json
import os
import tempfile
import time
from pathlib import Path

import aiohttp
import numpy as np

from sglang_cpu_platform.model import VOCAB, build_tiny_model
from sglang_cpu_platform.server import serve
from sglang_mla_eviction.tools.calibrate import Probe, read_limits
from sglang_mla_eviction.tools.reports.tables import format_table
from sglang_mla_eviction.tools.simulate.clients import Clients, Load
from sglang_mla_eviction.tools.simulate.figures import summarize
from sglang_mla_eviction.tools.simulate.fitting import Timed, fit
from sglang_mla_eviction.tools.simulate.hardware import Node, Work
from sglang_mla_eviction.tools.simulate.run import Cell, both_sides, simulate
from sglang_mla_eviction.tools.simulate.server import Setup
from sglang_mla_eviction.tools.sizing.sizes import model_costs
from sglang_mla_eviction.tools.traces.trace import Request, Trace
from sglang_mla_eviction.tools.validate import HttpServer

BLOCK, PAGE, CHUNK, POOL = 64, 16, 1024, 12288
SERVER_FLAGS = (
    *("--page-size", PAGE, "--chunked-prefill-size", CHUNK, "--max-total-tokens", POOL),
    # On a CPU a pass blocks the scheduler, so overlap only holds each result back.
    "--disable-overlap-schedule",
)
FIGURES = {
    "Prefill saved, %": "flops_saved_pct",
    "Turn, s": "turn_s",
    "Turns a minute": "turns_per_min",
    "First token, s: mean": "first_token_s",
    "median": "first_token_median_s",
    "p99": "first_token_p99_s",
}


def conversations(sessions, first_blocks, closed, seed):
    """Contexts that grow by a few blocks a turn."""
    random, requests = np.random.default_rng(seed), []
    for session in range(sessions):
        blocks, at_ms = random.integers(*first_blocks), random.uniform(0, 40_000)
        for _ in range(random.integers(2, 9)):
            ids, answer = (
                1000 * session + np.arange(blocks),
                int(random.integers(4, 17)),
            )
            loop = (session, random.uniform(0, 1000)) if closed else ()
            requests.append(Request(at_ms, int(blocks) * BLOCK, answer, ids, *loop))
            blocks += random.integers(1, 4)
            at_ms += random.uniform(1000, 6000)
    if not closed:
        requests.sort(key=lambda request: request.arrival_ms)
    return Trace(BLOCK, requests)


WORKLOADS = {
    "Closed loop": (conversations(24, (12, 24), True, 0), Load(clients=8)),
    "Open loop": (conversations(24, (4, 16), False, 1), Load()),
}


@functools.cache
def block_tokens(block):
    return np.random.default_rng(block).integers(6, VOCAB, BLOCK).tolist()


def body(request):
    greedy = {"temperature": 0, "ignore_eos": True}
    return {
        "input_ids": [t for block in request.blocks for t in block_tokens(int(block))],
        "sampling_params": greedy | {"max_new_tokens": request.output_length},
        "stream": True,
    }


async def drive(url, trace, load, cost):
    """The simulator's clients, in real time."""
    clients, start = Clients(trace.requests, load), time.perf_counter()
    timeline, ended = clients.timeline, asyncio.Event()

    def now_s():
        return time.perf_counter() - start

    async def send(http, index):
        request = trace.requests[index]
        async with http.post(f"{url}/generate", json=body(request)) as reply:
            async for line in reply.content:
                if line.startswith(b"data: {") and np.isnan(
                    timeline.first_token_s[index]
                ):
                    timeline.first_token_s[index] = now_s()
                    cached = json.loads(line[6:])["meta_info"]["cached_tokens"]
        whole = cost.of_prefix(request.input_length)
        timeline.prefill_flops[index] = whole - cost.of_prefix(cached)
        clients.end(index, now_s(), aborted=False)
        ended.set()

    async with (
        aiohttp.ClientSession(raise_for_status=True) as http,
        asyncio.TaskGroup() as tasks,
    ):
        while not clients.is_over(now_s()):
            for sent in clients.act(now_s()):
                tasks.create_task(send(http, sent.turn))
            ended.clear()
            try:
                await asyncio.wait_for(ended.wait(), min(clients.next_s - now_s(), 1))
            except TimeoutError:
                continue
    timeline.now_s = now_s()
    return summarize(timeline, cost)


def run_for_real(cell, costs):
    """The server's figures, the Hardware that fits the passes that it ran, and the
    Hardware that `calibrate` found before."""
    setup = cell.setup
    with tempfile.NamedTemporaryFile("r") as log:
        env = {
            "CPU_PLATFORM_IMPORT": "pass_log",
            "PYTHONPATH": str(Path(__file__).parent.resolve()),
            "PASS_LOG": log.name,
        }
        with serve(cell.model_path, *SERVER_FLAGS, *setup.flags, env=env) as server:
            probed = HttpServer(server.url, None)
            samples = list(Probe(probed, read_limits(probed)).samples())
            server.post("/flush_cache?timeout=60", {})
            log.read()
            real = asyncio.run(
                drive(server.url, setup.trace, setup.load, costs.prefill)
            )
        passes = [
            Timed([Work(*work)], seconds) for *work, seconds in map(json.loads, log)
        ]
    return real, fit(costs, passes, 1, relative=False)[0], fit(costs, samples, 1)[0]


def table(names, cells, reals, hardware):
    timed = [
        cell.changed(node=Node(figures, CHUNK))
        for cell, figures in zip(cells, hardware, strict=True)
    ]
    rows = []
    for name, real, simulated in zip(names, reals, simulate(timed), strict=True):
        pairs = ((getattr(simulated, f), getattr(real, f)) for f in FIGURES.values())
        shown = (f"{s:.3g} / {r:.3g} ({s / r - 1:+.0%})" for s, r in pairs)
        rows.append([name, simulated.policy, *shown])
    return format_table(["Workload", "Policy", *FIGURES], rows)


def main():
    with tempfile.TemporaryDirectory() as folder:
        model = str(build_tiny_model(Path(folder)))
        costs, names, cells = model_costs(model, "auto"), [], []
        for name, (trace, load) in WORKLOADS.items():
            sizes = {"pool_tokens": POOL, "page_size": PAGE}
            setup = Setup(trace=trace, load=load, exact_lengths=True, **sizes)
            cells += both_sides(Cell(setup, model, "auto"))
            names += [name] * 2
        reals, hardware, probed = [], [], []
        for name, cell in zip(names, cells, strict=True):
            real, figures, found = run_for_real(cell, costs)
            reals.append(real)
            hardware.append(figures)
            probed.append(found)
            busy = f"load average {os.getloadavg()[0]:.1f}"
            print(f"{name}, {cell.policy}: {figures}, {busy}", flush=True)
        print("Simulated / real (error), with each run's own pass times:")
        print(table(names, cells, reals, hardware))
        print("With the figures from `calibrate`:")
        print(table(names, cells, reals, probed))


if __name__ == "__main__":
    main()
