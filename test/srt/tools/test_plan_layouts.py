"""`plan` and `simulate` under DCP, on smaller replicas and on public launch lines."""

import shlex

import pytest
from benchlib.settings import GLM
from support.commands import command
from support.inputs import DEEPSEEK_V3
from support.models import DEEPSEEK_V4, GLM_53_FLASH, KIMI_K3
from support.plans import RECIPE, report_of

from sglang_mla_eviction.config import FLAG
from sglang_mla_eviction.tools.simulate import run as simulate
from sglang_mla_eviction.tools.simulate.hardware import (
    NODES,
    Speculation,
    Work,
    node_type,
    step_seconds,
)
from sglang_mla_eviction.tools.sizing.sizes import model_costs

pytestmark = pytest.mark.slow

HOST = "--enable-hierarchical-cache"
MTP = (
    "--speculative-algorithm EAGLE --speculative-num-steps 3 "
    "--speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
)
K3 = "--tp-size 8 --mem-fraction-static 0.85 --reasoning-parser kimi_k3"
NVFP4 = "--quantization modelopt_fp4 --kv-cache-dtype fp8_e4m3"
DYNAMO = f"--node b200 {NVFP4} {MTP} --context-length 500000 --enable-dp-lm-head"
DYNAMO_DP4 = f"{DYNAMO} --tp-size 4 --attn-dp-size 4 {HOST} --hicache-size 200"
# The settings of public recipes in January 2027, in SGLang 1.0.1's spelling. Each has
# the one flag that `plan` and then `simulate` has to refuse, if there is one.
PUBLIC_LINES = {
    "cookbook: K3, balanced": (KIMI_K3, f"--node b300 {K3} --dcp-size 8"),
    "cookbook: K3 on GB300": (
        KIMI_K3,
        f"--node gb300 {K3} --nnodes 2 --enable-symm-mem",
    ),
    "cookbook: K3, prefill": (
        KIMI_K3,
        f"--node b300 {K3} --disaggregation-mode prefill --chunked-prefill-size 16384 "
        "--disaggregation-transfer-backend nixl --disaggregation-bootstrap-port 8998 "
        "--disable-custom-all-reduce --max-prefill-tokens 16384",
    ),
    "cookbook: K3, long prefill": (
        KIMI_K3,
        "--node b300 --tp-size 1 --pp-size 8 --disaggregation-mode prefill",
        *["--pp-size"] * 2,
    ),
    "AgentX: GLM, TP": (
        GLM,
        f"{RECIPE} --tp 8 --kv-cache-dtype fp8_e4m3 --bf16-gemm-backend cutedsl {MTP} "
        f"--chunked-prefill-size 8192 --max-running-requests 32 {HOST} --hicache-ratio "
        "0.75 --hicache-write-policy write_back --hicache-io-backend direct "
        "--hicache-mem-layout page_first_direct --watchdog-timeout 1800",
    ),
    "AgentX: GLM, DP attention": (
        GLM,
        f"{RECIPE} --tp 8 --attn-dp-size 8 --ep-size 8 --tokenizer-worker-num 8 {MTP} "
        "--chunked-prefill-size 32768 --max-running-requests 96 "
        "--speculative-moe-a2a-backend none --speculative-moe-runner-backend triton",
    ),
    "AgentX: V4, DP attention": (
        DEEPSEEK_V4,
        "--node b200 --tp 8 --attn-dp-size 8 --ep-size 8 --mem-fraction-static 0.9 "
        f"{MTP} --swa-full-tokens-ratio 0.02 --prefill-decode-interval 24 {HOST} "
        "--chunked-prefill-size 65536 --max-running-requests 128 --stream-interval 20 "
        "--load-balance-method total_requests --load-snapshot-publish-interval 1 "
        "--enable-deepseek-v4-fp4-indexer --weight-loader-prefetch-checkpoints",
    ),
    "Dynamo: GLM on four GPUs": (
        GLM,
        f"{DYNAMO_DP4} --mem-fraction-static 0.88 --max-running-requests 128 "
        "--moe-runner-backend flashinfer_trtllm --speculative-attention-mode decode",
    ),
    "Dynamo: GLM, prefill": (
        GLM,
        f"{DYNAMO_DP4} --mem-fraction-static 0.86 --disaggregation-mode prefill "
        "--ep-size 4 --chunked-prefill-size 16384 --max-running-requests 32 "
        "--dsa-prefill-backend trtllm --dsa-decode-backend trtllm "
        "--cuda-graph-backend-decode disabled --disable-overlap-schedule",
    ),
    "Dynamo: GLM, decode": (
        GLM,
        f"{DYNAMO} --tp-size 8 --attn-dp-size 8 --mem-fraction-static 0.84 "
        "--disaggregation-mode decode --max-running-requests 256 --enable-symm-mem",
        None,
        "--disaggregation-mode decode",
    ),
}


