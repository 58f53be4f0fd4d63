"""A scheduler's part in placement: it says what it keeps, and answers the switch."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from sglang.srt.managers.scheduler_components.internal_state import (
    UpdateRejected,
    _UpdateHandler,
)
from sglang.srt.runtime_context import get_disagg, get_memory, get_parallel

from ..config import MLAEvictionConfig, parse_config
from . import CAPACITY_KEY, PLACEMENT_KEY

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler

    from ..radix_cache import MLARadixCache
    from ..switch import UpdateHandlers

logger = logging.getLogger(__name__)


def obstacle() -> str | None:
    """Why ranks are not ours to choose."""
    if get_parallel().num_dp_ranks == 1:
        return "the server has one data-parallel rank"
    if get_parallel().load_balance_method == "follow_bootstrap_room":
        return "--load-balance-method follow_bootstrap_room fixes each request's rank"
    if get_memory().disable_radix_cache or get_disagg().disaggregation_mode == "decode":
        return "the server keeps no prefixes that would save it prefill"
    return None


class PlacementSwitch:
    """The controller has acted on an update by the time that it arrives here."""

    def __init__(self, scheduler: Scheduler, cache: MLARadixCache | None):
        raw = scheduler.server_args.mla_eviction_config
        wanted = parse_config(raw, MLAEvictionConfig).placement
        if wanted and (reason := obstacle()) and get_parallel().tp_rank == 0:
            logger.info("Placement stands aside: %s.", reason)
        self._is_on = wanted and not obstacle()
        self._cache = cache

    def add_to_init_info(self, info: dict[str, Any]) -> None:
        if self._cache is not None and not obstacle():
            info[CAPACITY_KEY] = self._cache.capacity.tokens

    def add_to_state(self, state: dict[str, Any]) -> None:
        state["mla_eviction"]["placement"] = self._is_on

    def update_handlers(self) -> UpdateHandlers:
        return {PLACEMENT_KEY: _UpdateHandler(_check, self._switch)}

    def _switch(self, key: str, value: float) -> None:
        self._is_on = bool(value)
        logger.info("%s is now %d.", key, value)


def _check(key: str, value: object) -> None:
    if value not in (0, 1):
        raise UpdateRejected(f"{key} must be 0 or 1, in an update with no other key.")
    if value and (reason := obstacle()):
        raise UpdateRejected(f"{key} cannot be switched on: {reason}.")
