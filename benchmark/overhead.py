"""Measures the CPU time and the host memory that each feature adds."""

import functools
import gc
import sys
import tempfile
import time
from array import array
from pathlib import Path
from statistics import median
from typing import NamedTuple, get_args

import numpy as np
import psutil
import torch
from benchlib import cli
from benchlib.settings import DEEPSEEK_V3, GLM, ours
from benchlib.traces import read
from benchlib.variants import reraise
from prometheus_client import REGISTRY

from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang_mla_eviction.admission.adapter import SchedulerAdapter
from sglang_mla_eviction.admission.controller import AdmissionController
from sglang_mla_eviction.admission.queue_tracker import QueueTracker
from sglang_mla_eviction.config import FLAG
from sglang_mla_eviction.metrics import Metrics
from sglang_mla_eviction.observe.recorder import Recorder
from sglang_mla_eviction.observe.recording import WritePolicy
from sglang_mla_eviction.observe.savings import SavingsMetrics
from sglang_mla_eviction.tools.cli import options
from sglang_mla_eviction.tools.replay.driver import (
    Driver,
    build_cache,
    publish_server_args,
)
from sglang_mla_eviction.tools.replay.hicache import new_hicache_driver
from sglang_mla_eviction.tools.replay.playback import Playback, slots_needed
from sglang_mla_eviction.tools.replay.run import run_here
from sglang_mla_eviction.tools.replay.scenario import POLICIES, ReplayScenario
from sglang_mla_eviction.tools.reports.tables import format_columns, format_table
from sglang_mla_eviction.tools.simulate.clients import Load
from sglang_mla_eviction.tools.simulate.run import start
from sglang_mla_eviction.tools.simulate.scenario import Scenario
from sglang_mla_eviction.tools.sizing.host_tier import host_ratio_for
from sglang_mla_eviction.tools.traces.forms import read_trace
from sglang_mla_eviction.tools.traces.reading import ReadOptions
from sglang_mla_eviction.tools.traces.trace import Trace, TraceRequest
from sglang_mla_eviction.tools.workers import run_in_workers

CONTEXT_TOKENS = 131_072
# All the ways into admission's code. None of them calls another.
ADMISSION_ENTRIES = {
    SchedulerAdapter: ("begin_pass", "end_pass", "on_leave", "chunked_req_limit"),
    QueueTracker: ("on_launch", "on_result", "_on_stored"),
    AdmissionController: ("_on_admitted", "_on_released"),
}


def new_driver(pool_tokens, page, context, *flags):
    args = publish_server_args(
        DEEPSEEK_V3, "--page-size", page, "--log-level", "error", *flags
    )
    return Driver(build_cache(args, pool_tokens, context))


def eviction_us(leaves, page, *flags):
    """The median time of a one-page eviction."""
    driver, times = new_driver(leaves * page, page, 2 * page, *flags), []
    for leaf in range(leaves):
        driver.serve([leaf] * page)
    for leaf in range(leaves, leaves + 300):
        start_s = time.thread_time()
        driver.cache.evict(EvictParams(num_tokens=page))
        times.append(time.thread_time() - start_s)
        driver.serve([leaf] * page)
    return f"{1e6 * median(times):.0f}"


def megabytes(root):
    """Everything that `root` can reach."""
    seen, stack, size = set(), [root], 0
    while stack:
        item = stack.pop()
        if id(item) in seen or callable(item):
            continue
        seen.add(id(item))
        size += sys.getsizeof(item)
        fields = getattr(item, "__struct_fields__", ())
        stack += [getattr(item, field) for field in fields] or gc.get_referents(item)
    return f"{size / 1e6:.1f}"


def conversation_ms(*flags, turns=1000):
    """The time to evict one idle conversation, as new prompts take its place."""
    driver = new_driver(turns * 128, 64, turns * 128, *flags)
    context = array("q")
    for turn in range(turns):
        driver.serve(context := context + array("q", [turn]) * 128)
    start_s = time.thread_time()
    while driver.cache.evict(EvictParams(num_tokens=1024)).num_tokens_evicted:
        pass
    return 1e3 * (time.thread_time() - start_s)


def memory(pool_tokens, page, short_requests, long_requests=1500):
    """The worst case: a history full of short requests, and then full contexts, each
    new by enough for its key to be kept."""
    driver = new_driver(pool_tokens, page, CONTEXT_TOKENS, FLAG)
    new = pool_tokens // 95
    shared = array("q", [0]) * (CONTEXT_TOKENS - new)
    for number in range(1, short_requests + 1):
        driver.serve(array("q", [number]) * 250, [number] * 180)
    for number in range(1, long_requests + 1):
        driver.serve(shared + array("q", [500_000 + number]) * new)
    keys = f"{driver.cache.splitter.key_bytes / 1e6:.1f}"
    return f"{megabytes(driver.cache.supervisor.policy)} + {keys}"


