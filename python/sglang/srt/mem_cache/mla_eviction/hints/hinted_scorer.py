"""The learned scorer, overruled by hints on their senders' own tokens."""

from __future__ import annotations

import math
from collections.abc import Sequence

import msgspec

from ..capacity import Capacity
from ..policy.cost import PrefillCost
from ..policy.history import Run, Visit
from ..policy.learned import LearnedScorer

# Kept contexts hold at most this share of the cache, and are at most this many.
KEPT_SHARE, _MOST_KEPT = 0.25, 1024
# A kept context counts as certain to return with the next request.
_KEPT_RATE = 1.0


class _Claim(msgspec.Struct, gc=False):
    # From this depth on, no one but this conversation has used the visit's tokens.
    start_tokens: int
    wont_return: bool = False


class _Keep(msgspec.Struct, gc=False):
    tokens: int
    seconds: float
    # Set by the first clock reading after the visit has ended.
    until_s: float = math.inf


class HintedScorer(LearnedScorer):
    def __init__(self, cost: PrefillCost, capacity: Capacity):
        super().__init__(cost)
        self._capacity = capacity
        self.kept: dict[Visit, _Keep] = {}
        self.kept_tokens = 0
        self._ended: list[Visit] = []
        self._next_expiry_s = math.inf

    @property
    def _most_tokens(self) -> int:
        return int(KEPT_SHARE * self._capacity.tokens)

    def begin(self, visit: Visit, known: Sequence[Run]) -> None:
        super().begin(visit, known)
        start_tokens = 0
        if known:
            owner, run_start, start_tokens = known[-1]
            # A chat template may change the last few tokens of the turn before.
            if start_tokens + 2 * visit.grain_tokens > owner.prompt_tokens:
                start_tokens = max(owner.claim.start_tokens, run_start)
        visit.claim = _Claim(start_tokens)
        for owner, _, end_tokens in known:
            if end_tokens > owner.claim.start_tokens:
                self._drop(owner)

    def hint(self, visit: Visit, seconds: float) -> bool:
        """False if the kept contexts have no room for it."""
        if not seconds:
            visit.claim.wont_return = True
            return True
        tokens = visit.prompt_tokens - visit.claim.start_tokens
        if (
            self.kept_tokens + tokens > self._most_tokens
            or len(self.kept) >= _MOST_KEPT
        ):
            return False
        self.kept[visit] = _Keep(tokens, seconds)
        self.kept_tokens += tokens
        return True

    def end(self, visit: Visit) -> None:
        super().end(visit)
        if (keep := self.kept.get(visit)) is not None:
            self._ended.append(visit)
            keep.tokens += visit.answer_tokens
            self.kept_tokens += visit.answer_tokens
            if self.kept_tokens > self._most_tokens:
                self._drop(visit)

    def advance(self, now_s: float) -> list[Visit]:
        """Returns the visits whose hints have expired."""
        for keep in filter(None, map(self.kept.get, self._ended)):
            keep.until_s = now_s + keep.seconds
            self._next_expiry_s = min(self._next_expiry_s, keep.until_s)
        self._ended.clear()
        if now_s < self._next_expiry_s:
            return []
        expired = [visit for visit, keep in self.kept.items() if keep.until_s <= now_s]
        for visit in expired:
            self._drop(visit)
        times_s = (keep.until_s for keep in self.kept.values())
        self._next_expiry_s = min(times_s, default=math.inf)
        return expired

    def drop_all(self) -> None:
        self.kept.clear()
        self.kept_tokens = 0

    def borders(self, visit: Visit) -> Sequence[int]:
        borders = super().borders(visit)
        if visit.claim.wont_return or visit in self.kept:
            return sorted({*borders, visit.claim.start_tokens})
        return borders

    def is_abandoned(self, visit: Visit) -> bool:
        return visit.claim.wont_return

    def score(self, visit: Visit, end_tokens: int, age: int) -> float:
        if end_tokens > max(visit.claim.start_tokens, visit.taken_tokens):
            if visit.claim.wont_return:
                return 0.0
            if visit in self.kept:
                cost = self._cost.at_depth(end_tokens // 2) / self._cost.per_token
                return _KEPT_RATE * cost
        return super().score(visit, end_tokens, age)

    def _drop(self, visit: Visit) -> None:
        if (keep := self.kept.pop(visit, None)) is not None:
            self.kept_tokens -= keep.tokens
