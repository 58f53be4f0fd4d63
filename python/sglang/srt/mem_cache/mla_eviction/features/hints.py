"""Retention hints as a feature of a running server."""

from __future__ import annotations

from ..hints.listener import HintListener
from .context import CacheFeature, FeatureContext


class Hints(CacheFeature):
    """Installs the hinted scorer. Hints have no runtime switch, since changing the
    scorer needs an empty cache."""

    name, fallback = "hints", "Hints are ignored until restart."

    def __init__(self, context: FeatureContext):
        super().__init__(context, context.config.hints)

    def start(self) -> None:
        clock = self.context.clock
        clock.start()
        self._listener = HintListener(self.cache, clock.now_s, self.context.metrics)
        self.subscribe(self._listener.handlers())

    def stop(self) -> None:
        super().stop()
        self._listener.scorer.drop_all()
