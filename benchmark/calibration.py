"""Fits the simulator's figures for each node type, and measures its error."""

import asyncio
import functools
import itertools
import json
import os
import tempfile
import time
from pathlib import Path

import aiohttp
import numpy as np
from benchlib import cli
from benchlib.server import greedy, serve
from benchlib.settings import DEEPSEEK_V3

from sglang_cpu_platform.model import VOCAB, build_tiny_model
from sglang_mla_eviction.tools.calibrate import Probe, read_limits
from sglang_mla_eviction.tools.reports.tables import format_table
from sglang_mla_eviction.tools.simulate.clients import Clients, Load
from sglang_mla_eviction.tools.simulate.figures import summarize
from sglang_mla_eviction.tools.simulate.fitting import Timed, fit
from sglang_mla_eviction.tools.simulate.hardware import (
    Hardware,
    NodeType,
    Speculation,
    Work,
    node_type,
    step_seconds,
)
from sglang_mla_eviction.tools.simulate.run import run as simulate
from sglang_mla_eviction.tools.simulate.scenario import Scenario
from sglang_mla_eviction.tools.sizing.sizes import model_costs
from sglang_mla_eviction.tools.traces.trace import Trace, TraceRequest
from sglang_mla_eviction.tools.validate import HttpServer

# The share of its peak that AIConfigurator assumes for memory. We assume it for PCIe.
PCIE_SHARE = 0.8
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
    "First token, s: median": "first_token_median_s",
    "First token, s: p99": "first_token_p99_s",
}


def estimates(node, gpus):
    """Passes of SGLang with TP, fp8 weights and bf16 latents; and PCIe's GB/s."""
    from aiconfigurator_core.sdk import common, config, models, perf_database
    from aiconfigurator_core.sdk.backends.factory import get_backend

    system = node if node == "gb300" else f"{node}_sxm"
    database = perf_database.get_database(system, "sglang", "0.5.14")
    layout = config.ModelConfig(
        tp_size=gpus,
        moe_tp_size=gpus,
        moe_ep_size=1,
        kvcache_quant_mode=common.KVCacheQuantMode.bfloat16,
        fmha_quant_mode=common.FMHAQuantMode.bfloat16,
    )
    model = models.get_model("deepseek-ai/DeepSeek-V3", layout, "sglang")

    def run(mode, **shape):
        work = config.RuntimeConfig(**shape)
        return get_backend("sglang").run_static(model, database, work, mode)

    passes = []
    for new, start in itertools.product((2048, 4096, 8192), (0, 8192, 32768, 98304)):
        done = run("static_ctx", batch_size=1, isl=start + new, osl=1, prefix=start)
        ms = sum(done.get_context_latency_dict().values())
        passes.append(Timed([Work([(start, start + new)])], ms / 1e3))
    for batch, context in itertools.product((1, 8, 32, 64), (1024, 16384, 65536)):
        done = run("static_gen", batch_size=batch, isl=context, osl=2)
        ms = sum(done.get_generation_latency_dict().values())
        passes.append(Timed([Work((), [context] * batch)], ms / 1e3))
    return passes, database.system_spec["node"]["pcie_bw"] / 1e9


def nodes():
    """Fits each node type to AIConfigurator's estimates for DeepSeek-V3. A GB300 node
    has four GPUs, so its figures are B300's, scaled by the two rows for four. The last
    column is the error of `simulate`'s own figures for that replica."""
    costs, rows = model_costs(DEEPSEEK_V3, "bf16"), []
    fields = Hardware.__struct_fields__[:6]
    eights = ((node, 8) for node in ("h100", "h200", "b200", "b300"))
    for node, gpus in (*eights, ("b300", 4), ("gb300", 4), ("b300", 2)):
        passes, pcie_gb_s = estimates(node, gpus)
        host_gb_s = round(PCIE_SHARE * pcie_gb_s)
        hardware, errors = fit(costs, passes, host_gb_s)
        figures = (f"{getattr(hardware, name):g}" for name in fields)
        off = (f"{100 * of(abs(errors)):.0f}" for of in (np.mean, np.max))
        own = node_type(node, False, gpus).hardware, costs, Speculation(), 1
        misses = [abs(step_seconds(*own, works) / s - 1) for works, s in passes]
        rows.append([node, str(gpus), *figures, *off, f"{100 * np.mean(misses):.0f}"])
    header = ["Node", "GPUs", *fields, "Error %: mean", "largest", "as simulated"]
    print(format_table(header, rows))


