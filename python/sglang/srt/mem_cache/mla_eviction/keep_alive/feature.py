"""The keep-alives' status. A scheduler keeps it, since it answers /server_info."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..conflicts import why_conflicting
from ..feature import Feature

if TYPE_CHECKING:
    from ..runtime import Runtime


class KeepAliveStatus(Feature):
    name = "keep_alive"

    def __init__(self, runtime: Runtime):
        interval_s = runtime.config.keep_alive_interval_s
        super().__init__(interval_s > 0)
        self._args = runtime.scheduler.server_args
        self.detail = f"after {interval_s:g} s of silence"

    def obstacle(self) -> str | None:
        return why_conflicting(self.name, self._args)