def eviction():
    """The time of each eviction, and the host memory of the policy."""
    torch.set_num_threads(1)
    rows = [
        [f"{leaves:,}", str(page)]
        + [eviction_us(leaves, page, FLAG), eviction_us(leaves, page)]
        for page in (1, 64)
        for leaves in (1000, 40_000)
    ]
    print(format_table(["Leaves", "Page", "Ours, us", "Stock"], rows))
    runs = [(conversation_ms(FLAG), conversation_ms()) for _ in range(5)]
    ours, stock = (round(median(side)) for side in zip(*runs, strict=True))
    print(f"\nA conversation of 1,000 turns goes in {ours} ms, and stock's in {stock}.")
    rows = [
        [str(page), memory(4_000_000, page, 0), memory(4_000_000, page, 30_000, 30)]
        for page in (64, 1)
    ]
    header = ["Page", "MB, long prompts", "After 30,000 short ones"]
    print(f"\n{format_table(header, rows)}")


class HostRun(NamedTuple):
    hit_pct: float
    # The cache's CPU time before each request, and at the end.
    seconds: list[float]
    # The request at which the host first had to evict.
    full_at: int | None
    longest_call_s: float
    grown_bytes: int


def replay_with_host(trace, pool_tokens, host_tokens, write_policy, flags, progress):
    torch.set_num_threads(1)
    page, process, seconds, evictions = 64, psutil.Process(), [], []
    pool_tokens -= pool_tokens % page
    requests = [r for r in trace.requests if slots_needed(r, page) <= pool_tokens]
    driver = new_hicache_driver(
        *(DEEPSEEK_V3, pool_tokens, page, write_policy, "--log-level=error", *flags),
        ratio=host_ratio_for(host_tokens, pool_tokens, page),
        context_tokens=max(slots_needed(request, page) for request in requests),
    )
    evict_host = driver.cache.evict_host

    def note_eviction(*args):
        evictions.append(len(seconds))
        return evict_host(*args)

    def indices():
        for index in range(len(requests)):
            progress(index / len(requests))
            seconds.append(driver.cache_seconds)
            yield index

    driver.cache.evict_host = note_eviction
    playback = Playback(driver, Trace(trace.block_size, requests))
    # Or a collection of all SGLang's modules would be either side's longest call.
    gc.freeze()
    start_bytes = process.memory_info().rss
    hits = playback.run(indices())
    if flags and not driver.cache.policy_active:
        raise RuntimeError("The policy hit a bug and fell back to LRU; see above.")
    return HostRun(
        100 * sum(hits) / sum(request.input_length for request in requests),
        [*seconds, driver.cache_seconds],
        min(evictions, default=None),
        driver.longest_call_s,
        process.memory_info().rss - start_bytes,
    )


def host_tier(
    trace,
    *,
    pool_tokens=3_300_000,
    host_tokens=48_000_000,
    write_policy="write_back",
    clients=24,
    requests=12_000,
):
    """The cache's CPU time and memory with a host tier as large as sharing makes it.
    Stock gets the same tier. A trace with no timestamps has `clients` at a time."""
    whole = read_trace(trace, ReadOptions(clients=clients))
    trace = Trace(whole.block_size, whole.requests[:requests])
    replay = functools.partial(
        replay_with_host, trace, pool_tokens, host_tokens, write_policy
    )
    runs = run_in_workers(replay, [(), (FLAG,)], 1)
    if any(run.full_at is None for run in runs):
        raise ValueError("The host tier never filled. Lower --host-tokens.")
    full_at, count = max(run.full_at for run in runs), len(runs[0].seconds) - 1

    def row(name, run):
        full_s = (run.seconds[-1] - run.seconds[full_at - 1]) / (count - full_at + 1)
        return {
            "Cache": name,
            "Hit %": f"{run.hit_pct:.2f}",
            "CPU ms a request": f"{1e3 * run.seconds[-1] / count:.2f}",
            "once full": f"{1e3 * full_s:.2f}",
            "Longest call, ms": f"{1e3 * run.longest_call_s:.0f}",
            "Memory gained, MB": f"{run.grown_bytes / 1e6:,.0f}",
        }

    print(f"The host tier was full from request {full_at:,} of {count:,}.\n")
    print(format_columns(map(row, ("Stock", "Ours"), runs)))


