"""Hands each admitted request's hint to the scorer."""

from __future__ import annotations

import logging
import time
from collections import Counter
from typing import TYPE_CHECKING, Any

from ..cache import events
from ..cache.guard import raise_if_rank_local
from .reading import retain_seconds, stamped_s
from .scorer import HintedScorer

if TYPE_CHECKING:
    from ..radix_cache import MLARadixCache

logger = logging.getLogger(__name__)
_OUTCOMES = ("applied", "over_share", "malformed")


class HintListener:
    def __init__(self, cache: MLARadixCache, is_only_rank: bool, collector: Any = None):
        """Gives the empty cache a policy that heeds hints."""
        cost = cache.cost.weighted(cache.config.cost_weight)
        self.scorer = HintedScorer(cost, cache.capacity_tokens)
        cache.use_scorer(self.scorer)
        self._cache, self._is_only_rank = cache, is_only_rank
        self.counts: Counter[str] = Counter()
        self._counters = {} if collector is None else _counters(collector)
        handlers: events.Handlers = {
            events.RequestAdmitted: self._on_admitted,
            events.Flushed: lambda _: self.scorer.drop_all(),
        }
        cache.events.subscribe(handlers, self._give_up)

    def _on_admitted(self, event: events.RequestAdmitted) -> None:
        if (policy := self._cache.guard.policy) is None or (req := event.req) is None:
            return
        now_s = time.monotonic() if self._is_only_rank else stamped_s(req)
        if now_s is not None:
            for visit in self.scorer.advance(now_s):
                policy.rescore(visit)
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
            applied = self.scorer.hint(policy.visit_of(event.request)[0], seconds)
            self._count("applied" if applied else "over_share")

    def _count(self, outcome: str) -> None:
        self.counts[outcome] += 1
        if self._counters:
            self._counters[outcome].inc()

    def _give_up(self, error: Exception) -> None:
        raise_if_rank_local(error)
        self.scorer.drop_all()
        logger.exception("Retention hints hit a bug, and are ignored until restart.")


def _counters(collector: Any) -> dict[str, Any]:
    # Late: the client reads its multiprocess folder when it is first imported.
    import prometheus_client

    labels = collector.labels
    family = (collector._counter_cls or prometheus_client.Counter)(
        "sglang:mla_hints_total", "Retention hints, by outcome.", [*labels, "outcome"]
    )
    return {name: family.labels(**labels, outcome=name) for name in _OUTCOMES}
