"""`sglang-mla-eviction validate` on real servers and Engines."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from benchlib.server import CPU_FLAGS, cpu_environment, serve
from support import load
from support.harness import FLAG, new_driver, publish_server_args
from support.inputs import model_folder
from support.markdown import table_of

from sglang.srt.runtime_context import get_context
from sglang_mla_eviction.tools.cli.main import main
from sglang_mla_eviction.tools.reports import JSON_VERSION
from sglang_mla_eviction.tools.validate import Answer, Run, Side, compare, run

RELEASED = Path(__file__).parents[1] / "released/8079496"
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
        assert validate("patched", root / "no flag", *url) == 0
        assert validate("baseline", root / "few", *url, "--num-prompts", 9) == 0
    with serve(tiny_model, FLAG, *SERVER_FLAGS, env=load.PROBES) as server:
        url = ("--server-url", server.url)
        assert validate("patched", root / "few", *url, "--num-prompts", 9) == 0
        assert validate("patched", root / "good", *url) == 0
        load.inject(server, "corrupt_evictions")
        assert validate("patched", root / "corrupt", *url) == 0
    return root


@pytest.mark.matrix
def test_a_sound_cache_passes(runs):
    report = verdict(runs / "good")
    assert (report["version"], report["failures"]) == (JSON_VERSION, [])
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
@pytest.mark.matrix
def test_what_must_fail_does(runs, case, failure):
    (message,) = verdict(runs / case)["failures"]
    assert failure in message


@pytest.mark.matrix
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
    def saved(token, top, state):
        counts = dict.fromkeys(Side.__struct_fields__[3:], 1)
        side = Side(model="", sglang_version="", mla_eviction=state, **counts)
        return Run(digest="", side=side, answers=[Answer("unique", [token], [top])])

    baseline = saved(1, {1: -0.70, 2: -0.72}, None)
    patched = saved(2, patched_top, {"active": True, "latent": {}})
    assert compare(baseline, patched, margin)["passed"] is passed


def test_the_printed_verdict(tmp_path, capsys):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    report = verdict(tmp_path)
    lines = capsys.readouterr().out.splitlines()
    cached = [f"{report[side]['cached_tokens']:,}" for side in ("baseline", "patched")]
    assert lines[4].replace("|", " ").split() == ["cached_tokens", *cached]
    assert lines[-2].startswith(f"Of {report['requests']} outputs")
    assert lines[-1].startswith("PASSED" if report["passed"] else "FAILED: ")


@pytest.mark.parametrize("version", [JSON_VERSION - 1, JSON_VERSION + 1])
def test_a_run_of_another_version_is_refused(tmp_path, capsys, version):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "patched.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": version}))
    assert validate("compare", tmp_path) == 2
    assert "`$.version`" in capsys.readouterr().err


class ShardedServer:
    """A real tree with the widened pages of --dcp-size 4, which a CPU cannot serve."""

    def __init__(self):
        flags = ("--page-size", 16, "--dcp-size", 4, "--tp-size", 4)
        publish_server_args(model_folder(), *flags)
        self.info = get_context().resolved_server_args_dict()
        self.info |= {"max_total_num_tokens": 4096, "version": ""}
        self.driver = new_driver(4096, page=64)

    def get_server_info(self):
        return self.info | {"internal_states": [{}]}

    def generate(self, input_ids, **_):
        return [
            {
                "output_ids": [],
                "meta_info": {"cached_tokens": cached, "output_top_logprobs": []},
            }
            for cached in map(self.driver.serve, input_ids)
        ]


def test_widened_pages_do_not_pass_for_evictions():
    all_fit = run(ShardedServer(), "", new_tokens=1, count=12).side
    assert all_fit.cached_tokens and all_fit.evicted_tokens == 0
    assert run(ShardedServer(), "", new_tokens=1, count=None).side.evicted_tokens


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


@pytest.mark.matrix
def test_the_report_for_gpu_owners(tmp_path):
    flags = f"--pool-tokens 2048 --requests 40 --output {tmp_path}/report.md"
    command = ["make", "report", f"FLAGS={flags}"]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True)
    report = (tmp_path / "report.md").read_text()
    assert report.count("PASSED") == 2 and "no GPU" in report
    assert report.count("The flag alone |") == 5 and "host tier" not in report


@pytest.mark.matrix
def test_the_report_compares_host_sharing_on_and_off(tmp_path):
    flags = f"--pool-tokens 2048 --requests 8 --agents 1 --output {tmp_path}/report.md"
    flags += " --tp-size 2 --page-size 16 --enable-hierarchical-cache"
    command = ["make", "report", f"FLAGS={flags}"]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True)
    report = (tmp_path / "report.md").read_text()
    assert report.count("PASSED") == 3
    stock, shared, private = table_of(report.partition("## The host tier")[2])
    assert (shared["Sharing"], private["Sharing"]) == ("2 ranks", "off")
    assert private["Host tokens"] == stock["Host tokens"] != shared["Host tokens"]
    assert float(shared["on the host"]) > 1.5 * float(private["on the host"]) > 0
