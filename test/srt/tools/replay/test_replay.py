"""`replay` on several caches, with a host tier, and on a real server's log."""

import json
import os
import signal
from collections import Counter

import pytest
from benchlib.server import serve
from support.commands import command, lines
from support.harness import FLAG, follow, new_driver
from support.inputs import fresh, model_folder
from support.models import DEEPSEEK_V4, DEEPSEEK_V32, KIMI_LINEAR
from support.trace_files import row, words

from sglang_mla_eviction.observe.recorder import Recorder
from sglang_mla_eviction.tools.cli import replay_command
from sglang_mla_eviction.tools.replay.hicache import new_hicache_driver
from sglang_mla_eviction.tools.routing import split_trace
from sglang_mla_eviction.tools.traces.mooncake import MooncakeRow, trace_of
from sglang_mla_eviction.tools.workers import run_in_workers


@pytest.fixture
def replay(capsys, tmp_path):
    """Takes files, or the rows of each, and flags."""

    def replay(traces, *flags, as_json=True):
        paths = list(traces)
        for index, trace in enumerate(traces):
            if isinstance(trace, list):
                paths[index] = tmp_path / f"{index}|.jsonl"
                paths[index].write_text(lines(trace))
        common = ["--model-path", model_folder(), "--policies", "lru"]
        common += ["--json"] * as_json
        status, text = command(capsys, "replay", *paths, *common, *flags)
        return json.loads(text)["results"] if as_json and not status else text

    return replay


def prompts(names, **fields):
    return [row([ord(name), 0], **fields) for name in names]


@pytest.mark.parametrize("fields", [{"timestamp": 0}, {}], ids=["tied", "untimed"])
def test_requests_go_in_the_files_order(replay, fields):
    (cycled,) = replay([prompts("ABCABC", **fields)], "--pool-tokens", 1536)
    (paired,) = replay([prompts("AABBCC", **fields)], "--pool-tokens", 1536)
    assert paired["hit_pct"] == 100 * 960 / 2048
    assert cycled["hit_pct"] == 0


def test_each_file_has_its_own_cache(replay):
    files = [prompts("AAA"), prompts("A"), [], [row([*range(9)])]]
    (total,) = replay(files, "--pool-tokens", 4096)
    caches = [(c["requests"], c["too_large"], c["hit_pct"]) for c in total["caches"]]
    assert caches == [(3, 0, 62.5), (1, 0, 0), (0, 1, None)]
    assert (total["requests"], total["too_large"]) == (4, 1)
    assert total["hit_pct"] == 100 * 2 * 960 / 4096
    assert total["pool_gib"] == 4096 * 70_272 / 2**30

    text = replay(files[:2], "--pool-tokens", 4096, as_json=False)
    assert "one data-parallel rank's" in text and "total of 2 caches" in text
    assert "0\\|.jsonl |       4,096 |    0.268 |" in text


def test_the_text_names_the_layout_where_sizes_depend_on_the_gpu(replay):
    flags = "--pool-tokens", 4096, "--kv-dtype", "fp8"
    sparse = "--model-path", model_folder(DEEPSEEK_V32)
    text = replay([prompts("A")], *flags, *sparse, as_json=False)
    assert f"on Hopper, where a token takes {61 * (656 + 132):,} bytes" in text
    assert f"{61 * (576 + 132):,} on Blackwell" in text
    text = replay([prompts("A")], *flags, as_json=False)
    assert "GiB are in fp8" in text and "Hopper" not in text


def test_replicas_show_what_routing_is_worth(replay):
    results = replay([prompts("AABBCCDD")], "--pool-tokens", 8192, "--replicas", 2)
    hits = {result["routing"]: result["hit_pct"] for result in results}
    assert hits == {"round-robin": 0, "prefix": 100 * 960 / 2048}
    assert [[c["requests"] for c in r["caches"]] for r in results] == [[4, 4]] * 2


def test_a_system_prompt_does_not_draw_all_to_one_replica():
    rows = [
        MooncakeRow(
            40 * chat + 300 * turn, 512 * (6 + turn), 5, [0] * 4 + [chat] * (2 + turn)
        )
        for chat in range(1, 801)
        for turn in range(4)
    ]
    shares = split_trace(trace_of(rows, 512), 8, "prefix")
    assert all(300 < len(share.requests) < 500 for share in shares)
    homes = Counter(b for h in shares for b in {int(r.blocks[4]) for r in h.requests})
    assert sum(count == 1 for count in homes.values()) > 0.95 * 800


@pytest.mark.parametrize("write_policy", ["write_through", "write_back"])
def test_a_host_tier_keeps_what_the_pool_evicts(replay, write_policy):
    flags = ["--hicache-ratio", 4, "--hicache-write-policy", write_policy]
    flags += ["--pool-tokens", 1536, "--policies", "lru", "ours"]
    for result in replay([prompts("ABCABC")], *flags):
        assert result["hit_pct"] == 100 * 960 / 2048
        assert 30 < result["host_hit_pct"] <= result["hit_pct"]
        assert (result["host_tokens"], result["write_policy"]) == (6208, write_policy)


