"""Real ranks that share a host pool, with copies that finish late.

Servers are slow to start and the last step often breaks one, so each test has several
steps. Besides the outputs, each rank checks every token that it loads against what it
would have written itself.
"""

import json
import re

import psutil
import pytest
from benchlib import agents
from benchlib.server import serve
from support import load
from support.harness import FLAG
from support.host_servers import (
    change_storage,
    counts,
    pools,
    probe,
    set_write_policy,
    slow_down,
    start,
    start_two_nodes,
)
from support.host_sharing_checks import (
    PAGE,
    PAIR,
    TOKEN_BYTES,
    check_a_drift_stops_the_server,
    check_a_load_waits_for_the_write_of_its_pass,
    check_after_the_policy_falls_back,
    check_figures,
    check_selective_writes,
    check_under_stress,
    checking_copies,
    kill,
    load_in_the_pass_that_writes,
    overfill_and_return,
    pss_bytes,
    ranks_that_hold_a_shared_pool,
)
from support.server_flags import SERIAL, TWO_CORES

from sglang_cpu_platform.model import build_tiny_hybrid
from sglang_mla_eviction.host_sharing.mapping import FILE_NAME

pytestmark = pytest.mark.slow
matrix = pytest.mark.matrix

# What stock gives each rank at --hicache-ratio 0.75, with its spare page.
STOCK_TOKENS = load.POOL_TOKENS * 3 // 4 + PAGE
SHARED = f"--hicache-ratio 0.75 {FLAG}"
# The others have SGLang's defaults, the kernel backend and page_first.
BY_PAGE = "--hicache-io-backend direct --hicache-mem-layout page_first_direct"
BY_LAYER = "--hicache-io-backend direct --hicache-mem-layout layer_first"


def test_two_ranks_with_sglangs_default_hicache_settings(tiny_model, stock_run):
    flags = *load.POOL, "--page-size", PAGE, "--tp-size", 2, FLAG
    env = TWO_CORES | {"SGLANG_HICACHE_HOST_REGISTER_CHUNK_GB": "4"}
    with serve(tiny_model, *flags, "--enable-hierarchical-cache", env=env) as server:
        (state,) = load.states(server)
        shared = state["mla_eviction"]["host_sharing"]
        assert shared["shared_bytes"] > 8 * (4 << 20)
        written_tokens = loaded_tokens = 0
        while written_tokens < 3 * shared["host_tokens"]:
            # Each salt makes the same agents' contexts new to the cache.
            turns = agents.run(server, **load.AGENTS, cache_salt=f"{written_tokens}")
            assert [turn.output for turn in turns] == stock_run.agents_outputs
            written_tokens += load.AGENTS["agents"] * load.AGENTS["context_tokens"]
            loaded_tokens += sum(turn.host_tokens for turn in turns)
        assert loaded_tokens


def test_two_ranks_under_write_back(tiny_model, stock_run):
    with start(tiny_model, f"write_back --tp-size 2 {SHARED}") as server:
        check_figures(server, [[0, 1]], STOCK_TOKENS)
        for report in probe(server, "report"):
            assert report["io"] == ["kernel", "page_first"]
            assert len(report["registrations"]) > 10
        slow_down(server, writes=[0], loads=[1])
        with checking_copies(server, writers=[0]) as seen:
            load.stress(server, stock_run)
        assert seen[0]["writes_left_running"] and seen[0]["rewritten"]
        assert "Testing retraction" in server.log
        check_a_load_waits_for_the_write_of_its_pass(server, stock_run, writers=[0])
        # Without all of the fence, and with its meeting of the ranks alone.
        for part in ("begin", "_wait_for_conflicts"):
            probe(server, "remove_from_fence", part)
            outputs, (writer, reader) = load_in_the_pass_that_writes(server, [0])
            assert reader["wrong"] and not writer["wrong"]
            assert outputs != [stock_run.outputs[index] for index in PAIR]
        probe(server, "remove_from_fence")
        check_a_drift_stops_the_server(server, stock_run)


@matrix
@pytest.mark.falls_back("eviction")
def test_four_ranks_sized_automatically_under_each_write_policy(tiny_model, stock_run):
    # So little RAM that SGLang lowers the ratio, and one rank's share is too small.
    env = {"SPARE_BYTES": str(3 * load.POOL_TOKENS * TOKEN_BYTES)}
    flags = f"write_through --tp-size 4 {BY_PAGE} {FLAG}"
    with start(tiny_model, flags, ranks=4, **env) as server:
        ratio = float(re.search(r"auto-sizing: ratio \S+ -> ([\d.]+)", server.log)[1])
        assert ratio < 1
        stock_tokens = pytest.approx(ratio * load.POOL_TOKENS + PAGE / 2, abs=PAGE)
        check_figures(server, [[0, 1, 2, 3]], stock_tokens)
        check_under_stress(server, stock_run, writers=[0])
        check_selective_writes(server, stock_run)
        set_write_policy(server, "write_back")
        check_a_load_waits_for_the_write_of_its_pass(server, stock_run, writers=[0])
        check_after_the_policy_falls_back(server, stock_run, writers=[0])


