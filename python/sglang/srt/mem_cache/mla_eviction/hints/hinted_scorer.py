"""The learned scorer, which a hint overrides for the hinting client's own tokens."""

from __future__ import annotations

import math
from collections.abc import Sequence

import msgspec

from ..eviction.learned import LearnedScorer
from ..model.capacity import Capacity
from ..model.cost import PrefillCost
from ..reuse.history import AccessRecord, KnownSpan
from ..reuse.next_turn import is_next_turn

# Limits on the contexts that hints keep: their share of the cache, and their number.
KEPT_SHARE, _MOST_KEPT = 0.25, 1024
# A kept context counts as certain to return with the next request.
_KEPT_RATE = 1.0


class _Keep(msgspec.Struct, gc=False):
    tokens: int
    seconds: float
    # Set by the first clock reading after the request has ended.
    until_s: float = math.inf


class HintedScorer(LearnedScorer):
    def __init__(self, cost: PrefillCost, capacity: Capacity):
        super().__init__(cost)
        self._capacity = capacity
        self.kept: dict[AccessRecord, _Keep] = {}
        self.kept_tokens = 0
        self._ended: list[AccessRecord] = []
        self._next_expiry_s = math.inf

    @property
    def _most_tokens(self) -> int:
        return int(KEPT_SHARE * self._capacity.tokens)

    def begin(self, record: AccessRecord, known: Sequence[KnownSpan]) -> None:
        super().begin(record, known)
        start_tokens = 0
        if known:
            owner, run_start, start_tokens = known[-1]
            # Use a tight tolerance, or a hint could apply to another client's tokens.
            tolerance_tokens = 2 * record.sub_block_tokens - 1
            if is_next_turn(start_tokens, owner.prompt_tokens, tolerance_tokens):
                start_tokens = max(owner.private_start_tokens, run_start)
        record.private_start_tokens = start_tokens
        for owner, _, end_tokens in known:
            if end_tokens > owner.private_start_tokens:
                self._drop(owner)

    def hint(self, record: AccessRecord, seconds: float) -> bool:
        """Applies a hint. Returns False if that would exceed the limits on kept
        contexts."""
        if not seconds:
            record.wont_return = True
            return True
        tokens = record.prompt_tokens - record.private_start_tokens
        if (
            self.kept_tokens + tokens > self._most_tokens
            or len(self.kept) >= _MOST_KEPT
        ):
            return False
        self.kept[record] = _Keep(tokens, seconds)
        self.kept_tokens += tokens
        return True

    def end(self, record: AccessRecord) -> None:
        super().end(record)
        if (keep := self.kept.get(record)) is not None:
            self._ended.append(record)
            keep.tokens += record.answer_tokens
            self.kept_tokens += record.answer_tokens
            if self.kept_tokens > self._most_tokens:
                self._drop(record)

    def advance(self, now_s: float) -> list[AccessRecord]:
        """Returns the requests whose hints have expired."""
        for keep in filter(None, map(self.kept.get, self._ended)):
            keep.until_s = now_s + keep.seconds
            self._next_expiry_s = min(self._next_expiry_s, keep.until_s)
        self._ended.clear()
        if now_s < self._next_expiry_s:
            return []
        expired = [
            record for record, keep in self.kept.items() if keep.until_s <= now_s
        ]
        for record in expired:
            self._drop(record)
        times_s = (keep.until_s for keep in self.kept.values())
        self._next_expiry_s = min(times_s, default=math.inf)
        return expired

    def drop_all(self) -> None:
        self.kept.clear()
        self.kept_tokens = 0

    def split_depths(self, record: AccessRecord) -> Sequence[int]:
        split_depths = super().split_depths(record)
        if record.wont_return or record in self.kept:
            return sorted({*split_depths, record.private_start_tokens})
        return split_depths

    def score(self, record: AccessRecord, end_tokens: int, age: int) -> float:
        if end_tokens > max(record.private_start_tokens, record.reused_tokens):
            if record.wont_return:
                return 0.0
            if record in self.kept:
                cost = self._cost.at_depth(end_tokens // 2) / self._cost.per_token
                return _KEPT_RATE * cost
        return super().score(record, end_tokens, age)

    def _drop(self, record: AccessRecord) -> None:
        if (keep := self.kept.pop(record, None)) is not None:
            self.kept_tokens -= keep.tokens
