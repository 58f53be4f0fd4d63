"""The features of one scheduler, and what they share."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from sglang.srt.managers.scheduler_components.internal_state import _UpdateHandler
from sglang.srt.runtime_context import get_parallel

from .clock import Clock
from .config import config_of
from .factory import why_stock_cache
from .feature import (
    STOCK_CACHE_KEY,
    SWITCH_ALL_KEY,
    Feature,
    State,
    StatusReporter,
    UpdateHandlers,
    check_bit,
    check_lone_switches,
)
from .features import FEATURES
from .metrics import Metrics
from .radix_cache import MLARadixCache

if TYPE_CHECKING:
    from sglang.srt.managers.io_struct import BaseReq
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.scheduler import Scheduler


class Runtime:
    """Starts the features, and passes the scheduler's calls on to each of them.

    It also exists where the cache is stock's, so that the features can say why they
    stand aside.
    """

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
        self.features: dict[str, Feature] = {}
        reporter = StatusReporter(self.metrics, self.is_first_rank)
        for build in FEATURES:
            feature = build(self)
            self.features[feature.name] = feature
            feature.activate(reporter)
        reporter.log_start(self.features.values())

    def on_intake(self) -> None:
        for feature in self.features.values():
            feature.on_intake()

    def on_idle(self) -> None:
        for feature in self.features.values():
            feature.on_idle()

    def on_request(self, req: Req) -> None:
        for feature in self.features.values():
            feature.on_request(req)

    def on_weights_update(self, request: BaseReq, succeeded: bool) -> None:
        for feature in self.features.values():
            feature.on_weights_update(request, succeeded)

    def add_to_state(self, state: State) -> None:
        for feature in self.features.values():
            feature.add_to_state(state)

    def add_to_init_info(self, info: State) -> None:
        if self.cache is None:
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
