"""The flag as an Engine argument."""

import json
import subprocess
import sys

import pytest
from benchlib.server import cpu_environment
from support import load

SCRIPT = """
import json, sys
import sglang
if __name__ == "__main__":
    model, route, prompt = sys.argv[1:]
    options = dict(
        model_path=model, device="cpu", dtype="float32", max_total_tokens=2048,
        log_level="info", enable_mla_aware_eviction=True,
        mla_eviction_config={"history_pools": 8},
    )
    if route == "server_args":
        from sglang_mla_eviction.plugin.server_args import MLAServerArgs
        options = {"server_args": MLAServerArgs(**options)}
    engine = sglang.Engine(**options)
    greedy = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
    reply = engine.generate(input_ids=json.loads(prompt), sampling_params=greedy)
    config = engine.get_server_info()["mla_eviction_config"]
    print("result", json.dumps([reply["output_ids"], config]), flush=True)
    engine.shutdown()
"""


@pytest.mark.matrix
@pytest.mark.parametrize("route", ["keywords", "server_args"])
def test_an_engine_runs_the_policy(route, tiny_model, stock_run, tmp_path):
    (script := tmp_path / "engine.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, script, tiny_model, route, json.dumps(load.PROMPTS[0])],
        env=cpu_environment(tmp_path),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert "impl=MLARadixCache" in done.stderr, done.stderr
    result = json.loads(done.stdout.partition("result ")[2].splitlines()[0])
    assert result == [stock_run.outputs[0], {"history_pools": 8}]
