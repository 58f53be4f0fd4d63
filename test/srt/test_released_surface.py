"""What a program written against a release, or a file that it wrote, relies on.

`released/COMMIT` has that release's own output, from the tiny model on a CPU server.
Add to these lists and folders, and never take from them. The metrics and the keys of
/server_info are in test_server_metrics.py, which has a server.
"""

import json
import shutil

import msgspec
import pytest
from support.harness import FLAG, follow, new_driver, publish_server_args
from support.inputs import fresh, model_folder
from support.released import FIRST, RELEASES

from sglang_mla_eviction import config
from sglang_mla_eviction.observe.recorder import Recorder
from sglang_mla_eviction.plugin.server_args import MLAServerArgs
from sglang_mla_eviction.tools.cli.main import main
from sglang_mla_eviction.tools.simulate.hardware import NODES, with_figures

OPTIONS = {
    "plan": "--json --model-path --kv-dtype --memory-gib",
    "replay": "--json --model-path --pool-tokens --page-size --policies --block-size "
    "--time-unit --ms-per-token --plot --hicache-ratio --hicache-write-policy "
    "--replicas --mla-eviction-config --jobs",
    "simulate": "--json --model-path --pool-tokens --page-size --kv-dtype --rate "
    "--clients --first-token-target --percentile --node --hardware --plot --jobs "
    "--mla-eviction-config",
    "validate": "--json --mode --model --model-path --tp --server-url --max-new-tokens "
    "--num-prompts --tie-margin --output-dir --mla-eviction-config",
}
DEFAULTS = {
    "policy": "learned",
    "history_pools": 16,
    "record_dir": None,
    "record_max_mb": 1024,
    "cost_weight": 1.0,
    "hints": False,
}


def released(name, release=FIRST):
    return json.loads((release / name).read_text())


def for_each_release_with(name):
    releases = [folder for folder in RELEASES if (folder / name).exists()]
    return pytest.mark.parametrize("release", releases, ids=lambda path: path.name)


def printed_json(capsys, *words):
    assert main([*map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_flags_and_config_keys():
    assert config.FLAG == "--enable-mla-aware-eviction"
    assert config.CONFIG_FLAG == "--mla-eviction-config"
    defaults = msgspec.to_builtins(new_driver(64).cache.config)
    assert DEFAULTS.items() <= defaults.items()

    keys = {"policy": "lru", "history_pools": 2, "record_dir": "x", "record_max_mb": 1}
    keys |= {"cost_weight": 0.5, "admission": True, "hints": True}
    cache = new_driver(64, flags=(FLAG, config.CONFIG_FLAG, json.dumps(keys))).cache
    assert keys.items() <= msgspec.to_builtins(cache.config).items()
    assert not cache.policy_active


def test_the_server_arguments_class():
    assert type(publish_server_args(model_folder(), FLAG)) is MLAServerArgs
    keywords = {"enable_mla_aware_eviction": True, "mla_eviction_config": DEFAULTS}
    args = MLAServerArgs(model_path=str(model_folder()), **keywords)
    assert {name: getattr(args, name) for name in keywords} == keywords


def test_the_caches_class_name():
    assert type(new_driver(64).cache).__name__ == "MLARadixCache"


@pytest.mark.parametrize("command", OPTIONS)
def test_a_commands_options(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    words = capsys.readouterr().out.replace(",", " ").split()
    assert set(OPTIONS[command].split()) <= set(words)


@for_each_release_with("plan.json")
def test_plan_gives_the_released_report(release, tiny_model, capsys):
    report = printed_json(capsys, "plan", "--model-path", tiny_model)
    assert (
        released("plan.json", release).items() <= (report | {"model": "tiny"}).items()
    )


@for_each_release_with("replay.json")
def test_a_released_recording_replays_whole(release, tiny_model, capsys):
    words = ["replay", release / "recording.jsonl", "--model-path", tiny_model]
    report = printed_json(capsys, *words, "--pool-tokens", 1024, "--page-size", 16)
    before = released("replay.json", release)
    assert report["version"] == before["version"]
    for old, new in zip(before["results"], report["results"], strict=True):
        assert old.keys() <= new.keys()
        same = ["policy", "pool_tokens", "requests", "too_large"]
        # Our own choices may get better.
        if old["policy"] not in ("ours", "clairvoyant"):
            same = old.keys() - {"cpu_us_per_request", "caches"}
        assert {key: new[key] for key in same} == {key: old[key] for key in same}


@pytest.mark.slow
@for_each_release_with("simulate.json")
def test_simulate_gives_the_released_report(release, tiny_model, capsys, monkeypatch):
    monkeypatch.chdir(release)
    words = ["simulate", "recording.jsonl", "--model-path", tiny_model]
    report, before = printed_json(capsys, *words), released("simulate.json", release)
    for key in ("version", "simulated"):
        assert report[key] == before[key]
    assert before["hardware"].items() <= report["hardware"].items()
    for old, new in zip(before["results"], report["results"], strict=True):
        assert old.keys() <= new.keys()
        same = ["trace", "policy", "pool_tokens", "host_tokens", "requests", "aborted"]
        if old["policy"] == "lru":
            same = old.keys() - {"by_prompt_length"}
        assert {k: new[k] for k in same} == pytest.approx({k: old[k] for k in same})


def test_a_new_recording_has_the_released_fields(tmp_path):
    driver = new_driver(256, page=16)
    recorder = follow(driver.cache, Recorder(driver.cache, tmp_path, 1 << 20, rank=0))
    driver.serve(fresh(6), fresh(8))
    recorder.wait()
    with (FIRST / "recording.jsonl").open() as file:
        old = json.loads(file.readline())
    new = json.loads(recorder.path.read_text())
    assert old.items() <= (new | {"timestamp": old["timestamp"]}).items()


@for_each_release_with("report.json")
def test_released_validation_runs_give_the_released_report(release, tmp_path, capsys):
    for side in ("baseline", "patched"):
        shutil.copy(release / f"{side}.json", tmp_path)
    words = ["validate", "--mode", "compare", "--output-dir", tmp_path]
    before = released("report.json", release)
    assert before.items() <= printed_json(capsys, *words).items()


@for_each_release_with("calibrate.json")
def test_simulate_takes_a_released_calibration(release):
    figures = released("calibrate.json", release)["hardware"]
    hardware = with_figures(NODES["h200"], json.dumps(figures)).hardware
    assert figures.items() <= msgspec.structs.asdict(hardware).items()
