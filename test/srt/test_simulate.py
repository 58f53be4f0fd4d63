"""`simulate`: SGLang's real Scheduler in simulated time, and the command around it."""

import json
import os
import subprocess
import sys

import msgspec
import numpy as np
import psutil
import pytest
import torch
from harness import FLAG, model_folder
from test_latent import DEEPSEEK_V32, KIMI_LINEAR

from sglang.srt.mem_cache.allocator.paged import alloc_extend_naive
from sglang_mla_eviction.plugin.seams import moved_seams
from sglang_mla_eviction.sim.serving.capacity import Search
from sglang_mla_eviction.sim.serving.clients import Clients, Load
from sglang_mla_eviction.sim.serving.flags import SIMULATED, parse_flags
from sglang_mla_eviction.sim.serving.hardware import Hardware, Node, pass_seconds
from sglang_mla_eviction.sim.serving.seams import SIMULATOR_SEAMS
from sglang_mla_eviction.sim.serving.server import Setup
from sglang_mla_eviction.sim.serving.slots import assign_prefill_slots
from sglang_mla_eviction.tools.cells import run_cells
from sglang_mla_eviction.tools.cli import main
from sglang_mla_eviction.tools.simulate import Cell, model_costs, simulate, start
from sglang_mla_eviction.traces.trace import Request, Trace

MODEL = str(model_folder())
BLOCK = 512
# Every pass takes a second, whatever is in it.
SECOND_A_PASS = Node(
    Hardware(**dict.fromkeys(Hardware.__struct_fields__, 1e12) | {"pass_ms": 1000}),
    8192,
)


def request(at_s, first_block, blocks, answer=1, session=None, delay_s=None):
    ids = np.arange(first_block, first_block + blocks)
    delay_ms = None if delay_s is None else 1000 * delay_s
    return Request(1000 * at_s, blocks * BLOCK, answer, ids, session, delay_ms)


def agents(sessions=6, turns=4, answer=150):
    return [
        request(0, 1000 * session, 8 + turn, answer + 37 * session, session, 1 + turn)
        for session in range(sessions)
        for turn in range(turns)
    ]


def cell(requests, *flags, pool_tokens=65536, model=MODEL, **more):
    trace = Trace(BLOCK, requests)
    return Cell(Setup(trace=trace, pool_tokens=pool_tokens, flags=flags, **more), model)


def inspect(cells, look, change=lambda server: None):
    """What `look` finds on each cell's server after its run."""

    def work(cell, _):
        server = start(cell)
        change(server)
        server.run()
        return look(server)

    return run_cells(work, cells)


def timeline_and_counts(server):
    scheduler = server.scheduler
    counts = scheduler.forward_ct, scheduler.processed_tokens_counter
    return server.clients.timeline, counts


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


# ---- The parts ----


def test_no_seam_has_moved():
    assert moved_seams(SIMULATOR_SEAMS) == []
    assert SIMULATED - vars(parse_flags([])).keys() == set()


@pytest.mark.parametrize("page", [1, 4, 64])
def test_slots_are_the_ones_that_sglang_would_assign(page):
    random = np.random.default_rng(page)
    for _ in range(50):
        starts = torch.tensor(random.integers(0, 200, 5))
        ends = starts + torch.tensor(random.integers(1, 200, 5))
        last = (2000 + torch.arange(5)) * page + (starts - 1) % page
        free = torch.tensor(random.permutation(1000) + 1)
        ours, theirs = torch.zeros(2, int((ends - starts).sum()), dtype=torch.int64)
        assign_prefill_slots(starts, ends, last, free, ours, page, "cpu")
        alloc_extend_naive(starts, ends, last, free, theirs, page, "cpu")
        assert ours.tolist() == theirs.tolist()


def test_each_hardware_figure_prices_its_own_part():
    costs = model_costs(MODEL, "bf16")
    free = msgspec.structs.replace(SECOND_A_PASS.hardware, pass_ms=0)

    def seconds(name, **work):
        return pass_seconds(msgspec.structs.replace(free, **{name: 1}), costs, **work)

    weights_s = costs.prefill.per_token / 1e12
    attention_s = costs.prefill.per_context_token / 1e12
    span, approx = [(1000, 1002)], pytest.approx
    assert seconds("prefill_tflops", prefills=span) == approx(2 * weights_s)
    assert seconds("attention_tflops", prefills=span) == approx(2001 * attention_s)
    assert seconds("decode_tflops", decodes=[5, 7, 9]) == approx(3 * weights_s)
    assert seconds("memory_gb_s", decodes=[400, 600]) == approx(0.070272)
    assert seconds("host_gb_s", loaded_tokens=1000) == approx(0.070272)


def test_sparse_attention_reads_its_index_and_few_latents():
    costs = model_costs(str(model_folder(DEEPSEEK_V32)), "bf16")
    assert costs.decode_bytes(100_000) == 2048 * 70_272 + 100_000 * 61 * 132


def test_a_client_takes_the_next_session_when_its_own_ends():
    requests = [request(0, 0, 1, 1, s, d) for s, d in ((0, None), (1, None), (0, 5))]
    clients = Clients([*requests, request(40, 0, 1)], Load(rate=2, clients=1))
    sent = []
    while clients.unfinished:
        (index,) = clients.send(now_s := clients.next_s)
        sent.append((index, now_s))
        clients.end(index, now_s + 1, aborted=False)
    assert sent == [(0, 0), (2, 6), (1, 7), (3, 20)]


