"""Puts admission into a scheduler, and takes it out again."""

from __future__ import annotations

from typing import Any

from ..switch import policy_obstacle, switch_handler
from .config import conflict
from .metrics import HoldMetrics
from .planner import AdmissionPlanner

ADMISSION_KEY = "mla_eviction_admission"


class AdmissionControl:
    """While admission is off, the scheduler runs none of it."""

    def __init__(self, scheduler: Any):
        self._scheduler = scheduler
        collector, cache = scheduler.metrics_collector, scheduler.tree_cache
        self._metrics = None if collector is None else HoldMetrics(collector)
        if not policy_obstacle(cache) and cache.config.admission:
            self.switch(True)

    @property
    def is_on(self) -> bool:
        return isinstance(self._scheduler.schedule_planner, AdmissionPlanner)

    def switch(self, on: bool) -> None:
        if on and self.is_on:
            return
        if on:
            AdmissionPlanner(self._scheduler, self._metrics)
        elif self.is_on:
            self._scheduler.schedule_planner.step_aside()
        if self._metrics is not None:
            self._metrics.set_state(active=on)

    def add_to_state(self, state: dict[str, Any]) -> None:
        """For /server_info, after the monitor's `add_to_state`."""
        state["mla_eviction"]["admission"] = self.is_on

    def add_update_handlers(self, handlers: dict[str, Any]) -> None:
        """For /set_internal_state."""
        handlers[ADMISSION_KEY] = switch_handler(self._obstacle, self.switch)

    def _obstacle(self) -> str | None:
        if found := conflict(self._scheduler.server_args):
            return f"it {found}"
        return policy_obstacle(self._scheduler.tree_cache)
