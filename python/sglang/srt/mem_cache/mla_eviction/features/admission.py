"""Admission as a feature of a running server."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from sglang.srt.managers.scheduler_components.internal_state import (
    UpdateRejected,
    _UpdateHandler,
)
from sglang.srt.managers.scheduler_components.state_check import CheckPhase, StateCheck
from sglang.srt.runtime_context import get_disagg

from .. import events
from ..admission.adapter import SchedulerAdapter
from ..admission.default_bound import SHORT_CAP_S
from ..admission.hold_metrics import HoldMetrics
from ..admission.queue_tracker import QueueTracker, ServerLimits
from ..config import LONGEST_HOLD_S
from ..conflicts import ADMISSION_CONFLICTS, why_conflicting
from .base import State, UpdateHandlers
from .context import CacheFeature, FeatureContext

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch


logger = logging.getLogger(__name__)

MAX_HOLD_KEY = "mla_eviction_max_hold_s"


class Admission(CacheFeature):
    """While admission is off, the scheduler runs none of admission's code."""

    name, switch_key, state_key = "admission", "mla_eviction_admission", "admission"
    fallback = "Admitting as stock does."

    def __init__(self, context: FeatureContext):
        setting = context.config.admission
        super().__init__(context, context.config.wants(setting), setting)
        self._scheduler, metrics = context.scheduler, context.metrics
        self._metrics = None if metrics is None else HoldMetrics(metrics)
        self._is_prefill_server = get_disagg().disaggregation_mode == "prefill"
        self.queue: QueueTracker | None = None
        self.set_max_hold(context.config.max_hold_s)
        if (cache := context.cache) is None:
            return
        # Only the first rank enforces SGLang's timeouts, so all ranks use its limits.
        self._limits = cache.ranks.first(ServerLimits.of(self._scheduler))
        # A separate subscription that `stop` does not end, so that admission can
        # restart when an obstacle goes away.
        changes = events.CapacityChanged, events.PolicyStopped
        cache.events.subscribe(
            dict.fromkeys(changes, lambda _: self.refresh()),
            lambda error: self.fall_back(error),
        )
        for phase, note in (
            (CheckPhase.LAUNCH, QueueTracker.on_launch),
            (CheckPhase.RESULT, QueueTracker.on_result),
        ):
            check = StateCheck(phase, lambda: self.is_on, partial(self._note, note))
            self._scheduler.invariant_checker.register(check)

    def obstacle(self) -> str | None:
        if (cache := self.context.cache) is not None and cache.supervisor.reuse is None:
            return "a bug has stopped the prefix history until restart"
        conflict = why_conflicting(ADMISSION_CONFLICTS, self._scheduler.server_args)
        return conflict or super().obstacle()

    def default_obstacle(self) -> str | None:
        if self._is_prefill_server:
            return "a prefill server cannot hold requests, which have reserved memory"
        return None

    def temporary_obstacle(self) -> str | None:
        if self.cache.capacity.has_storage and not self.cache.has_storage_below_host:
            return "the host is only a buffer, so the cache cannot tell what is stored"
        return None

    def start(self) -> None:
        scheduler, clock = self._scheduler, self.context.clock
        clock.start()
        queue = QueueTracker(scheduler, self.cache, clock, self._limits, self._metrics)
        queue.set_max_hold(self._max_hold_s)
        scheduler.set_admission_policy(
            SchedulerAdapter(scheduler, queue, self.catching_bugs)
        )
        self.subscribe(queue.handlers())
        self.queue = queue

    def stop(self) -> None:
        super().stop()
        self._scheduler.set_admission_policy(None)
        if self.queue is not None:
            self.queue.close()
        self.queue = None
        self.set_max_hold(self._max_hold_s)

    def set_max_hold(self, seconds: float | None) -> None:
        """None is the default bound, and 0 is no bound."""
        self._max_hold_s = seconds
        if self.queue is not None:
            self.queue.set_max_hold(seconds)
        elif self._metrics is not None:
            self._metrics.show(SHORT_CAP_S if seconds is None else seconds)

    def add_to_state(self, state: State) -> None:
        super().add_to_state(state)
        state["mla_eviction"]["max_hold_s"] = self._max_hold_s

    def update_handlers(self) -> UpdateHandlers:
        def set_max_hold(key: str, seconds: float | None) -> None:
            self.set_max_hold(seconds)
            logger.info("%s is now %s.", key, "unset" if seconds is None else seconds)

        handler = _UpdateHandler(_check_hold, set_max_hold, accepts_none=True)
        return super().update_handlers() | {MAX_HOLD_KEY: handler}

    def _note(self, note: Callable[..., None], batch: ScheduleBatch) -> None:
        with self.catching_bugs():
            note(self.queue, batch)


def _check_hold(key: str, value: object) -> None:
    if value is not None and not (
        isinstance(value, int | float) and 0 <= value <= LONGEST_HOLD_S
    ):
        raise UpdateRejected(
            f"{key} must be at most {LONGEST_HOLD_S} seconds, or 0 for no bound, and "
            f"not {value!r}."
        )
