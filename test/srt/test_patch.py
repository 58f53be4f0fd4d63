"""The upstream series, applied to a copy of the installed SGLang."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import load
from support.commands import rows_of, write
from support.environments import ROOT, SITE, new_environment, run
from support.harness import FLAG
from support.simulations import MODEL, agents

from sglang_cpu_platform.server import serve

pytestmark = pytest.mark.slow

PULL_REQUEST = (ROOT / "docs/pull-request.md").read_text()
ABSENT = "import importlib.util as u; assert not u.find_spec('sglang_mla_eviction')"
COMMITS, FLAG_COMMIT = 10, 5
ADMISSION = ("--mla-eviction-config", '{"admission": true}')
UNIT_TESTS = "test/registered/unit/mem_cache"
FLAGS = (FLAG, *load.POOL, "--page-size", 4, "--enable-metrics")
FLAGS += ("--disable-overlap-schedule", "--admin-api-key", "admin")


@pytest.fixture(scope="module")
def patches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, ROOT / "upstream/make_patch.py", folder, cwd=ROOT)
    return sorted(folder.glob("*.patch"))


@pytest.fixture(scope="module")
def unpatched(tmp_path_factory):
    """An editable SGLang in its repository's layout, with our package absent."""
    folder = tmp_path_factory.mktemp("checkout")
    python, site, _ = new_environment(folder, editable=True)
    shutil.copytree(SITE / "sglang", folder / "python/sglang")
    (site / "editable_sglang.pth").write_text(f"{folder / 'python'}\n")
    run(python, "-c", ABSENT, cwd=folder)
    return folder, python


@pytest.fixture
def patched(patches, unpatched):
    """Applies the first `count` patches for one test. Returns the folder and Python."""
    folder, applied = unpatched[0], []

    def apply(count):
        for patch in patches[len(applied) : count]:
            run("git", "apply", patch, cwd=folder)
            applied.append(patch)
        return unpatched

    yield apply
    for patch in reversed(applied):
        run("git", "apply", "--reverse", patch, cwd=folder)


def test_each_commit_is_small_has_tests_and_has_the_size_that_the_docs_give(patches):
    rows = re.findall(r"^\| \d+ \| .*? \| ([\d, |]+) \|$", PULL_REQUEST, re.M)
    for patch, row in zip(patches, rows, strict=True):
        stats = run("git", "apply", "--numstat", patch, cwd="/").splitlines()
        lines = {path: int(a) + int(r) for a, r, path in map(str.split, stats)}
        source = {p: n for p, n in lines.items() if p.startswith("python/sglang/srt")}
        sglangs = (p for p in source if (SITE / p.removeprefix("python/")).is_file())
        sizes = sum(lines.values()), sum(source.values()), sum(map(source.get, sglangs))
        stated = [int(cell.replace(",", "")) for cell in row.split("|")]
        assert stated == pytest.approx(sizes, rel=0.1), patch.name
        assert sizes[1] < 1300 and any(p.startswith(UNIT_TESTS) for p in lines)
        added = "".join(re.findall(r"^\+.*\n", patch.read_text(), re.M))
        assert not re.search(r"sglang.mla.eviction\b|\]\(\w+\.md|vars\(", added)


def run_new_tests(patched, first, last):
    folder, python = patched(first - 1)
    earlier = set(folder.glob(f"{UNIT_TESTS}/*.py"))
    patched(last)
    added = sorted(set(folder.glob(f"{UNIT_TESTS}/*.py")) - earlier)
    assert " passed" in run(python, "-m", "pytest", "-q", *added, cwd=folder)
    registered = "from sglang.test.ci.ci_register import collect_tests as c; import sys"
    run(python, "-c", f"{registered}; assert c(sys.argv[1:])", *added, cwd=folder)


def test_the_commits_up_to_the_flag_apply_and_pass_their_tests(patched):
    run_new_tests(patched, 1, FLAG_COMMIT)


