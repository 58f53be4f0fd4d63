"""A hybrid's two host pools, on the real Scheduler and in the tools."""

import itertools
import logging

import numpy as np
import pytest
from benchlib.settings import KIMI_LINEAR
from support.inputs import model_folder
from support.models import GLM_53_FLASH, KIMI_K3
from support.plans import report_of
from support.simulations import BLOCK, inspect, request, scenario
from support.two_ranks import on_two_ranks

from sglang_mla_eviction.census.audit import audit_pages
from sglang_mla_eviction.events import HostPoolEvicted, reraise
from sglang_mla_eviction.extension.mla_pools import host_state_pool
from sglang_mla_eviction.features import host_advice
from sglang_mla_eviction.host_sharing import sizing
from sglang_mla_eviction.host_sharing.hybrids import divide_ram
from sglang_mla_eviction.tools.simulate import run as simulate
from sglang_mla_eviction.tools.simulate.clients import Load

pytestmark = pytest.mark.slow

HOST = "--enable-hierarchical-cache", "--hicache-ratio=2", "--max-mamba-cache-size=16"
ALONE = '{"admission": false, "host_sharing": "off"}'


def conversations(count, turns, blocks=1):
    """Each takes a turn, in rounds."""
    return [
        request(turn * count + each, 100 * each, blocks + turn)
        for turn in range(turns)
        for each in range(count)
    ]


def hit_share(server):
    assert audit_pages(server.scheduler.invariant_checker)["ok"]
    timeline = server.clients.timeline
    return float(np.mean(timeline.hit_tokens > 0))


@pytest.mark.parametrize(
    "model, line, context_tokens, gain",
    [
        (
            GLM_53_FLASH,
            "--node b200 --tp 4 --quantization fp8 --hicache-size 200",
            8000,
            4,
        ),
        (KIMI_K3, "--node b300 --tp 8 --hicache-size 200", 50_000, 5),
    ],
    ids=["GLM-5.3-Flash", "K3"],
)
def test_plan_counts_the_pools_that_a_scheduler_builds(
    model, line, context_tokens, gain, capsys, monkeypatch
):
    def pools(server):
        cache = server.scheduler.tree_cache
        host = cache.host_pool_group
        device = cache.token_to_kv_pool_allocator.state.pool.size
        capacity = getattr(cache, "capacity", None)
        counted = capacity and capacity.state_slots + capacity.host_state_slots
        return device, host.logical_size, host_state_pool(host).size, counted

    line += f" --context-tokens {context_tokens} --context-length 131072"
    (layout,) = report_of(capsys, "plan", line, model)["layouts"]
    cached = [layout[side]["contexts_cached"] for side in ("stock", "ours")]
    assert cached[1] >= gain * cached[0]

    pairs, sizes = [], layout["sizes"]
    monkeypatch.setattr(simulate, "run", lambda each, _: pairs.extend(each) or [])
    config = f"""--mla-eviction-config '{{"context_tokens": {context_tokens}}}'"""
    report_of(capsys, "simulate", f"{line} {config} --clients 1", model)
    brief = [each.replace(load=Load(clients=1, duration_s=1)) for each in pairs]
    stock, ours = inspect(brief, pools)
    for side, prefix in ((stock, "stock_"), (ours, "")):
        planned = sizes[f"{prefix}host_tokens"], sizes[f"{prefix}host_state_slots"]
        assert side[:3] == pytest.approx((sizes["state_slots"], *planned), rel=0.005)
    assert ours[3] == ours[2]


def test_a_given_pool_gets_the_models_own_share_of_state_slots():
    def slots(server):
        return server.scheduler.tree_cache.token_to_kv_pool_allocator.state.pool.size

    more = {"model": str(model_folder(GLM_53_FLASH)), "pool_tokens": 1 << 20}
    usual = scenario(conversations(1, 1), **more)
    quarter = usual.replace(flags=("--mamba-full-memory-ratio=0.25",))
    most = usual.replace(flags=("--mamba-full-memory-ratio=1",))
    found = inspect([usual, quarter, most], slots)
    assert found[0] == found[1] == found[2] // 4


def test_short_conversations_hit_once_the_ram_is_divided_for_them():
    stock = scenario(conversations(100, 2), *HOST, model=KIMI_LINEAR, tp_size=4)
    stock = stock.replace(pool_tokens=1 << 18)
    ours = stock.with_plugin(f'{{"context_tokens": {4 * BLOCK}}}')
    assert inspect([stock, ours], hit_share) == [0, 0.5]


