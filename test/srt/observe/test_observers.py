"""The savings metrics and the recorder, on a real cache."""

import json
import logging
import shutil
import sys

import pytest
from support.harness import FLAG, flush, follow, new_driver
from support.inputs import fresh, model_folder
from support.savings import savings_reader

from sglang.srt.constants import HEALTH_CHECK_RID_PREFIX
from sglang_mla_eviction.observe.recorder import Recorder
from sglang_mla_eviction.tools.replay.hicache import new_hicache_driver


def test_the_estimate_of_lru_drops_the_oldest_tokens_from_their_tail():
    driver, prompt = new_driver(1000), fresh(600)
    series = savings_reader(driver.cache)
    for tokens in (prompt, fresh(500), prompt):
        driver.serve(tokens)
    assert series("saved_tokens_total", cache="lru") == 500
    assert series("saved_tokens_total", cache="never_evict") == 599


def test_lru_gets_all_of_the_host_tier():
    driver = new_hicache_driver(model_folder(), 256, 4, "write_back", FLAG, ratio=4)
    series = savings_reader(driver.cache)
    # Four times what the device holds.
    for prompt in [fresh(101) for _ in range(10)] * 2:
        driver.room_tokens()
        driver.serve(prompt)
    for name in ("actual_with_host", "lru_with_host"):
        assert series("saved_tokens_total", cache=name) == 1000


def test_no_estimate_counts_a_hit_on_what_was_flushed():
    driver, prompt = new_driver(1000), fresh(600)
    series = savings_reader(driver.cache)
    driver.serve(prompt)
    flush(driver)
    driver.serve(prompt)
    for name in ("lru", "lru_with_host", "never_evict"):
        assert series("saved_tokens_total", cache=name) == 0


@pytest.mark.falls_back("the prefix history")
def test_without_the_history_no_gain_is_claimed():
    driver, prompt = new_driver(1000), fresh(600)
    series = savings_reader(driver.cache)
    driver.cache.supervisor.reuse.history.begin = None
    assert [driver.serve(prompt) for _ in range(2)] == [0, 599]
    for name in ("actual", "lru", "never_evict"):
        assert series("saved_tokens_total", cache=name) == 599


@pytest.mark.parametrize("agents, low, high", [(3, 0, 0), (5, 0.5, 1)])
def test_the_guides_share_of_redone_prefill_shows_thrashing(agents, low, high):
    driver = new_driver(1024, 4, (FLAG, "--mla-eviction-config", '{"policy": "lru"}'))
    series = savings_reader(driver.cache)
    for context in [fresh(256) for _ in range(agents)] * 6:
        driver.serve(context + fresh(1))
    most, actual = (
        series("saved_flops_total", cache=name)
        for name in ("never_evict", "actual_with_host")
    )
    assert low <= (most - actual) / (series("prompt_flops_total") - actual) <= high


def test_savings_are_also_counted_by_prompt_length():
    driver, short, long = new_driver(8192), fresh(999), fresh(1000)
    series, flops = savings_reader(driver.cache), driver.cache.cost.of_prefix
    for prompt in (short, long, long):
        driver.serve(prompt)
    whole = {"0-1k": flops(999), "1k-4k": 2 * flops(1000), "64k+": 0}
    for length, saved in {"0-1k": 0, "1k-4k": flops(999), "64k+": 0}.items():
        labels = {"prompt_length": length}
        assert series("prompt_flops_by_length_total", **labels) == whole[length]
        assert series("saved_flops_by_length_total", **labels, cache="actual") == saved


def record(folder, max_bytes=1 << 20):
    driver = new_driver(256, page=4)
    return driver, follow(
        driver.cache, Recorder(driver.cache, folder, max_bytes, rank=0)
    )


def recorded(recorder):
    recorder.wait()
    return [json.loads(line) for line in recorder.path.read_text().splitlines()]


def test_a_recording_has_keyed_chained_hashes_of_real_traffic_only(tmp_path):
    prompt, runs = fresh(8), []
    for name in "ab":
        driver, recorder = record(tmp_path / name)
        driver.serve(prompt, [1, 2, 3, 4])
        driver.serve(fresh(8), rid=HEALTH_CHECK_RID_PREFIX)
        driver.serve([*prompt, 1, 2, 3, 4, 5])
        driver.serve(prompt, cache_salt="another tenant")
        runs.append([row["hash_ids"] for row in recorded(recorder)])
    first, second_turn, salted = runs[0]
    assert len(first) == 3 and first == second_turn
    assert set(first).isdisjoint(salted + runs[1][0])


def test_a_recording_has_keyed_ids_of_namespaces_but_none_of_the_default(tmp_path):
    runs = []
    for name in "ab":
        driver, recorder = record(tmp_path / name)
        for salt in (None, "one", "two"):
            driver.serve(fresh(8), cache_salt=salt)
        flush(driver)
        driver.serve(fresh(8), cache_salt="one")
        driver.serve(fresh(8), extra_key="one")
        default, *others = recorded(recorder)
        assert default.keys().isdisjoint({"namespace", "priority"})
        runs.append([row["namespace"] for row in others])
    one, two, one_again, other_key = runs[0]
    assert one == one_again and len({0, one, two, other_key}) == 4
    assert set(runs[0]).isdisjoint(runs[1])


def test_a_recording_has_priorities_but_not_sglangs_stand_in_for_none(tmp_path):
    driver, recorder = record(tmp_path)
    for priority in (0, -3, None, sys.maxsize, -sys.maxsize - 1):
        # With no checkpoint before its end, as a request for one token.
        driver.admit(req := driver.request(fresh(8), priority=priority))
        driver.decode(req, [0])
        driver.finish(req)
    assert [row.get("priority") for row in recorded(recorder)] == [0, -3, *[None] * 3]


def test_a_recording_notes_each_flush_and_shares_no_hash_across_one(tmp_path):
    (driver, recorder), prompt = record(tmp_path), fresh(8)
    for flushes in (0, 0, 1, 2):
        for _ in range(flushes):
            flush(driver)
        driver.serve(prompt)
    rows = recorded(recorder)
    assert [row["flushes"] for row in rows] == [0, 0, 1, 3]
    assert len({row["hash_ids"][0] for row in rows}) == 3


@pytest.mark.parametrize("reason", ["record_max_mb", "No space left", "been removed"])
def test_a_recording_stops_and_the_cache_goes_on(tmp_path, caplog, reason):
    driver, recorder = record(tmp_path / "traces", 1000)
    logging.getLogger().addHandler(caplog.handler)
    with open("/dev/full", "wb", buffering=0) as full, recorder.path.open() as kept:
        if reason == "No space left":
            recorder._file = full
        elif reason == "been removed":
            shutil.rmtree(tmp_path / "traces")
        prompt = fresh(9)
        assert [driver.serve(prompt) for _ in range(20)][-1] == 8
        recorder.wait()
        assert len(kept.read()) <= 1000
    assert caplog.text.count("has stopped") == caplog.text.count(reason) == 1
