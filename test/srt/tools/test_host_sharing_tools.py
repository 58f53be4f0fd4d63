"""The larger host tier that `replay` and `simulate` give our side."""

import json

import msgspec
import pytest
from benchlib.server import serve
from support import load
from support.commands import command, rows_of, write
from support.harness import FLAG
from support.inputs import model_folder
from support.models import DEEPSEEK_V4
from support.server_flags import HICACHE, TWO_CORES
from support.simulations import BLOCK, MODEL, inspect, request, scenario

from sglang_mla_eviction.config import CONFIG_FLAG, parse_config
from sglang_mla_eviction.host_sharing.sizing import host_growth
from sglang_mla_eviction.observe.recording import RecordedServer
from sglang_mla_eviction.tools.sizing.host_sharing import Parallelism, plan_sharing

TOKEN_BYTES = 70_272
UNSHARED = {"pool_tokens": 4096, "page_size": 64, "host_tokens": 4160}
UNSHARED |= {"write_policy": "write_back", "attn_tp_size": 8}
# As if pinning had limited it.
SHARED = UNSHARED | {"host_tokens": 20_032}
SHARED["host_sharing"] = {"scope": "machine", "ranks": 8, "stock_host_tokens": 4160}
MACHINE, SOCKET = {"host_sharing": "machine"}, {"host_sharing": "socket"}
# Twice round 16,384 tokens, which only a shared tier holds.
CYCLE = [request(10 * i, 100 * (i % 8), 4) for i in range(16)]


def planned(config, given=None, recorded=None):
    server = recorded and msgspec.convert(recorded, RecordedServer)
    parallelism = given and Parallelism(*given)
    return plan_sharing(parse_config(config), parallelism, server, TOKEN_BYTES)


@pytest.mark.parametrize(
    "config, given, recorded, ranks",
    [
        ({}, (8,), None, 4),
        ({}, (2,), None, 2),
        ({}, (6,), None, 2),
        ({}, (8, 4), None, 2),
        (MACHINE, (8,), None, 8),
        (MACHINE, (16,), None, 8),
        (MACHINE, (8, 1, 2), None, 4),
        ({"policy": "lru"} | SOCKET, (8,), None, 4),
        ({}, None, UNSHARED, 4),
        (SOCKET, None, SHARED, 4),
        ({}, (2,), SHARED, 2),
    ],
)
def test_a_group_is_a_caches_ranks_on_one_socket(config, given, recorded, ranks):
    expected = ranks, host_growth(ranks, TOKEN_BYTES), None, 1
    assert planned(config, given, recorded) == expected


@pytest.mark.parametrize(
    "config, given, recorded, reason",
    [
        ({"host_sharing": "off"}, (8,), None, "the config"),
        ({"policy": "lru"}, None, SHARED, "the config"),
        ({}, None, None, "no option or recording"),
        ({}, None, {"pool_tokens": 64, "page_size": 1}, "no option or recording"),
        ({}, (1,), SHARED, "one tensor-parallel rank"),
        ({}, (8, 8), None, "one tensor-parallel rank"),
        ({}, (2, 1, 2), None, "no tensor-parallel peer"),
        ({}, None, UNSHARED | {"can_share_host": False}, "the recorded server"),
    ],
)
def test_where_a_server_would_not_share_nothing_grows(config, given, recorded, reason):
    sharing = planned(config, given, recorded)
    assert reason in sharing.reason
    assert (sharing.ranks, sharing.grown_tokens(1000, 64)) == (1, 1000)


