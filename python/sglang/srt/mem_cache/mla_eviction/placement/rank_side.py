"""A scheduler's part in placement: it reports its capacity, and the status."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.environ import envs
from sglang.srt.managers.io_struct import BaseReq
from sglang.srt.managers.scheduler_components.internal_state import UpdateRejected
from sglang.srt.runtime_context import get_disagg, get_parallel
from sglang.srt.utils.common import TypeBasedDispatcher

from ..feature import Feature, StatusReporter
from . import CAPACITY_KEY, PLACEMENT_KEY

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.server_args import ServerArgs

    from ..radix_cache import MLARadixCache


class PlacementFailed(BaseReq):
    """From the controller to the schedulers, which answer /server_info."""


class Placement(Feature):
    """The controller and each scheduler have one, and keep the same status."""

    name, switch_key, state_key = "placement", PLACEMENT_KEY, "placement"
    fallback = "Choosing ranks as stock does."
    is_replicated = False

    def __init__(self, args: ServerArgs, is_wanted: bool):
        super().__init__(is_wanted)
        # Not get_memory(), which the controller's role may not read.
        self._has_no_cache = resolving_view(args).disable_radix_cache

    def obstacle(self) -> str | None:
        if get_parallel().num_dp_ranks == 1:
            return "the server has one data-parallel rank"
        if get_parallel().load_balance_method == "follow_bootstrap_room":
            return "follow_bootstrap_room fixes each request's rank"
        if self._has_no_cache or get_disagg().disaggregation_mode == "decode":
            return "the server keeps no prefixes that would save it prefill"
        if envs.SGLANG_RUST_SERVER.get():
            return "the Rust server's requests do not pass the data-parallel controller"
        return None


class PlacementStatus(Placement):
    """The controller has acted on an update by the time that it arrives here."""

    def __init__(
        self, scheduler: Scheduler, cache: MLARadixCache | None, is_wanted: bool
    ):
        super().__init__(scheduler.server_args, is_wanted)
        self._cache = cache
        scheduler._request_dispatcher += TypeBasedDispatcher(
            [(PlacementFailed, lambda _: self.mark_failed())]
        )

    def activate(self, reporter: StatusReporter | None = None) -> None:
        # A controller that gets the requests has the log line and the gauges.
        super().activate(reporter if self.obstacle() else None)

    def add_to_init_info(self, info: dict[str, Any]) -> None:
        if self._cache is not None and not self.obstacle():
            info[CAPACITY_KEY] = self._cache.capacity.tokens

    def check_switch(self, key: str, value: object) -> None:
        if value not in (0, 1):
            raise UpdateRejected(
                f"{key} must be 0 or 1, in an update with no other key."
            )
        super().check_switch(key, value)
