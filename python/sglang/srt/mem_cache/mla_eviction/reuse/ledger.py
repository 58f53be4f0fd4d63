"""Counts each token of a cache once, for the request that was the last to use it."""

from __future__ import annotations

from collections import OrderedDict

import msgspec

from .history import AccessRecord


class Share(msgspec.Struct, gc=False):
    """The `tokens` that are counted for one request, which end at depth `end_tokens`.
    Its earlier tokens are counted for other requests."""

    tokens: int
    end_tokens: int
    last_used: int


class Ledger:
    def __init__(self) -> None:
        self.running: dict[AccessRecord, Share] = {}
        # The oldest first.
        self.idle: OrderedDict[AccessRecord, Share] = OrderedDict()
        self.tokens = 0

    def share_of(self, record: AccessRecord) -> Share | None:
        return self.idle.get(record) or self.running.get(record)

    def begin(self, record: AccessRecord, tokens: int, end_tokens: int) -> None:
        self.running[record] = Share(tokens, end_tokens, record.number)
        self.tokens += tokens

    def end(self, record: AccessRecord, end_tokens: int) -> Share | None:
        """Adds the answer, which ends at `end_tokens`, and marks the request idle.
        Returns the request's share, or None if no tokens are counted for it."""
        if (share := self.running.pop(record, None)) is None:
            return None
        answer = max(end_tokens - share.end_tokens, 0)
        self.tokens += answer
        if tokens := share.tokens + answer:
            self.idle[record] = Share(tokens, end_tokens, record.last_used)
        return self.idle.get(record)

    def take(self, record: AccessRecord, share: Share, tokens: int) -> int:
        """Removes at most `tokens` from the share's head, and returns how many."""
        tokens = min(max(tokens, 0), share.tokens)
        share.tokens -= tokens
        self.tokens -= tokens
        if not share.tokens:
            self.idle.pop(record, None)
        return tokens
