"""The latent pool's gauges and its census, as features of a running server."""

from __future__ import annotations

import time

import torch

from sglang.srt.managers.scheduler_components.internal_state import _UpdateHandler
from sglang.srt.managers.scheduler_components.state_check import CheckPhase, StateCheck

from ..census.audit import AUDIT_KEY, Auditor
from ..census.counter import PageCounter, choose_backend
from ..census.gauges import CensusGauges, PoolCounters, StateGauges, read_counters
from ..census.rows import pages_are_sharded, rows_in_use
from .base import State, UpdateHandlers, check_bit
from .context import CacheFeature, FeatureContext

INTERVAL_S = 5.0


class _Periodic(CacheFeature):
    """Calls `update` between passes: every INTERVAL_S seconds, and after a flush."""

    is_replicated = False

    def __init__(self, context: FeatureContext):
        super().__init__(context, context.metrics is not None)
        self._checker = context.scheduler.invariant_checker
        self._due_s = 0.0

    def obstacle(self) -> str | None:
        cache = self.context.cache
        if cache is not None and pages_are_sharded(cache.token_to_kv_pool_allocator):
            return "the ranks each have a part of every page"
        return super().obstacle()

    def start(self) -> None:
        self._checker.register(StateCheck(CheckPhase.BUSY, self._is_due, self._run))
        self._checker.register(
            StateCheck(CheckPhase.FLUSH, lambda: self.is_on, self._on_flush)
        )

    def update(self) -> bool:
        """Returns False if the update is unfinished, and must continue after the next
        pass."""
        raise NotImplementedError

    def on_idle(self) -> None:
        # Not a CheckPhase.IDLE check: those run only when the queues are empty, so they
        # would never run during a stall.
        if self._is_due():
            self._run()

    def _is_due(self) -> bool:
        return self.is_on and time.monotonic() >= self._due_s

    def _on_flush(self) -> None:
        self._run()

    def _run(self) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return
        with self.catching_bugs():
            self._due_s = time.monotonic() + INTERVAL_S if self.update() else 0.0


class PoolGauges(_Periodic):
    """The pool's bytes by state, from SGLang's own counters."""

    name, fallback = "pool_gauges", "The pool gauges are now off."

    def start(self) -> None:
        assert self.context.metrics is not None
        self._gauges = StateGauges(self.context.metrics)
        super().start()

    def update(self) -> bool:
        self._gauges.set(read_counters(self.cache, self._checker))
        return True


class Census(_Periodic):
    """Counts the running requests' pages on the device. An operator can request an
    audit even while this feature is off."""

    name = "census"

    def __init__(self, context: FeatureContext):
        super().__init__(context)
        self._auditor = Auditor(context.cache, self._checker)
        # SGLang's counters at the moment when the census under way began.
        self._pending: PoolCounters | None = None

    def start(self) -> None:
        assert self.context.metrics is not None
        self._gauges = CensusGauges(self.context.metrics)
        super().start()
        cache, slots = self.cache, self.cache.req_to_token_pool.req_to_token
        with self.catching_bugs():
            self.detail = (
                f"with {(backend := choose_backend(slots.device, len(slots)))}"
            )
            self._counter = PageCounter(
                slots,
                cache.page_size,
                cache.token_to_kv_pool_allocator.size_full,
                cache.layout.bytes_per_token,
                backend,
            )

    def stop(self) -> None:
        self._gauges.clear()

    def update(self) -> bool:
        if self._pending is None:
            self._pending = read_counters(self.cache, self._checker)
            self._counter.start(list(rows_in_use(self._checker).values()))
        if (counts := self._counter.poll()) is None:
            return False
        self._gauges.set(counts, self._pending)
        self._pending = None
        return True

    def add_to_state(self, state: State) -> None:
        super().add_to_state(state)
        self._auditor.add_to_state(state)

    def update_handlers(self) -> UpdateHandlers:
        def audit(_: str, is_asked: int) -> None:
            if is_asked:
                self._auditor.audit()

        return {AUDIT_KEY: _UpdateHandler(check_bit, audit)}

    def _on_flush(self) -> None:
        self._pending = None
        super()._on_flush()
