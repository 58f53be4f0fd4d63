"""Puts admission into a scheduler, and takes it out again."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from sglang.srt.managers.scheduler_components.internal_state import (
    UpdateRejected,
    _UpdateHandler,
)
from sglang.srt.managers.scheduler_components.state_check import CheckPhase, StateCheck

from .. import events
from ..config import LONGEST_HOLD_S, MLAEvictionConfig
from ..feature import Feature, UpdateHandlers
from ..switch import policy_obstacle
from .adapter import SchedulerAdapter
from .conflicts import conflict
from .gated_queue import GatedQueue, ServerLimits
from .hold_metrics import HoldMetrics

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.scheduler import Scheduler

    from ..clock import Clock
    from ..metrics import Metrics
    from ..radix_cache import MLARadixCache

logger = logging.getLogger(__name__)

MAX_HOLD_KEY = "mla_eviction_max_hold_s"


class Admission(Feature):
    """While it is not on, the scheduler runs none of it."""

    name, switch_key, state_key = "admission", "mla_eviction_admission", "admission"
    fallback = "Admitting as stock does."

    def __init__(
        self,
        scheduler: Scheduler,
        cache: MLARadixCache | None,
        why_stock: str | None,
        config: MLAEvictionConfig,
        clock: Clock,
        metrics: Metrics | None,
    ):
        super().__init__(config.admission)
        self._scheduler, self._cache, self._clock = scheduler, cache, clock
        self._why_stock = why_stock
        self._metrics = None if metrics is None else HoldMetrics(metrics)
        self.queue: GatedQueue | None = None
        self.set_max_hold(config.max_hold_s)
        if cache is None:
            return
        # SGLang's timeouts are enforced by the first rank alone.
        self._limits = cache.ranks.first(ServerLimits.of(scheduler))
        cache.events.subscribe(
            {events.CapacityChanged: lambda _: self.refresh()},
            lambda error: self.fall_back(error),
        )
        scheduler.invariant_checker.register(
            StateCheck(CheckPhase.LAUNCH, lambda: self.is_on, self._count_launch)
        )

    def obstacle(self) -> str | None:
        if found := conflict(self._scheduler.server_args):
            return f"it {found}"
        if self._scheduler.server_args.disaggregation_mode == "decode":
            return "a decode server prefills nothing"
        return policy_obstacle(self._cache, self._why_stock)

    def temporary_obstacle(self) -> str | None:
        if self._cache is not None and self._cache.capacity.has_storage:
            return "the storage backend makes a miss too cheap to wait for"
        return None

    def start(self) -> None:
        scheduler, cache, clock = self._scheduler, self._cache, self._clock
        assert cache is not None
        clock.start()
        self.queue = GatedQueue(scheduler, cache, clock, self._limits, self._metrics)
        self.queue.set_max_hold(self._max_hold_s)
        adapter = SchedulerAdapter(scheduler, self.queue, self.fall_back)
        scheduler.set_admission_policy(adapter)
        handlers: events.Handlers = {
            **self.queue.handlers(),
            events.PolicyStopped: _judge_no_more,
        }
        cache.events.subscribe(handlers, self.fall_back)

    def stop(self) -> None:
        assert self._cache is not None
        self._cache.events.unsubscribe(self.fall_back)
        self._scheduler.set_admission_policy(None)
        self.queue = None
        if self._metrics is not None:
            self._metrics.end_all(self._clock.now_s())

    def set_max_hold(self, seconds: float | None) -> None:
        self._max_hold_s = seconds
        if self.queue is not None:
            self.queue.set_max_hold(seconds)
        if self._metrics is not None:
            self._metrics.set_bound(seconds)

    def add_to_state(self, state: dict[str, Any]) -> None:
        super().add_to_state(state)
        state["mla_eviction"]["max_hold_s"] = self._max_hold_s

    def update_handlers(self) -> UpdateHandlers:
        def set_max_hold(key: str, seconds: float | None) -> None:
            self.set_max_hold(seconds or None)
            logger.info("%s is now %s.", key, seconds or "unset")

        handler = _UpdateHandler(_check_hold, set_max_hold, accepts_none=True)
        return super().update_handlers() | {MAX_HOLD_KEY: handler}

    def _count_launch(self, batch: ScheduleBatch) -> None:
        assert self.queue is not None
        try:
            self.queue.count_launch(batch)
        except Exception as error:
            self.fall_back(error)


def _judge_no_more(_: events.PolicyStopped) -> None:
    raise RuntimeError("The eviction policy, whose history it judges by, has stopped.")


def _check_hold(key: str, value: object) -> None:
    if value is not None and not (
        isinstance(value, int | float) and 0 <= value <= LONGEST_HOLD_S
    ):
        raise UpdateRejected(
            f"{key} must be at most {LONGEST_HOLD_S} seconds, or 0 for no bound, and "
            f"not {value!r}."
        )