def conversations(sessions, first_blocks, closed, seed):
    """Contexts that grow by a few blocks a turn."""
    random, requests = np.random.default_rng(seed), []
    for session in range(sessions):
        blocks, at_ms = random.integers(*first_blocks), random.uniform(0, 40_000)
        for _ in range(random.integers(2, 9)):
            ids = 1000 * session + np.arange(blocks)
            answer = int(random.integers(4, 17))
            loop = (session, random.uniform(0, 1000)) if closed else ()
            requests.append(
                TraceRequest(at_ms, int(blocks) * BLOCK, answer, ids, *loop)
            )
            blocks += random.integers(1, 4)
            at_ms += random.uniform(1000, 6000)
    if not closed:
        requests.sort(key=lambda request: request.arrival_ms)
    return Trace(BLOCK, requests)


@functools.cache
def block_tokens(block):
    return np.random.default_rng(block).integers(6, VOCAB, BLOCK).tolist()


def body(request):
    prompt = [token for block in request.blocks for token in block_tokens(int(block))]
    return greedy(prompt, request.output_length) | {"stream": True}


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
                is_first = np.isnan(timeline.first_token_s[index])
                if is_first and line.startswith(b"data: {"):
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


def run_for_real(scenario):
    """The server's figures, the Hardware that fits the passes that it ran, and the
    Hardware that `calibrate` found before."""
    costs, flags = scenario.costs(), (*SERVER_FLAGS, *scenario.flags)
    with tempfile.NamedTemporaryFile("r") as log:
        env = {"CPU_PLATFORM_IMPORT": "benchlib.pass_log", "PASS_LOG": log.name}
        env["PYTHONPATH"] = str(Path(__file__).parent.resolve())
        with serve(scenario.model_path, *flags, env=env) as server:
            probed = HttpServer(server.url, None)
            samples = Probe(probed, read_limits(probed)).samples()
            server.flush_cache()
            log.read()
            clients = drive(server.url, scenario.trace, scenario.load, costs.prefill)
            real = asyncio.run(clients)
        passes = [Timed([Work(*work)], s) for *work, s in map(json.loads, log)]
    own, calibrated = (
        fit(costs, passes, 1, relative=False)[0],
        fit(costs, samples, 1, prices_hits=True)[0],
    )
    print(f"{own}, load average {os.getloadavg()[0]:.1f}", flush=True)
    return real, own, calibrated


def print_errors(scenarios, reals, hardware):
    pairs, rows = zip(scenarios, hardware, strict=True), []
    results = simulate([each.replace(node=NodeType(h, CHUNK)) for each, h in pairs])
    for real, simulated in zip(reals, results, strict=True):
        pairs = ((getattr(simulated, f), getattr(real, f)) for f in FIGURES.values())
        shown = (f"{s:.3g} / {r:.3g} ({s / r - 1:+.0%})" for s, r in pairs)
        name = "Closed loop" if simulated.clients else "Open loop"
        rows.append([name, simulated.policy, *shown])
    print(format_table(["Workload", "Policy", *FIGURES], rows))


def error(*, contexts=24):
    """Compares `simulate` with a real CPU server, on that server's own pass times. Give
    it five minutes, with nothing else running."""
    workloads = (
        (conversations(contexts, (12, 24), True, 0), Load(clients=8)),
        (conversations(contexts, (4, 16), False, 1), Load()),
    )
    with tempfile.TemporaryDirectory() as folder:
        model, scenarios = str(build_tiny_model(Path(folder))), []
        sizes = {"pool_tokens": POOL, "page_size": PAGE, "kv_dtype": "auto"}
        for trace, load in workloads:
            stock = Scenario(
                trace=trace, model_path=model, load=load, exact_lengths=True, **sizes
            )
            scenarios += stock, stock.with_plugin()
        reals, own, calibrated = zip(*map(run_for_real, scenarios), strict=True)
        print("Simulated / real (error), with each run's own pass times:")
        print_errors(scenarios, reals, own)
        print("With the figures from `calibrate`:")
        print_errors(scenarios, reals, calibrated)


if __name__ == "__main__":
    cli.main(nodes, error)
