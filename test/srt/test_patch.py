"""The upstream series, applied to a copy of the installed SGLang."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import requests
from benchlib.server import serve
from support import hold_times, load, stored
from support.commands import rows_of, write
from support.environments import ROOT, SITE, new_environment, run
from support.server_flags import HICACHE, TWO_CORES
from support.simulations import MODEL, agents

from sglang_mla_eviction.config import CONFIG_HELP, FLAG, FLAG_HELP, MLAEvictionConfig

pytestmark = pytest.mark.slow

ABSENT = "import importlib.util as u; assert not u.find_spec('sglang_mla_eviction')"
TAG_COMMIT, SHARING_COMMIT, KEEP_ALIVE_COMMIT, FLAG_COMMIT, COMMITS = 3, 11, 12, 13, 18
# The earlier commits that one before the flag needs, as the RFC says.
NEEDS = {SHARING_COMMIT: (2, 6)}
HITS = "sglang:cached_tokens_total"
UNIT_TESTS = "test/registered/unit"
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
    """Applies a commit and those that it needs for one test, unless they are applied.
    Returns the folder and Python."""
    folder, applied = unpatched[0], []

    def apply(number):
        needs = NEEDS.get(number, ()) if number < FLAG_COMMIT else range(1, number)
        for patch in (patches[each - 1] for each in (*needs, number)):
            if patch not in applied:
                run("git", "apply", patch, cwd=folder)
                applied.append(patch)
        return unpatched

    yield apply
    for patch in reversed(applied):
        run("git", "apply", "--reverse", patch, cwd=folder)


def changed_lines(patch):
    """By path."""
    stats = run("git", "apply", "--numstat", patch, cwd="/").splitlines()
    return {path: int(a) + int(r) for a, r, path in map(str.split, stats)}


def added_text(patch):
    return "".join(re.findall(r"^\+(.*\n)", patch.read_text(), re.M))


def test_each_commit_has_tests_and_a_row_in_the_rfc_and_edits_little(patches):
    rfc = patches[0].with_name("RFC.md").read_text()
    rows = re.findall(r"^\| (\d+) \|", rfc, re.M)
    assert len(patches) == len(rows) == COMMITS
    for number, patch in enumerate(patches, 1):
        lines = changed_lines(patch)
        source = {p: n for p, n in lines.items() if p.startswith("python/sglang/srt")}
        sglangs = (p for p in source if (SITE / p.removeprefix("python/")).is_file())
        assert sum(map(source.get, sglangs)) < 150, patch.name
        if number != FLAG_COMMIT:
            assert sum(source.values()) < (300 if number < SHARING_COMMIT else 2500)
        assert any(path.startswith(UNIT_TESTS) for path in lines), patch.name
        leftovers = r"sglang.mla.eviction\b|\]\(\w+\.md|vars\("
        assert not re.search(leftovers, added_text(patch)), patch.name


def test_the_native_flags_have_the_plugins_help(patches):
    added = added_text(patches[FLAG_COMMIT - 1]).replace('\\"', '"')
    assert f'"{FLAG_HELP}",' in added and f'"{CONFIG_HELP}",' in added


def test_each_commit_imports_all_the_modules_that_it_adds_and_no_later_one(patches):
    def new_modules(patch):
        paths = re.findall(r"/dev/null\n\+{3} b/python/(\S+)\.py", patch.read_text())
        return {path.replace("/", ".") for path in paths if "__init__" not in path}

    for number, patch in enumerate(patches, 1):
        imports = r"from (\S+) import (\([^)]*\)|.*)"
        imported = set()
        for module, names in re.findall(imports, added_text(patch)):
            imported |= {module, *(f"{module}.{n}" for n in re.findall(r"\w+", names))}
        assert new_modules(patch) - imported == set(), patch.name
        for later in patches[number:]:
            assert new_modules(later) & imported == set(), patch.name


@pytest.mark.parametrize("number", range(1, FLAG_COMMIT))
def test_a_commit_before_the_flag_stands_alone(patches, patched, number):
    patched(number)
    assert "mem_cache.mla_eviction" not in added_text(patches[number - 1])


def test_a_config_key_comes_with_the_code_that_reads_it(patches):
    keys = MLAEvictionConfig.__struct_fields__
    for patch in patches:
        text = added_text(patch)
        (config,) = re.findall(
            r"(?s)\+ b/\S+/mla_eviction/config.py\n(.*?)\ndiff", patch.read_text()
        ) or [""]
        for key in (key for key in keys if f"\n+    {key}: " in config):
            assert re.search(rf"(config|self)\.{key}\b", text), (patch.name, key)
            keys = [each for each in keys if each != key]
    assert not keys


def run_tests_of(patches, folder, python, *options):
    paths = (path for patch in patches for path in changed_lines(patch))
    tests = [path for path in paths if path.startswith(UNIT_TESTS)]
    assert " passed" in run(python, "-m", "pytest", "-q", *tests, *options, cwd=folder)
    registered = "from sglang.test.ci.ci_register import collect_tests as c; import sys"
    run(python, "-c", f"{registered}; assert c(sys.argv[1:])", *tests, cwd=folder)


@pytest.mark.matrix
@pytest.mark.parametrize("number", range(1, COMMITS + 1))
def test_each_commit_passes_its_tests_with_only_what_it_needs(patches, patched, number):
    run_tests_of([patches[number - 1]], *patched(number))


@pytest.mark.parametrize(
    "flags",
    [
        "--enable-hierarchical-cache --hicache-ratio=1.1",
        pytest.param("--max-queued-requests=3", marks=pytest.mark.matrix),
    ],
)
def test_the_patched_sglang_and_the_plugin_decide_alike(patched, tmp_path, flags):
    """Placement, admission and eviction all act in this run."""
    trace = write(tmp_path / "agents.jsonl", rows_of(agents(24, turns=4)))
    command = [Path(sys.executable).with_name("sglang-mla-eviction"), "simulate", trace]
    command += ["--model-path", MODEL, "--pool-tokens=32768", "--clients=24", "--json"]
    command += ["--chunked-prefill-size=2048", "--dp-size=2", *flags.split()]
    plugin, hooks = (
        json.loads(subprocess.check_output(command, env=os.environ | path))["results"]
        for path in ({}, {"PYTHONPATH": str(patched(COMMITS)[0] / "python")})
    )
    assert hooks == plugin and hooks[1]["hit_pct"] > hooks[0]["hit_pct"]


@pytest.mark.matrix
def test_the_weights_tag_works_alone(patched, tiny_model, tmp_path):
    launcher = (patched(TAG_COMMIT)[1], "-m", "sglang.launch_server")
    flags = (
        *FLAGS[1:],
        "--enable-hierarchical-cache",
        "--hicache-storage-backend=file",
    )
    env = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(tmp_path / "store")}
    other = stored.with_other_weights(tiny_model, tmp_path / "other")
    prompts = stored.contexts(3, seed=0)
    with serve(tiny_model, *flags, launcher=launcher, env=env) as server:
        old = stored.ask(server, prompts).outputs
        load.flush(server)
        assert stored.ask(server, prompts).storage_tokens
        load.flush(server)
        body = {"model_path": str(other)}
        server.post("/update_weights_from_disk", body, headers=load.ADMIN)
        new = stored.ask(server, prompts).outputs
        assert old != new == stored.cold_outputs(server, prompts)


@pytest.mark.matrix
def test_host_sharing_works_under_its_own_flag(patched, tiny_model, stock_run):
    launcher = (patched(SHARING_COMMIT)[1], "-m", "sglang.launch_server")
    flags = (*FLAGS[1:], *f"{HICACHE} write_back --tp-size 2 --hicache-ratio 1".split())
    flags += ("--hicache-host-sharing", "socket")
    with serve(tiny_model, *flags, launcher=launcher, env=TWO_CORES) as server:
        for _ in range(2):
            outputs, _ = load.send(server, prompts=load.PROMPTS[:40])
            assert outputs == stock_run.outputs[:40]
        assert load.total(server, HITS, cache_source="host") > 0
        assert "Host sharing is on for ranks [0, 1]" in server.log


@pytest.mark.matrix
def test_keep_alives_work_under_their_own_flag(patched, tiny_model):
    launcher = (patched(KEEP_ALIVE_COMMIT)[1], "-m", "sglang.launch_server")
    flags = "--stream-keep-alive-interval=0.25", "--max-running-requests=1"
    # The first request is long, and so keeps the second request waiting.
    endless = {"max_new_tokens": load.POOL_TOKENS - 64, "ignore_eos": True}
    body = {"input_ids": [9], "stream": True, "sampling_params": endless}
    with serve(tiny_model, *load.POOL, *flags, launcher=launcher) as server:
        url, options = f"{server.url}/generate", {"json": body, "stream": True}
        with requests.post(url, **options, timeout=60) as running:
            # Dropping this iterator would close the connection.
            chunks = running.iter_content(None)
            assert b"error" not in next(chunks)
            with requests.post(url, **options, timeout=60) as waiting:
                assert next(waiting.iter_content(None)) == b"\n\n"


@pytest.mark.matrix
def test_the_flags_commit_serves_without_the_features(patched, tiny_model, stock_run):
    launcher = (patched(FLAG_COMMIT)[1], "-m", "sglang.launch_server")
    with serve(tiny_model, *FLAGS, launcher=launcher) as server:
        load.stress(server, stock_run)
        metrics = server.get("/metrics").text
        assert "sglang:mla_census_active" in metrics
        assert "sglang:mla_admission" not in metrics


@pytest.mark.matrix
def test_the_patched_server_evicts_as_the_plugin_does(patched, tiny_model, stock_run):
    reports, off = [], ("--mla-eviction-config", '{"admission": false}')
    for python, flags in (
        (patched(FLAG_COMMIT)[1], FLAGS),
        (sys.executable, FLAGS + off),
    ):
        launcher = (python, "-m", "sglang.launch_server")
        with serve(tiny_model, *flags, launcher=launcher, env=load.PROBES) as server:
            assert load.send(server, threads=1)[0] == stock_run.outputs
            assert load.total(server, "sglang:mla_eviction_active") == 1
            assert load.audit(server)[0]["ok"]
            reports += load.probe_reports(server)
    assert reports[0] == reports[1]
    assert reports[0][2]["trims"]


@pytest.mark.matrix
def test_the_patched_ranks_share_a_host_pool_as_the_plugins_do(
    patched, tiny_model, stock_run, tmp_path
):
    flags = (*FLAGS, *f"{HICACHE} write_back --tp-size 2 --hicache-ratio 1".split())
    flags += ("--mla-eviction-config", '{"policy": "lru", "host_sharing": "socket"}')
    flags += ("--hicache-storage-backend", "file")
    flags += ("--hicache-storage-backend-extra-config", '{"prefetch_threshold": 16}')
    figures = []
    for python in (patched(FLAG_COMMIT)[1], sys.executable):
        storage = tmp_path / str(len(figures))
        env = TWO_CORES | {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(storage)}
        launcher = (python, "-m", "sglang.launch_server")
        with serve(tiny_model, *flags, launcher=launcher, env=env) as server:
            # The second time from the host, and the third from storage.
            for turn in range(3):
                if turn == 2:
                    load.flush(server)
                outputs, _ = load.send(server, prompts=load.PROMPTS[:40])
                assert outputs == stock_run.outputs[:40]
            for tier in ("host", "storage"):
                assert load.total(server, HITS, cache_source=tier) > 0
            figures.append(load.states(server)[0]["mla_eviction"]["host_sharing"])
    assert figures[0] == figures[1]
    assert figures[0]["host_tokens"] > 1.9 * figures[0]["stock_host_tokens"]


@pytest.mark.matrix
def test_the_whole_series_serves_with_admission(patched, tiny_model, stock_run):
    launcher = (patched(COMMITS)[1], "-m", "sglang.launch_server")
    flags = (*FLAGS, *hold_times.LOG_FLAGS)
    with serve(tiny_model, *flags, launcher=launcher, env=load.PROBES) as server:
        load.stress(server, stock_run)
        hold_times.check_logs(server, hold_times.check(server))
        assert load.total(server, "sglang:mla_admission_active") == 1
        info = server.get("/server_info", headers=load.ADMIN).json()
        assert info["internal_states"][0]["mla_eviction"]["admission"]


@pytest.mark.matrix
def test_our_package_works_beside_a_patched_development_build(patched, tiny_model):
    script = f"""
import sys
import sglang.version
sglang.version.__version__ = "1.0.2.dev2+g1234567"
from sglang_mla_eviction.tools.replay.driver import build_cache, publish_server_args
from sglang_mla_eviction.tools.cli.main import main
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
