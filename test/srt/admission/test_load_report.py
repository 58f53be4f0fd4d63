"""What /v1/loads says of the requests that wait, on the real scheduler."""

import pytest
from support.overload import CONTEXT_BLOCKS, ON, POOL_TOKENS
from support.simulations import request, scenario

from sglang.srt.mem_cache.base_prefix_cache import MatchPrefixParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang_mla_eviction.tools.simulate.clients import Load
from sglang_mla_eviction.tools.simulate.run import start
from sglang_mla_eviction.tools.workers import run_in_workers

pytestmark = pytest.mark.slow
HOST = ("--enable-hierarchical-cache", "--hicache-ratio", "1.25")


def uncached_tokens(cache, req):
    key = RadixKey.from_req(req, req.origin_input_ids + req.output_ids)
    match = cache.match_prefix(MatchPrefixParams(key=key))
    return req.seqlen - min(
        match.device_prefix_len + match.host_hit_length, req.seqlen - 1
    )


def test_it_follows_the_eviction_of_a_held_requests_prefix():
    """Some agents pause, and come back to a part of their context."""

    def work(each, _):
        server, reports = start(each), []
        scheduler = server.scheduler

        plan, cache = scheduler.get_new_batch_prefill, scheduler.tree_cache

        def plan_and_compare(running_batch):
            planned = plan(running_batch)
            if scheduler.waiting_queue and planned.batch_to_run is None:
                said = scheduler.load_inquirer.get_num_waiting_uncached_tokens()
                true = sum(uncached_tokens(cache, r) for r in scheduler.waiting_queue)
                reports.append((said, true))
            return planned

        scheduler.get_new_batch_prefill = plan_and_compare
        server.run()
        return reports

    requests = [
        request(
            0, 1000 * n, CONTEXT_BLOCKS + 2 * turn, 40 + 9 * n, n, 0.1 + turn % 3 * n
        )
        for n in range(14)
        for turn in range(7)
    ]
    options = {"pool_tokens": POOL_TOKENS, "load": Load(clients=14)}
    (reports,) = run_in_workers(work, [scenario(requests, *ON, *HOST, **options)])
    # What decoding evicts is found only after the next prefill.
    assert len(reports) > 50 and all(
        0.98 * true <= said <= true for said, true in reports
    )
