"""Placement's status, which the controller and the schedulers each keep."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sglang.srt.managers.io_struct import BaseReq
from sglang.srt.runtime_context import get_parallel

from ..conflicts import PLACEMENT_CONFLICTS, why_conflicting
from .base import SWITCH_PLACEMENT_KEY, Feature, Reporter, State
from .context import FeatureContext

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs

    from ..config import MLAEvictionConfig
    from ..radix_cache import MLARadixCache

# Keys in the start-up report that a scheduler sends to the controller.
CAPACITY_KEY = "mla_eviction_capacity_tokens"
SHARED_STORE_KEY = "mla_eviction_shared_store"
# Other backends keep files, which only ranks on the same machine are sure to share.
_NETWORK_BACKENDS = "mooncake", "hf3fs"


class PlacementFailed(BaseReq):
    """Tells the schedulers, which answer /server_info, that placement has failed in the
    controller."""


class Placement(Feature):
    name, switch_key, state_key = "placement", SWITCH_PLACEMENT_KEY, "placement"
    fallback = "Choosing ranks as stock does."
    is_replicated = False

    def __init__(
        self, args: ServerArgs, config: MLAEvictionConfig, why_stock_cache: str | None
    ):
        super().__init__(config.wants(config.placement), config.placement)
        self._args, self._why_stock_cache = args, why_stock_cache

    def obstacle(self) -> str | None:
        if get_parallel().num_dp_ranks == 1:
            return "the server has one data-parallel rank"
        return why_conflicting(PLACEMENT_CONFLICTS, self._args)

    def default_obstacle(self) -> str | None:
        # `_args` has the value that the user gave, not the one that SGLang resolved.
        if (method := self._args.load_balance_method) != "auto":
            return f"--load-balance-method {method} was given"
        return self._why_stock_cache


class PlacementStatus(Placement):
    """The scheduler's side of placement. It only tracks the status, since the
    controller acts on a switch before the scheduler receives it."""

    def __init__(self, context: FeatureContext):
        args = context.scheduler.server_args
        super().__init__(args, context.config, context.why_stock_cache)
        self._cache = context.cache
        context.scheduler.add_message_handler(
            PlacementFailed, lambda _: self.mark_failed()
        )

    def activate(self, reporter: Reporter | None = None) -> None:
        # If placement can run, the controller logs its status and sets its gauges.
        super().activate(reporter if self.obstacle() else None)

    def add_to_init_info(self, info: State) -> None:
        if self._cache is not None and not self.obstacle():
            info[CAPACITY_KEY] = self._cache.capacity.tokens
            info[SHARED_STORE_KEY] = _has_shared_store(self._cache)


def _has_shared_store(cache: MLARadixCache) -> bool:
    """Whether every rank can read the contexts that another rank is using. That needs
    `write_through`, since other write policies do not store contexts in use."""
    controller = cache.cache_controller
    return (
        cache.capacity.has_storage
        and controller.write_policy == "write_through"
        and (
            controller.storage_backend_type in _NETWORK_BACKENDS
            or get_parallel().nnodes == 1
        )
    )
