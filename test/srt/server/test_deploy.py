"""Every query that we ship, on a real Prometheus that scrapes a real server."""

import importlib.metadata
import itertools
import json
import math
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from benchlib import agents
from benchlib.server import free_port, running, serve
from benchlib.settings import GLM
from support import load
from support.commands import command
from support.server_flags import COMMON, OFF, TWO_CORES

from sglang.srt.mem_cache.storage.fast_file.lru_file_evictor import parse_size_to_bytes
from sglang_mla_eviction.admission.default_bound import LONG_CAP_S
from sglang_mla_eviction.config import parse_config
from sglang_mla_eviction.tools.simulate.flags import parse_flags

ROOT = Path(__file__).parents[3]
ALERTS = ROOT / "deploy/alerts.yml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
MANIFEST = (ROOT / "deploy/kubernetes.yaml").read_text()
CLAIM, KV_CLAIM, DEPLOYMENT, SERVICE, MONITOR = yaml.safe_load_all(MANIFEST)
POD = DEPLOYMENT["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]
SELECTOR = r"sglang:\w+(?:\{[^}]*\})?"


def program(name):
    found = shutil.which(name)
    assert found, f"These tests need {name}, from Debian's prometheus package."
    return found


def scraping(server, folder):
    target = {"targets": [server.url.removeprefix("http://")]}
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "sglang", "static_configs": [target]}],
    }
    (path := folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    port = free_port()
    command = [program("prometheus"), f"--config.file={path}"]
    command += [f"--web.listen-address=127.0.0.1:{port}", "--storage.tsdb.path=data"]
    return running(command, port, lambda prometheus: prometheus.answers("/-/ready"))


def values(prometheus, query):
    found = prometheus.get("/api/v1/query", params={"query": query}).json()["data"]
    return [float(series["value"][1]) for series in found["result"]]


def alerts(prometheus):
    """Those that are pending too."""
    found = prometheus.get("/api/v1/alerts").json()["data"]["alerts"]
    return {alert["labels"]["alertname"] for alert in found}


def shown_queries():
    dashboard = json.loads((ROOT / "deploy/dashboard.json").read_text())
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            yield re.sub(r"\$(model|instance)", ".*", target["expr"])
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.findall(r"label_values\((.*), (.*)\)", variable["query"])[0]
        yield f'{series}{{{label}!=""}}'
    pages = (page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    blocks = re.findall(r"```promql\n(.*?)```", "".join(pages), flags=re.S)
    assert blocks
    for block in blocks:
        yield from block.split("\n\n")


@pytest.mark.matrix
def test_the_alerts_fire_when_they_should():
    cases = ROOT / "deploy/alerts_test.yml"
    assert all(rule["alert"] in cases.read_text() for rule in RULES)
    subprocess.run([program("promtool"), "test", "rules", cases], check=True)


@pytest.mark.matrix
@pytest.mark.falls_back("eviction")
def test_every_query_has_an_answer_and_only_faults_alert(tiny_model, tmp_path):
    env = load.PROBES | {"SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "0"}
    with (
        serve(tiny_model, *COMMON, *OFF, "--dp-size", 2, env=env | TWO_CORES) as server,
        scraping(server, tmp_path) as prometheus,
    ):

        def has_answer(query):
            return any(map(math.isfinite, values(prometheus, query)))

        load.eventually(lambda: has_answer("sglang:mla_eviction_active"))
        agents.run(
            server, 900, agents=8, turns=2, routed_dp_rank=0
        )  # Thrashes, in observe mode.
        assert load.update(server, learned=1, admission=1)
        assert load.update(server, placement=1)
        agents.run(server, 900, agents=8, turns=3, seed=1, routed_dp_rank=0)
        # The quantiles need a hold, and the default bound may allow the agents none.
        # A request comes due only once admission has timed some prefills.
        assert load.update(server, max_hold_s=2)
        server.generate([8] * 20, 1, rid="until-due", routed_dp_rank=0)
        assert load.update(server, max_hold_s=None)
        load.send(server)
        load.eventually(lambda: has_answer("sglang:mla_admission_active == 1"))
        load.eventually(lambda: has_answer("sglang:num_queue_reqs == 0"))

        selectors = {s for rule in RULES for s in re.findall(SELECTOR, rule["expr"])}
        queries = *shown_queries(), *selectors
        assert [query for query in queries if not has_answer(query)] == []
        assert values(prometheus, "count_over_time(ALERTS[1h])") == []

        assert load.update(server, placement=0)
        for fault in ("leak", "break_policy") * 2:
            load.inject(server, fault)
        load.send(server)
        faults = {"MLAPagesMismatch", "MLAEvictionFellBack"}
        load.eventually(lambda: alerts(prometheus) == faults)


@pytest.mark.matrix
@pytest.mark.parametrize(
    "name", ["num_queue_reqs", "mla_admission_held_requests", "mla_eviction_fallback"]
)
def test_the_dashboard_counts_each_data_parallel_rank_once(name, tmp_path):
    (query,) = (query for query in shown_queries() if f"sglang:{name}{{" in query)
    series = [
        {"series": f'sglang:{name}{{dp_rank="{d}",pp_rank="{p}",tp_rank="{t}"}}'}
        for d, p, t in itertools.product(range(2), repeat=3)
    ]
    expected = {"expr": query, "eval_time": "1m", "exp_samples": [{"value": 2}]}
    case = {
        "interval": "1m",
        "input_series": [each | {"values": "1 1"} for each in series],
        "promql_expr_test": [expected],
    }
    (path := tmp_path / "case.yml").write_text(yaml.safe_dump({"tests": [case]}))
    subprocess.run([program("promtool"), "test", "rules", path], check=True)


@pytest.mark.matrix
def test_the_kubernetes_example_fits_the_schema():
    from kubernetes_validate import validate

    for resource in (CLAIM, KV_CLAIM, DEPLOYMENT, SERVICE):
        validate(resource, "1.37", strict=True)


def test_the_kubernetes_example_has_sglangs_flags_and_is_scraped():
    assert MONITOR["spec"]["selector"]["matchLabels"] == POD["metadata"]["labels"]
    (endpoint,), (port,) = MONITOR["spec"]["podMetricsEndpoints"], CONTAINER["ports"]
    given = parse_flags(CONTAINER["args"][1:])
    assert (endpoint["port"], given.port) == (port["name"], port["containerPort"])
    assert given.enable_metrics and given.enable_mla_aware_eviction


def test_the_kubernetes_example_keeps_its_cache_through_a_restart():
    given = parse_flags(CONTAINER["args"][1:])
    drain_s = parse_config(given.mla_eviction_config).drain_limit_s
    assert POD["spec"]["terminationGracePeriodSeconds"] > LONG_CAP_S + drain_s + 15
    assert claim_at(given.file_storage_path) == KV_CLAIM["metadata"]["name"]
    files = json.loads(given.hicache_storage_backend_extra_config)["max_size"]
    volume = KV_CLAIM["spec"]["resources"]["requests"]["storage"]
    assert parse_size_to_bytes(files) < 0.95 * parse_size_to_bytes(volume)


def claim_at(path):
    (mount,) = (m["name"] for m in CONTAINER["volumeMounts"] if m["mountPath"] == path)
    (volume,) = (each for each in POD["spec"]["volumes"] if each["name"] == mount)
    return volume["persistentVolumeClaim"]["claimName"]


def test_the_kubernetes_example_has_its_image_its_weights_and_no_service_links():
    # Any Service in the namespace whose name begins with "sglang" would set variables.
    assert POD["spec"]["enableServiceLinks"] is False
    (built,) = re.findall(r" -t (\S+)", (ROOT / "deploy/Dockerfile").read_text())
    name, _, tag = built.partition(":")
    assert CONTAINER["image"] == built and tag == importlib.metadata.version(name)

    (home,) = (each["value"] for each in CONTAINER["env"] if each["name"] == "HF_HOME")
    assert claim_at(home) == CLAIM["metadata"]["name"]


@pytest.mark.slow
def test_the_kubernetes_example_serves_agents_on_its_hardware(capsys):
    model, *flags = CONTAINER["args"]
    assert model.endswith("GLM-5.2-FP8") and "eight H200s" in MANIFEST
    ram_gb = CONTAINER["resources"]["requests"]["memory"].removesuffix("G")
    words = "--node", "h200", "--host-ram-gb", ram_gb, "--quantization", "fp8", *flags
    status, text = command(capsys, "plan", "--json", "--model-path", GLM, *words)
    assert status == 0, text
    (layout,) = json.loads(text)["layouts"]
    assert layout["notes"] == []
    assert layout["ours"]["contexts_running"] >= 2
    assert layout["ours"]["contexts_cached"] >= 32
    assert layout["ours"]["contexts_added_by_storage"] >= 400