@matrix
def test_each_pipeline_stage_has_its_own_copy(tiny_model, stock_run):
    flags = f"write_back --tp-size 2 --pp-size 2 {BY_LAYER} {SHARED}"
    with start(tiny_model, flags, ranks=4) as server:
        check_figures(server, [[0, 1], [2, 3]], STOCK_TOKENS, TOKEN_BYTES // 2)
        # The second stage follows the first one's count of finished copies.
        check_under_stress(server, stock_run, writers=[0, 2])
        check_a_load_waits_for_the_write_of_its_pass(server, stock_run, writers=[2])


@matrix
def test_each_group_of_dp_attention_has_its_own_copy(tiny_model, stock_run):
    # Each cache gets half of the load.
    flags = f"write_back --tp-size 4 --attn-dp-size 2 {FLAG} --hicache-ratio 1.5"
    flags += f" --max-total-tokens {load.POOL_TOKENS // 2}"
    with start(tiny_model, flags, ranks=4, caches=2) as server:
        check_figures(server, [[0, 1], [2, 3]], STOCK_TOKENS)
        check_under_stress(server, stock_run, writers=[0, 2])


@matrix
def test_each_node_has_its_own_copy(tiny_model, stock_run):
    flags = f"write_back --tp-size 4 {SERIAL} {SHARED}"
    with start_two_nodes(tiny_model, flags, ranks=4) as server:
        check_figures(server, [[0, 1], [2, 3]], STOCK_TOKENS)
        slow_down(server, writes=[2], loads=[1])
        with checking_copies(server, writers=[0, 2]):
            overfill_and_return(server, stock_run)
        check_a_load_waits_for_the_write_of_its_pass(server, stock_run, writers=[2])


@matrix
@pytest.mark.falls_back("eviction")
def test_file_storage_and_two_ranks_under_each_write_policy(tiny_model, stock_run):
    # By default nothing under 256 tokens is read back.
    flags = f"write_back --tp-size 2 {SHARED} --hicache-storage-backend file"
    flags += ' --hicache-storage-backend-extra-config {"prefetch_threshold":16}'
    with start(tiny_model, flags) as server:
        check_figures(server, [[0, 1]], STOCK_TOKENS)
        seen = check_under_stress(server, stock_run, writers=[0])
        assert all(each["prefetched"] for each in seen)
        # With storage, stock blocks on its write-backs.
        assert not seen[0]["writes_left_running"]

        assert change_storage(server, "DELETE").ok
        refusal = change_storage(server, "PUT", hicache_storage_backend="shm")
        assert not refusal.ok and "the shm backend cannot use" in refusal.text

        check_selective_writes(server, stock_run)
        set_write_policy(server, "write_through")
        check_after_the_policy_falls_back(server, stock_run, writers=[0])
        check_a_drift_stops_the_server(server, stock_run)


@matrix
@pytest.mark.parametrize(
    "more_flags, ranks, trial_bytes, step",
    [
        ("", 2, 1 << 30, "a trial of shared memory failed"),
        ("--hicache-storage-backend file", 2, 2 << 20, "could not share a host pool"),
        # The second stage's group could share its pool, and has to give it up.
        ("--pp-size 2", 4, 2 << 20, "could not share a host pool"),
    ],
)
def test_a_rank_that_can_pin_only_stocks_pool_leaves_all_with_stocks(
    tiny_model, stock_run, more_flags, ranks, trial_bytes, step
):
    flags = f"write_back --tp-size 2 {SHARED} {more_flags}"
    stock_bytes = STOCK_TOKENS * TOKEN_BYTES * 2 // ranks
    env = {"PIN_LIMIT_BYTES": str(stock_bytes), "TRIAL_BYTES": str(trial_bytes)}
    with start(tiny_model, flags, ranks, RANK_THAT_CANNOT_SHARE="1", **env) as server:
        reason = load.why_standing_aside(server, "host_sharing")
        assert step in reason and "rank 1: cudaHostRegister failed" in reason
        pinned = [sum(report["registrations"]) for report in probe(server, "report")]
        assert pinned == [stock_bytes] * ranks
        assert [pool["slots"] for pool in pools(server)] == [STOCK_TOKENS] * ranks
        assert not ranks_that_hold_a_shared_pool(server)
        slow_down(server, writes=[0], loads=[1])
        with checking_copies(server, writers=list(range(ranks))):
            overfill_and_return(server, stock_run)


def two_rank_hybrid(folder):
    """Writes the model, and returns its flags."""
    path = build_tiny_hybrid(folder) / "config.json"
    config = json.loads(path.read_text())
    config["linear_attn_config"]["num_heads"] = 2
    path.write_text(json.dumps(config))
    flags = f"write_back --tp-size 2 {BY_PAGE} --load-format dummy --page-size 1"
    return f"{flags} --mamba-radix-cache-strategy no_buffer {SERIAL}"


@matrix
def test_a_hybrid_with_short_contexts_gets_more_state_slots_and_hits(tmp_path):
    flags = f"{two_rank_hybrid(tmp_path)} --hicache-ratio 1.5 --max-mamba-cache-size 16"
    firsts = [prompt[:30] for prompt in load.PROMPTS[1::2]]

    def two_turns(server):
        slow_down(server, writes=[0], loads=[1])
        counts(server)
        answers, _ = load.send(server, threads=2, prompts=firsts)
        prompts = [[*p, *a, 9] for p, a in zip(firsts, answers, strict=True)]
        outputs, hits = load.send(server, threads=2, prompts=prompts)
        return answers + outputs, hits, counts(server)

    with start(tmp_path, flags) as server:
        stock_outputs, stock_hits, _ = two_turns(server)
        stock_slots = pools(server, 1)[0]["slots"]
        stock_bytes = sum(p["bytes"] for p in (*pools(server), *pools(server, 1)))

    config = '--mla-eviction-config {"context_tokens":40}'
    with start(tmp_path, f"{flags} {FLAG} {config}") as server:
        outputs, hits, seen = two_turns(server)
        print(f"Tokens hit: {stock_hits} under stock, and {hits} with the flag")
        assert outputs == stock_outputs
        assert stock_hits < 10 * len(firsts) and hits > 30 * len(firsts)
        assert all(each["states_loaded"] and not each["wrong"] for each in seen), seen
        latents, states = pools(server), pools(server, 1)
        used_bytes = latents[0]["bytes"] + sum(pool["bytes"] for pool in states)
        assert 0.85 < used_bytes / stock_bytes <= 1
        figures = load.states(server)[0]["mla_eviction"]["host_sharing"]
        assert figures["stock_host_state_slots"] == stock_slots
        assert figures["host_state_slots"] == states[0]["slots"] > 4 * stock_slots
        assert latents[0]["slots"] / states[0]["slots"] == pytest.approx(20, rel=0.02)
        assert f"hold {states[0]['slots'] // 2:,} contexts" in server.log


@matrix
def test_a_hybrid_of_a_fixed_size_beside_stock_until_both_are_killed(tmp_path):
    flags = f"{two_rank_hybrid(tmp_path)} --hicache-size 1 --max-mamba-cache-size 128"

    def two_turns(server, writers):
        """A recurrent state is reused only by a prompt that extends a whole turn."""
        slow_down(server, writes=[0], loads=[1])
        with checking_copies(server, writers) as seen:
            prompts = load.PROMPTS[1:64:2]
            answers, _ = load.send(server, prompts=prompts)
            prompts = [[*p, *a, 9] for p, a in zip(prompts, answers, strict=True)]
            outputs, _ = load.send(server, prompts=prompts)
        assert seen[0]["states_written"] == seen[1]["states_written"] > 0
        return [tuple(output) for output in answers + outputs]

    with start(tmp_path, flags) as server:
        stock_outputs = two_turns(server, writers=[0, 1])
        stock_latents, stock_states = pools(server), pools(server, 1)
        stock_leftovers = kill(server)
    # With dummy weights an output follows its prompt's last token, so here it is the
    # checksums of the copies that show a wrong byte.
    assert len(set(stock_outputs)) > 1

    with start(tmp_path, f"{flags} {FLAG}") as server:
        check_figures(server, [[0, 1]], stock_latents[0]["slots"], TOKEN_BYTES // 2)
        assert two_turns(server, writers=[0]) == stock_outputs
        latents, states = pools(server), pools(server, 1)
        assert 0.95 < pss_bytes(latents) / sum(p["bytes"] for p in stock_latents) <= 1
        assert [pool["slots"] for pool in states] == [stock_states[0]["slots"]] * 2
        assert not any(FILE_NAME in pool["path"] for pool in states)

        assert len(ranks_that_hold_a_shared_pool(server)) == 2
        # The machine's other processes move this figure too, by far less.
        without_pool = psutil.virtual_memory().shared - 0.9 * latents[0]["bytes"]
        assert kill(server) <= stock_leftovers
        load.eventually(lambda: psutil.virtual_memory().shared < without_pool)
