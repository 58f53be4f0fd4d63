"""Remembers which request last used each prefix, for longer than the cache keeps it.

The history distinguishes a returning conversation from a new one, even if the
conversation's tokens were evicted before it came back.
"""

from __future__ import annotations

from array import array
from collections import OrderedDict
from collections.abc import Iterator
from itertools import count, takewhile
from operator import itemgetter
from typing import NamedTuple, cast

import msgspec
import xxhash

from .hashing import chain_hashes

# The history's resolution. Its memory use depends on this number, and not on the pool
# size or the page size.
_BLOCKS_PER_POOL = 2048
# The end of a prompt or an answer gets a *mark*: a hash at sub-block resolution, so
# that a prompt shorter than a block can still be recognised. Finding marks costs each
# request one hash for each sub-block of a single block.
_SUB_BLOCKS_PER_BLOCK = 32
# A request's record takes about 1.5 kB. This bounds the memory when requests are tiny.
_RECORDS_PER_POOL = 896
# A waiting prompt is hashed once, and then looked up by its length and its last tokens.
# A collision would only make the LRU estimate less accurate.
_WAITING_KEY_TOKENS = 128
_WAITING_PROMPTS = 1024


class AccessRecord(msgspec.Struct, eq=False, gc=False):
    """One request's use of a chain of tokens."""

    number: int
    last_used: int
    prompt_tokens: int
    # Reuse of this request's tokens is measured in multiples of this length.
    sub_block_tokens: int
    # Where hashing resumes once the answer is known.
    last_hash: int
    unhashed: array | None
    answer_tokens: int = 0
    # How many of these tokens later requests have reused, and the hash of that prefix.
    reused_tokens: int = 0
    reused_hash: int = 0
    # The tree leaf that was most recently scored from this record.
    leaf: int | None = None
    # Whatever the scorer keeps about this request. No other code reads it.
    scorer_state: object = None
    # Used with hints: the depth from which only this conversation has used the tokens,
    # and whether the client has said that the conversation will not return.
    private_start_tokens: int = 0
    wont_return: bool = False

    @property
    def running(self) -> bool:
        return self.unhashed is not None


class KnownSpan(NamedTuple):
    """A part of a prompt, which `owner` was the last to use."""

    owner: AccessRecord
    start_tokens: int
    end_tokens: int


