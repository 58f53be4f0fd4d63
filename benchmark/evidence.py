"""Checks the LRU estimate on /metrics against a real LRU cache, and measures the CPU
time that metrics and recording add."""

import argparse
import functools
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from policies import MODEL, name_of
from prometheus_client import CollectorRegistry, Counter, Histogram

from sglang_mla_eviction.config import FLAG
from sglang_mla_eviction.metrics import Metrics
from sglang_mla_eviction.observe.recorder import Recorder
from sglang_mla_eviction.observe.savings import SavingsMetrics
from sglang_mla_eviction.tools.replay.run import POLICIES, Policy, replay
from sglang_mla_eviction.tools.reports.tables import format_table
from sglang_mla_eviction.tools.traces.forms import read_trace


def other_threads_seconds():
    return time.process_time() - time.thread_time()


def measure(trace, pool_tokens):
    def ours(attach=None):
        return replay(trace, MODEL, pool_tokens, "ours", Policy((FLAG,), attach))

    lru = replay(trace, MODEL, pool_tokens, "lru", POLICIES["lru"])
    plain, registry, recorders = ours(), CollectorRegistry(), []
    collector = SimpleNamespace(
        labels={"model": "m"},
        _gauge_cls=None,
        _counter_cls=functools.partial(Counter, registry=registry),
        _histogram_cls=functools.partial(Histogram, registry=registry),
    )
    metrics = ours(lambda cache, _: SavingsMetrics(cache, Metrics(collector)))
    with tempfile.TemporaryDirectory() as folder:
        start = other_threads_seconds()
        recording = ours(
            lambda cache, _: recorders.append(Recorder(cache, Path(folder), 1 << 40, 0))
        )
        writer_us = 1e6 * (other_threads_seconds() - start) / recording.requests
    if recorders[0].why_stopped:
        raise RuntimeError("The recording stopped early, so its cost is unknown.")

    def estimate(unit):
        value, labels = registry.get_sample_value, {"model": "m"}
        saved = value(f"sglang:mla_saved_{unit}_total", labels | {"cache": "lru"})
        return 100 * saved / value(f"sglang:mla_prompt_{unit}_total", labels)

    return [
        f"{estimate('tokens'):.2f} / {lru.hit_pct:.2f}",
        f"{estimate('flops'):.2f} / {lru.flops_saved_pct:.2f}",
        *(f"{r.cpu_us_per_request:,}" for r in (lru, plain, metrics, recording)),
        f"{writer_us:,.0f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, nargs="+")
    parser.add_argument("--pool-tokens", type=int, default=2_000_000)
    options = parser.parse_args()
    rows = [
        [name_of(path), *measure(read_trace(path), options.pool_tokens)]
        for path in options.traces
    ]
    header = ["Trace", "LRU hit %", "LRU FLOPs saved %", "CPU us: LRU", "Ours"]
    print(format_table([*header, "With metrics", "Recording", "Its writer"], rows))


if __name__ == "__main__":
    main()
