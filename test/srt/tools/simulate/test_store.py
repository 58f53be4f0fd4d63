"""The times and the contents of the simulated storage tier."""

import math

import pytest

from sglang_mla_eviction.tools.simulate.store import Job, Kind, StorageTier, Store

# A page takes 1 ms to move, and so does each batch's latency.
PAGE_BYTES, PAGES = 10**6, list(range(256))


def new_store(readers=1, size_gb=1):
    store = Store(StorageTier(size_gb=size_gb, gb_s=1), PAGE_BYTES, readers)
    store.submit(0, Job(Kind.PRELOAD, -1, list(PAGES), 0))
    return store


def finish(store, rank=0):
    """Follows `next_s` as the node does. Returns when the job ended, and its pages."""
    while (now_s := store.next_s) < math.inf:
        for progress in store.take_progress(rank, now_s):
            if progress.is_done:
                return pytest.approx(now_s, abs=0.0011), progress.pages
    raise AssertionError("The job never ended.")


def test_a_read_costs_its_bytes_for_each_reader_and_a_latency_for_each_batch():
    for readers in (1, 8):
        (store := new_store(readers)).submit(0, Job(Kind.READ, 0, list(PAGES), 5))
        assert finish(store) == (5 + 0.256 * readers + 0.002, 256)
        assert store.read_bytes == readers * 256 * PAGE_BYTES


def test_ranks_share_the_bandwidth_between_their_reads_and_writes():
    (store := new_store()).submit(1, Job(Kind.WRITE, 0, list(range(300, 556)), 0))
    store.submit(0, Job(Kind.READ, 0, list(PAGES), 0))
    assert finish(store) == (0.513, 256)


def test_a_lookup_ends_at_the_first_page_that_is_missing():
    (store := new_store()).submit(0, Job(Kind.LOOKUP, 0, [0, 1, 999, 3], 0))
    assert finish(store) == (0.001, 2)


def test_the_least_recently_used_pages_make_room():
    store = new_store(size_gb=0.256)
    for kind, keys in ((Kind.READ, [0, 1]), (Kind.WRITE, [300, 301])):
        store.submit(0, Job(kind, 0, keys, 0))
        finish(store)
    store.submit(0, Job(Kind.LOOKUP, 0, [0, 1, 300, 301, 4, 3], 1))
    assert finish(store)[1] == 5


def test_a_rank_that_needs_a_write_waits_for_it_and_no_later_one():
    store = new_store()
    for number in (1, 2):
        keys = list(range(1000 * number, 1000 * number + 100))
        assert store.submit(0, Job(Kind.WRITE, number, keys, 0)) == 0
    assert store.submit(0, Job(Kind.AWAIT_WRITE, 1, [], 0)) == pytest.approx(0.101)


def test_a_cancelled_read_ends_with_its_batch():
    (store := new_store()).submit(0, Job(Kind.READ, 7, list(PAGES), 0))
    store.submit(0, Job(Kind.CANCEL_READ, 7, [], 0.05))
    assert finish(store)[1] == 128 and store.read_bytes == 128 * PAGE_BYTES
