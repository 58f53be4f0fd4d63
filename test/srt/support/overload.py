"""Agents that overflow the pool of a simulated Scheduler."""

import numpy as np

from sglang_mla_eviction.admission.controller import AdmissionController, Verdict
from sglang_mla_eviction.config import CONFIG_FLAG
from sglang_mla_eviction.tools.simulate.clients import Load
from support.harness import FLAG
from support.simulations import inspect, request, scenario

ON = (FLAG, CONFIG_FLAG, '{"admission": true}')
OFF = (FLAG, CONFIG_FLAG, '{"admission": false}')
HOST = ("--enable-hierarchical-cache", "--hicache-ratio", "4")
POOL_TOKENS, CONTEXT_BLOCKS = 131_072, 40


def bounded(seconds):
    return FLAG, CONFIG_FLAG, f'{{"admission": true, "max_hold_s": {seconds}}}'


def agents(sessions=12, turns=8):
    """About five of their contexts fit the pool."""
    return [
        request(0, 1000 * n, CONTEXT_BLOCKS + turn, 40 + 9 * n, n, 0.1)
        for n in range(sessions)
        for turn in range(turns)
    ]


def on_arrival(change):
    """Changes each request on its way to the Scheduler."""

    def install(server):
        build = server.rank.request

        def changed(act):
            sent, answer = build(act)
            change(act.turn, sent)
            return sent, answer

        server.rank.request = changed

    return install


def served(requests, *flag_sets, change=lambda server: None, **options):
    """Each run's timeline, with its number of holds and whether admission lasted."""
    holds = []

    def count_holds(server):
        def verdict(*args, decide=AdmissionController._verdict):
            if (found := decide(*args)) is Verdict.HOLD:
                holds.append(1)
            return found

        AdmissionController._verdict = verdict
        change(server)

    def look(server):
        runtime = getattr(server.scheduler, "mla_eviction", None)
        timeline = server.clients.timeline
        timeline.holds = len(holds)
        timeline.is_on = bool(runtime and runtime.features["admission"].is_on)
        timeline.turn_s = np.nanmean(timeline.ended_s - timeline.sent_s)
        timeline.waits_s = timeline.first_token_s - timeline.sent_s
        return timeline

    options = {"pool_tokens": POOL_TOKENS, "load": Load(clients=12)} | options
    scenarios = [scenario(requests, *flags, **options) for flags in flag_sets]
    return inspect(scenarios, look, count_holds)
