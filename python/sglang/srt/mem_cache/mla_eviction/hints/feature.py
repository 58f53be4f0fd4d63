"""Retention hints as a feature of a running server."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..feature import CacheFeature
from .listener import HintListener

if TYPE_CHECKING:
    from ..runtime import Runtime


class Hints(CacheFeature):
    """Installs the hinted scorer. There is no switch, as that needs an empty cache."""

    name, fallback = "hints", "They are ignored until restart."

    def __init__(self, runtime: Runtime):
        super().__init__(runtime, runtime.config.hints)

    def start(self) -> None:
        clock = self.runtime.clock
        clock.start()
        self._listener = HintListener(self.cache, clock.now_s, self.runtime.metrics)
        self.subscribe(self._listener.handlers())

    def stop(self) -> None:
        super().stop()
        self._listener.scorer.drop_all()