@pytest.mark.parametrize("policy", ["write_through", "write_back"])
def test_superseded_states_make_room_for_more_conversations(policy):
    count = 27 if policy == "write_through" else 36
    flags = *HOST, f"--hicache-write-policy={policy}"
    stock = scenario(conversations(count, 6), *flags, model=KIMI_LINEAR)
    stock = stock.replace(pool_tokens=1 << 18)
    observing = stock.with_plugin('{"policy": "lru"}')
    found = inspect([stock, observing, stock.with_plugin(ALONE)], hit_share)
    assert found[0] == found[1] < 0.6 and found[2] > 0.75


def test_a_superseded_state_stays_while_there_is_room_or_another_branch():
    def last_hit(server):
        return server.clients.timeline.hit_tokens[-1]

    def others(start_s, count):
        turns = itertools.product(range(start_s, start_s + count), (1, 2))
        return [request(n + turn / 4, 1000 * (n + 1), turn) for n, turn in turns]

    def edited(at_s, last_block):
        """The second turn, with another last message."""
        (turn := request(at_s, 0, 3)).blocks[-1] = last_block
        return turn

    def serving(*requests):
        return scenario(list(requests), *HOST, model=KIMI_LINEAR, pool_tokens=1 << 18)

    two_turns, last = (request(100, 0, 2), request(101, 0, 3)), edited(200, 98)
    roomy = serving(*two_turns, *others(110, 5), last)
    full = serving(*others(0, 40), *two_turns, *others(110, 5), last)
    forked = serving(*others(0, 40), *two_turns, edited(102, 99), *others(110, 5), last)
    runs = [each.with_plugin(ALONE) for each in (roomy, full, forked)]
    assert inspect(runs, last_hit) == [2 * BLOCK, 0, 2 * BLOCK]


@pytest.mark.parametrize("blocks, pool_tokens", [(1, 1 << 18), (32, 1 << 15)])
def test_a_better_context_length_is_named_once(blocks, pool_tokens):
    told = []

    def advise(server):
        cache = server.scheduler.tree_cache
        pools = cache.host_pool_group
        advice = host_advice.ContextTokensAdvice(
            pools.anchor_entry.host_pool, host_state_pool(pools)
        )
        cache.events.subscribe({HostPoolEvicted: advice.on_eviction}, reraise)
        handler = logging.Handler()
        handler.emit = lambda record: told.append(record.args)
        host_advice.logger.addHandler(handler)
        host_advice.logger.setLevel(logging.WARNING)

    more = {"model": KIMI_LINEAR, "pool_tokens": pool_tokens}
    server = scenario(conversations(120, 1, blocks), *HOST, **more).with_plugin(ALONE)
    ((found,),) = inspect([server], lambda _: told, advise)
    assert found[0] == ("recurrent states" if blocks == 1 else "latents")
    # These contexts have one state each, and the key assumes two.
    assert found[-1] == pytest.approx(2 * blocks * BLOCK, rel=0.1)


def test_pipeline_stages_agree_on_sizes_that_fit_each_of_them():
    """One stage has both kinds of layer, and the others one kind each."""
    both = sizing.HybridTier(4e6, 900, 700_000, 160, 27_648, 56 << 20)
    unlimited, even = sizing.Growth(float("inf")), sizing.Growth(3.8)

    def agreed(other, context_tokens, pinnable=unlimited):
        def work(peers):
            tier = (both, other)[peers.index]
            return divide_ram(peers, tier, context_tokens, even, pinnable)

        first, second = on_two_ranks(work)
        assert first == second
        return first[0].factor, first[1]

    assert agreed(both._replace(token_bytes=0), 8000) == (3.8, 1)
    tokens, states = agreed(both._replace(state_bytes=0), 8000)
    assert states > 2 and tokens == both.token_growth(3.8, states)
    tokens, states = agreed(both, 8000, sizing.Growth(1.5))
    latents_bytes, states_bytes = 4e6 * 27_648, 900 * (56 << 20)
    more_pinned = (tokens - 1) * latents_bytes + (states - 1) * states_bytes
    assert states > 1 and more_pinned == pytest.approx(0.5 * latents_bytes)