@pytest.mark.parametrize(
    "limit, whole, holds",
    [
        (0.37, False, 0.37),
        (23, True, 23),
        (3, True, 3),
        (0, True, None),
        (99, True, 40),
    ],
)
def test_a_search_ends_just_under_the_limit(limit, whole, holds):
    search = Search(8, 1 if whole else 0.01, 40, whole)
    while search.next:
        search.record(search.next <= limit)
    if whole:
        assert search.holds == holds and (search.fails is None) == (limit > 40)
    else:
        assert holds / 1.03 <= search.holds <= holds


# ---- The Scheduler ----


@pytest.mark.slow
def test_times_follow_from_the_passes():
    """Three chunks and four decodes; then a full hit but for the last page."""
    requests = [request(0, 0, 40, 5), request(50, 0, 40, 1), request(60, 0, 200)]
    (result,) = simulate([cell(requests, node=SECOND_A_PASS, load=Load(rate=0.5))])
    whole = model_costs(MODEL, "bf16").prefill.of_prefix
    assert (result.requests, result.too_large) == (2, 1)
    assert result.first_token_max_s == pytest.approx(3)
    assert result.first_token_s == pytest.approx((3 + 1) / 2)
    assert result.turn_s == pytest.approx((7 + 1) / 2)
    assert result.turns_per_min == pytest.approx(2 / (101 / 60))
    assert result.flops_saved_pct == pytest.approx(50 * whole(20416) / whole(20480))


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags, page",
    [
        ((FLAG, "--max-running-requests=3"), 64),
        (("--enable-mixed-chunk", "--chunked-prefill-size=2048"), 1),
    ],
)
def test_skipped_passes_change_nothing(flags, page):
    cells = [
        cell(agents(), *flags, page_size=page, load=Load(clients=5), strides=strides)
        for strides in (True, False)
    ]
    (quick, counts), (full, full_counts) = inspect(cells, timeline_and_counts)
    assert counts == full_counts
    assert quick.prefill_flops.tolist() == full.prefill_flops.tolist()
    assert quick.first_token_s == pytest.approx(full.first_token_s)
    assert quick.ended_s == pytest.approx(full.ended_s)


@pytest.mark.slow
def test_a_retracted_request_pays_for_its_prefill_again():
    requests = [request(0, 100 * i, 2, 4000) for i in range(6)]
    flags = ("--schedule-conservativeness=0.1",)
    roomy, tight = simulate(
        [cell(requests, *flags, pool_tokens=n) for n in (65536, 16384)]
    )
    assert roomy.flops_saved_pct == 0 > tight.flops_saved_pct
    assert tight.requests == 6 and tight.turn_s > roomy.turn_s


@pytest.mark.slow
def test_a_host_tier_saves_prefill_and_its_loads_take_time():
    requests = [request(100 * i, 100 * (i % 4), 16) for i in range(12)]
    host = ("--enable-hierarchical-cache", "--hicache-size=3")
    hardware = msgspec.structs.replace(SECOND_A_PASS.hardware, host_gb_s=0.1)
    more = {"pool_tokens": 20480, "node": Node(hardware, 8192)}
    alone, backed = simulate([cell(requests, **more), cell(requests, *host, **more)])
    assert (alone.host_tokens, alone.flops_saved_pct) == (0, 0)
    assert backed.host_tokens == pytest.approx(3e9 / 70_272, abs=64)
    assert backed.flops_saved_pct > 60
    assert backed.first_token_max_s == pytest.approx(1 + 8128 * 70_272 / 1e8)


@pytest.mark.slow
def test_time_passes_while_requests_wait_and_nothing_runs():
    def hold_until(seconds):
        def change(server):
            scheduler = server.scheduler
            scheduler._should_defer_prefill = lambda _: server.clock.now_s < seconds

        return change

    cells = [cell([request(0, 0, 1), request(20, 5, 1)], node=SECOND_A_PASS)]
    ((timeline, _),) = inspect(cells, timeline_and_counts, hold_until(30))
    assert timeline.sent_s.tolist() == [0, 20]
    assert timeline.first_token_s == pytest.approx([31, 31], rel=0.02)
    with pytest.raises(ValueError, match="2 requests waiting"):
        inspect(cells, timeline_and_counts, hold_until(np.inf))


@pytest.mark.slow
def test_aborted_requests_are_counted_apart(monkeypatch):
    burst = [request(0, 100 * i, 1, 9) for i in range(5)]
    (full,) = simulate([cell(burst, "--max-queued-requests=2")])
    assert (full.requests, full.aborted) == (2, 3)
    # SGLang reads the simulated clock: each request takes nine seconds.
    monkeypatch.setenv("SGLANG_REQ_WAITING_TIMEOUT", "20")
    (late,) = simulate([cell(burst, "--max-running-requests=1", node=SECOND_A_PASS)])
    assert (late.requests, late.aborted) == (3, 2)


@pytest.mark.slow
def test_the_cache_is_priced_by_the_real_model_and_sockets_are_loopback():
    def look(server):
        sockets = psutil.Process().net_connections("inet")
        return server.scheduler.tree_cache.cost, {s.laddr.ip for s in sockets}

    model = str(model_folder(DEEPSEEK_V32))
    ours = cell([request(0, 0, 1)], FLAG, "--enable-metrics", model=model)
    ((cost, addresses),) = inspect([ours], look)
    assert cost == model_costs(model, "bf16").prefill
    assert addresses <= {"127.0.0.1", "::1"}


# ---- The command ----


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
