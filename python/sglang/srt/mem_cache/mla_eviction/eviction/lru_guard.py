"""Keeps a scorer that is wrong from falling far below LRU.

The scorer has a credit: the prefill that it has saved beyond LRU, less what it has
lost. The lower that is, the more of LRU's own content is protected from it, newest
first. With none left, victims go in LRU's order. So it loses little more than it won.

A mistake shows only when its victim comes back. So the scorer may put more than its
credit at risk only while prefixes keep returning from the older half of LRU's content,
or from beyond it. Otherwise it could drop much of that before its first loss showed.

Amounts are in pools: what it costs to prefill the whole pool, with the recent traffic.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..model.capacity import Capacity
from ..model.cost import PrefillCost
from ..reuse.decay import kept_share
from ..reuse.history import AccessRecord, KnownSpan
from ..reuse.lru_estimate import LRUEstimate

# With this much credit, and this much of late returns, nothing is protected. It is
# about what a wrong scorer then loses before its mistakes show.
_FULL_CREDIT = 0.1
# Once late returns come, a new scorer has half of LRU's horizon to prove itself in.
_FIRST_CREDIT = _FULL_CREDIT / 2
# Far above one long prompt's luck, yet old gains don't hide a loss for long.
_MOST_CREDIT = 1.0
# Debt beyond this is written off, since it would only delay the recovery.
_LEAST_CREDIT = -_FIRST_CREDIT
# A scorer that may do nothing could never show that it is right again. So it is lent
# this share of what LRU redoes, which is also all that a wrong one keeps losing. With
# half of it, a good scorer stayed restricted for much of a chat trace.
_LOAN_SHARE = 0.02
# A pool's cost is averaged over about this many pools of prompts.
_PRICE_POOLS = 2


class LRUGuard:
    def __init__(self, cost: PrefillCost, capacity: Capacity, lru: LRUEstimate):
        self._cost, self._capacity, self.lru = cost, capacity, lru
        self._recent_flops = self._recent_tokens = 0.0
        # The prefill that late returns repeated. It fades as LRU's content is replaced.
        self._late_returns = 0.0
        self._flushed_at = 0
        self.reset_credit()

    def flush(self, now: int) -> None:
        self.lru.clear()
        self._flushed_at = now

    def reset_credit(self) -> None:
        self._credit = _FIRST_CREDIT

    @property
    def lru_fraction(self) -> float:
        """The share of LRU's horizon that is protected, from 0 to 1."""
        while_checked = min(self._credit, self._late_returns) / _FULL_CREDIT
        return 1 - min(max(self._credit, while_checked, 0.0), 1.0)

    def protects_after(self, now: int) -> float:
        """Returns the time after which used leaves go last, and oldest first."""
        if not (lru_fraction := self.lru_fraction):
            return math.inf
        return now - lru_fraction * (now + 1 - self.lru.oldest_use(now))

    def compare_hit(
        self, record: AccessRecord, known: Sequence[KnownSpan], found_tokens: int
    ) -> None:
        """Credits the request's hit, `found_tokens`, less the one under LRU."""
        # The history outlives a flush, but no order of victims could have kept those.
        known = [span for span in known if span.owner.number > self._flushed_at]
        late_flops = self._late_flops(known, record.number)
        lru_tokens = self.lru.admit(record, known, found_tokens)
        if not (prompt_tokens := record.prompt_tokens):
            return
        flops, pool_tokens = self._cost.of_prefix, self._capacity.tokens
        kept = kept_share(prompt_tokens, _PRICE_POOLS * pool_tokens)
        self._recent_flops = self._recent_flops * kept + flops(prompt_tokens)
        self._recent_tokens = self._recent_tokens * kept + prompt_tokens
        pool_flops = pool_tokens * self._recent_flops / self._recent_tokens

        lru = flops(lru_tokens)
        redone = max(flops(known[-1].end_tokens) - lru, 0) if known else 0
        self._credit += (flops(found_tokens) - lru + _LOAN_SHARE * redone) / pool_flops
        self._credit = min(max(self._credit, _LEAST_CREDIT), _MOST_CREDIT)
        self._late_returns *= kept_share(
            max(prompt_tokens - lru_tokens, 0), pool_tokens
        )
        self._late_returns += late_flops / pool_flops

    def _late_flops(self, known: Sequence[KnownSpan], now: int) -> int:
        """Prices the spans that were idle for at least half of LRU's horizon."""
        middle, flops = (self.lru.oldest_use(now) + now) / 2, self._cost.of_prefix
        return sum(
            flops(end) - flops(start)
            for owner, start, end in known
            if not owner.running and owner.last_used <= middle
        )
