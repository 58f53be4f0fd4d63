"""The scheduler's side of keep-alives: the feature's status, and the heartbeats."""

from __future__ import annotations

from ..conflicts import KEEP_ALIVE_CONFLICTS, why_conflicting
from ..keep_alive.heartbeats import HeartbeatSender
from .base import Feature
from .context import FeatureContext


class KeepAliveStatus(Feature):
    name = "keep_alive"
    fallback = "Waiting streams will get no keep-alives."
    is_replicated = False

    def __init__(self, context: FeatureContext):
        config = context.config
        interval_s, is_given = config.keep_alive_interval_s, config.keep_alive_s
        super().__init__(interval_s > 0, True if is_given else None)
        self._context, self._scheduler = context, context.scheduler
        self._heartbeats = HeartbeatSender(context.scheduler)
        self.detail = f"after {interval_s:g} s of silence"

    def obstacle(self) -> str | None:
        return why_conflicting(KEEP_ALIVE_CONFLICTS, self._scheduler.server_args)

    def default_obstacle(self) -> str | None:
        return self._context.why_stock_cache

    def on_intake(self) -> None:
        if self.is_on:
            # Not `catching_bugs`, whose generator would slow every scheduler iteration.
            try:
                self._heartbeats.send_if_due()
            except Exception as error:
                self.fall_back(error)
