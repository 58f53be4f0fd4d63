"""Shows the features' statuses in the log and on /metrics."""

from __future__ import annotations

import logging
from collections.abc import Collection
from typing import TYPE_CHECKING

from .base import Feature, Status

if TYPE_CHECKING:
    from prometheus_client import Gauge

    from ..metrics import Metrics

logger = logging.getLogger(__name__)


def _describe(feature: Feature) -> str:
    if feature.status is Status.STANDING_ASIDE:
        return f"{feature.name} stands aside: {feature.reason}."
    return f"{feature.name} is {feature.status} {feature.detail}".rstrip() + "."


class StatusReporter:
    def __init__(self, metrics: Metrics | None, is_logging_rank: bool = True):
        self._metrics, self._is_logging_rank = metrics, is_logging_rank
        # By feature name: the `active` and `fallback` gauges, and the `standing_aside`
        # series for the current reason.
        self._gauges: dict[str, tuple[Gauge, Gauge]] = {}
        self._reasons: dict[str, Gauge] = {}
        if metrics is not None:
            text = "1 while a feature that was asked for cannot run, for this reason."
            self._standing_aside = metrics.open_gauges(
                "standing_aside", text, "feature", "reason"
            )

    def log_start(self, features: Collection[Feature]) -> None:
        """Logs in one line which features are on, and why the others are not."""
        if not self._is_logging_rank:
            return
        on = [feature.name for feature in features if feature.is_on]
        off = [feature.name for feature in features if feature.status is Status.OFF]
        sentences = [f"On: {', '.join(on) or 'nothing'}."]
        sentences += (_describe(feature) for feature in features if feature.reason)
        if off:
            sentences.append(f"Not asked for: {', '.join(off)}.")
        sentences += filter(None, (feature.advice() for feature in features))
        logger.info("MLA eviction: %s", " ".join(sentences))
        for feature in features:
            if feature.is_on and feature.detail:
                self.log(feature)

    def log(self, feature: Feature) -> None:
        if self._is_logging_rank and feature.status is not Status.FAILED:
            logger.info("MLA eviction: %s", _describe(feature))

    def set_gauges(self, feature: Feature) -> None:
        if (metrics := self._metrics) is None:
            return
        if (name := feature.name) not in self._gauges:
            self._gauges[name] = (
                metrics.gauge(f"{name}_active", f"1 while {name} is on."),
                metrics.gauge(f"{name}_fallback", f"1 after a bug has stopped {name}."),
            )
        active, fallback = self._gauges[name]
        active.set(int(feature.is_on))
        fallback.set(int(feature.status is Status.FAILED))
        if (outdated := self._reasons.pop(name, None)) is not None:
            outdated.set(0)
        if feature.status is Status.STANDING_ASIDE:
            series = self._standing_aside(feature=name, reason=feature.reason)
            series.set(1)
            self._reasons[name] = series
