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
from ..cache.guard import raise_if_rank_local
from ..config import LONGEST_HOLD_S, MLAEvictionConfig, parse_config
from ..switch import UpdateHandlers, policy_obstacle, switch_handler
from .adapter import SchedulerAdapter
from .conflicts import conflict
from .gated_queue import GatedQueue
from .hold_metrics import HoldMetrics

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.scheduler import Scheduler

    from ..clock import Clock
    from ..metrics import Metrics
    from ..radix_cache import MLARadixCache

logger = logging.getLogger(__name__)

ADMISSION_KEY, MAX_HOLD_KEY = "mla_eviction_admission", "mla_eviction_max_hold_s"


class AdmissionControl:
    """While admission is off, the scheduler runs none of it. A bug switches it off."""

    def __init__(
        self,
        scheduler: Scheduler,
        cache: MLARadixCache | None,
        clock: Clock,
        metrics: Metrics | None,
    ):
        self._scheduler, self._cache, self._clock = scheduler, cache, clock
        self._metrics = None if metrics is None else HoldMetrics(metrics)
        self.queue: GatedQueue | None = None
        self._is_counting = False
        raw = scheduler.server_args.mla_eviction_config
        config = parse_config(raw, MLAEvictionConfig)
        self.set_max_hold(config.max_hold_s)
        if config.admission and (reason := self._obstacle()):
            logger.info("Cache-aware admission stands aside: %s.", reason)
        elif config.admission:
            self.switch(True)

    @property
    def is_on(self) -> bool:
        return self.queue is not None

    def switch(self, on: bool) -> None:
        if on and not self.is_on:
            self._start()
        elif not on:
            self._stop()

    def set_max_hold(self, seconds: float | None) -> None:
        self._max_hold_s = seconds
        if self.queue is not None:
            self.queue.set_max_hold(seconds)
        if self._metrics is not None:
            self._metrics.set_bound(seconds)

    def add_to_state(self, state: dict[str, Any]) -> None:
        ours = {"admission": self.is_on, "max_hold_s": self._max_hold_s}
        state["mla_eviction"] |= ours

    def update_handlers(self) -> UpdateHandlers:
        def set_max_hold(key: str, seconds: float | None) -> None:
            self.set_max_hold(seconds or None)
            logger.info("%s is now %s.", key, seconds or "unset")

        return {
            ADMISSION_KEY: switch_handler(self._obstacle, self.switch),
            MAX_HOLD_KEY: _UpdateHandler(_check_hold, set_max_hold, accepts_none=True),
        }

    def _obstacle(self) -> str | None:
        if found := conflict(self._scheduler.server_args):
            return f"it {found}"
        if self._scheduler.server_args.disaggregation_mode == "decode":
            return "a decode server prefills nothing"
        return policy_obstacle(self._cache)

    def _start(self) -> None:
        scheduler, cache = self._scheduler, self._cache
        assert cache is not None
        self._clock.start()
        self.queue = GatedQueue(scheduler, cache, self._clock, self._metrics)
        adapter = SchedulerAdapter(scheduler, self.queue, self._fall_back)
        scheduler.set_admission_policy(adapter)
        handlers: events.Handlers = {
            **self.queue.handlers(),
            events.PolicyStopped: _judge_no_more,
        }
        cache.events.subscribe(handlers, self._fall_back)
        if not self._is_counting:
            self._is_counting = True
            scheduler.invariant_checker.register(
                StateCheck(CheckPhase.LAUNCH, lambda: self.is_on, self._count_launch)
            )
        self.set_max_hold(self._max_hold_s)
        if self._metrics is not None:
            self._metrics.set_state(self._clock.now_s(), active=True)

    def _stop(self, fell_back: bool = False) -> None:
        if self.queue is not None and self._cache is not None:
            self._cache.events.unsubscribe(self._fall_back)
            self._scheduler.set_admission_policy(None)
        self.queue = None
        if self._metrics is not None:
            self._metrics.set_state(self._clock.now_s(), False, fell_back)

    def _count_launch(self, batch: ScheduleBatch) -> None:
        assert self.queue is not None
        try:
            self.queue.count_launch(batch)
        except Exception as error:
            self._fall_back(error)

    def _fall_back(self, error: Exception) -> None:
        raise_if_rank_local(error)
        if self.is_on:
            logger.exception(
                "Cache-aware admission hit a bug. Admitting as stock does."
            )
            self._stop(fell_back=True)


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