def time_observers(trace, pool_tokens):
    """Registers metrics for good, so call it only once in a process."""

    def replay(name, observer_of=None):
        def attach(cache, _):
            attached.append(observer := observer_of(cache))
            cache.events.subscribe(observer.handlers(), reraise)

        policy = POLICIES[name]._replace(adapt=observer_of and attach)
        given = {"trace": trace, "pool_tokens": pool_tokens, "policy": policy}
        return run_here(ReplayScenario(model_path=DEEPSEEK_V3, **given))

    def estimate(unit):
        value, labels = REGISTRY.get_sample_value, {"model": "m"}
        saved = value(f"sglang:mla_saved_{unit}_total", labels | {"cache": "lru"})
        return 100 * saved / value(f"sglang:mla_prompt_{unit}_total", labels)

    attached, lru, plain = [], replay("lru"), replay("ours")
    metrics = replay(
        "ours", lambda cache: SavingsMetrics(cache, Metrics({"model": "m"}))
    )
    with tempfile.TemporaryDirectory() as folder:
        others_s = time.process_time() - time.thread_time()
        recording = replay("ours", lambda c: Recorder(c, Path(folder), 1 << 40, 0))
        writer_s = time.process_time() - time.thread_time() - others_s
    if attached[-1].why_stopped:
        raise RuntimeError("The recording stopped early, so its cost is unknown.")
    return [
        trace.name,
        f"{estimate('tokens'):.2f} / {lru.hit_pct:.2f}",
        f"{estimate('flops'):.2f} / {lru.flops_saved_pct:.2f}",
        *(f"{r.cpu_us_per_request:,}" for r in (lru, plain, metrics, recording)),
        f"{1e6 * writer_s / recording.requests:,.0f}",
    ]


def observers(traces, *, pool_tokens=2_000_000):
    """The time of metrics and recording, and the estimate of LRU beside a real one."""
    rows = run_in_workers(lambda p, _: time_observers(read(p), pool_tokens), traces, 1)
    header = ["Trace", "LRU hit %", "LRU FLOPs saved %", "CPU us: LRU", "Ours"]
    print(format_table([*header, "With metrics", "Recording", "Its writer"], rows))


def time_passes(scenario, _):
    spent_ms, waiting = [0.0], []

    def timed(call, *args, **kwargs):
        start_s = time.thread_time()
        result = call(*args, **kwargs)
        spent_ms[-1] += 1e3 * (time.thread_time() - start_s)
        return result

    def replace(kind, name, wrapper):
        call = functools.partial(wrapper, getattr(kind, name))
        setattr(kind, name, lambda *args, **kwargs: call(*args, **kwargs))

    def timed_offers(offers, *args):
        offers = offers(*args)
        return iter(lambda: timed(next, offers, None), None)

    def next_pass():
        spent_ms.append(0.0)
        waiting.append(len(server.scheduler.waiting_queue))

    for kind, names in ADMISSION_ENTRIES.items():
        for name in names:
            replace(kind, name, timed)
    replace(SchedulerAdapter, "admission_candidates", timed_offers)
    (server := start(scenario)).run(next_pass)
    server.check_features()
    figures = np.mean(spent_ms), np.percentile(spent_ms, 99), max(spent_ms)
    counts = f"{len(spent_ms):,}", f"{np.median(waiting):.0f}"
    return [*counts, *(f"{ms:.2f}" for ms in figures)]


def admission(*, contexts=512, jobs=None):
    """Admission's time in the simulated Scheduler, with many long contexts. Decode
    passes in which nothing can change are skipped, so a server's mean is lower."""
    requests = [
        TraceRequest(0, blocks * 1024, 300, np.arange(blocks) + 400 * n, n, 2000)
        for n in range(contexts)
        for blocks in range(244, 244 + 24)
    ]
    base = Scenario(trace=Trace(1024, requests), model_path=GLM, pool_tokens=3_300_000)
    base = base.replace(kv_dtype="fp8", load=Load(clients=contexts, duration_s=900))
    settings = [ours(max_hold_s=bound_s) for bound_s in (0, 30000)]
    found = run_in_workers(time_passes, [base.replace(flags=f) for f in settings], jobs)
    rows = [[f"`{f[-1]}`", *row] for f, row in zip(settings, found, strict=True)]
    header = ["Config", "Passes", "Waiting", "Mean pass, ms", "p99, ms", "Longest, ms"]
    print(format_table(header, rows))


if __name__ == "__main__":
    cli.main(
        *(eviction, host_tier, observers, admission),
        **dict.fromkeys(("host_tokens", "clients"), {"type": options.number(int, 1)}),
        write_policy={"choices": get_args(WritePolicy)},
    )
