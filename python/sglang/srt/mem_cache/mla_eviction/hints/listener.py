"""Hands each admitted request's hint to the scorer."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from .. import events
from .hinted_scorer import HintedScorer
from .parsing import retain_seconds

if TYPE_CHECKING:
    from ..metrics import Metrics
    from ..radix_cache import MLARadixCache

logger = logging.getLogger(__name__)
_OUTCOMES = ("applied", "over_share", "malformed")


class HintListener:
    def __init__(
        self,
        cache: MLARadixCache,
        now_s: Callable[[], float],
        metrics: Metrics | None = None,
    ):
        """Installs a policy that follows hints. The cache must be empty."""
        cost = cache.cost.weighted(cache.config.cost_weight)
        self.scorer = HintedScorer(cost, cache.capacity)
        cache.use_scorer(self.scorer)
        self._cache, self._now_s = cache, now_s
        self.counts: Counter[str] = Counter()
        text = "Retention hints, by outcome."
        self._counters = metrics and metrics.counters("hints", text, outcome=_OUTCOMES)

    def handlers(self) -> events.Handlers:
        return {
            events.RequestAdmitted: self._on_admitted,
            events.Flushed: lambda _: self.scorer.drop_all(),
        }

    def _on_admitted(self, event: events.RequestAdmitted) -> None:
        if (policy := self._cache.supervisor.policy) is None or (
            req := event.req
        ) is None:
            return
        for record in self.scorer.advance(self._now_s()):
            policy.rescore(record)
        try:
            seconds = retain_seconds(req)
        except ValueError as error:
            if not self.counts["malformed"]:
                logger.warning(
                    "Ignoring malformed retention hints. The first: %s.", error
                )
            self._count("malformed")
            return
        if seconds is not None:
            applied = self.scorer.hint(
                policy.reuse.access_of(event.request)[0], seconds
            )
            self._count("applied" if applied else "over_share")

    def _count(self, outcome: str) -> None:
        self.counts[outcome] += 1
        if self._counters:
            self._counters[outcome,].inc()
