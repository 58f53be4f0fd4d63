"""The `simulate` command: what it accepts, and what it reports."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import rows_of, write
from support.harness import FLAG
from support.released import SECOND
from support.simulations import BLOCK, MODEL, agents, request

from sglang_mla_eviction.tools.cli import launch_options
from sglang_mla_eviction.tools.cli.main import main
from sglang_mla_eviction.tools.simulate import run as simulate
from sglang_mla_eviction.tools.simulate.hardware import Hardware

GLM = Path(__file__).parents[4] / "benchmark/glm-5.2"
DISK = "--hicache-storage-backend=fast_file"


@pytest.fixture
def command(capsys):
    """The exit status, and what came with it."""

    def run(*words, model=MODEL):
        named = ["--model-path", str(model)] if model else []
        status = main(["simulate", *named, *map(str, words)])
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
        (["--pp-size", 2], "--pp-size: it has no such parallelism"),
        (["--speculative-algorithm", "EAGLE"], "needs --acceptance-length"),
        (["--acceptance-length", 5], "from 1 to 4"),
        (["--config", "absent.yaml"], "not found: absent.yaml"),
        (["--config", "a.yaml", "--config", "b.yaml"], "Only one"),
        (["--", "--page-size", 1 << 40], "--page-size must be below"),
        (["--attn-dp-size", 3], "must divide"),
        (["--dp-size", 1000], "at most 64"),
        (["--tp-size", 1 << 40], "at most 1,024"),
        (["--nnodes", 0], "--nnodes must be at least 1"),
        (["--warm-up", 5], "needs --duration"),
        (["--storage-gb", 5], "--storage-gb needs --hicache-storage-backend"),
        ([DISK, "--hicache-ratio", 0], "needs a --hicache-ratio above 0"),
        ([DISK, "--storage-drained"], "needs --clients and --duration"),
        ([DISK, "--hicache-storage-backend-extra-config", "[1]"], "config is invalid"),
        (["--enable-lora"], "Cannot simulate --enable-lora"),
        (["--no-such-flag"], "--no-such-flag"),
        (["--schedule-policy", "best"], "--schedule-policy"),
        (["--max-running-requests", 0], "--max-running-requests"),
        (["--hicache-ratio", "nan"], "--hicache-ratio"),
        (["--log-level", "loud"], "--log-level"),
        (["--pool-tokens", 63], "no page of 64"),
        (["--chunked-prefill-size", 100], "divisible by page_size"),
        (["--mla-eviction-config", '{"record_dir": "x"}'], "record_dir"),
        (["--hardware", '{"tflops": 1}'], "unknown field `tflops`"),
        (["--hardware", '{"pass_ms": 0}'], "pass_ms"),
        (["--rate", 1, 2, "--first-token-target", 1], "one load"),
        (["--plot", "no/such/folder.png"], "no folder"),
    ],
)
def test_bad_input_is_named(command, chat, words, cause):
    status, message = command(chat, "--pool-tokens", 8192, *words)
    assert status == 2 and cause in message


def test_sessions_need_clients(command, chat, tmp_path):
    sessions = write(tmp_path / "agents.jsonl", rows_of(agents()))
    assert "Pass --clients" in command(sessions, "--pool-tokens", 8192)[1]


@pytest.mark.slow
def test_a_closed_loop_as_tables_and_a_picture(command, tmp_path):
    trace = write(tmp_path / "a$^$\x1b.jsonl", rows_of(agents(4, 2, 5)))
    picture, environment = tmp_path / "load.png", dict(os.environ)
    status, text = command(
        trace, "--pool-tokens", 65536, "--clients", 1, 4, "--plot", picture
    )
    assert status == 0 and text.startswith("Simulated") and "\x1b" not in text
    assert "65,536 tokens (4.29 GiB)" in text
    # Each load and side, in two tables and for its one class of prompt.
    assert text.count(" clients |") == 12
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
    assert results[-1]["total_host_gib"] == 8 * 24592 * 61 * 576 / 2**30


@pytest.mark.slow
def test_the_most_clients_within_a_target(command, tmp_path):
    """One at a time, in three passes each: the nth client waits 3n - 2 seconds."""
    requests = [request(0, 100 * i, 1, 3, i, 0) for i in range(8)]
    hardware = {
        f: 1e9 for f in Hardware.__struct_fields__ if f.endswith(("flops", "_s"))
    }
    hardware["pass_ms"] = 1000
    _, text = command(
        write(tmp_path / "sessions.jsonl", rows_of(requests)),
        *("--pool-tokens", 8192, "--clients", 2, "--hardware", json.dumps(hardware)),
        *("--first-token-target", 8, "--percentile", 100, "--json"),
        *("--max-running-requests", 1),
    )
    report = json.loads(text)
    (found,) = report["capacity"]
    assert (found["lru"], found["ours"], found["ratio"]) == (3, 3, 1)
    assert {result["clients"] for result in report["results"]} == {1, 2, 3}


@pytest.mark.matrix
def test_it_needs_no_platform_and_leaves_no_files(chat, tmp_path):
    """A shell that is set up for some other server changes nothing."""
    (scratch := tmp_path / "scratch").mkdir()
    program = "from sglang_mla_eviction.tools.cli.main import main; exit(main())"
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


@pytest.mark.slow
def test_a_real_launch_line_runs_a_node(command, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(launch_options.logger, "handlers", [caplog.handler])
    caplog.set_level(logging.WARNING, launch_options.logger.name)
    line = (
        "--tp 8 --attn-dp-size 2 --ep-size 8 --quantization modelopt_fp4 --port 8000 "
        "--mem-fraction-static 0.85 --trust-remote-code --tool-call-parser glm47 "
        "--speculative-algorithm EAGLE --speculative-num-steps 3 "
        "--chunked-prefill-size 4096 --max-running-requests 16 "
        "--kv-cache-dtype fp8_e4m3 --max-total-tokens 65536 "
        f'{FLAG} --mla-eviction-config {{"placement":true}}'
    )
    load = "--clients 3 --duration 60 --warm-up 5 --acceptance-length 3 --node b300"
    trace = write(tmp_path / "agents.jsonl", rows_of(agents(turns=12)))
    status, text = command(trace, "--json", *load.split(), *line.split())
    assert status == 0, text
    stock, ours = json.loads(text)["results"]
    assert (ours["ranks"], ours["gpus"], ours["pool_tokens"]) == (2, 8, 65536)
    assert ours["hit_pct"] > stock["hit_pct"] and ours["inter_token_ms"] < 7
    assert "Ignored" in caplog.text and "--quantization" in caplog.text


@pytest.mark.slow
def test_clients_can_be_set_on_a_released_recording(command, tiny_model):
    words = SECOND / "recording.jsonl", "--clients", 3, "--json"
    target = "--inter-token-target", 8.1, "--percentile", 50
    report = json.loads(command(*words, *target, model=tiny_model)[1])
    assert all(result["requests"] == 65 for result in report["results"])
    assert (
        report["target"]["inter_token_ms"] == 8.1 and report["capacity"][0]["lru"] >= 3
    )


def test_refusals_come_together_and_before_a_trace_is_read(command, tmp_path):
    words = "--speculative-algorithm", "EAGLE", "--dp-size", 65, "--pp-size", 2
    config = "--mla-eviction-config", '{"record_dir": "traces"}'
    status, text = command(tmp_path / "missing.jsonl", *words, *config)
    causes = "--acceptance-length", "at most 64", "--pp-size", "record_dir"
    assert status == 2 and all(cause in text for cause in causes), text


def test_the_model_must_be_named(command, chat):
    assert "Pass --model-path" in command(chat, model=None)[1]


@pytest.fixture
def scenarios(command, chat, monkeypatch):
    """Those that the command would run."""

    def of(*words, model=MODEL):
        found = []
        monkeypatch.setattr(simulate, "run", lambda c, _: found.extend(c) or [])
        status, text = command(chat, *words, model=model)
        assert status == 0, text
        return found

    return of


def test_a_config_file_gives_the_commands_own_options_too(scenarios, tmp_path):
    (file := tmp_path / "server.yaml").write_text(
        f"model: {GLM}\nkv-cache-dtype: fp8_e4m3\npage-size: 16\ntp: 8\n"
        "attn-dp-size: 2\nmax-total-tokens: 8192\nenable-mla-aware-eviction: true\n"
        "mla-eviction-config: {placement: true}\n"
    )
    stock, ours = scenarios("--config", file, model=None)
    assert (stock.model_path, stock.kv_dtype) == (str(GLM), "fp8_e4m3")
    assert (stock.page_size, stock.pool_tokens, stock.ranks) == (16, 8192, 2)
    assert stock.flags == ()
    assert ours.flags == (FLAG, '--mla-eviction-config={"placement": true}')
    words = "--page-size", 64, "--attn-dp-size", 4, "--kv-dtype", "bf16"
    stock, _ = scenarios(*words, f"--config={file}")
    assert (stock.model_path, stock.kv_dtype) == (MODEL, "bf16")
    assert (stock.page_size, stock.ranks) == (64, 4)


def test_each_timeout_reaches_the_clients_of_both_sides(scenarios):
    words = "--pool-tokens", 8192, "--idle-timeout", 60, "--client-timeout", 600
    timeouts = [(s.load.idle_timeout_s, s.load.timeout_s) for s in scenarios(*words)]
    assert timeouts == [(60, 600)] * 2


def test_flags_that_size_the_pools_reach_the_costs(scenarios):
    words = "--pool-tokens", 8192, "--enable-deepseek-v4-fp4-indexer"
    stock, _ = scenarios(*words, "--mamba-ssm-dtype", "float32", "--hicache-ratio", 2)
    assert stock.kernels.mamba_ssm_dtype == "float32"
    assert stock.kernels.enable_deepseek_v4_fp4_indexer and stock.kernels.has_host_tier


@pytest.mark.slow
def test_a_blackwell_node_has_its_own_rows_and_each_side_its_host_tier(command, chat):
    line = (
        "--pool-tokens 65536 --kv-dtype fp8 --node b300 --tp-size 8 --hicache-size 100 "
        "--speculative-algorithm DSPARK --speculative-dspark-block-size 5 "
        "--acceptance-length 4.5"
    )
    status, text = command(chat, *line.split(), model=GLM)
    assert status == 0, text
    # SGLang's size is that of the latents, without the index.
    tokens = (int(100e9 / (78 * 576)) // 64 + 1) * 64
    assert f"Stock: {tokens:,} tokens (98.9 GiB) on the host" in text
    assert "own copy, so the copies take 791 GiB of host memory" in text
    assert "(379 GiB) on the host. 4 GPUs share each copy" in text
    assert "so the copies take 759 GiB" in text
    assert "draft steps 1, tokens verified 6" in text


@pytest.mark.slow
def test_a_replay_shows_a_nodes_host_memory_too(chat, capsys):
    words = f"--model-path {MODEL} --pool-tokens 8192 --hicache-ratio 2 --policies lru"
    assert main(["replay", str(chat), *words.split()]) == 0
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines()]
    header, _, row = [[cell.strip() for cell in r] for r in rows if len(r) > 1][:3]
    shown = dict(zip(header, row, strict=True))
    assert (shown["Host GiB per GPU"], shown["Host GiB of 8 GPUs"]) == ("1.08", "8.61")


def test_a_bare_storage_backend_keeps_what_the_pools_drop(command, tmp_path):
    requests = [request(10 * i, 100 * (i % 12), 8, 3) for i in range(24)]
    trace = write(tmp_path / "cycle.jsonl", rows_of(requests))
    status, text = command(trace, "--pool-tokens", 8192, DISK, "--json")
    assert status == 0, text
    for result in json.loads(text)["results"]:
        assert result["storage"]["size_gb"] == 30_000 and result["storage_read_gb"]
        assert result["hit_pct"] > 49
