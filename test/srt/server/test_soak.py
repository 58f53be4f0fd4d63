"""A quarter of an hour on each of two real servers, with everything on."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from benchlib import agents
from benchlib.server import serve
from support import load
from support.harness import FLAG
from support.hints import action, envelope
from support.server_flags import COMMON, HICACHE, TWO_CORES, fallbacks

from sglang_mla_eviction.config import CONFIG_FLAG

SECONDS = 900
SEEDS = range(3)


def agents_outputs(server, seed, **fields):
    turns = agents.run(server, 700, agents=12, turns=3, seed=seed, **fields)
    return [turn.output for turn in turns]


def hint(index):
    return {"kv_hints": envelope(action(seconds=(0, 0.5, 30, "bad")[index % 4]))}


def resident_mib(server):
    parent = psutil.Process(server.pid)
    processes = parent, *parent.children(recursive=True)
    return sum(process.memory_info().rss for process in processes) >> 20


@pytest.fixture(scope="module")
def expected(tiny_model):
    with serve(tiny_model, "--max-total-tokens", 16384) as stock:
        return [agents_outputs(stock, seed) for seed in SEEDS]


@pytest.mark.soak
@pytest.mark.parametrize(
    "caches, feature", [(1, "host_sharing"), (2, "placement")], ids=["TP", "DP"]
)
def test_outputs_stay_stocks_and_memory_stays_flat(
    caches, feature, tiny_model, stock_run, expected, tmp_path
):
    config = f'{{"hints": true, "record_dir": "{tmp_path}"}}'
    flags = (*COMMON, FLAG, CONFIG_FLAG, config, "--enable-metrics")
    flags += ("--tp-size", 2, "--attn-dp-size", caches)
    host = f"{HICACHE} write_back --hicache-ratio 0.25".split()
    retraction = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "50"}
    env = load.PROBES | TWO_CORES | retraction
    with serve(tiny_model, *flags, *host, env=env) as server:
        for state in load.states(server):
            features = state["mla_eviction"]["features"]
            assert {features[n]["status"] for n in (feature, "admission")} == {"on"}
        deadline, sizes = time.monotonic() + SECONDS, []
        while time.monotonic() < deadline:
            seed = len(sizes) % len(SEEDS)
            with load.flipping(server, "all", every_s=3):
                with ThreadPoolExecutor(1) as background:
                    outputs = background.submit(agents_outputs, server, seed)
                    assert load.send(server, fields=hint)[0] == stock_run.outputs
                assert outputs.result() == expected[seed]
                load.stress(server, stock_run, hint)
            assert [result["ok"] for result in load.audit(server)] == [True] * caches
            assert fallbacks(server) == [0, 0]
            sizes.append(resident_mib(server))

        reports = load.probe_reports(server, ranks=2, groups=caches)
        assert len({(group, digest) for group, digest, _ in reports}) == caches
        counts = reports[0][2]
        counts["holds"] = load.total(server, "sglang:mla_admission_hold_seconds_count")
        counts["loaded_tokens"] = load.total(server, "sglang:load_back_tokens_total")
        assert "Traceback" not in server.log
    print(f"{counts}\nResident MiB after each round: {sizes}")
    events = "victims", "trims", "host_victims", "expired_hints", "holds"
    assert all(counts[name] for name in (*events, "loaded_tokens"))
    assert max(sizes[len(sizes) // 2 :]) - sizes[len(sizes) // 2] < 32
