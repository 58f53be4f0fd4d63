"""Estimates what LRU would have hit in the same pool, in a few operations a request.

The history knows which request last used each prefix. LRU keeps the most recent of
those requests, each with the tokens that no later request has reused, so a queue of
requests is enough to model LRU. The model evicts single tokens from a request's tail
rather than whole nodes, so it errs in LRU's favour.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence

from .history import AccessRecord, KnownSpan, PrefixHistory
from .ledger import Ledger


class LRUEstimate:
    def __init__(self, page_size: int, block_tokens: int):
        self._page_size, self._block_tokens = page_size, block_tokens
        self.clear()

    def clear(self) -> None:
        self._ledger = Ledger()

    def admit(
        self, record: AccessRecord, known: Sequence[KnownSpan], found_tokens: int
    ) -> int:
        """Adds a request, and returns the tokens that LRU would have hit.
        `found_tokens` is the hit in the real cache."""
        hit = taken = 0
        for owner, start, end in known:
            share = self._ledger.share_of(owner)
            if share is None or share.end_tokens <= start:
                break
            hit = min(end, share.end_tokens)
            taken += self._ledger.take(owner, share, hit - start)
            if hit < end:
                break
        # Where the real hit differs by less than the history can resolve, assume that
        # LRU would have had the same hit.
        has_all = not known or hit == known[-1].end_tokens
        if has_all or found_tokens < hit + self._block_tokens:
            hit = max(hit, found_tokens)
        end = max(hit, self._whole_pages(record.prompt_tokens))
        self._ledger.begin(record, taken + end - hit, end)
        if not record.running:
            self.release(record)
        return hit

    def release(self, record: AccessRecord) -> None:
        tokens = record.prompt_tokens + record.answer_tokens
        self._ledger.end(record, self._whole_pages(tokens))

    def holds_within(self, record: AccessRecord, depth_tokens: int) -> bool:
        """Whether LRU still has any of this idle request's tokens before
        `depth_tokens`."""
        share = self._ledger.idle.get(record)
        return share is not None and share.end_tokens - share.tokens < depth_tokens

    def touch(self, record: AccessRecord, now: int) -> None:
        if (share := self._ledger.idle.get(record)) is not None:
            share.last_used = now
            self._ledger.idle.move_to_end(record)

    def refresh(self, history: PrefixHistory, tokens: array, namespace: int) -> None:
        """Moves a waiting prompt's cached parts to the back of the queue, as the
        scheduler does in the real tree."""
        for record in reversed(history.owners(tokens, namespace)):
            self.touch(record, history.now)

    def shrink(self, room_tokens: int) -> None:
        """Evicts the oldest idle tokens until the total is at most `room_tokens`."""
        ledger = self._ledger
        while ledger.tokens > room_tokens and ledger.idle:
            record, share = next(iter(ledger.idle.items()))
            share.end_tokens -= ledger.take(record, share, ledger.tokens - room_tokens)

    def oldest_use(self, now: int) -> int:
        idle = self._ledger.idle
        return next(iter(idle.values())).last_used if idle else now

    def _whole_pages(self, tokens: int) -> int:
        return tokens - tokens % self._page_size
