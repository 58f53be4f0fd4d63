"""Admission and clients that give up, in SGLang's real Scheduler in simulated time."""

import numpy as np
import pytest
from support.overload import CONTEXT_BLOCKS, ON, agents, bounded, served
from support.simulations import request

from sglang_mla_eviction.extension import client_timeout
from sglang_mla_eviction.tools.simulate.clients import Load, Send

pytestmark = pytest.mark.slow


def test_a_client_that_retries_is_served_within_its_second_try():
    load = Load(clients=12, timeout_s=12, tries=2)
    (ours,) = served(agents(turns=16), bounded(0), load=load)
    assert ours.is_on and ours.holds and not ours.failed_sessions
    # The pause between the tries is 2 s.
    assert 12 < ours.waits_s.max() < 12 + 2 + 12


def test_a_hang_up_during_the_prefill_is_followed_by_a_retry():
    arrivals_s = []

    def watch(server):
        controller = server.scheduler.mla_eviction.features[
            "admission"
        ].queue.controller
        admitted = controller.admitted
        controller.admitted = lambda req: (
            arrivals_s.append(controller.requests[req].arrival_s) or admitted(req)
        )
        server.clients.timeline.arrivals_s = arrivals_s

    load = Load(timeout_s=3, tries=4)
    (ours,) = served([request(1, 0, 120)], ON, load=load, change=watch)
    assert not ours.aborted.any()
    assert len(ours.arrivals_s) > 1 and len(set(ours.arrivals_s)) == 1


def test_a_claim_of_haste_passes_nobody_and_a_modest_one_is_met():
    newcomers = [
        request(20 + n / 10, 50_000 + 1000 * n, CONTEXT_BLOCKS) for n in range(4)
    ]
    requests = [*agents(6, 60), *newcomers]

    def claiming(seconds):
        def install(server):
            build = server.rank.request

            def with_header(act: Send):
                sent, answer = build(act)
                is_hasty = act.turn == len(requests) - 1
                client_timeout.PATIENCE_S.set(seconds if is_hasty else None)
                client_timeout.add_patience(sent)
                return sent, answer

            server.rank.request = with_header

        (run,) = served(requests, bounded(60), change=install)
        return run.waits_s[-4:]

    patient, absurd, modest = map(claiming, (None, 0.001, 20.0))
    for waits_s in (patient, absurd, modest):
        assert (np.diff(waits_s) > 0).all() and waits_s.max() < 60
    assert (absurd[:-1] == patient[:-1]).all()
    # Half of its timeout is left for the answer, since it does not stream.
    assert modest[-1] < 10 < patient[-1]


def test_documents_with_long_pauses_do_not_wait_for_short_requests():
    """The many running requests would make each prefill look worth avoiding."""
    draw = np.random.default_rng(0)
    documents = [
        request(0, 1000 * n, CONTEXT_BLOCKS + turn, 200, n, draw.uniform(15, 35))
        for n in range(16)
        for turn in range(5)
    ]
    short = [request(0, 90_000 + 2 * n, 1, 600, 100 + n % 40, 0.1) for n in range(400)]
    options = {"load": Load(clients=56), "pool_tokens": 262_144}
    stock, ours = served([*documents, *short], (), ON, **options)
    assert ours.is_on and ours.waits_s.max() < 1.25 * stock.waits_s.max()
