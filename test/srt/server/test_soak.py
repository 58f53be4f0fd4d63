"""Half an hour on a real server, with everything on."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from benchlib import agents
from benchlib.server import serve
from support import load
from support.harness import FLAG
from support.hints import action, envelope
from support.server_flags import COMMON, HICACHE, fallbacks

from sglang_mla_eviction.config import CONFIG_FLAG

SECONDS = 1800
SEEDS = range(6)


def agents_outputs(server, seed, **fields):
    turns = agents.run(server, 700, agents=12, turns=3, seed=seed, **fields)
    return [turn.output for turn in turns]


def hint(index):
    return {"kv_hints": envelope(action(seconds=(0, 0.5, 30, "bad")[index % 4]))}


def resident_mib(server):
    parent = psutil.Process(server.pid)
    processes = parent, *parent.children(recursive=True)
    return sum(process.memory_info().rss for process in processes) >> 20


@pytest.mark.soak
def test_outputs_stay_stocks_and_memory_stays_flat(tiny_model, stock_run, tmp_path):
    with serve(tiny_model, "--max-total-tokens", 16384) as stock:
        expected = [agents_outputs(stock, seed) for seed in SEEDS]

    config = f'{{"hints": true, "record_dir": "{tmp_path}"}}'
    flags = (*COMMON, FLAG, CONFIG_FLAG, config, "--enable-metrics")
    host = f"{HICACHE} write_back --hicache-ratio 0.5".split()
    env = load.PROBES | {
        "SGLANG_TEST_RETRACT": "1",
        "SGLANG_TEST_RETRACT_INTERVAL": "50",
    }
    with serve(tiny_model, *flags, *host, env=env) as server:
        deadline, sizes = time.monotonic() + SECONDS, []
        while time.monotonic() < deadline:
            seed = len(sizes) % len(SEEDS)
            with load.flipping(server, "learned", "admission", every_s=3):
                with ThreadPoolExecutor(1) as background:
                    outputs = background.submit(agents_outputs, server, seed)
                    assert load.send(server, fields=hint)[0] == stock_run.outputs
                assert outputs.result() == expected[seed]
                load.stress(server, stock_run, hint)
            assert load.audit(server)[0]["ok"] and fallbacks(server) == [0, 0]
            sizes.append(resident_mib(server))

        ((_, _, counts),) = load.probe_reports(server)
        counts["holds"] = load.total(server, "sglang:mla_admission_hold_seconds_count")
        counts["loaded_tokens"] = load.total(server, "sglang:load_back_tokens_total")
        assert "Traceback" not in server.log
    print(f"{counts}\nResident MiB after each round: {sizes}")
    del counts["lpm_batches"]
    assert all(counts.values())
    assert max(sizes[len(sizes) // 2 :]) - sizes[len(sizes) // 2] < 32
