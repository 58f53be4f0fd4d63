"""Subscribes the evidence and the recorder to a scheduler's cache."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from sglang.srt.runtime_context import get_parallel

from . import log_failure
from .evidence import Evidence
from .recorder import Recorder


def start_observers(scheduler: Any) -> None:
    """On one rank of each cache, since the others see the same requests."""
    parallel, cache = get_parallel(), scheduler.tree_cache
    context = scheduler.metrics_collector_context
    if parallel.pp_rank or not context.is_stats_logging_rank:
        return
    if (collector := scheduler.metrics_collector) is not None:
        classes = collector._counter_cls, collector._histogram_cls
        try:
            Evidence(cache, collector.labels, *classes)
        except Exception as error:
            log_failure(Evidence.NAME)(error)
    if (config := cache.config).record_dir is not None:
        rank = parallel.dp_rank or parallel.attn_dp_rank
        Recorder(cache, Path(config.record_dir), config.record_max_mb << 20, rank)
