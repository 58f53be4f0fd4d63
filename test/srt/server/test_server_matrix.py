"""The ways that MLA models are served, each on a real server under stress."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from benchlib.server import free_port, serve
from support import load
from support.harness import FLAG
from support.hints import action, envelope
from support.server_flags import HICACHE, SERIAL, TWO_CORES

from sglang_cpu_platform.model import build_tiny_hybrid, build_tiny_model

RETRACT = {"SGLANG_TEST_RETRACT": "1"}
HYBRID = f"--load-format dummy --mamba-radix-cache-strategy no_buffer {SERIAL}"
pytestmark = pytest.mark.slow
matrix = pytest.mark.matrix


def start(model, flags, env=None):
    common = (
        FLAG,
        *load.POOL,
        "--chunked-prefill-size",
        128,
        "--admin-api-key",
        "admin",
    )
    env = load.PROBES | RETRACT | (env or {})
    return serve(model, *common, *flags.split(), env=env)


def stress(server, stock_run, ranks=1, groups=1, switches=(), **options):
    with load.flipping(server, *switches):
        load.stress(server, stock_run, **options)
    assert [result["ok"] for result in load.audit(server)] == [True] * groups
    assert "Testing retraction" in server.log
    reports = load.probe_reports(server, ranks, groups)
    assert all(counts["victims"] > 20 for _, _, counts in reports)
    assert len({(group, digest) for group, digest, _ in reports}) == groups
    return reports


@matrix
@pytest.mark.parametrize(
    "flags",
    [
        "--page-size 1 --schedule-policy lpm",
        f"--page-size 1 {SERIAL} --schedule-policy dfs-weight",
        "--page-size 16 --schedule-policy fcfs",
        f"--page-size 16 {SERIAL} --schedule-policy hrrn",
        "--page-size 64 --schedule-policy shortest-prefill-first",
        f"--page-size 64 {SERIAL} --schedule-policy uniboost",
    ],
)
def test_pages_overlap_and_schedule_policies(flags, tiny_model, stock_run):
    with start(tiny_model, flags) as server:
        stress(server, stock_run)


@matrix
@pytest.mark.parametrize(
    "flags, groups",
    [
        ("--tp-size 2", 1),
        ("--pp-size 2", 1),
        ("--dp-size 2", 2),
        ("--tp-size 2 --attn-dp-size 2", 2),
    ],
)
def test_ranks_of_a_group_evict_and_switch_alike(flags, groups, tiny_model, stock_run):
    with start(tiny_model, f"--page-size 16 {flags}", TWO_CORES) as server:
        switches = "learned", "admission"
        stress(server, stock_run, ranks=2, groups=groups, switches=switches)
        # Only tensor-parallel peers could share a host tier.
        advice = "With --enable-hierarchical-cache --hicache-size"
        assert server.log.count(advice) == (flags == "--tp-size 2")


@matrix
@pytest.mark.parametrize(
    "flags",
    [
        "write_back --hicache-ratio 1.5",
        "write_through --hicache-ratio 1.5",
        "write_through --hicache-ratio 1",
        "write_back --hicache-ratio 0.5",
    ],
)
def test_hicache_with_a_host_pool_that_fills(flags, tiny_model, stock_run):
    with start(tiny_model, f"{HICACHE} {flags} --enable-metrics") as server:
        stress(server, stock_run)
        assert load.probe_reports(server)[0][2]["host_victims"] > 20
        if "1.5" in flags:
            assert load.total(server, "sglang:load_back_tokens_total") > 0


@matrix
def test_ranks_drop_the_same_host_nodes_and_expire_hints_alike(tiny_model, stock_run):
    def hint(index):
        return {"kv_hints": envelope(action(seconds=index % 3 / 2))}

    flags = f"{HICACHE} write_back --hicache-ratio 1 --tp-size 2 --enable-metrics"
    config = '--mla-eviction-config {"hints":true}'
    with start(tiny_model, f"{flags} {config}", TWO_CORES) as server:
        reports = stress(server, stock_run, ranks=2, fields=hint)
        assert all(counts["host_victims"] > 20 for _, _, counts in reports)
        assert all(counts["expired_hints"] > 5 for _, _, counts in reports)
        assert "On: eviction, hints, host_sharing, admission," in server.log


@matrix
@pytest.mark.parametrize("write", ["write_through", "write_back"])
def test_hicache_with_a_storage_backend(write, tiny_model, stock_run, tmp_path):
    flags = f"{write} --hicache-ratio 1.5 --hicache-storage-backend file"
    env = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(tmp_path)}
    # By default nothing under 256 tokens is read back.
    flags += ' --hicache-storage-backend-extra-config {"prefetch_threshold":16}'
    flags += " --enable-metrics"
    with start(tiny_model, f"{HICACHE} {flags}", env) as server:
        ((_, _, counts),) = stress(server, stock_run)
        assert counts["host_victims"] > 20
        assert load.is_active(server, "admission")
        assert load.total(server, "sglang:cached_tokens_total", cache_source="storage")
        ours, lru = (
            load.total(
                server, "sglang:mla_saved_flops_total", cache=f"{name}_with_host"
            )
            for name in ("actual", "lru")
        )
        assert ours == lru > 0
    assert any(tmp_path.iterdir())


@matrix
def test_sessions_salts_extra_keys_and_kv_events(tiny_model, stock_run):
    def fields(index):
        tenant = {"cache_salt": f"salt{index % 3}", "extra_key": f"key{index % 4}"}
        return tenant | ({"session_id": f"s{index % 6}"} if index % 4 == 0 else {})

    events = f'{{"publisher":"zmq","endpoint":"tcp://127.0.0.1:{free_port()}"}}'
    flags = "--page-size 16 --enable-session-radix-cache --enable-streaming-session"
    with start(tiny_model, f"{flags} --kv-events-config {events}") as server:
        stress(server, stock_run, fields=fields)
        assert load.chat(server) == stock_run.chat_replies


@matrix
@pytest.mark.parametrize(
    "build, flags",
    [
        (build_tiny_model, "--page-size 16 --kv-cache-dtype fp8_e4m3"),
        (build_tiny_hybrid, f"{HYBRID} --max-mamba-cache-size 64"),
    ],
    ids=["fp8", "Kimi-Linear"],
)
def test_other_pools_give_their_own_stock_outputs(build, flags, tmp_path):
    def two_turns(server, prompt):
        """A recurrent state is reused only by a prompt that extends a whole turn."""
        answer = server.generate(prompt, load.NEW_TOKENS)["output_ids"]
        reply = server.generate(prompt + answer + [9], load.NEW_TOKENS)
        assert reply["meta_info"]["cached_tokens"]
        return (*answer, *reply["output_ids"])

    model, outputs = build(tmp_path), []
    for ours in ((), (FLAG,)):
        common = (*ours, *load.POOL, "--admin-api-key", "admin")
        with serve(model, *common, *flags.split(), env=load.PROBES) as server:
            outputs.append([two_turns(server, p) for p in load.PROMPTS[:48]])
            assert load.probe_reports(server)[0][2]["victims"] > 20
            assert not ours or (load.is_active(server) and load.audit(server)[0]["ok"])
    assert outputs[0] == outputs[1]
    assert len(set(outputs[0])) > len(outputs[0]) / 2


@matrix
@pytest.mark.parametrize("flags, caches", [("", 1), ("--attn-dp-size 2", 2)])
def test_the_documented_sum_counts_each_cache_once(flags, caches, tiny_model):
    def free_bytes():
        found = load.samples(server, "sglang:mla_latent_bytes")
        free = [sample for sample in found if sample[0]["state"] == "free"]
        return len(free) == 2 and free

    flags = f"--page-size 16 --enable-metrics --tp-size 2 {flags}"
    with start(tiny_model, flags, TWO_CORES) as server:
        # The series that `max without (tp_rank, moe_ep_rank)` leaves.
        copies = {"tp_rank": "", "moe_ep_rank": ""}
        series = {
            frozenset((labels | copies).items())
            for labels, _ in load.eventually(free_bytes)
        }
    assert len(series) == caches


@matrix
def test_beam_search_is_no_leak(tiny_model):
    sampling = {"beam_width": 4, "max_new_tokens": 300, "ignore_eos": True}
    body = {"input_ids": load.PROMPTS[0], "sampling_params": sampling}
    flags = (FLAG, *load.POOL, "--enable-metrics", "--admin-api-key", "admin")

    def census_saw_beams():
        assert load.audit(server)[0]["ok"]
        assert load.total(server, "sglang:mla_latent_mismatch_bytes") == 0
        private = load.total(server, "sglang:mla_latent_bytes", state="private")
        return private > load.total(server, "sglang:mla_latent_largest_request_bytes")

    with serve(tiny_model, *flags) as server, ThreadPoolExecutor(1) as background:
        search = background.submit(server.post, "/generate", body)

        def search_until_seen():
            nonlocal search
            if search.done():
                search.result()
                search = background.submit(server.post, "/generate", body)
            return census_saw_beams()

        load.eventually(search_until_seen)
        search.result()


@matrix
def test_bounded_lpm_engages_as_with_stock(tiny_model):
    draw = random.Random(0)
    # It needs over 128 waiting requests, whose long prefixes overfill the pool.
    documents = [draw.choices(range(8, 2048), k=256) for _ in range(10)]
    prompts = [documents[i % 10] + [i + 8] for i in range(400)]
    body = {
        "input_ids": prompts,
        "sampling_params": {"temperature": 0, "max_new_tokens": 1},
    }
    outputs = []
    # Admission would hold most of them, and the planner would see a short queue.
    for ours in ((), (FLAG, "--mla-eviction-config", '{"admission": false}')):
        flags = (*ours, *load.POOL, "--page-size", 16, "--schedule-policy", "lpm")
        with serve(tiny_model, *flags, env=load.PROBES) as server:
            outputs.append(
                [r["output_ids"] for r in server.post("/generate", body).json()]
            )
            assert load.probe_reports(server)[0][2]["lpm_batches"] > 0
    assert outputs[0] == outputs[1]


@matrix
def test_the_canary_is_clean_until_a_byte_flips(tiny_model, stock_run):
    flags = (
        "--kv-canary log --kv-canary-real-data partial --kv-canary-sweep-interval 16"
    )
    with start(tiny_model, f"--page-size 4 {flags}") as server:
        assert load.send(server, prompts=load.PROMPTS[:40])[0] == stock_run.outputs[:40]
        ((_, _, counts),) = load.probe_reports(server)
        assert counts["victims"] and counts["trims"]
        assert "attacher=attach_mla" in server.log
        assert "violation:" not in server.log
        load.inject(server, "flip_byte")
        server.generate([9], 40)
        load.eventually(lambda: "real_kv_hash" in server.log.partition("violation:")[2])


@matrix
def test_stages_with_different_layers_agree_on_unified_memory(tmp_path):
    path = build_tiny_hybrid(tmp_path) / "config.json"
    config = json.loads(path.read_text())
    config |= dict.fromkeys(("num_hidden_layers", "first_k_dense_replace"), 6)
    layers = {"kda_layers": [1, 2, 4], "full_attn_layers": [3, 5, 6]}
    config["linear_attn_config"] |= layers
    path.write_text(json.dumps(config))
    flags = f"{HYBRID} --max-mamba-cache-size 64 --pp-size 2 --page-size 1"
    flags += " --enable-unified-memory --attention-backend triton"
    with start(tmp_path, flags, TWO_CORES) as server:
        load.send(server)
        first, second = load.probe_reports(server, 2)
        assert first[2]["own_sizes"] != second[2]["own_sizes"]
        # The digest covers the victims and the capacity.
        assert first[1] == second[1] and first[2]["victims"] > 20
