"""The real Scheduler on the pools of each family of models, with audits as it goes."""

import itertools
import os
import random

import msgspec
import numpy as np
import pytest
from support import speculation
from support.harness import FLAG
from support.inputs import model_folder
from support.models import DEEPSEEK_V4, DEEPSEEK_V41, KIMI_LINEAR
from support.simulations import request, scenario

from sglang.srt.arg_groups import deepseek_v4_hook
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.attention.dsv4 import unified_kv_gate
from sglang.srt.mem_cache import kv_cache_configurator
from sglang.srt.runtime_context import get_schedule
from sglang_mla_eviction import events
from sglang_mla_eviction.census.audit import audit_pages
from sglang_mla_eviction.tools.simulate import scheduler as building
from sglang_mla_eviction.tools.simulate.clients import Load
from sglang_mla_eviction.tools.simulate.run import run as simulate
from sglang_mla_eviction.tools.simulate.run import start
from sglang_mla_eviction.tools.workers import run_in_workers

pytestmark = pytest.mark.slow

OURS = (FLAG, "--mla-eviction-config", '{"admission": true}')
HOST = ("--enable-hierarchical-cache", "--hicache-ratio=1.25")
WRITE_BACK = (*HOST, "--hicache-write-policy=write_back")
V4, HYBRID = str(model_folder(DEEPSEEK_V4)), str(model_folder(KIMI_LINEAR))
V41 = str(model_folder(DEEPSEEK_V41))
WINDOW = "--swa-full-tokens-ratio=0.5"


def random_agents(seed, sessions=10):
    draw = random.Random(seed)
    return [
        request(0, 1000 * s, first + turn, draw.randint(1, 60), s, 2 * draw.random())
        for s in range(sessions)
        for first in [draw.randint(8, 20)]
        for turn in range(draw.randint(1, 8))
    ]


def audited(scenarios, prepare=lambda: None, check=lambda cache: None):
    """Clients give up now and then, and the policy is switched off and on."""

    def work(scenario, _):
        prepare()
        server, passes, seen = start(scenario), itertools.count(), set()
        scheduler, cache = server.scheduler, server.scheduler.tree_cache
        kinds = events.LeafLeft, events.HostNodeLeft
        cache.events.subscribe(dict.fromkeys(kinds, lambda e: seen.add(type(e))), print)

        def watch():
            if (number := next(passes)) % 3 == 0:
                assert audit_pages(scheduler.invariant_checker)["ok"]
            cache.switch_policy(number % 200 < 180)
            if scheduler.mla_eviction.features["admission"].queue.controller.held:
                seen.add("held")

        timeline = server.run(watch)
        cache.switch_policy(True)
        server.check_features()
        check(cache)
        if cache.tree_core.is_eagle:
            seen.add("bigrams")
        if get_schedule().launches_before_result:
            seen.add("overlap")
        assert sum(timeline.hit_tokens) and not server.rank.answers
        return seen

    return run_in_workers(work, scenarios)


def overloaded(*flags, seed=0, pool_tokens=32768, **more):
    load = Load(clients=9, timeout_s=20, tries=2)
    requests = random_agents(seed)
    return scenario(requests, *flags, pool_tokens=pool_tokens, load=load, **more)


@pytest.mark.parametrize("overlap", [False, True])
def test_speculative_passes_find_the_right_tokens_in_every_slot(overlap):
    tiers = (), WRITE_BACK, HOST
    scenarios = [
        overloaded(*OURS, *flags, seed=seed) for seed, flags in enumerate(tiers)
    ]
    device, *hosts = audited(scenarios, lambda: speculation.install(overlap))
    assert device == {events.LeafLeft, "held", "bigrams", *["overlap"] * overlap}
    assert hosts == [device | {events.HostNodeLeft}] * 2


def test_v4s_pools_and_a_hybrids_stay_consistent_whichever_runs_short():
    states = "--max-mamba-cache-size={}".format
    scenarios = [
        overloaded(*OURS, WINDOW, model=V4),
        overloaded(*OURS, model=V4, pool_tokens=65536, seed=1),
        overloaded(*OURS, WINDOW, *WRITE_BACK, model=V4, seed=2),
        overloaded(*OURS, WINDOW, *HOST, model=V4, seed=3),
        overloaded(*OURS, states(200), model=HYBRID),
        overloaded(*OURS, states(40), *WRITE_BACK, model=HYBRID, seed=4),
        overloaded(
            *(*OURS, states(16), "--radix-eviction-policy=state_cost"),
            model=HYBRID,
            pool_tokens=1 << 18,
        ),
    ]
    for seen in audited(scenarios):
        assert events.LeafLeft in seen


