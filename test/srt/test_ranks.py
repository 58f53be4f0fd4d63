"""What ranks read alone and must agree on, on two real ranks with real pools."""

import multiprocessing
import os

import pytest
import torch.distributed as dist
from support.harness import FLAG, new_driver

from sglang_mla_eviction.config import CONFIG_FLAG
from sglang_mla_eviction.radix_cache import MLARadixCache

pytestmark = pytest.mark.slow
GROUPS = "pp_cache_group", "attn_tp_cache_group", "attn_cp_cache_group"


def on_two_ranks(work, folder):
    """What `work(rank, group)` returns on each."""

    def run(rank):
        store = dist.FileStore(str(folder / "store"), 2)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", None, store=store, rank=rank, world_size=2)
        results.put((rank, work(rank, dist.group.WORLD)))

    context = multiprocessing.get_context("fork")
    results = context.Queue()
    ranks = [context.Process(target=run, args=(r,), daemon=True) for r in range(2)]
    for process in ranks:
        process.start()
    found = dict(results.get(timeout=120) for _ in ranks)
    return [found[0], found[1]]


def test_sizes_are_the_least_and_the_config_is_the_first_ranks(tmp_path):
    def work(rank, group):
        flags = FLAG, CONFIG_FLAG, f'{{"history_pools": {4 + rank}}}'
        for name in GROUPS:
            cache = new_driver(2048 - 1024 * rank, flags=flags, **{name: group}).cache
            yield cache.capacity.tokens, cache.config.history_pools

    found = on_two_ranks(lambda *args: list(work(*args)), tmp_path)
    assert found == [[(1024, 4)] * len(GROUPS)] * 2


def test_all_ranks_keep_the_stock_cache_if_one_has_to(tmp_path):
    def work(rank, group):
        cache = new_driver(64, pp_cache_group=group, disable=bool(rank)).cache
        return isinstance(cache, MLARadixCache)

    assert on_two_ranks(work, tmp_path) == [False, False]
