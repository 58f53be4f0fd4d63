"""What LRU would have hit in the same pool, at a few operations a request.

The history knows who last used each prefix. LRU holds the latest of those visits, each
for the tokens that no later one has taken over, so a queue of visits stands in for it.
It drops tokens from the tail and not whole nodes, which mostly errs in LRU's favour.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence

import msgspec

from .history import Run, Visit


class _Share(msgspec.Struct, gc=False):
    """The `tokens` that one visit was the last to use, which end at `end_tokens`."""

    tokens: int
    end_tokens: int
    last_used: int


class LRUEstimate:
    def __init__(self, page_size: int, block_tokens: int):
        self._page_size, self._block_tokens = page_size, block_tokens
        self._running: dict[Visit, _Share] = {}
        self._idle: OrderedDict[Visit, _Share] = OrderedDict()
        self._tokens = 0

    def admit(self, visit: Visit, known: Sequence[Run], found_tokens: int) -> int:
        """Returns LRU's hit. `found_tokens` is the real cache's."""
        hit = taken = 0
        for owner, start, end in known:
            share = self._idle.get(owner) or self._running.get(owner)
            if share is None or share.end_tokens <= start:
                break
            hit = min(end, share.end_tokens)
            tokens = min(share.tokens, hit - start)
            share.tokens, taken = share.tokens - tokens, taken + tokens
            if not share.tokens:
                self._idle.pop(owner, None)
            if hit < end:
                break
        # What is too fine for the history to tell counts for LRU as well.
        holds_all = not known or hit == known[-1].end_tokens
        if holds_all or found_tokens < hit + self._block_tokens:
            hit = max(hit, found_tokens)
        end = max(hit, self._whole_pages(visit.prompt_tokens))
        self._tokens += end - hit
        self._running[visit] = _Share(taken + end - hit, end, visit.number)
        if not visit.running:
            self.release(visit)
        return hit

    def release(self, visit: Visit) -> None:
        if (share := self._running.pop(visit, None)) is None:
            return
        end = self._whole_pages(visit.prompt_tokens + visit.answer_tokens)
        answer = max(end - share.end_tokens, 0)
        self._tokens += answer
        if tokens := share.tokens + answer:
            self._idle[visit] = _Share(tokens, end, visit.last_used)

    def touch(self, visit: Visit, now: int) -> None:
        if (share := self._idle.get(visit)) is not None:
            share.last_used = now
            self._idle.move_to_end(visit)

    def shrink(self, room_tokens: int) -> None:
        while self._tokens > room_tokens and self._idle:
            share = next(iter(self._idle.values()))
            cut = min(share.tokens, self._tokens - room_tokens)
            share.tokens, share.end_tokens = share.tokens - cut, share.end_tokens - cut
            self._tokens -= cut
            if not share.tokens:
                self._idle.popitem(last=False)

    def oldest_use(self, now: int) -> int:
        return next(iter(self._idle.values())).last_used if self._idle else now

    def clear(self) -> None:
        self._running.clear()
        self._idle.clear()
        self._tokens = 0

    def _whole_pages(self, tokens: int) -> int:
        return tokens - tokens % self._page_size
