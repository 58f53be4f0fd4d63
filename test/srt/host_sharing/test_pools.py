"""Two real Schedulers share the host pools of each family of models.

No CPU server can run sparse attention or DeepSeek-V4, so these ranks have no model, and
meet through queues.
"""

import itertools
import random
from functools import partial
from traceback import format_exception

import pytest
import torch
from support.inputs import model_folder
from support.models import KIMI_LINEAR
from support.simulations import MODEL
from support.two_ranks import (
    GROWTH,
    POOL_TOKENS,
    add_draft,
    draft_pool,
    host_sizes,
    on_two_ranks,
    pools_with_bytes,
    sparse_draft,
    start_sharing,
    start_sparse,
    start_v4,
)

from sglang.srt.mem_cache import kv_cache_builder, memory_pool
from sglang_mla_eviction.plugin.wrapping import wrap_method

pytestmark = pytest.mark.slow
matrix = pytest.mark.matrix

LAYOUTS = [
    "page_first_direct",
    pytest.param("layer_first", marks=matrix),
    pytest.param("page_first --hicache-io-backend kernel", marks=matrix),
]


def shared_and_private(peers, cache):
    """The names of the pools in which a rank sees the other's page, and of the rest."""
    pools = pools_with_bytes(cache)
    for turn in range(2):
        for pool in pools.values() if turn == peers.index else ():
            page = torch.full_like(pool.get_data_page(0), 1 + peers.index)
            pool.set_from_flat_data_page(pool.size - pool.page_size, page)
        peers.gather(None)
    seen = {
        name: pool.get_data_page(pool.size - pool.page_size).unique().tolist()
        for name, pool in pools.items()
    }
    first, second = peers.gather(seen)
    assert all(values == [2] for values in second.values())
    shared = {name for name in pools if first[name] == [2]}
    return shared, pools.keys() - shared


def serve_with_numbered_writes(server, cache):
    """Each write fills its pages with its number, which each load must find there.
    Returns the names of the pools that this rank wrote, and of those that it loaded."""
    engine, numbers = cache.cache_controller.l2_transfer_engine, itertools.count()
    expected, written, loaded = {}, set(), set()

    def pages(pool, slots):
        return slots[slots % pool.page_size == 0].tolist()

    def submit(original, transfers, **options):
        # Small enough for any dtype.
        number = next(numbers) % 127 + 1
        for each in transfers:
            for page in pages(each.host_pool, each.host_indices):
                expected[each.host_pool, page] = number
        return original(transfers, **options)

    def write(name, pool, device_pool, slots, *_):
        for page in pages(pool, slots):
            data = torch.full_like(pool.get_data_page(0), expected[pool, page])
            pool.set_from_flat_data_page(page, data)
            written.add(name)

    def load(name, pool, device_pool, slots, *_, **__):
        for page in pages(pool, slots):
            assert pool.get_data_page(page)[-1] == expected[pool, page], name
            loaded.add(name)

    wrap_method(engine, "submit_device_to_host", submit)
    for name, pool in pools_with_bytes(cache).items():
        pool.backup_from_device_all_layer_physical = partial(write, name, pool)
        pool.load_to_device_per_layer_physical = partial(load, name, pool)
    server.run()
    return written, loaded


def test_v4_shares_every_pool_and_both_ranks_allocate_alike():
    def work(peers):
        _, cache = started = start_v4(peers)
        shared, private = shared_and_private(peers, cache)
        assert not private and len(shared) >= 6
        assert any("state" in name for name in shared)
        sizes, page = host_sizes(cache), cache.page_size
        assert sizes["kv"] == GROWTH * int(1.1 * POOL_TOKENS / page) * page
        assert sizes["swa"] > 1.1 * POOL_TOKENS * 0.5 * (GROWTH - 0.1)
        written, loaded = serve_with_numbered_writes(*started)
        assert loaded == shared and written == (shared if peers.is_writer else set())
        assert cache.host_pool_group.available_size() < sizes["kv"] / 10

    on_two_ranks(work)


