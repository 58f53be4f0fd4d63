"""Two real Schedulers read their shared pools from real files, each a share."""

from unittest.mock import Mock

import pytest
import torch
from support.simulations import MODEL
from support.two_ranks import (
    add_draft,
    draft_pool,
    on_two_ranks,
    pools_with_bytes,
    start_sharing,
    start_sparse,
)

from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageExtraInfo, PoolTransfer
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import PrefetchOperation
from sglang_mla_eviction.plugin.wrapping import wrap_method

pytestmark = pytest.mark.slow
KEYS = [f"{page:064x}" for page in range(5)]


def write_and_read(peers, cache, folder):
    """Returns the names of the files that this rank read, and its backend."""
    config = f'{{"file_storage_path": "{folder}", "max_size": "1G"}}'
    assert cache.attach_storage_backend("fast_file", config)[0]
    controller, pools = cache.cache_controller, pools_with_bytes(cache)
    backend, page, files = controller.storage_backend, cache.page_size, []
    slots = torch.arange(len(KEYS) * page)

    def fill(first):
        for pool in pools.values():
            for number in range(len(KEYS)):
                data = torch.full_like(pool.get_data_page(0), first and first + number)
                pool.set_from_flat_data_page(number * page, data)
        peers.gather(None)

    fill(1)
    names = [entry.name for entry in cache.host_pool_group.entries]
    if peers.is_writer:
        backend.batch_set_v2(
            [PoolTransfer(n, host_indices=slots, keys=KEYS) for n in names]
        )
    peers.gather(None)
    fill(0)

    wrap_method(
        backend, "_read_page_buffers", lambda read, *a: files.append(a[0]) or read(*a)
    )
    sidecars = [PoolTransfer(name) for name in names[1:]]
    batch = KEYS, slots, HiCacheStorageExtraInfo(), sidecars
    assert (
        controller._page_transfer_kv_batch(PrefetchOperation(Mock(), []), *batch) == 5
    )
    peers.gather(None)
    for pool in pools.values():
        found = [pool.get_data_page(n * page).unique().tolist() for n in range(5)]
        assert found == [[1], [2], [3], [4], [5]]
    return files, backend


def test_the_indexers_pages_are_read_in_the_same_shares(tmp_path):
    def work(peers):
        _, cache = start_sparse(peers, "page_first_direct")
        files, backend = write_and_read(peers, cache, tmp_path)
        return files, [name[:64] for name in backend._evictor._lru]

    (first, lru), (second, _) = on_two_ranks(work)
    assert first == [*KEYS[:2], *(f"{key}.indexer" for key in KEYS[:2])]
    assert second == [*KEYS[2:], *(f"{key}.indexer" for key in KEYS[2:])]
    # The rank that evicts counts the other's share as used too.
    assert lru == [key for key in KEYS for _ in range(2)]


def test_each_rank_reads_all_of_a_pool_that_is_its_own(tmp_path):
    def work(peers):
        _, cache = start_sharing(peers, MODEL, layout="page_first_direct")
        kind = memory_pool.MHATokenToKVPool
        add_draft(cache, draft_pool(kind, cache.page_size, head_num=1, head_dim=8))
        return write_and_read(peers, cache, tmp_path)[0]

    drafts = [f"{key}.draft" for key in KEYS]
    assert on_two_ranks(work) == [[*KEYS[:2], *drafts], [*KEYS[2:], *drafts]]
