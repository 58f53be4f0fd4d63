"""Requests and scenarios for tests that run the simulated Scheduler."""

import numpy as np

from sglang_mla_eviction.tools.simulate.hardware import Hardware, NodeType
from sglang_mla_eviction.tools.simulate.run import Scenario, start
from sglang_mla_eviction.tools.traces.trace import Trace, TraceRequest
from sglang_mla_eviction.tools.workers import run_in_workers
from support.inputs import model_folder

MODEL = str(model_folder())
BLOCK = 512
# Every pass takes a second, whatever is in it.
SECOND_A_PASS = NodeType(
    Hardware(**dict.fromkeys(Hardware.__struct_fields__[:6], 1e12) | {"pass_ms": 1000}),
    8192,
)


def request(at_s, first_block, blocks, answer=1, session=None, delay_s=None):
    ids = np.arange(first_block, first_block + blocks)
    delay_ms = None if delay_s is None else 1000 * delay_s
    return TraceRequest(1000 * at_s, blocks * BLOCK, answer, ids, session, delay_ms)


def agents(sessions=6, turns=4, answer=150):
    return [
        request(0, 1000 * session, 8 + turn, answer + 37 * session, session, 1 + turn)
        for session in range(sessions)
        for turn in range(turns)
    ]


def scenario(requests, *flags, pool_tokens=65536, model=MODEL, **more):
    trace = Trace(BLOCK, requests)
    return Scenario(
        trace=trace, model_path=model, pool_tokens=pool_tokens, flags=flags, **more
    )


def inspect(scenarios, look, change=lambda server: None):
    """What `look` finds on each scenario's server after its run."""

    def work(scenario, _):
        server = start(scenario)
        change(server)
        server.run()
        return look(server)

    return run_in_workers(work, scenarios)
