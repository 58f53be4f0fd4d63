"""Keeps a mistaken scorer from doing much worse than LRU.

A ghost cache (`LRUEstimate`) estimates what LRU would have hit. The scorer's credit is
the prefill that it has saved compared with LRU, minus the prefill that it has lost. The
lower the credit, the more of the leaves that LRU would keep are protected from the
scorer, newest first. With no credit left, victims go in LRU order, so the scorer loses
little more than it has gained.

A bad eviction shows only when the evicted prefix is requested again, so the scorer
could evict much of the cache before its first loss showed. It may therefore risk more
than its credit only while there are late returns: prefixes that come back from the
older half of LRU's horizon (the age of LRU's oldest entry), or from beyond it.

Amounts are in pools. One pool is the cost of prefilling a full pool of recent traffic.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..model.capacity import Capacity
from ..model.cost import PrefillCost
from ..reuse.decay import kept_share
from ..reuse.history import AccessRecord, KnownSpan
from ..reuse.lru_estimate import LRUEstimate

# Nothing is protected once both the credit and the late returns reach this amount. It
# is about what a mistaken scorer then loses before its mistakes show.
_FULL_CREDIT = 0.1
# With this credit, a new scorer may reorder the older half of LRU's horizon once there
# are late returns.
_FIRST_CREDIT = _FULL_CREDIT / 2
# The cap is far above what one long prompt can win or lose by chance, but low enough
# that old gains do not hide a loss for long.
_MOST_CREDIT = 1.0
# The credit never falls below this, since a larger debt would only delay recovery.
_LEAST_CREDIT = -_FIRST_CREDIT
# A scorer without credit chooses no victims, and so could never earn credit again. It
# is therefore given this share of the prefill that LRU recomputes, which also bounds
# what a mistaken scorer keeps losing. Half this share is too little: a good scorer then
# stays restricted for much of a chat trace.
_LOAN_SHARE = 0.02
# A pool's cost is averaged over about this many pools of prompts.
_PRICE_POOLS = 2


class LRUGuard:
    def __init__(self, cost: PrefillCost, capacity: Capacity, lru: LRUEstimate):
        self._cost, self._capacity, self.lru = cost, capacity, lru
        self._recent_flops = self._recent_tokens = 0.0
        # The prefill cost of the prefixes that returned late. It decays as LRU's
        # content is replaced.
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
        """Returns a cutoff time. Leaves used after the cutoff are protected: they are
        evicted after the scored leaves, oldest first."""
        if not (lru_fraction := self.lru_fraction):
            return math.inf
        return now - lru_fraction * (now + 1 - self.lru.oldest_use(now))

    def compare_hit(
        self, record: AccessRecord, known: Sequence[KnownSpan], found_tokens: int
    ) -> None:
        """Adds to the credit the prefill that the real hit, `found_tokens`, saved
        beyond LRU's estimated hit."""
        # Ignore spans from before the last flush. The history remembers them, but no
        # eviction order could have kept them.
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
        """Returns the FLOPs of the spans idle for at least half of LRU's horizon."""
        middle, flops = (self.lru.oldest_use(now) + now) / 2, self._cost.of_prefix
        return sum(
            flops(end) - flops(start)
            for owner, start, end in known
            if not owner.running and owner.last_used <= middle
        )
