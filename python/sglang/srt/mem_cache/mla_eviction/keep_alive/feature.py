"""A scheduler's side of the keep-alives: their status, and its heartbeats."""

from __future__ import annotations

import itertools
import time
from typing import TYPE_CHECKING

from ..conflicts import why_conflicting
from ..feature import Feature
from .heartbeats import heartbeats

if TYPE_CHECKING:
    from ..runtime import Runtime

# Under a queue limit, a stream's first keep-alive waits for one.
_HEARTBEAT_S = 0.25


class KeepAliveStatus(Feature):
    name = "keep_alive"
    fallback = "Streams that wait will fall silent."
    is_replicated = False

    def __init__(self, runtime: Runtime):
        config = runtime.config
        interval_s, is_given = config.keep_alive_interval_s, config.keep_alive_s
        super().__init__(interval_s > 0, True if is_given else None)
        self._runtime, self._scheduler = runtime, runtime.scheduler
        self._due_s = 0.0
        self.detail = f"after {interval_s:g} s of silence"

    def obstacle(self) -> str | None:
        return why_conflicting(self.name, self._scheduler.server_args)

    def default_obstacle(self) -> str | None:
        return self._runtime.why_stock_cache

    def on_intake(self) -> None:
        scheduler = self._scheduler
        if (
            not self.is_on
            or not self._runtime.is_first_rank
            # Any message passes a health check, which a paused server has to fail.
            or scheduler.pause_state.paused
            or (now_s := time.monotonic()) < self._due_s
        ):
            return
        self._due_s = now_s + _HEARTBEAT_S
        with self.guarded():
            reqs = itertools.chain.from_iterable(scheduler.request_lists().values())
            for heartbeat in heartbeats(reqs):
                scheduler.ipc_channels.send_to_tokenizer.send_output(heartbeat)
