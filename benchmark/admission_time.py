"""Measures admission's own CPU time in the real Scheduler, with long contexts and a
long line. Passes are simulated, and decode passes in which nothing can change are not
run, so a server's mean is lower."""

import functools
import time

import numpy as np
from admission_hunt import SPARSE

from sglang_mla_eviction.admission.adapter import SchedulerAdapter
from sglang_mla_eviction.admission.controller import AdmissionController
from sglang_mla_eviction.admission.queue_tracker import QueueTracker
from sglang_mla_eviction.config import CONFIG_FLAG, FLAG
from sglang_mla_eviction.tools.reports.tables import format_table
from sglang_mla_eviction.tools.simulate.clients import Load
from sglang_mla_eviction.tools.simulate.run import Cell, start
from sglang_mla_eviction.tools.simulate.server import Setup
from sglang_mla_eviction.tools.traces.trace import Request, Trace
from sglang_mla_eviction.tools.workers import run_cells

BLOCK, CONTEXT_BLOCKS, AGENTS, POOL_TOKENS = 1024, 244, 512, 3_300_000
# All the ways into admission's code. None of them calls another.
ENTRIES = {
    SchedulerAdapter: ("begin_pass", "end_pass", "on_leave", "chunked_req_limit"),
    QueueTracker: ("count_launch", "_on_stored"),
    AdmissionController: ("_on_admitted", "_on_released"),
}


def measure(cell, _):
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

    for kind, names in ENTRIES.items():
        for name in names:
            replace(kind, name, timed)
    replace(SchedulerAdapter, "admission_candidates", timed_offers)
    (server := start(cell)).run(next_pass)
    server.check_parts()
    figures = np.mean(spent_ms), np.percentile(spent_ms, 99), max(spent_ms)
    return [
        f"{len(spent_ms):,}",
        f"{np.median(waiting):.0f}",
        *(f"{ms:.2f}" for ms in figures),
    ]


def main():
    requests = [
        Request(0, blocks * BLOCK, 300, np.arange(blocks) + 400 * n, n, 2000)
        for n in range(AGENTS)
        for blocks in range(CONTEXT_BLOCKS, CONTEXT_BLOCKS + 24)
    ]
    configs = '{"admission": true}', '{"admission": true, "max_hold_s": 30000}'
    setup = functools.partial(
        Setup,
        trace=Trace(BLOCK, requests),
        pool_tokens=POOL_TOKENS,
        load=Load(clients=AGENTS, duration_s=900),
    )
    cells = [Cell(setup(flags=(FLAG, CONFIG_FLAG, c)), SPARSE, "fp8") for c in configs]
    rows = [
        [f"`{c}`", *row]
        for c, row in zip(configs, run_cells(measure, cells), strict=True)
    ]
    header = ["Config", "Passes", "Waiting", "Ms a pass: mean", "p99", "most"]
    print(format_table(header, rows))


if __name__ == "__main__":
    main()
