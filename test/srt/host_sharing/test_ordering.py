"""The order of copies, for ranks whose copies finish at random times."""

import collections
import random

import numpy as np
import pytest

from sglang_mla_eviction.host_sharing.ordering import CopyOrder
from sglang_mla_eviction.host_sharing.peers import HostSharingError

PAGES = 12


class Copy:
    """Moves one page at a time, in its stream's order."""

    def __init__(self, stream, pages, move):
        self.stream, self.left, self.move = stream, list(pages), move
        stream.append(self)

    def query(self):
        return not self.left

    def synchronize(self):
        while self.left:
            advance(self.stream)


def advance(stream):
    if stream:
        stream[0].move(stream[0].left.pop())
        if not stream[0].left:
            stream.popleft()


def wrong_reads(seed, orders_loads=True, orders_writes=True):
    """Ranks run one list of copies, each at its own pace, and stop only where they
    meet. Returns how many loads saw anything but the last write before them."""
    draw = random.Random(seed)
    ranks, memory, wrong = draw.randint(2, 4), [None] * PAGES, []
    streams = collections.defaultdict(collections.deque)
    arrived, digests = [0] * ranks, collections.defaultdict(set)
    copies = [
        (draw.random() < 0.5, draw.sample(range(PAGES), draw.randint(1, 3)))
        for _ in range(40)
    ]

    def scheduler(rank):
        def all_have(digest):
            digests[number].add(digest)
            return True

        order, written = CopyOrder(all_have), {}
        for number, (is_write, numbers) in enumerate(copies):
            pages = {"kv": np.array(numbers)}
            is_ordered = orders_writes if is_write else orders_loads
            if is_ordered:
                order.begin(pages, is_write, 0)
            arrived[rank] += 1
            yield
            while is_ordered and min(arrived) <= number:
                yield
            written = written | dict.fromkeys(numbers if is_write else (), number)

            def move(page, is_write=is_write, written=written):
                if not is_write:
                    wrong.append(memory[page] != written.get(page))
                elif rank == 0:
                    memory[page] = written[page]

            copy = Copy(streams[rank, is_write], numbers, move)
            order.started(pages, is_write, copy)

    running = [scheduler(rank) for rank in range(ranks)]
    speeds = {(r, w): draw.random() ** 2 for r in range(ranks) for w in (False, True)}
    while running or any(streams.values()):
        if running and next(turn := draw.choice(running), "ended"):
            running.remove(turn)
        for key, speed in speeds.items():
            if draw.random() < speed / 4 or not running:
                advance(streams[key])
    assert wrong and all(len(each) == 1 for each in digests.values())
    return sum(wrong)


def test_no_load_sees_an_unfinished_or_a_later_write():
    assert not any(wrong_reads(seed) for seed in range(300))


@pytest.mark.parametrize("missing", ["orders_loads", "orders_writes"])
def test_either_half_of_the_rule_is_needed(missing):
    assert sum(bool(wrong_reads(seed, **{missing: False})) for seed in range(20)) > 10


def test_only_a_conflict_is_waited_for():
    order, stream = CopyOrder(lambda _: True), collections.deque()
    write, load = (Copy(stream, [0], lambda _: None) for _ in range(2))
    order.started({"kv": np.array([1, 2])}, True, write)
    order.started({"kv": np.array([3])}, False, load)
    order.begin({"kv": np.array([3, 4]), "swa": np.array([1])}, False, 0)
    order.begin({"kv": np.array([4])}, True, 0)
    assert not write.query()
    order.begin({"kv": np.array([2])}, False, 0)
    assert write.query() and not load.query()
    order.begin({"kv": np.array([3])}, True, 0)
    assert load.query()


@pytest.mark.parametrize(
    "pages, is_write, free_tokens",
    [
        ({"kv": [2, 1], "swa": [7]}, False, 64),
        ({"kv": [1, 2], "swa": [8]}, False, 64),
        ({"kv": [1, 2], "swa": [7]}, True, 64),
        ({"kv": [1, 2], "swa": [7]}, False, 48),
    ],
)
def test_a_rank_that_differs_in_anything_is_stopped(pages, is_write, free_tokens):
    digests = set()
    order = CopyOrder(lambda digest: digests.add(digest) or len(digests) == 1)
    order.begin({"kv": np.array([1, 2]), "swa": np.array([7])}, False, 64)
    order.begin({"swa": np.array([7]), "kv": np.array([1, 2])}, False, 64)
    with pytest.raises(HostSharingError, match="allocated different pages"):
        order.begin({k: np.array(v) for k, v in pages.items()}, is_write, free_tokens)
