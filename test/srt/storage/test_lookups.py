"""Admission with a storage tier, on SGLang's scheduler in simulated time."""

import numpy as np
import pytest
from support.harness import FLAG
from support.simulations import BLOCK, inspect, request, scenario

from sglang_mla_eviction import radix_cache
from sglang_mla_eviction.config import CONFIG_FLAG
from sglang_mla_eviction.plugin.wrapping import wrap_method
from sglang_mla_eviction.tools.simulate.clients import Load
from sglang_mla_eviction.tools.simulate.run import run
from sglang_mla_eviction.tools.simulate.store import StorageTier

pytestmark = pytest.mark.slow

DISK = "--enable-hierarchical-cache", "--hicache-storage-backend=fast_file"
# Each tier of memory holds a few of the contexts.
AGENTS, BLOCKS, POOL_TOKENS = 24, 32, 65536
# The same contexts twice, all at once, and long after the first round has ended.
TWO_ROUNDS = [
    request(at_s, 1000 * agent, BLOCKS + (at_s > 0), 20)
    for at_s in (0, 1000)
    for agent in range(AGENTS)
]


def with_disk(requests, *flags, tier=None, **more):
    more |= {"pool_tokens": POOL_TOKENS, "storage": tier or StorageTier()}
    return scenario(requests, *DISK, *flags, **more)


def second_round(server):
    """The share of the stored tokens that hit, and the longest wait."""
    timeline = server.clients.timeline
    waits_s = (timeline.first_token_s - timeline.sent_s)[AGENTS:]
    return timeline.hit_tokens[AGENTS:].sum() / (AGENTS * BLOCKS * BLOCK), waits_s.max()


def test_stored_contexts_that_return_at_once_hit():
    runs = with_disk(TWO_ROUNDS), with_disk(TWO_ROUNDS, FLAG)
    (stock, _), (ours, _) = inspect(runs, second_round)
    assert stock < 0.5 and ours > 0.95


def test_an_eviction_waits_for_storage_when_unwritten_pages_fill_the_host():
    def count_waits(server):
        name = "wait_for_oldest_storage_write"
        wrap_method(radix_cache, name, lambda wait, cache: waits.append(wait(cache)))

    def look(server):
        return len(waits), int(np.isfinite(server.clients.timeline.ended_s).sum())

    waits, flags = [], ("--hicache-write-policy=write_back", FLAG)
    ((waited, served),) = inspect([with_disk(TWO_ROUNDS, *flags)], look, count_waits)
    assert waited and served == len(TWO_ROUNDS)


def test_a_system_prompt_on_the_device_alone_does_not_hide_what_is_stored():
    def with_system_prompt(each):
        each.blocks[:4] = np.arange(10**6, 10**6 + 4)
        return each

    requests = [
        with_system_prompt(request(100 * turn + 3 * agent, 1000 * agent, BLOCKS, 20))
        for turn in range(2)
        for agent in range(AGENTS)
    ]
    flags = ("--hicache-write-policy=write_back",)
    runs = with_disk(requests, *flags), with_disk(requests, *flags, FLAG)
    (stock, _), (ours, _) = inspect(runs, second_round)
    assert stock < 0.8 and ours > 0.99


def test_reads_that_queue_for_a_slow_disk_do_not_time_out():
    # Each read takes under half of its timeout, and four in a row take more.
    tier = StorageTier(gb_s=4.5)
    ((hit, _),) = inspect([with_disk(TWO_ROUNDS, FLAG, tier=tier)], second_round)
    assert hit > 0.99


def test_a_store_that_hangs_delays_requests_little_more_than_under_stock():
    tier = StorageTier(latency_ms=1e7)
    runs = with_disk(TWO_ROUNDS, tier=tier), with_disk(TWO_ROUNDS, FLAG, tier=tier)
    (_, stock_s), (_, ours_s) = inspect(runs, second_round)
    assert ours_s < 2 * stock_s


def test_an_explicit_bound_also_ends_the_wait_for_a_lookup():
    def started_in_time(server):
        timeline = server.clients.timeline
        return int((timeline.first_token_s < 200).sum())

    flags = FLAG, "--hicache-storage-prefetch-policy=wait_complete", CONFIG_FLAG
    tier, requests = StorageTier(latency_ms=400_000), TWO_ROUNDS[:AGENTS]
    runs = [
        with_disk(requests, *flags, f'{{"max_hold_s": {s}}}', tier=tier)
        for s in (20, 0)
    ]
    bounded, unbounded = inspect(runs, started_in_time)
    assert bounded > AGENTS // 2 and unbounded == 0


def agents(turns):
    return [
        request(0, 1000 * session, BLOCKS + turn // 8, 20, session, 0.2)
        for session in range(AGENTS)
        for turn in range(turns)
    ]


def test_agents_that_overflow_storage_too_do_not_fall_off_the_cliff():
    more = {"tier": StorageTier(size_gb=12), "load": Load(clients=AGENTS)}
    runs = [with_disk(agents(12), *flags, **more) for flags in ((), (FLAG,))]
    stock, ours = run(runs)
    assert ours.turns_per_min > 2 * stock.turns_per_min


def test_a_context_that_is_evicted_late_in_a_long_wait_is_read_again():
    # Long answers keep the queue waiting until SGLang's polls for the new blocks have
    # used up its own count of lookups. A perfect cache would hit 78%.
    requests = [
        request(0, 1000 * agent, BLOCKS + 2 * turn, 300 + 37 * (agent % 5), agent, 0.2)
        for agent in range(AGENTS)
        for turn in range(5)
    ]
    more = {"storage": StorageTier(), "load": Load(clients=AGENTS)}
    (ours,) = run([scenario(requests, *DISK, FLAG, pool_tokens=131072, **more)])
    assert ours.hit_pct > 74


def test_a_drained_store_makes_the_first_turns_hit():
    def first_turns_hit(server):
        timeline = server.clients.timeline
        return timeline.hit_tokens[timeline.sent_s == 0].min() / (BLOCKS * BLOCK)

    load = Load(clients=4, duration_s=10)
    tiers = StorageTier(), StorageTier(is_drained=True)
    runs = [with_disk(agents(8), FLAG, tier=tier, load=load) for tier in tiers]
    cold, drained = inspect(runs, first_turns_hit)
    assert cold == 0 and drained > 0.99


def test_ranks_share_one_store_and_a_group_reads_each_page_once():
    # With an odd number of contexts, each returns to the other rank.
    requests = [request(5 * i, 1000 * (i % 3), BLOCKS, 2) for i in range(6)]
    more = {"tp_size": 8, "attn_dp_size": 2, "routing": "round_robin"}
    stock, ours = run([with_disk(requests, *f, **more) for f in ((), (FLAG,))])
    assert stock.hit_pct == ours.hit_pct > 49
    assert stock.storage_read_gb == pytest.approx(4 * ours.storage_read_gb)