@matrix
def test_a_drift_in_v4s_window_pool_alone_stops_both_ranks():
    def work(peers):
        server, cache = start_v4(peers)
        pool = pools_with_bytes(cache)["swa"]
        pool.free_slots = pool.free_slots.roll(peers.index * pool.page_size)
        with pytest.raises(RuntimeError) as raised:
            serve_with_numbered_writes(server, cache)
        # The tree adds an error of its own, as its eviction is cut short.
        assert "allocated different pages" in "".join(format_exception(raised.value))

    on_two_ranks(work)


def test_a_hybrid_shares_its_latents_and_keeps_stocks_states():
    def work(peers):
        model, flags = str(model_folder(KIMI_LINEAR)), "--max-mamba-cache-size=40"
        server, cache = start_sharing(peers, model, flags)
        assert shared_and_private(peers, cache) == ({"kv"}, {"mamba"})
        sizes = host_sizes(cache)
        assert sizes["mamba"] == int(1.1 * 40) + 1
        assert sizes["kv"] == GROWTH * cache.host_sharing.tier.stock_tokens
        return serve_with_numbered_writes(server, cache)

    both = {"kv", "mamba"}
    assert on_two_ranks(work) == [(both, both), ({"mamba"}, both)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sparse_attention_shares_its_indexer_and_a_packed_draft(layout):
    def with_draft(original, ctx):
        ctx.params.mtp_draft_device_pools = (sparse_draft(ctx.params.page_size),)
        return original(ctx)

    def work(peers):
        wrap_method(kv_cache_builder, "create_tree_cache", with_draft)
        server, cache = start_sparse(peers, layout)
        assert cache.host_pool_group.layout == layout.split()[0]
        assert [pool.layer_num for pool in pools_with_bytes(cache).values()] == [2, 2]
        stock_tokens = cache.host_sharing.tier.stock_tokens
        assert set(host_sizes(cache).values()) == {GROWTH * stock_tokens}
        assert shared_and_private(peers, cache) == (both, set())
        return serve_with_numbered_writes(server, cache)

    both = {"kv", "indexer"}
    assert on_two_ranks(work) == [(both, both), (set(), both)]


@matrix
def test_an_mla_draft_with_pools_of_its_own_is_shared():
    def work(peers):
        server, cache = start_sharing(peers, MODEL)
        add_draft(cache, sparse_draft(cache.page_size))
        assert len(set(host_sizes(cache).values())) == 1
        assert shared_and_private(peers, cache) == (every, set())
        return serve_with_numbered_writes(server, cache)

    every = {"kv", "draft", "draft_indexer"}
    assert on_two_ranks(work) == [(every, every), (set(), every)]


@matrix
def test_a_draft_with_heads_stays_private_and_has_a_slot_for_each_token():
    def work(peers):
        server, cache = start_sharing(peers, MODEL)
        kind = memory_pool.MHATokenToKVPool
        add_draft(cache, draft_pool(kind, cache.page_size, head_num=1, head_dim=8))
        assert len(set(host_sizes(cache).values())) == 1
        assert shared_and_private(peers, cache) == ({"kv"}, {"draft"})
        return serve_with_numbered_writes(server, cache)

    both = {"kv", "draft"}
    assert on_two_ranks(work) == [(both, both), ({"draft"}, both)]


def test_pages_that_ranks_free_in_another_order_are_reused_alike():
    def work(peers):
        _, cache = start_sharing(peers, MODEL)
        pools = cache.host_pool_group
        nodes = list(pools.alloc(pools.size).split(cache.page_size))[:20]
        random.Random(peers.index).shuffle(nodes)
        for slots in nodes:
            pools.free(slots)
        return pools.alloc(10 * cache.page_size).tolist()

    first, second = on_two_ranks(work)
    assert first == second
