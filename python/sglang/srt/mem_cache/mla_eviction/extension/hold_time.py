"""How long admission held a request, as reported in its reply and in the logs."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req
    from sglang.srt.observability.req_time_stats import SchedulerReqTimeStats

# The field's name in `meta_info`, in the logs and in a request's time stats.
KEY = "mla_hold_s"


def note_hold(req: Req, seconds: float) -> None:
    """Adds a hold that has just ended to the request's total."""
    setattr(req.time_stats, KEY, round((hold_s(req.time_stats) or 0.0) + seconds, 3))


def hold_s(stats: SchedulerReqTimeStats) -> float | None:
    """Returns None for a request that was never held."""
    return getattr(stats, KEY, None)