@pytest.mark.parametrize("replay", ["decoder", "encoder"])
def test_v41s_pools_stay_consistent_under_either_bounded_replay(replay):
    def prepare():
        # It allows replay on a GPU only.
        deepseek_v4_hook.validate_deepseek_v41_features = lambda _: None
        building._FIXED_FLAGS += (f"--enable-{replay}-swa-bounded-replay",)

    def check(cache):
        pool = cache.token_to_kv_pool_allocator.get_kvcache()
        assert pool.present_ratios == (2,) and cache.cost.top_k == 1024
        assert (pool.request_window is None) == (replay == "decoder")

    scenarios = [overloaded(*OURS, *flags, model=V41) for flags in ((), WRITE_BACK)]
    for seen in audited(scenarios, prepare, check):
        assert {events.LeafLeft, "held"} <= seen


def test_v4s_unified_pool_with_a_ring_for_each_request_stays_consistent():
    def prepare():
        os.environ["SGLANG_HACK_FLASHMLA_BACKEND"] = "unified_kv_triton"
        unified_kv_gate.is_hip = lambda: True
        unified_kv_gate.is_unified_kv_triton.cache_clear()

    def check(cache):
        assert cache.token_to_kv_pool_allocator.swa_req_ring
        # The simulation's one layer keeps a bf16 latent for every 128 tokens.
        assert cache.layout.bytes_per_token == 2 * 512 // 128

    scenarios = [
        overloaded(*OURS, *flags, model=V4, fast_forward=False)
        for flags in ((), WRITE_BACK)
    ]
    for seen in audited(scenarios, prepare, check):
        assert {events.LeafLeft, "held"} <= seen


@pytest.mark.parametrize("model", [V4, V41, HYBRID], ids=["v4", "v4.1", "hybrid"])
def test_skipped_passes_change_nothing_and_a_turn_resumes_at_the_last_whole_block(
    model,
):
    requests = [request(0, 0, 8 + turn, 700, 0, 1) for turn in range(3)]
    flags = FLAG, "--hybrid-cache-checkpoints-level=3"
    scenarios = [
        scenario(requests, *flags, model=model, fast_forward=on) for on in (True, False)
    ]
    quick, slow = simulate(scenarios)
    assert quick.hit_pct == slow.hit_pct == pytest.approx(100 * 17 / 27)
    assert quick.turns_per_min == pytest.approx(slow.turns_per_min, rel=0.01)


def use_unified_memory():
    kv_cache_configurator.reject_out_of_tree_path = lambda *_, **__: None
    ATTENTION_BACKENDS["triton"] = ATTENTION_BACKENDS["torch_native"]
    building._FIXED_FLAGS += "--enable-unified-memory", "--attention-backend=triton"


def test_a_warm_turn_during_a_long_prefill_in_unified_memory_stops_nothing():
    def work(scenario, _):
        use_unified_memory()
        timeline = (server := start(scenario)).run()
        server.check_features()
        return timeline

    requests = [request(0, 0, 8), request(5, 1000, 40), request(5.05, 0, 9)]
    flags = *OURS, "--max-mamba-cache-size=40", "--chunked-prefill-size=1024"
    run = scenario(requests, *flags, model=HYBRID, page_size=1, fast_forward=False)
    (timeline,) = run_in_workers(work, [run])
    assert timeline.hit_tokens[2] and timeline.sent_s[2] < timeline.first_token_s[1]


def test_a_hybrid_that_cuts_a_prefill_at_a_branch_needs_no_chunk_size():
    def branch(number):
        blocks = np.r_[0:6, 1000 * number : 1000 * number + 6]
        return msgspec.structs.replace(request(5, 0, 12), blocks=blocks)

    requests = [request(0, 0, 8), branch(1), branch(2), request(5.01, 0, 9)]
    flags = *OURS, "--chunked-prefill-size=-1", "--hybrid-cache-checkpoints-level=3"
    (result,) = simulate([scenario(requests, *flags, model=HYBRID)])
    assert result.requests == len(requests) and result.hit_pct > 15


def test_states_and_latents_in_unified_memory_stay_consistent():
    # Larger pages are handed out by Triton kernels.
    unified = overloaded(
        *OURS,
        "--max-mamba-cache-size=40",
        "--hybrid-cache-checkpoints-level=3",
        model=HYBRID,
        page_size=1,
        fast_forward=False,
    )
    assert {events.LeafLeft, "held"} <= audited([unified], use_unified_memory)[0]
