"""Carries the time for which a request was held from the scheduler to its reply."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.scheduler import Scheduler

KEY = "mla_hold_s"


def note_hold(scheduler: Scheduler, req: Req, seconds: float) -> None:
    """Adds a hold that has just ended to the request's total."""
    stats = req.time_stats
    setattr(stats, KEY, getattr(stats, KEY, 0.0) + seconds)
