"""Runs the census, the audit and the policy's switch in a scheduler."""

from __future__ import annotations

import logging
import time
from typing import Any

import msgspec
import torch

from sglang.srt.managers.scheduler_components.internal_state import _UpdateHandler
from sglang.srt.managers.scheduler_components.state_check import CheckPhase, StateCheck
from sglang.srt.mem_cache.allocator.page_interleave import page_interleave_shard_size
from sglang.srt.runtime_context import get_observability, get_parallel

from ..metrics import LatentGauges, PoolCounters
from ..radix_cache import MLARadixCache
from ..switch import policy_obstacle, switch_handler
from .audit import audit_pages
from .counter import PageCounter, Row, choose_backend

logger = logging.getLogger(__name__)

AUDIT_KEY = "mla_eviction_audit"
LEARNED_KEY = "mla_eviction_learned"
CENSUS_INTERVAL_S = 5.0
_METRICS_FAILED = "The MLA eviction metrics failed, and are off."
_CENSUS_FAILED = "The latent KV census failed, and is off."


def census_backend(source: Any) -> str:
    """For the boot line: "triton", "torch" or "off". Takes a cache or its params."""
    if not get_observability().enable_metrics or _pages_are_sharded(source):
        return "off"
    slots = source.req_to_token_pool.req_to_token
    return choose_backend(slots.device, len(slots))


def _pages_are_sharded(source: Any) -> bool:
    """Then a slot id no longer names one row of this rank's pool."""
    allocator = source.token_to_kv_pool_allocator
    return get_parallel().dcp_enabled or page_interleave_shard_size(allocator) > 1


class LatentMonitor:
    """A fault in here turns off the part that had it, and the server goes on."""

    def __init__(self, checker: Any, metrics_collector: Any):
        self._checker, self._cache = checker, checker.tree_cache
        self._last_audit: dict[str, Any] | None = None
        self._gauges: LatentGauges | None = None
        self._counter: PageCounter | None = None
        # The counters at the moment when the census under way was started.
        self._pending: PoolCounters | None = None
        self._next_census = 0.0
        if metrics_collector is None:
            return
        try:
            self._gauges = LatentGauges(metrics_collector)
        except Exception:
            logger.exception(_METRICS_FAILED)
        checker.register(StateCheck(CheckPhase.BUSY, self._is_due, self._step))
        checker.register(StateCheck(CheckPhase.FLUSH, lambda: True, self._refresh))
        try:
            self._counter = self._new_counter()
        except Exception:
            logger.exception(_CENSUS_FAILED)

    @property
    def _is_ours(self) -> bool:
        return isinstance(self._cache, MLARadixCache)

    @property
    def _is_active(self) -> bool:
        return self._is_ours and self._cache.policy_active

    def on_idle(self) -> None:
        """Not an IDLE check: those wait for empty queues, which a stall never has."""
        if self._is_due():
            self._step()

    def add_to_state(self, state: dict[str, Any]) -> None:
        """For /server_info."""
        latent = None
        if self._is_ours:
            layout = self._cache.layout
            latent = msgspec.to_builtins(layout) | {"compression": layout.compression}
        state["mla_eviction"] = {"active": self._is_active, "latent": latent}
        state[AUDIT_KEY] = self._last_audit

    def add_update_handlers(self, handlers: dict[str, Any]) -> None:
        """For /set_internal_state."""
        handlers[AUDIT_KEY] = _UpdateHandler(lambda *_: None, lambda *_: self.audit())
        handlers[LEARNED_KEY] = switch_handler(
            lambda: policy_obstacle(self._cache), self._switch_policy
        )

    def _switch_policy(self, on: bool) -> None:
        if self._is_ours:
            self._cache.switch_policy(on)
            self._refresh()

    def audit(self) -> None:
        if not self._is_ours or _pages_are_sharded(self._cache):
            reason = "The audit needs MLARadixCache, and pages that are not sharded."
            self._last_audit = {"ok": False, "error": reason}
            return
        try:
            self._last_audit = audit_pages(self._cache, self._rows(), self._beams())
        except Exception as error:
            logger.exception("The KV audit could not run.")
            self._last_audit = {"ok": False, "error": repr(error)}

    def _is_due(self) -> bool:
        return self._gauges is not None and (
            self._pending is not None or time.monotonic() >= self._next_census
        )

    def _refresh(self) -> None:
        self._pending = None
        self._step()

    def _step(self) -> None:
        if self._gauges is None or _is_capturing():
            return
        try:
            if self._pending is None:
                self._next_census = time.monotonic() + CENSUS_INTERVAL_S
                lean = self._cache.guard.policy.net.lean if self._is_active else 1.0
                fell_back = self._is_ours and self._cache.guard.policy is None
                self._gauges.set_policy(self._is_active, fell_back, lean)
                if self._is_ours and not _pages_are_sharded(self._cache):
                    counters = self._read_counters()
                    self._gauges.set_pool(counters)
                    self._advance_census(counters)
            else:
                self._advance_census(self._pending)
        except Exception:
            self._gauges = None
            logger.exception(_METRICS_FAILED)

    def _advance_census(self, counters: PoolCounters) -> None:
        assert self._gauges is not None
        if self._counter is None:
            return
        try:
            if self._pending is None:
                self._counter.start(list(self._rows().values()))
            census = self._counter.poll()
        except Exception:
            self._counter = self._pending = None
            logger.exception(_CENSUS_FAILED)
            self._gauges.clear_census()
            return
        self._pending = counters if census is None else None
        if census is not None:
            self._gauges.set_census(census, counters)

    def _new_counter(self) -> PageCounter | None:
        if not self._is_ours or (backend := census_backend(self._cache)) == "off":
            return None
        return PageCounter(
            self._cache.req_to_token_pool.req_to_token,
            self._cache.page_size,
            self._cache.token_to_kv_pool_allocator.size,
            self._cache.layout.bytes_per_token,
            backend,
        )

    def _rows(self) -> dict[str, Row]:
        requests = self._checker._requests_owning_rows()
        records = [(f"request {req.rid!r}", req.kv) for req in requests]
        sessions = self._cache.session_records().items()
        records += [(f"session {name!r}", kv) for name, kv in sessions if kv.holds_kv]
        return {
            f"{name} in row {kv.req_pool_idx}": Row(
                kv.req_pool_idx, kv.kv_allocated_len, kv.cache_protected_len
            )
            for name, kv in records
        }

    def _beams(self) -> dict[str, Any]:
        """Each beam search under way. Its other beams have rows, but no request."""
        return {
            f"the beams of request {req.rid!r}": req.beam_group
            for req in self._checker._requests_owning_rows()
            if req.beam_group is not None and req.beam_group.num_member_rows
        }

    def _read_counters(self) -> PoolCounters:
        cache, allocator = self._cache, self._cache.token_to_kv_pool_allocator
        free, evictable = allocator.available_size(), cache.full_evictable_size()
        locked, size = cache.full_protected_size(), cache.layout.bytes_per_token
        beams = sum(group.extra_uncached_tokens() for group in self._beams().values())
        return PoolCounters(
            free=free * size,
            evictable=evictable * size,
            locked=locked * size,
            private=(cache.layout.pool_tokens - free - evictable - locked) * size,
            transfers_hold_locks=cache.transfers_in_flight(),
            beams=beams * size,
        )


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
