"""Patches SGLang to call `WeightsTag`, and gives the drain time to finish."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .seams import WEIGHT_UPDATER, WEIGHT_UPDATES
from .wrapping import wrap

if TYPE_CHECKING:
    from sglang.srt.managers.io_struct import BaseReq
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.scheduler_components.weight_updater import (
        SchedulerWeightUpdaterManager,
    )


def install() -> None:
    wrap("managers.scheduler.Scheduler._maybe_namespace_elastic_radix_cache", _tag)
    wrap("managers.scheduler.Scheduler.attach_hicache_storage_wrapped", _attach_storage)
    for method in WEIGHT_UPDATES:
        wrap(f"{WEIGHT_UPDATER}.{method}", _update_weights)


def _tag(original: Callable[..., None], scheduler: Scheduler, req: Req) -> None:
    original(scheduler, req)
    if scheduler.weights_tag is not None:
        scheduler.weights_tag.on_request(req)


def _update_weights(
    original: Callable[..., Any],
    manager: SchedulerWeightUpdaterManager,
    request: BaseReq,
) -> Any:
    output = original(manager, request)
    if (tag := manager.scheduler.weights_tag) is not None:
        tag.on_weights_update(request, output.success)
    return output


def _attach_storage(
    original: Callable[..., Any], scheduler: Scheduler, request: BaseReq
) -> Any:
    output = original(scheduler, request)
    if output.success and scheduler.weights_tag is not None:
        scheduler.weights_tag.on_storage_attached()
    return output


def set_extra_exit_time(seconds: float) -> None:
    """Gives the schedulers `seconds` longer to exit before SGLang sends SIGKILL."""
    total_s = _stock_exit_time_s() + seconds
    # Set both, since `rust_server.shutdown` copies the constant at import time.
    for name in ("managers.tokenizer_manager", "rust_server.shutdown"):
        if (module := sys.modules.get(f"sglang.srt.{name}")) is not None:
            vars(module)["_SCHEDULER_EXIT_TIMEOUT_SECS"] = total_s


@functools.cache
def _stock_exit_time_s() -> float:
    from sglang.srt.managers.tokenizer_manager import _SCHEDULER_EXIT_TIMEOUT_SECS

    return _SCHEDULER_EXIT_TIMEOUT_SECS
