"""The upstream series, applied to a copy of the installed SGLang, test by test."""

import os
import shutil
import subprocess
import sys

import load
import pytest
from harness import FLAG, model_folder
from test_install import ROOT, SITE, new_environment, run

from sglang_cpu_platform.server import serve

UNIT_TESTS = "test/registered/unit/mem_cache"
FLAGS = (FLAG, *load.POOL, "--page-size", 4, "--enable-metrics")
FLAGS += ("--disable-overlap-schedule", "--admin-api-key", "admin")


@pytest.fixture(scope="module")
def patches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, ROOT / "upstream/make_patch.py", folder, cwd=ROOT)
    return sorted(folder.glob("*.patch"))


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """An editable SGLang in its repository's layout, with our package absent."""
    folder = tmp_path_factory.mktemp("checkout")
    python, site, _ = new_environment(folder, editable=True)
    shutil.copytree(SITE / "sglang", folder / "python/sglang")
    (site / "editable_sglang.pth").write_text(f"{folder / 'python'}\n")
    assert subprocess.run([python, "-c", "import sglang_mla_eviction"]).returncode
    return folder, python


def test_the_series_is_small_and_leaves_the_plugin_out(patches):
    assert len(patches) == 2
    edited = 0
    for line in run("git", "apply", "--numstat", *patches, cwd="/").splitlines():
        added, removed, path = line.split()
        assert not any(part in path for part in ("plugin", "tools", "observe"))
        if (SITE / path.removeprefix("python/")).is_file():
            edited += int(added) + int(removed)
        else:
            assert removed == "0"
    assert 0 < edited < 100


def apply_and_test(patch, tests, folder, python):
    earlier = set(folder.glob(f"{UNIT_TESTS}/*.py"))
    run("git", "apply", patch, cwd=folder)
    added = sorted(set(folder.glob(f"{UNIT_TESTS}/*.py")) - earlier)
    assert len(added) == tests
    printed = run(python, "-m", "pytest", "-q", *added, cwd=folder)
    assert " passed" in printed
    registered = "from sglang.test.ci.ci_register import collect_tests as c; import sys"
    run(python, "-c", f"{registered}; assert c(sys.argv[1:])", *added, cwd=folder)


def test_the_policys_patch_applies_and_passes_its_tests(patches, checkout):
    apply_and_test(patches[0], 2, *checkout)


@pytest.mark.matrix
def test_the_policys_patch_serves_alone(checkout, tiny_model, stock_run):
    launcher = (checkout[1], "-m", "sglang.launch_server")
    with serve(tiny_model, *FLAGS, launcher=launcher) as server:
        load.stress(server, stock_run)
        assert "sglang:mla_" not in server.get("/metrics").text


def test_the_census_patch_applies_next_and_passes_its_tests(patches, checkout):
    apply_and_test(patches[1], 1, *checkout)


@pytest.mark.matrix
def test_the_patched_server_evicts_as_the_plugin_does(checkout, tiny_model, stock_run):
    reports = []
    for python in (checkout[1], sys.executable):
        launcher = (python, "-m", "sglang.launch_server")
        with serve(tiny_model, *FLAGS, launcher=launcher, env=load.PROBES) as server:
            assert load.send(server, threads=1)[0] == stock_run.outputs
            assert load.total(server, "sglang:mla_eviction_active") == 1
            assert load.audit(server)[0]["ok"]
            reports += load.probe_reports(server)
    assert reports[0] == reports[1]
    assert reports[0][2]["trims"]


def test_our_package_does_no_harm_beside_a_patched_sglang(checkout):
    script = """
import sys
from sglang_mla_eviction.sim.driver import build_cache, publish_server_args
print(type(build_cache(publish_server_args(*sys.argv[1:]), 64, 64)).__module__)
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", script, model_folder(), FLAG],
        env=os.environ | {"PYTHONPATH": str(checkout[0] / "python")},
        text=True,
    )
    assert printed.split()[-1] == "sglang.srt.mem_cache.mla_eviction.radix_cache"
