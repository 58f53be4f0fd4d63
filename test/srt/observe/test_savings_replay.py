"""The estimate of LRU against stock's own hits, over a replayed trace."""

import pytest
from benchlib.workloads import fixed
from support.harness import FLAG, new_driver, record_victims
from support.savings import savings_reader

from sglang_mla_eviction.tools.replay.playback import Playback


@pytest.mark.slow
def test_the_lru_policy_keeps_stocks_victims_and_the_estimate_follows_them():
    trace, victims = fixed.chat(500), []
    for flags in ((), (FLAG, "--mla-eviction-config", '{"policy": "lru"}')):
        driver = new_driver(1_000_000, 64, flags)
        victims.append(record_victims(driver.cache))
        if flags:
            series = savings_reader(driver.cache)
        hits = sum(Playback(driver, trace).run(range(500)))
    assert victims[0] and [v[:2] for v in victims[0]] == [v[:2] for v in victims[1]]
    prompts = sum(request.input_length for request in trace.requests)
    estimate = series("saved_tokens_total", cache="lru")
    assert estimate == pytest.approx(hits, abs=prompts / 100)
