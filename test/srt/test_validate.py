"""`sglang-mla-eviction validate` on real servers and Engines."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import load
import pytest
from harness import FLAG

from sglang_cpu_platform.server import CPU_FLAGS, cpu_environment, serve
from sglang_mla_eviction.tools.cli import main
from sglang_mla_eviction.tools.validate import Answer, Run, Side, compare

SERVER_FLAGS = (*load.POOL, "--page-size", 16)


def validate(mode, folder, *options):
    words = ["validate", "--mode", mode, "--output-dir", folder, "--max-new-tokens", 4]
    return main([str(word) for word in (*words, *options)])


def verdict(folder):
    status = validate("compare", folder)
    report = json.loads((folder / "report.json").read_text())
    assert status == (0 if report["passed"] else 1)
    return report


@pytest.fixture(scope="module")
def runs(tiny_model, tmp_path_factory):
    """A folder of saved runs for each case."""
    root = tmp_path_factory.mktemp("runs")
    with serve(tiny_model, *SERVER_FLAGS) as server:
        url = ("--server-url", server.url)
        assert validate("baseline", root / "no flag", *url) == 0
        for case in ("good", "corrupt"):
            shutil.copytree(root / "no flag", root / case)
        validate("patched", root / "no flag", *url)
        validate("baseline", root / "few", *url, "--num-prompts", 9)
    with serve(tiny_model, FLAG, *SERVER_FLAGS, env=load.PROBES) as server:
        url = ("--server-url", server.url)
        validate("patched", root / "few", *url, "--num-prompts", 9)
        validate("patched", root / "good", *url)
        load.inject(server, "corrupt_evictions")
        validate("patched", root / "corrupt", *url)
    return root


def test_a_sound_cache_passes(runs):
    report = verdict(runs / "good")
    assert (report["version"], report["failures"]) == (1, [])
    assert report["identical"] == report["requests"] == 96
    assert report["latent"]["bytes_per_token"] == 4608
    assert report["baseline"]["evicted_tokens"] and report["patched"]["cached_tokens"]


@pytest.mark.parametrize(
    "case, failure",
    [
        ("corrupt", "differ by more than a near tie"),
        ("no flag", "was not evicting with MLARadixCache"),
        ("few", "Nothing was evicted"),
    ],
)
def test_what_must_fail_does(runs, case, failure):
    (message,) = verdict(runs / case)["failures"]
    assert failure in message


def test_runs_of_different_requests_are_not_compared(runs, tmp_path, capsys):
    shutil.copy(runs / "few/baseline.json", tmp_path)
    assert validate("compare", tmp_path) == 2
    assert "Run --mode patched first" in capsys.readouterr().err
    shutil.copy(runs / "good/patched.json", tmp_path)
    assert validate("compare", tmp_path) == 2
    assert "sent different requests" in capsys.readouterr().err


@pytest.mark.parametrize(
    "patched_top, margin, passed",
    [
        ({1: -0.75, 2: -0.70}, 0.25, True),
        ({1: -0.75, 2: -0.70}, 0, False),
        ({1: -3.00, 2: -0.10}, 0.25, False),
        ({3: -0.75, 2: -0.70}, 0.25, False),
    ],
)
def test_a_near_tie_must_be_near_on_both_sides(patched_top, margin, passed):
    def run(token, top, state):
        counts = dict.fromkeys(Side.__struct_fields__[3:], 1)
        side = Side(model="", sglang_version="", mla_eviction=state, **counts)
        return Run(digest="", side=side, answers=[Answer("unique", [token], [top])])

    baseline = run(1, {1: -0.70, 2: -0.72}, None)
    patched = run(2, patched_top, {"active": True, "latent": {}})
    assert compare(baseline, patched, margin)["passed"] is passed


@pytest.mark.matrix
def test_two_engines_in_turn(tiny_model, tmp_path):
    command = [Path(sys.executable).with_name("sglang-mla-eviction"), "validate"]
    command += [
        "--model",
        tiny_model,
        "--output-dir",
        tmp_path,
        *CPU_FLAGS,
        *SERVER_FLAGS,
    ]
    done = subprocess.run(
        [str(word) for word in (*command, "--max-new-tokens", 4)],
        env=cpu_environment(tmp_path),
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert (done.returncode, done.stdout.split()[-1:]) == (0, ["PASSED"]), done.stderr
    assert json.loads((tmp_path / "report.json").read_text())["identical"] == 96