def record(driver, folder, prompts):
    recorder = follow(driver.cache, Recorder(driver.cache, folder, 1 << 20, rank=0))
    hits = 0
    for prompt in prompts:
        driver.room_tokens()
        hits += driver.serve(prompt)
    recorder.wait()
    return recorder.path, 100 * hits / sum(map(len, prompts))


def test_a_recording_gives_its_servers_cache(replay, tmp_path):
    traffic = [fresh(100) for _ in range(5)] * 2
    driver = new_hicache_driver(model_folder(), 256, 4, "write_back", FLAG, ratio=3)
    tiered, hit_pct = record(driver, tmp_path / "a", traffic)
    plain, _ = record(new_driver(128, page=8), tmp_path / "b", traffic)

    def sizes(result):
        return result["pool_tokens"], result["host_tokens"], result["write_policy"]

    (total,) = replay([tiered, plain], "--ms-per-token", 0)
    first, second = total["caches"]
    assert sizes(first) == (256, 772, "write_back") and sizes(second) == (
        128,
        None,
        None,
    )
    assert first["hit_pct"] == hit_pct == 48
    (changed,) = replay([tiered], "--pool-tokens", 512, "--hicache-ratio", 0)
    assert sizes(changed) == (512, None, None)


@pytest.mark.parametrize(
    "flags, cause",
    [
        ([], "Pass --pool-tokens"),
        (["--pool-tokens", 64], "No request fits"),
        (["--routing", "prefix"], "needs --replicas"),
        (["--pool-tokens", 4096, "--clients", 2], "has timestamps"),
        (["--pool-tokens", 4096, "--kv-dtype", "int3"], "Cannot size"),
        (["--pool-tokens", 1 << 26, "--hicache-ratio", 2], "past the limit"),
    ],
)
def test_flags_that_cannot_work_are_refused(replay, flags, cause):
    assert cause in replay([prompts("A", timestamp=0)], *flags)


def test_tasks_get_a_process_each_and_keep_their_order():
    done = run_in_workers(lambda task, _: (task, os.getpid()), range(5), jobs=2)
    tasks, processes = zip(*done, strict=True)
    assert tasks == (0, 1, 2, 3, 4) and len({*processes, os.getpid()}) == 6


def test_a_failed_task_ends_the_others():
    with pytest.raises(ValueError, match="invalid literal"):
        run_in_workers(
            lambda task, _: int(task) if task else signal.pause(), ["", "x"], 2
        )
    with pytest.raises(OSError, match="status -9"):
        run_in_workers(lambda *_: signal.raise_signal(signal.SIGKILL), [0])


@pytest.mark.slow
@pytest.mark.matrix
def test_a_servers_log_replays_to_its_own_hits(replay, tiny_model, tmp_path):
    flags = [
        "--log-requests",
        "--log-requests-level",
        3,
        "--log-requests-format",
        "json",
    ]
    flags += ["--log-requests-target", "stdout", tmp_path / "logs", "--page-size", 16]
    prompt, text = [*range(10, 110)], words(range(200, 270))
    with serve(tiny_model, *flags, "--max-total-tokens", 2048) as server:
        reply = server.generate(prompt, 20)["output_ids"]
        server.generate([*prompt, *reply, 7], 4)
        server.generate(prompt, 2, cache_salt="another tenant")
        for body in ({"text": text}, {"text": [text] * 2}, {"input_ids": prompt}):
            sampling = {"max_new_tokens": 3, "n": 1 + ("input_ids" in body)}
            server.post("/generate", body | {"sampling_params": sampling})
        chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 3}
        for stream in (False, True):
            server.post("/v1/chat/completions", chat | {"model": "x", "stream": stream})
        (tmp_path / "stdout.txt").write_text(server.log)

    (log,) = (tmp_path / "logs").iterdir()
    events = [json.loads(line.partition("] ")[2]) for line in log.open()]
    served = [event["out"]["meta_info"] for event in events if "out" in event]
    hit, whole = (sum(m[k] for m in served) for k in ("cached_tokens", "prompt_tokens"))
    flags = ["--tokenizer-path", tiny_model, "--page-size", 16, "--ms-per-token", 0]
    paths = [tmp_path / "logs", tmp_path / "stdout.txt"]
    (total,) = replay(paths, "--pool-tokens", 2048, *flags)
    for cache in total["caches"]:
        assert (cache["requests"], cache["hit_pct"]) == (len(served), 100 * hit / whole)


@pytest.mark.parametrize("config", [DEEPSEEK_V4, KIMI_LINEAR], ids=["V4", "hybrid"])
def test_a_model_with_a_second_pool_is_replayed_with_a_warning(
    replay, config, monkeypatch
):
    monkeypatch.setattr(replay_command.logger, "warning", (told := []).append)
    flags = "--pool-tokens", 4096, "--model-path", model_folder(config)
    (result,) = replay([prompts("ABAB")], *flags, "--policies", "ours")
    assert result["hit_pct"] > 40 and "no states or window" in told[0]
