"""What the features of one scheduler share."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sglang.srt.runtime_context import get_parallel

from ..clock import Clock
from ..config import config_of
from ..factory import why_stock_cache
from ..metrics import Metrics
from ..radix_cache import MLARadixCache
from .base import Feature

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler

    from ..events import Handlers


class FeatureContext:
    """The context is built even if the scheduler has kept SGLang's own cache, so that
    the features can report why they do not run."""

    def __init__(self, scheduler: Scheduler):
        self.scheduler, tree = scheduler, scheduler.tree_cache
        self.cache = tree if isinstance(tree, MLARadixCache) else None
        self.why_stock_cache: str | None = None
        if self.cache is not None:
            self.config = self.cache.config
        else:
            self.config = config_of(scheduler.server_args)
            allocator = scheduler.token_to_kv_pool_allocator
            self.why_stock_cache = (
                why_stock_cache(scheduler.model_config, allocator, tree.disable)
                or "another rank keeps the stock cache"
            )
        collector = scheduler.metrics_collector
        self.metrics = None if collector is None else Metrics.of_scheduler(collector)
        self.clock = Clock(scheduler)
        # The other ranks of this cache see the same requests.
        self.is_first_rank: bool = (
            scheduler.metrics_collector_context.is_stats_logging_rank
            and not get_parallel().pp_rank
        )


class CacheFeature(Feature):
    """A feature that needs MLARadixCache, and may follow its events."""

    def __init__(
        self, context: FeatureContext, is_wanted: bool, setting: bool | None = True
    ):
        super().__init__(is_wanted, setting)
        self.context = context

    @property
    def cache(self) -> MLARadixCache:
        assert self.context.cache is not None
        return self.context.cache

    def obstacle(self) -> str | None:
        return self.context.why_stock_cache

    def subscribe(self, handlers: Handlers) -> None:
        """Subscribes to the cache's events until `stop`. If a handler raises, the
        feature falls back."""
        self.cache.events.subscribe(handlers, self.fall_back)

    def stop(self) -> None:
        self.cache.events.unsubscribe(self.fall_back)
