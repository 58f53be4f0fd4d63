"""Starts the keep-alives in one HTTP server process."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..config import config_of
from ..feature import STOCK_CACHE_KEY
from .liveness import Liveness
from .middleware import add_keep_alives

if TYPE_CHECKING:
    from starlette.applications import Starlette

    from sglang.srt.entrypoints.http_server import _GlobalState


def start_keep_alives(app: Starlette, state: _GlobalState) -> Liveness | None:
    """Returns what has to see the manager's dispatches, or None if the flag has no
    effect on this server."""
    # Late, since that module imports this one.
    from sglang.srt.entrypoints.http_server import HEALTH_CHECK_TIMEOUT

    config = config_of(state.tokenizer_manager.server_args)
    if STOCK_CACHE_KEY in state.scheduler_info and not config.keep_alive_s:
        return None
    liveness = Liveness(state.tokenizer_manager, HEALTH_CHECK_TIMEOUT)
    add_keep_alives(app, config.keep_alive_interval_s, liveness)
    return liveness
