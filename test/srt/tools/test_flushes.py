"""Each tool obeys the flushes that a recording notes."""

import json

import pytest
from support.commands import command, write
from support.harness import flush, follow, new_driver
from support.inputs import fresh, model_folder
from support.trace_files import row

from sglang_mla_eviction.observe.recorder import Recorder
from sglang_mla_eviction.tools.replay.playback import Playback
from sglang_mla_eviction.tools.traces.forms import read_trace


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "replay",
        "replay --hicache-ratio 2 --policies ours lru",
        "replay --replicas 1 --policies ours lru",
        "simulate",
    ],
)
def test_a_tool_finds_the_hits_that_the_server_had(tmp_path, capsys, line):
    driver, prompts = new_driver(4096, page=16), [fresh(161) for _ in range(4)]
    recorder = follow(driver.cache, Recorder(driver.cache, tmp_path, 1 << 20, rank=0))
    hit_tokens = 0
    for _ in range(3):
        hit_tokens += sum(driver.serve(prompt) for prompt in prompts * 2)
        flush(driver)
    recorder.wait()
    # Times that do not depend on this machine's speed.
    rows = map(json.loads, recorder.path.read_text().splitlines())
    timed = [each | {"timestamp": 1000 * index} for index, each in enumerate(rows)]
    path = write(tmp_path / "timed.jsonl", timed)

    tool, *options = line.split()
    words = tool, path, "--model-path", model_folder(), "--json", "--jobs", 1, *options
    for result in json.loads(command(capsys, *words)[1])["results"]:
        assert result["hit_pct"] == pytest.approx(100 * hit_tokens / (24 * 161))


def played(save, *requests):
    """Takes (hash ids, flushes) by arrival. Returns the hits, and the tokens left."""
    rows = [
        row(ids, 512 * len(ids) + 1, timestamp=1000 * index, flushes=flushes)
        for index, (ids, flushes) in enumerate(requests)
    ]
    driver = new_driver(8192, page=64)
    hits = Playback(driver, read_trace(save(rows))).run(range(len(rows)))
    return hits, driver.cache.evictable_size()


def test_a_replay_empties_the_cache(save):
    assert played(save, ([1, 2], 0), ([1], 1), ([1], 1)) == ([0, 0, 512], 512)


def test_a_request_that_waited_over_a_flush_does_not_bring_it_forward(save):
    hits, _ = played(save, ([1], 0), ([2], 1), ([1], 0), ([1], 1))
    assert hits == [0, 0, 512, 0]


def test_a_bad_count_is_named(save):
    with pytest.raises(ValueError, match=r"line 1: .*flushes"):
        read_trace(save([row([1], timestamp=0, flushes=-1)]))
