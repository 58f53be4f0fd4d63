"""Puts our parts together for one scheduler."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from sglang.srt.runtime_context import get_parallel

from .admission.control import Admission
from .census.audit import Auditor
from .census.monitor import LatentMonitor
from .clock import Clock
from .config import parse_config
from .factory import why_stock_cache
from .feature import Feature, StatusReporter, UpdateHandlers
from .hints.listener import HintListener
from .metrics import Metrics
from .observe import log_failure
from .observe.evidence import Evidence
from .observe.recorder import Recorder
from .placement.rank_side import PlacementStatus
from .radix_cache import MLARadixCache
from .switch import Eviction

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler


class Control(Protocol):
    """A part that shows in /server_info, and takes keys of /set_internal_state."""

    def add_to_state(self, state: dict[str, Any]) -> None: ...

    def update_handlers(self) -> UpdateHandlers: ...


class Parts:
    """The controls exist also where the cache is stock's, to say that they are off."""

    def __init__(self, scheduler: Scheduler):
        tree, collector = scheduler.tree_cache, scheduler.metrics_collector
        cache = tree if isinstance(tree, MLARadixCache) else None
        metrics = None if collector is None else Metrics(collector)
        checker = scheduler.invariant_checker
        self.clock = Clock(scheduler)
        # First, since it replaces the policy.
        _start_hints(cache, self.clock, metrics)
        _start_observers(scheduler, cache, metrics)
        if cache is not None:
            config, why_stock = cache.config, None
        else:
            config = parse_config(scheduler.server_args.mla_eviction_config)
            allocator = scheduler.token_to_kv_pool_allocator
            why_stock = why_stock_cache(scheduler.model_config, allocator, tree.disable)
            why_stock = why_stock or "another rank keeps the stock cache"
        learns = config.policy == "learned"
        features: list[Feature] = [Eviction(cache, why_stock, learns, metrics)]
        self.admission = Admission(
            scheduler, cache, why_stock, config, self.clock, metrics
        )
        features.append(self.admission)
        self.placement = PlacementStatus(scheduler, cache, config.placement)
        features.append(self.placement)
        is_first = scheduler.metrics_collector_context.is_stats_logging_rank
        reporter = StatusReporter(metrics, is_first and not get_parallel().pp_rank)
        for feature in features:
            feature.activate(reporter)
        self._controls: list[Control] = [*features, Auditor(cache, checker)]
        self._monitor = None
        if cache is not None and metrics is not None:
            self._monitor = LatentMonitor(cache, checker, metrics)

    def on_idle(self) -> None:
        if self._monitor is not None:
            self._monitor.on_idle()

    def add_to_state(self, state: dict[str, Any]) -> None:
        for control in self._controls:
            control.add_to_state(state)

    def add_update_handlers(self, handlers: UpdateHandlers) -> None:
        for control in self._controls:
            handlers.update(control.update_handlers())


def _start_hints(
    cache: MLARadixCache | None, clock: Clock, metrics: Metrics | None
) -> None:
    if cache is not None and cache.config.hints:
        clock.start()
        HintListener(cache, clock.now_s, metrics)


def _start_observers(
    scheduler: Scheduler, cache: MLARadixCache | None, metrics: Metrics | None
) -> None:
    """On one rank of each cache, since the others see the same requests."""
    parallel, context = get_parallel(), scheduler.metrics_collector_context
    if cache is None or parallel.pp_rank or not context.is_stats_logging_rank:
        return
    if metrics is not None:
        try:
            Evidence(cache, metrics)
        except Exception as error:
            log_failure(Evidence.NAME)(error)
    if (config := cache.config).record_dir is not None:
        rank = parallel.dp_rank or parallel.attn_dp_rank
        Recorder(cache, Path(config.record_dir), config.record_max_mb << 20, rank)
