"""Two real Schedulers share the host pools of each family of models.

No CPU server can run sparse attention or DeepSeek-V4, so these ranks have no model, and
meet through queues.
"""

import itertools
import multiprocessing
import random
from functools import partial
from pathlib import Path
from traceback import format_exception

import pytest
import torch
from support.harness import FLAG
from support.inputs import model_folder
from support.models import DEEPSEEK_V4, DSA, KIMI_LINEAR
from support.simulations import MODEL, request, scenario

from sglang.srt.environ import envs
from sglang.srt.mem_cache import kv_cache_builder, memory_pool
from sglang.srt.mem_cache.storage.mmap import tensor_uses_hugepage
from sglang.srt.speculative.base_spec_worker import HiCacheDraftMode, HiCacheDraftPlan
from sglang_mla_eviction.config import CONFIG_FLAG
from sglang_mla_eviction.host_sharing import planning
from sglang_mla_eviction.host_sharing.peers import HostSharingError, Peers
from sglang_mla_eviction.host_sharing.pinning import shared_buffer
from sglang_mla_eviction.host_sharing.tier import SharedHostTier
from sglang_mla_eviction.plugin.wrapping import wrap_method
from sglang_mla_eviction.tools.simulate import scheduler as building
from sglang_mla_eviction.tools.simulate.clients import Load
from sglang_mla_eviction.tools.simulate.run import start
from sglang_mla_eviction.tools.sizing.model_config import load_mla_model
from sglang_mla_eviction.tools.workers import run_in_workers

pytestmark = pytest.mark.slow
matrix = pytest.mark.matrix

GROWTH = 2
# The simulation itself is to size the tier as stock does.
FLAGS = FLAG, CONFIG_FLAG, '{"host_sharing": "off"}'
HOST = "--enable-hierarchical-cache", "--hicache-ratio=1.1"
POOL_TOKENS = 32768
LAYOUTS = [
    "page_first_direct",
    pytest.param("layer_first", marks=matrix),
    pytest.param("page_first --hicache-io-backend kernel", marks=matrix),
]


class QueuePeers(Peers):
    def __init__(self, index, queues):
        self.ranks, self.index, self._queues = [0, 1], index, queues

    def gather(self, value):
        self._queues[1 - self.index].put(value)
        other = self._queues[self.index].get(timeout=120)
        return [other, value] if self.index else [value, other]

    def all_have(self, digest):
        return len(set(self.gather(digest))) == 1


def on_two_ranks(work):
    def run_rank(index, _):
        result = work(QueuePeers(index, queues))
        # A thread writes the queue, and the worker is killed once it has returned.
        queues[1 - index].close()
        queues[1 - index].join_thread()
        return result

    # What this imports, the forks inherit.
    load_mla_model(MODEL)
    queues = [multiprocessing.get_context("fork").Queue() for _ in range(2)]
    return run_in_workers(run_rank, [0, 1], jobs=2)


def start_sharing(peers, model, *flags, layout=None, **tiny):
    """A server of the model's kind of pools, with `tiny` in its small config."""
    tier = SharedHostTier(peers, GROWTH, set(), 0)
    planning.plan_host_sharing = lambda _: planning.Plan("socket", tier)
    like, parse = building.tiny_config_like, building.prepare_server_args
    building.tiny_config_like = lambda model: like(model) | tiny
    last = ["--hicache-mem-layout", *layout.split()] if layout else []
    building.prepare_server_args = lambda words: parse([*words, *last])
    draw = random.Random(0)
    requests = [
        request(0, 1000 * s, 14 + turn, 20, s, 2 * draw.random())
        for s in range(14)
        for turn in range(3)
    ]
    more = {"model": model, "pool_tokens": POOL_TOKENS, "load": Load(clients=9)}
    server = start(scenario(requests, *FLAGS, *HOST, *flags, **more))
    return server, server.scheduler.tree_cache


def pools_with_bytes(cache):
    pools = {str(e.name): e.host_pool for e in cache.host_pool_group.entries}
    return {name: pool for name, pool in pools.items() if pool.size_per_token}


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


def host_sizes(cache):
    return {str(e.name): e.host_pool.size for e in cache.host_pool_group.entries}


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


def start_v4(peers):
    flags = "--swa-full-tokens-ratio=0.5", "--hicache-write-policy=write_back"
    tiny = {"compress_ratios": [4, 128], "num_hidden_layers": 2}
    return start_sharing(peers, str(model_folder(DEEPSEEK_V4)), *flags, **tiny)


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
        # SGLang asks for it, to choose kernels that are never run here.
        torch.cuda.get_device_capability = lambda *_: (9, 0)
        wrap_method(kv_cache_builder, "create_tree_cache", with_draft)
        tiny = DSA | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
        backend = "--attention-backend=torch_native"
        server, cache = start_sharing(peers, MODEL, backend, layout=layout, **tiny)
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


def draft_pool(kind, page_size, **shape):
    shape |= {"size": POOL_TOKENS, "page_size": page_size, "layer_num": 1}
    return kind(dtype=torch.bfloat16, device="cpu", enable_memory_saver=False, **shape)


def sparse_draft(page_size):
    shape = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "kv_cache_dim": 576}
    kind = memory_pool.DSATokenToKVPool
    return draft_pool(kind, page_size, index_head_dim=128, **shape)


def add_draft(cache, pool):
    plan = HiCacheDraftPlan(mode=HiCacheDraftMode.SIDECAR, device_pools=(pool,))
    kv_cache_builder.maybe_register_hicache_draft(tree_cache=cache, draft_plan=plan)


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


def free_huge_pages():
    path = Path("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages")
    return int(path.read_text()) if path.exists() else 0


@pytest.mark.parametrize("fits", [True, False])
def test_huge_pages_are_used_if_they_are_there(fits):
    free_pages = free_huge_pages()
    if (fits and free_pages < 2) or (not fits and free_pages > 256):
        pytest.skip(f"This machine has {free_pages} free huge pages.")
    dims = ((3 if fits else 2 * free_pages + 3) << 20,)

    def work(peers):
        with envs.SGLANG_HUGEPAGE_SIZE.override("2MB"):
            buffer = shared_buffer(peers, dims, torch.uint8, set())
            buffer[-1 - peers.index] = 7
            peers.gather(None)
            if not fits:
                required = envs.SGLANG_HUGEPAGE_MODE.override("required")
                with required, pytest.raises(HostSharingError, match="rank 0"):
                    shared_buffer(peers, dims, torch.uint8, set())
        return buffer[-3:].tolist(), tensor_uses_hugepage(buffer)

    assert on_two_ranks(work) == [([0, 7, 7], fits)] * 2
