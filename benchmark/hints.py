"""Replays traces with clients that hint truly, and with ones that lie."""

import argparse
from pathlib import Path

import numpy as np
from policies import MODEL, name_of

from sglang.srt.managers.kv_hints import KvHintAction, KvHintsEnvelope
from sglang_mla_eviction.config import FLAG
from sglang_mla_eviction.events import RequestAdmitted
from sglang_mla_eviction.hints import parsing
from sglang_mla_eviction.hints.listener import HintListener
from sglang_mla_eviction.tools.replay.run import POLICIES, Policy, replay, warm_up
from sglang_mla_eviction.tools.reports.tables import format_table
from sglang_mla_eviction.tools.traces.forms import read_trace
from sglang_mla_eviction.tools.traces.trace import Trace
from sglang_mla_eviction.tools.workers import run_cells

SOON_S = 120
# From the seconds until a context returns, which are infinite if it does not.
CLIENTS = {
    "No hints": lambda pause_s: None,
    "True: won't return": lambda pause_s: 0 if pause_s == np.inf else None,
    "True: also keep": lambda pause_s: (
        0 if pause_s == np.inf else SOON_S if pause_s < SOON_S else None
    ),
    "All lie": lambda pause_s: SOON_S if pause_s == np.inf else 0,
}


def pauses_s(trace):
    """Until a later prompt repeats the last whole block of each."""
    next_ms, pauses = {}, []
    for request in reversed(trace.requests):
        blocks = request.blocks[: request.input_length // trace.block_size].tolist()
        returns_ms = next_ms.get(blocks[-1], np.inf) if blocks else np.inf
        pauses.append((returns_ms - request.arrival_ms) / 1000)
        next_ms |= dict.fromkeys(blocks, request.arrival_ms)
    return pauses[::-1]


def action(kind, **payload):
    return KvHintAction(
        action_id="", action_type=kind, action_version="1", payload=payload
    )


def hinting(client):
    def adapt(cache, trace):
        requests = zip(trace.requests, pauses_s(trace), strict=True)
        now_s = 0.0

        def add_hint(event):
            nonlocal now_s
            request, pause_s = next(requests)
            actions, now_s = [], request.arrival_ms / 1000
            if (seconds := client(pause_s)) is not None:
                actions.append(action(parsing.ACTION_TYPE, seconds=seconds))
            event.req.kv_hints = KvHintsEnvelope(
                protocol_version="1", message_id="", actions=actions
            )

        def stop(error):
            raise error

        cache.events.subscribe({RequestAdmitted: add_hint}, stop)
        cache.events.subscribe(HintListener(cache, lambda: now_s).handlers(), print)

    return Policy((FLAG,), adapt)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, nargs="+")
    parser.add_argument("--pool-tokens", type=int, default=2_000_000)
    parser.add_argument("--requests", type=int, default=3000)
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    policies = {"LRU": POLICIES["lru"]} | {n: hinting(c) for n, c in CLIENTS.items()}

    def saved(cell, _):
        whole, name = read_trace(cell[0]), cell[1]
        trace = Trace(whole.block_size, whole.requests[: options.requests])
        result = replay(trace, MODEL, options.pool_tokens, name, policies[name])
        return f"{result.flops_saved_pct:.2f}"

    cells = [(path, name) for path in options.traces for name in policies]
    warm_up(MODEL)
    done = iter(run_cells(saved, cells, options.jobs))
    rows = [[name_of(path), *(next(done) for _ in policies)] for path in options.traces]
    print(format_table(["Trace", *policies], rows))


if __name__ == "__main__":
    main()