@pytest.mark.matrix
@pytest.mark.parametrize("number", range(1, COMMITS + 1))
def test_each_commit_passes_its_tests_without_the_later_ones(patched, number):
    run_new_tests(patched, number, number)


@pytest.mark.matrix
@pytest.mark.parametrize("limit", [(), ("--max-queued-requests=3",)])
def test_the_hooks_admit_exactly_as_the_plugin_does(patched, tmp_path, limit):
    trace = write(tmp_path / "agents.jsonl", rows_of(agents(12, turns=6)))
    command = [Path(sys.executable).with_name("sglang-mla-eviction"), "simulate", trace]
    command += ["--model-path", MODEL, "--pool-tokens=32768", "--clients=12", "--json"]
    command += ["--chunked-prefill-size=2048", *limit, *ADMISSION]
    plugin, hooks = (
        json.loads(subprocess.check_output(command, env=os.environ | path))["results"]
        for path in ({}, {"PYTHONPATH": str(patched(COMMITS)[0] / "python")})
    )
    assert hooks == plugin and hooks[1]["hit_pct"] > hooks[0]["hit_pct"]


@pytest.mark.matrix
def test_the_policys_patch_serves_alone(patched, tiny_model, stock_run):
    launcher = (patched(FLAG_COMMIT)[1], "-m", "sglang.launch_server")
    with serve(tiny_model, *FLAGS, launcher=launcher) as server:
        load.stress(server, stock_run)
        assert "sglang:mla_" not in server.get("/metrics").text


@pytest.mark.matrix
def test_the_patched_server_evicts_as_the_plugin_does(patched, tiny_model, stock_run):
    reports = []
    for python in (patched(FLAG_COMMIT + 1)[1], sys.executable):
        launcher = (python, "-m", "sglang.launch_server")
        with serve(tiny_model, *FLAGS, launcher=launcher, env=load.PROBES) as server:
            assert load.send(server, threads=1)[0] == stock_run.outputs
            assert load.total(server, "sglang:mla_eviction_active") == 1
            assert load.audit(server)[0]["ok"]
            reports += load.probe_reports(server)
    assert reports[0] == reports[1]
    assert reports[0][2]["trims"]


@pytest.mark.matrix
def test_the_whole_series_serves_with_admission(patched, tiny_model, stock_run):
    launcher = (patched(COMMITS)[1], "-m", "sglang.launch_server")
    with serve(tiny_model, *FLAGS, *ADMISSION, launcher=launcher) as server:
        load.stress(server, stock_run)
        assert load.total(server, "sglang:mla_admission_active") == 1
        info = server.get("/server_info", headers=load.ADMIN).json()
        assert info["internal_states"][0]["mla_eviction"]["admission"]


@pytest.mark.matrix
def test_our_package_works_beside_a_patched_development_build(patched, tiny_model):
    script = f"""
import sys
import sglang.version
sglang.version.__version__ = "1.0.2.dev2+g1234567"
from sglang_mla_eviction.sim.driver import build_cache, publish_server_args
from sglang_mla_eviction.tools.cli import main
model, trace = sys.argv[1:]
publish_server_args(model, "--mla-eviction-config", "{{}}")
cache = build_cache(publish_server_args(model, "{FLAG}"), 64, 64)
print(type(cache).__module__, file=sys.stderr)
common = ["--json", "--model-path", model]
main(["plan", *common])
sys.exit(main(["replay", trace, *common, "--pool-tokens", "1024", "--page-size", "16"]))
"""
    trace = ROOT / "test/srt/released/8079496/recording.jsonl"
    done = subprocess.run(
        [sys.executable, "-c", script, tiny_model, trace],
        env=os.environ | {"PYTHONPATH": str(patched(COMMITS)[0] / "python")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "sglang.srt.mem_cache.mla_eviction.radix_cache" in done.stderr.split()
    assert done.stderr.count(f"has no effect without {FLAG}") == 1
    plan, end = json.JSONDecoder().raw_decode(done.stdout)
    assert plan["active"]
    assert all(result["hit_pct"] for result in json.loads(done.stdout[end:])["results"])