@pytest.fixture
def scenarios(monkeypatch):
    """Collects the scenarios of `simulate`, which then runs none."""
    found = []
    monkeypatch.setattr(
        simulate,
        "find_max_loads",
        lambda pairs, *_, **__: found.extend(pairs) or ([], []),
    )
    return found


@pytest.mark.parametrize("name", PUBLIC_LINES)
def test_a_public_line_is_taken_or_its_one_flag_is_named(name, plan, capsys, scenarios):
    model, line, *refused = PUBLIC_LINES[name]
    length = " --acceptance-length 2.5" * ("--speculative" in line)
    reports = plan(line, model), report_of(capsys, "simulate", line + length, model)
    for report, flag in zip(reports, refused or (None, None), strict=True):
        if flag is None:
            assert isinstance(report, dict), report
        else:
            assert flag in report and len(report.splitlines()) == 1
    if not refused:
        ((stock, _),), (layout,) = scenarios, reports[0]["layouts"]
        assert stock.pool_tokens == layout["sizes"]["pool_tokens"] > 100_000


def test_dcp_multiplies_the_latents_but_not_the_index_or_the_states(plan):
    def sizes(line, model):
        reports = (plan(f"{line} --dcp-size {size}", model) for size in (1, 8))
        return [report["layouts"][0]["sizes"] for report in reports]

    plain, sharded = sizes(f"--node b300 {K3} {HOST} --hicache-size 200", KIMI_K3)
    for key in ("pool_tokens", "page_size"):
        assert sharded[key] == 8 * plain[key]
    assert sharded["host_tokens"] == pytest.approx(8 * plain["stock_host_tokens"], 1e-3)
    assert sharded["state_slots"] == plain["state_slots"]
    assert "different parts" in sharded["why_host_not_shared"]
    plain, sharded = sizes(f"{RECIPE} --tp 8", GLM)
    assert sharded["pool_tokens"] / plain["pool_tokens"] == pytest.approx(5.7, abs=0.1)


@pytest.mark.parametrize(
    "model, line, cause",
    [
        (GLM, f"--node b300 {HOST}", "HiCache only on ROCm"),
        (GLM, "--node h200", "only on Blackwell"),
        (GLM_53_FLASH, "--node b300", "DCP"),
        (DEEPSEEK_V4, "--node b300", "never sharded"),
        (DEEPSEEK_V3, f"--node h200 --attention-backend fa3 {MTP}", "fa3 backend"),
        (DEEPSEEK_V3, f"--attention-backend flashinfer {MTP} {HOST}", "DSPARK"),
        (DEEPSEEK_V3, "--attention-backend flashmla --kv-dtype fp8", "without fp8"),
        (DEEPSEEK_V3, "--attn-dp-size 2", "dcp_size"),
    ],
)
def test_a_dcp_that_sglang_would_not_run_is_refused(model, line, cause, plan):
    assert cause in plan(f"--tp 8 --dcp-size 8 --memory-gib 20 {line}", model)


def test_simulate_applies_those_rules_to_a_given_pool_too(capsys):
    line = f"--node b300 --dcp-size 8 --pool-tokens 1000000 {HOST}"
    assert "HiCache only on ROCm" in report_of(capsys, "simulate", line, GLM)