@pytest.fixture
def run(capsys, tmp_path):
    """Runs a command on CYCLE, as a recording of `server`."""

    def run(name, server, *words):
        rows = rows_of(CYCLE, block_size=BLOCK, server=server)
        trace = write(tmp_path / "trace.jsonl", rows)
        sides = ("--policies", "lru", "ours") if name == "replay" else ()
        return command(capsys, name, trace, "--model-path", MODEL, *sides, *words)[1]

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", ["replay", "simulate"])
def test_a_recording_made_with_sharing_gives_each_side_its_tier(run, name):
    stock, ours = json.loads(run(name, SHARED, "--json"))["results"]
    assert (stock["host_tokens"], stock["host_sharing_ranks"]) == (4160, 1)
    assert (ours["host_tokens"], ours["host_sharing_ranks"]) == (20_032, 8)
    assert stock["hit_pct"] == 0 and ours["hit_pct"] == 100 * 1984 / 4096


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, option, ram",
    [
        ("replay", "--attn-tp-size", "host_gib_per_gpu"),
        ("simulate", "--tp-size", "total_host_gib"),
    ],
)
def test_the_same_flags_hold_more_tokens_in_no_more_ram(run, name, option, ram):
    words = "--pool-tokens", 4096, "--hicache-ratio", 1, option, 8, "--json"
    stock, ours = json.loads(run(name, None, *words))["results"]
    pages = int(65 * host_growth(4, TOKEN_BYTES))
    assert (stock["host_tokens"], ours["host_tokens"]) == (65 * 64, pages * 64)
    # The rest pays for three more ranks' page tables, at 56 bytes for each 4 KiB.
    assert 0.95 * stock[ram] < ours[ram] <= stock[ram]


def test_a_replay_says_who_shares_or_why_not(run):
    assert "under ours up to 4 GPUs share one" in run("replay", UNSHARED)
    text = run("replay", UNSHARED, CONFIG_FLAG, '{"policy": "lru"}')
    assert "do not share, as the config" in text


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"host_tokens": None}, "from 1 to `ranks` times"),
        ({"host_tokens": 8 * 4160 + 1}, "from 1 to `ranks` times"),
        ({"attn_tp_size": 0}, "attn_tp_size"),
    ],
)
def test_a_recording_that_contradicts_itself_is_refused(run, change, cause):
    message = run("replay", SHARED | change)
    assert cause in message and "trace.jsonl" in message


@pytest.mark.slow
@pytest.mark.matrix
def test_a_window_grows_with_the_latents():
    def sizes(server):
        pools = server.scheduler.tree_cache.host_pool_group
        (window,) = (entry for entry in pools.entries if str(entry.name) == "swa")
        return pools.logical_size, window.host_pool.size

    more = {"model": str(model_folder(DEEPSEEK_V4)), "page_size": 256, "tp_size": 2}
    stock = scenario(CYCLE[:1], "--enable-hierarchical-cache", **more)
    before, (tokens, window) = inspect([stock, stock.with_plugin()], sizes)
    assert 1.9 < (growth := tokens / before[0]) < 2
    assert window == pytest.approx(growth * before[1], rel=0.05)


@pytest.mark.slow
@pytest.mark.matrix
def test_two_ranks_recording_replays_to_their_own_hits(tiny_model, tmp_path, capsys):
    config = {"policy": "lru", "host_sharing": "machine"}
    flags = f"{HICACHE} write_back --hicache-ratio 0.625 --tp-size 2 --enable-metrics"
    ours = FLAG, CONFIG_FLAG, json.dumps(config | {"record_dir": str(tmp_path)})
    with serve(tiny_model, *load.POOL, *flags.split(), *ours, env=TWO_CORES) as server:
        _, cached = load.send(server, threads=1)
        (path,) = tmp_path.glob("*.jsonl")
        load.eventually(lambda: path.read_text().count("\n") == len(load.PROMPTS) + 1)
        (state,) = server.get("/server_info").json()["internal_states"]
        prompts = load.total(server, "sglang:mla_prompt_tokens_total")
        lru = load.total(server, "sglang:mla_saved_tokens_total", cache="lru_with_host")
    assert lru == pytest.approx(cached, abs=prompts / 50)

    words = "replay", path, "--model-path", tiny_model, "--policies", "lru", "ours"
    words += CONFIG_FLAG, json.dumps(config), "--ms-per-token", 1, "--json"
    stock, shared = json.loads(command(capsys, *words)[1])["results"]
    live = state["mla_eviction"]["host_sharing"]
    assert stock["host_tokens"] == live["stock_host_tokens"] < live["host_tokens"]
    assert shared["host_tokens"] == live["host_tokens"]
    assert stock["hit_pct"] < shared["hit_pct"] == pytest.approx(100 * cached / prompts)