class PrefixHistory:
    """Maps chained block hashes to their last users, and forgets the oldest first."""

    def __init__(self, pool_tokens: int, page_size: int, history_pools: int):
        # The clock counts admitted requests, which all ranks see alike.
        self.now = 0
        block_pages = max(1, pool_tokens // (page_size * _BLOCKS_PER_POOL))
        sub_block_pages = -(-block_pages // _SUB_BLOCKS_PER_BLOCK)
        self._sub_block_tokens = sub_block_pages * page_size
        self.block_tokens = block_pages // sub_block_pages * self._sub_block_tokens
        # Doubled, to leave as many entries for end marks as for blocks.
        self._capacity_entries = 2 * history_pools * pool_tokens // self.block_tokens
        self._capacity_records = history_pools * _RECORDS_PER_POOL
        self._last_record: OrderedDict[int, AccessRecord] = OrderedDict()
        self._waiting: dict[int, list[AccessRecord]] = {}

    def begin(
        self, prompt: array, namespace: int, hit_tokens: int = 0
    ) -> tuple[AccessRecord, list[KnownSpan]]:
        """Records an admission, and returns the known part of its prompt."""
        self.now += 1
        if self._waiting:
            self._waiting.pop(_waiting_key(prompt, namespace), None)
        hashes = _block_hashes(prompt, self.block_tokens, namespace)
        known, prefix_hashes = self._find(prompt, namespace, hashes)
        if known:
            # Within a block, only the real cache knows where the match ends.
            owner, start, end = known[-1]
            exact = min(hit_tokens, owner.prompt_tokens + owner.answer_tokens)
            known[-1] = KnownSpan(
                owner, start, max(end, exact - exact % self._sub_block_tokens)
            )
        for (owner, _, end), prefix_hash in zip(known, prefix_hashes, strict=True):
            if end > owner.reused_tokens:
                owner.reused_tokens, owner.reused_hash = end, prefix_hash

        last_hash = hashes[-1] if hashes else namespace
        tail = prompt[len(hashes) * self.block_tokens :]
        record = AccessRecord(
            self.now, self.now, len(prompt), self._sub_block_tokens, last_hash, tail
        )
        # The new request becomes the last user of the marks and blocks that it matched.
        self._remember(record, hashes + prefix_hashes + self._end_mark(tail, last_hash))
        return record, known

    def end(self, record: AccessRecord, answer: array) -> None:
        """Records a release with its answer. The idle time starts here."""
        assert record.unhashed is not None
        tail = record.unhashed + answer
        hashes = _block_hashes(tail, self.block_tokens, record.last_hash)
        seed = hashes[-1] if hashes else record.last_hash
        hashes += self._end_mark(tail[len(hashes) * self.block_tokens :], seed)
        self._remember(record, [h for h in hashes if h not in self._last_record])
        record.last_used, record.unhashed = self.now, None
        record.answer_tokens = len(answer)

    def owners(self, prompt: array, namespace: int) -> list[AccessRecord]:
        """Returns the last users of a waiting prompt's parts, from the root down."""
        key = _waiting_key(prompt, namespace)
        if (owners := self._waiting.get(key)) is None:
            # An aborted request never removes its entry, so the size needs a limit.
            if len(self._waiting) >= _WAITING_PROMPTS:
                self._waiting.clear()
            known = self.known(prompt, namespace)
            owners = self._waiting[key] = [run.owner for run in known]
        return owners

    def known(self, prompt: array, namespace: int) -> list[KnownSpan]:
        """Returns the spans of the prompt that earlier requests used. Records
        nothing."""
        hashes = _block_hashes(prompt, self.block_tokens, namespace)
        return self._find(prompt, namespace, hashes)[0]

    def successor(self, record: AccessRecord) -> AccessRecord | None:
        """Returns the last user of the prefix that others reused from `record`."""
        return self._last_record.get(record.reused_hash)

    def drop_excess(self) -> list[AccessRecord]:
        """Forgets the oldest blocks, and returns the requests that lost any."""
        entries, lost = self._last_record, {}
        for _ in range(len(entries) - self._capacity_entries):
            lost[entries.popitem(last=False)[1]] = True
        if (too_old := self.now - self._capacity_records) > 0:
            while entries and next(iter(entries.values())).number <= too_old:
                lost[entries.popitem(last=False)[1]] = True
        return list(lost)

    def _find(
        self, prompt: array, namespace: int, hashes: list[int]
    ) -> tuple[list[KnownSpan], list[int]]:
        """Returns the known spans, and the prefix hash at the end of each span."""
        size, lookup = self.block_tokens, self._last_record.get
        owners = cast(Iterator[AccessRecord], takewhile(bool, map(lookup, hashes)))
        last_blocks = dict(zip(owners, count(1)))
        ends = {owner: (n * size, hashes[n - 1]) for owner, n in last_blocks.items()}
        # The first unknown block may hold the marks of requests that ended in it.
        blocks = max(last_blocks.values(), default=0)
        rest = prompt[blocks * size : (blocks + 1) * size - 1]
        seed = hashes[blocks - 1] if blocks else namespace
        for sub_blocks, mark in enumerate(
            _block_hashes(rest, self._sub_block_tokens, seed), 1
        ):
            if marker := lookup(mark):
                ends[marker] = blocks * size + sub_blocks * self._sub_block_tokens, mark
        runs, prefix_hashes, start = [], [], 0
        for owner, (end, prefix_hash) in sorted(ends.items(), key=itemgetter(1)):
            runs.append(KnownSpan(owner, start, end))
            prefix_hashes.append(prefix_hash)
            start = end
        return runs, prefix_hashes

    def _end_mark(self, tail: array, seed: int) -> list[int]:
        """Hashes the tokens past the last whole block, if they fill a sub-block."""
        return _block_hashes(tail, self._sub_block_tokens, seed)[-1:]

    def _remember(self, record: AccessRecord, hashes: list[int]) -> None:
        last_record = self._last_record
        # Backwards, so that a chain is forgotten from its tail.
        for block_hash in reversed(hashes):
            last_record[block_hash] = record
            last_record.move_to_end(block_hash)


def _block_hashes(tokens: array, block_tokens: int, seed: int) -> list[int]:
    ends = range(block_tokens, len(tokens) + 1, block_tokens)
    return chain_hashes(tokens, ends, seed)


def _waiting_key(prompt: array, namespace: int) -> int:
    return xxhash.xxh3_64_intdigest(prompt[-_WAITING_KEY_TOKENS:], namespace) ^ len(
        prompt
    )
