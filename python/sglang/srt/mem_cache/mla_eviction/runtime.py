"""The object through which a scheduler reaches all its features."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from sglang.srt.managers.scheduler_components.internal_state import _UpdateHandler

from .features.base import (
    STOCK_CACHE_KEY,
    SWITCH_ALL_KEY,
    Feature,
    State,
    UpdateHandlers,
    check_bit,
    check_lone_switches,
)
from .features.context import FeatureContext
from .features.registry import FEATURES
from .features.reporter import StatusReporter

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler


class Runtime:
    """Starts the features, and passes the scheduler's calls on to each of them."""

    def __init__(self, scheduler: Scheduler):
        self._context = context = FeatureContext(scheduler)
        self.clock = context.clock
        self.features: dict[str, Feature] = {}
        reporter = StatusReporter(context.metrics, context.is_first_rank)
        for build in FEATURES:
            feature = build(context)
            self.features[feature.name] = feature
            feature.activate(reporter)
        reporter.log_start(self.features.values())

    def on_intake(self) -> None:
        for feature in self.features.values():
            feature.on_intake()

    def on_idle(self) -> None:
        for feature in self.features.values():
            feature.on_idle()

    def add_to_state(self, state: State) -> None:
        for feature in self.features.values():
            feature.add_to_state(state)

    def add_to_init_info(self, info: State) -> None:
        if self._context.cache is None:
            info[STOCK_CACHE_KEY] = True
        for feature in self.features.values():
            feature.add_to_init_info(info)

    def check_update(self, keys: Collection[str]) -> None:
        """Raises UpdateRejected if these keys cannot be set together."""
        check_lone_switches(keys)

    def add_update_handlers(self, handlers: UpdateHandlers) -> None:
        for feature in self.features.values():
            handlers.update(feature.update_handlers())
        handlers[SWITCH_ALL_KEY] = _UpdateHandler(check_bit, self._switch_all)

    def _switch_all(self, _: str, on: int) -> None:
        for feature in self.features.values():
            feature.switch_with_all(bool(on))
