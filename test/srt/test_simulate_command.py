"""The `simulate` command: what it accepts, and what it reports."""

import json
import os
import subprocess
import sys

import pytest
from harness import FLAG, model_folder
from simulations import BLOCK, MODEL, agents, request
from test_latent import KIMI_LINEAR

from sglang_mla_eviction.sim.serving.hardware import Hardware
from sglang_mla_eviction.tools.cli import main


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def rows_of(requests, **more):
    return [
        {
            "input_length": r.input_length,
            "output_length": r.output_length,
            "hash_ids": r.blocks.tolist(),
            **(
                {"timestamp": r.arrival_ms}
                if r.session is None
                else {"session_id": str(r.session), "delay": r.delay_ms}
            ),
            **more,
        }
        for r in requests
    ]


@pytest.fixture
def command(capsys):
    """The exit status, and what came with it."""

    def run(*words, model=MODEL):
        status = main(["simulate", "--model-path", str(model), *map(str, words)])
        printed = capsys.readouterr()
        return status, printed.out if status == 0 else printed.err

    return run


@pytest.fixture
def chat(tmp_path):
    requests = [request(10 * i, 100 * (i % 3), 4, 3) for i in range(9)]
    return write(tmp_path / "chat.jsonl", rows_of(requests))


@pytest.mark.parametrize(
    "words, cause",
    [
        (["--tp", 8], "--tp-size: it runs one data-parallel rank"),
        (["--speculative-algorithm", "EAGLE"], "no draft model"),
        (["--hicache-storage-backend", "file"], "no storage tier"),
        (["--max-total-tokens", 5], "--pool-tokens"),
        (["--enable-lora"], "Cannot simulate --enable-lora"),
        (["--no-such-flag"], "--no-such-flag"),
        (["--schedule-policy", "best"], "--schedule-policy"),
        (["--max-running-requests", 0], "--max-running-requests"),
        (["--hicache-ratio", "nan"], "--hicache-ratio"),
        (["--log-level", "loud"], "--log-level"),
        (["--pool-tokens", 63], "no page of 64"),
        (["--chunked-prefill-size", 100], "divisible by page_size"),
        ([FLAG], "Both sides run"),
        (["--mla-eviction-config", '{"record_dir": "x"}'], "record_dir"),
        (["--hardware", '{"tflops": 1}'], "unknown field `tflops`"),
        (["--hardware", '{"pass_ms": 0}'], "pass_ms"),
        (["--clients", 2], "`session_id` and `delay`"),
        (["--rate", 1, 2, "--first-token-target", 1], "one load"),
        (["--plot", "no/such/folder.png"], "no folder"),
    ],
)
def test_bad_input_is_named(command, chat, words, cause):
    status, message = command(chat, "--pool-tokens", 8192, *words)
    assert status == 2 and cause in message


def test_sessions_need_clients_and_hybrids_are_refused(command, chat, tmp_path):
    sessions = write(tmp_path / "agents.jsonl", rows_of(agents()))
    assert "Pass --clients" in command(sessions, "--pool-tokens", 8192)[1]
    hybrid = model_folder(KIMI_LINEAR)
    assert "linear" in command(chat, "--pool-tokens", 8192, model=hybrid)[1]


@pytest.mark.slow
def test_a_closed_loop_as_tables_and_a_picture(command, tmp_path):
    trace = write(tmp_path / "a$^$\x1b.jsonl", rows_of(agents(4, 2, 5)))
    picture, environment = tmp_path / "load.png", dict(os.environ)
    status, text = command(
        trace, "--pool-tokens", 65536, "--clients", 1, 4, "--plot", picture
    )
    assert status == 0 and text.startswith("Simulated") and "\x1b" not in text
    assert "65,536 tokens (4.29 GiB)" in text
    # Each load and side, in all and for its one class of prompt.
    assert text.count(" clients |") == 8
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert dict(os.environ) == environment


@pytest.mark.slow
def test_recordings_bring_their_own_caches(command, tmp_path):
    server = {"pool_tokens": 8192, "page_size": 16, "kv_dtype": "fp8_e4m3"}
    host = {"host_tokens": 24592, "write_policy": "write_back"}
    files = [
        write(
            tmp_path / f"rank{rank}.jsonl",
            rows_of([request(0, 0, 2)], block_size=BLOCK, version=1, server=noted),
        )
        for rank, noted in enumerate((server, server | host))
    ]
    results = json.loads(command(*files, "--json")[1])["results"]
    assert [(r["trace"], r["policy"], r["host_tokens"]) for r in results] == [
        (str(file), policy, tokens)
        for file, tokens in zip(files, (0, 24592), strict=True)
        for policy in ("lru", "ours")
    ]
    assert {r["pool_gib"] for r in results} == {8192 * 61 * 576 / 2**30}


@pytest.mark.slow
def test_the_most_clients_within_a_target(command, tmp_path):
    """One at a time, in three passes each: the nth client waits 3n - 2 seconds."""
    requests = [request(0, 100 * i, 1, 3, i, 0) for i in range(8)]
    hardware = dict.fromkeys(Hardware.__struct_fields__, 1e9) | {"pass_ms": 1000}
    _, text = command(
        write(tmp_path / "sessions.jsonl", rows_of(requests)),
        *("--pool-tokens", 8192, "--clients", 2, "--hardware", json.dumps(hardware)),
        *("--first-token-target", 8, "--percentile", 100, "--json"),
        *("--max-running-requests", 1),
    )
    report = json.loads(text)
    (found,) = report["capacity"]
    assert (found["lru"], found["ours"], found["ratio"]) == (3, 3, 1)
    assert {result["clients"] for result in report["results"]} == {2, 3}


@pytest.mark.slow
def test_it_needs_no_platform_and_leaves_no_files(chat, tmp_path):
    """A shell that is set up for some other server changes nothing."""
    (scratch := tmp_path / "scratch").mkdir()
    program = "from sglang_mla_eviction.tools.cli import main; exit(main())"
    words = ["simulate", chat, "--model-path", MODEL, "--pool-tokens", "8192", "--json"]
    done = subprocess.run(
        [sys.executable, "-c", program, *words],
        env=os.environ | {"SGLANG_PLATFORM": "absent", "TMPDIR": str(scratch)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["version"], report["simulated"]) == (1, True)
    assert [result["policy"] for result in report["results"]] == ["lru", "ours"]
    assert all(result["flops_saved_pct"] > 60 for result in report["results"])
    assert [path for path in scratch.rglob("*") if path.is_file()] == []
