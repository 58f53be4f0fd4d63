"""Runs NVIDIA's AIPerf against a stock CPU server and ours, on generated agents."""

import json
import random
import subprocess
import tempfile
from pathlib import Path

from benchlib import cli
from benchlib.agents import TOKEN_IDS
from benchlib.server import serve
from benchlib.settings import OURS, STOCK

from sglang_cpu_platform.model import build_tiny_model
from sglang_mla_eviction.tools.reports.tables import format_table

POOL_TOKENS, AGENTS, TURNS = 8192, 16, 6


def write_trace(path):
    """AIPerf appends each turn to its session. The tiny model's words are w8, w9..."""
    draw = random.Random(0)
    with path.open("w") as file:
        for agent in range(AGENTS):
            for tokens in (POOL_TOKENS // 9, *[8] * (TURNS - 1)):
                text = " ".join(f"w{n}" for n in draw.choices(TOKEN_IDS, k=tokens))
                row = {"session_id": str(agent), "text_input": text, "output_length": 4}
                print(json.dumps(row), file=file)


def profile(aiperf, server, model, trace, folder):
    command = [aiperf, "profile", "--url", server.url, "--model", model]
    command += ["--endpoint-type", "chat", "--streaming", "--concurrency", AGENTS]
    command += ["--custom-dataset-type", "mooncake_trace", "--input-file", trace]
    command += ["--num-sessions", AGENTS, "--extra-inputs", "ignore_eos:true"]
    command += ["--no-gpu-telemetry", "--no-server-metrics", "--ui", "none"]
    subprocess.run([*map(str, command), "--artifact-dir", folder], check=True, stdout=2)
    report = json.loads((folder / "profile_export_aiperf.json").read_text())
    first_token = report["time_to_first_token"]
    return [
        f"{report['request_count']['avg']:.0f}",
        f"{60 * report['request_throughput']['avg']:.0f}",
        *(f"{first_token[key] / 1000:.1f}" for key in ("p50", "max")),
    ]


def compare(aiperf):
    rows = []
    with tempfile.TemporaryDirectory() as name:
        model = build_tiny_model(folder := Path(name))
        write_trace(trace := folder / "agents.jsonl")
        for setting, flags in (STOCK, OURS):
            with serve(model, "--max-total-tokens", POOL_TOKENS, *flags) as server:
                figures = profile(aiperf, server, model, trace, folder / setting)
            rows.append([setting, *figures])
    header = ["Setting", "Turns", "Turns a minute", "Median wait, s", "Longest wait, s"]
    print(format_table(header, rows))


if __name__ == "__main__":
    cli.main(compare, aiperf={"help": "the program, from an environment of its own"})
