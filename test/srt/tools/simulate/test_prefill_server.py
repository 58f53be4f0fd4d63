"""A simulated prefill server, and the decode pool behind it."""

import numpy as np
import pytest
from support.simulations import BLOCK, SECOND_A_PASS, agents, inspect, request, scenario

from sglang_mla_eviction.tools.simulate.clients import Load

pytestmark = pytest.mark.slow


def timelines(*scenarios):
    return inspect(scenarios, lambda server: server.clients.timeline)


def test_a_full_decode_pool_makes_prefills_wait_in_the_order_of_arrival():
    requests = [request(0, 0, 8, 10), request(0, 100, 8, 10), request(0.5, 200, 1, 1)]
    roomy = scenario(requests, node=SECOND_A_PASS, decode_pool_tokens=1 << 20)
    # The third would fit beside the first, and does not pass the second.
    tight = roomy.replace(decode_pool_tokens=12 * BLOCK)
    free, full = timelines(roomy, tight)
    assert free.first_token_s.tolist() == pytest.approx([1, 1, 2], abs=0.01)
    assert free.ended_s.tolist() == pytest.approx([10, 10, 2], abs=0.01)
    assert full.first_token_s.tolist() == pytest.approx([1, 11, 11], abs=0.01)


def test_a_client_that_gives_up_frees_its_place_and_its_memory():
    requests = [request(0, 0, 8, 10), request(0, 100, 8, 2), request(9, 200, 8, 2)]
    more = {"decode_pool_tokens": 12 * BLOCK, "load": Load(timeout_s=5)}
    (timeline,) = timelines(scenario(requests, node=SECOND_A_PASS, **more))
    assert timeline.aborted.tolist() == [False, True, False]
    assert timeline.ended_s.tolist() == pytest.approx([10, 5, 12], abs=0.01)


def test_placement_is_the_default_and_admission_is_not():
    def look(server):
        timeline = server.clients.timeline
        runtime = getattr(server.scheduler, "mla_eviction", None)
        is_holding = runtime is not None and runtime.features["admission"].is_on
        return np.sum(timeline.hit_tokens) / np.sum(timeline.prompt_tokens), is_holding

    stock = scenario(agents(8), attn_dp_size=4, decode_pool_tokens=1 << 20)
    by_room = stock.replace(routing="follow_bootstrap_room").with_plugin()
    found = inspect([stock, by_room, stock.with_plugin()], look)
    (stock_hits, _), (by_room_hits, _), (hits, is_holding) = found
    assert stock_hits == by_room_hits < 0.45 and hits > 0.65 and not is_holding