def test_dcp_divides_reads_and_loads_and_adds_its_own_costs():
    hardware, whole = NODES["h200"].hardware, model_costs(GLM, "fp8")

    def extra_s(costs, work):
        seconds = step_seconds(hardware, costs, Speculation(), 1, [work])
        return seconds - hardware.pass_ms / 1e3

    sharded, index = whole.under_dcp(8), whole.index_bytes_per_token
    assert extra_s(sharded, Work()) == pytest.approx(hardware.dcp_ms / 1e3)
    own_bytes = index + (whole.bytes_per_token - index) / 8
    load_s = extra_s(sharded, Work(loaded_tokens=10**6)) - hardware.dcp_ms / 1e3
    assert load_s == pytest.approx(own_bytes / hardware.host_gb_s / 1e3, rel=1e-3)
    assert sharded.decode_bytes(10**5) > 10**5 * index


@pytest.mark.parametrize("is_sparse", [False, True])
def test_newer_and_more_gpus_are_faster(is_sparse):
    costs = model_costs(GLM, "fp8")

    def seconds(name, gpus=8):
        work = Work([(50_000, 58_000)], [60_000] * 8)
        hardware = node_type(name, is_sparse, gpus).hardware
        return step_seconds(hardware, costs, Speculation(), 1, [work])

    by_node = [seconds(name) for name in ("gb300", "b300", "b200", "h200", "h100")]
    by_size = [seconds("b300", gpus) for gpus in (8, 4, 2, 1)]
    assert by_node == sorted(by_node) and by_node[2] < 1.15 * by_node[1]
    assert by_size == sorted(by_size) and by_size[1] > 1.4 * by_size[0]


@pytest.mark.parametrize(
    "line, gpus", [("--tp 1", 1), ("--tp 4", 4), ("", 8), ("--node gb300", 4)]
)
def test_a_replica_is_timed_by_its_own_gpus(line, gpus, capsys, scenarios):
    report_of(capsys, "simulate", f"--node b300 --pool-tokens 1000000 {line}", GLM)
    ((stock, _),) = scenarios
    name = "gb300" if "gb300" in line else "b300"
    assert stock.gpus == gpus and stock.node == node_type(name, True, gpus)


def test_a_decode_server_has_a_larger_pool_and_caches_nothing(plan):
    line = "--node b300 --tp 8 --quantization modelopt_fp4 --disaggregation-mode"
    prefill, decode = (
        plan(f"{line} {mode}", DEEPSEEK_V3)["layouts"][0]
        for mode in ("prefill", "decode")
    )
    assert decode["sizes"]["pool_tokens"] > prefill["sizes"]["pool_tokens"]
    assert prefill["ours"]["contexts_cached"] > decode["ours"]["contexts_cached"] == 0
    assert "--disaggregation-mode prefill" in prefill["simulate_command"]
    assert decode["simulate_command"] is None


def test_the_recommendation_follows_the_number_of_agents(plan, capsys, monkeypatch):
    def found(line, model=GLM):
        return plan(line, model)["recommendation"]

    few = found(f"{RECIPE} --agents 8")
    assert (few["layout"], few["side"]) == ("TP8", "stock")
    assert few["verdict"].startswith("Stock SGLang is enough")
    too_many = found(f"{RECIPE} --agents 1000")
    assert too_many["verdict"].startswith("Warning: no layout keeps")
    assert not any(choice["keeps_all"] for choice in too_many["ranking"])
    with_disk = found(f"{RECIPE} --agents 1000 --storage-gb 30000")
    assert (
        with_disk["layout"].endswith("with a disk")
        and with_disk["ranking"][0]["keeps_all"]
    )

    # Hopper has no DCP for this model, and DP attention leaves too small a pool.
    line = "--node h200 --quantization fp8 --kv-dtype fp8 --agents 90"
    report = plan(line)
    best = report["recommendation"]
    assert (best["layout"], best["side"]) == ("TP8, one copy for the machine", "ours")
    (layout,) = (each for each in report["layouts"] if each["name"] == best["layout"])
    assert f"{FLAG} --mla-eviction-config" in layout["ours"]["launch_line"]
    runs = []
    monkeypatch.setattr(simulate, "run", lambda each, _: runs.extend(each) or [])
    assert command(capsys, *shlex.split(layout["simulate_command"])[1:])[0] == 0
    stock, ours = runs
    assert stock.load.clients == ours.load.clients == 90
    assert '"machine"' in ours.flags[-1]
