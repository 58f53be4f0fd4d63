"""Reports a request's hold time in its last `meta_info`, and in the time stats log.

The upstream series adds a field to SGLang's messages. A plugin cannot add fields, so it
uses the `customized_info` of a request's last output, or an abort's finish reason.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..extension.hold_time import KEY, hold_s

if TYPE_CHECKING:
    from sglang.srt.managers.io_struct import AbortReq, RequestOutputStats
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.tokenizer_manager import ReqState, TokenizerManager
    from sglang.srt.observability.req_time_stats import SchedulerReqTimeStats

# ---- In the scheduler ----


def with_hold_times(streamer: Any, has_rust_server: bool) -> type:
    """Returns a subclass of the output streamer that reports hold times. It adds data
    only in steps in which a held request finishes."""

    class ForRust(streamer):
        def get_request_stats(self, req: Req, completion_tokens: int) -> dict[str, Any]:
            stats = super().get_request_stats(req, completion_tokens)
            if (seconds := hold_s(req.time_stats)) is not None:
                stats[KEY] = seconds
            return stats

    class ForPython(streamer):
        has_additional_customized_info = True

        def __init__(self, **fields: Any):
            super().__init__(**fields)
            self._ended_holds: dict[str, float] = {}

        def build_request_stats(self, req: Req) -> RequestOutputStats:
            seconds = hold_s(req.time_stats)
            if seconds is not None and req.finished() and self.is_generation:
                self._ended_holds[req.rid] = seconds
            return super().build_request_stats(req)

        def should_build_additional_customized_info(self) -> bool:
            return bool(self._ended_holds) or self._has_other_info()

        def build_additional_customized_info(self, reqs: list[Req]) -> dict[str, list]:
            info = {}
            if self._has_other_info():
                info.update(super().build_additional_customized_info(reqs))
            if self._ended_holds:
                info[KEY] = [self._ended_holds.get(req.rid) for req in reqs]
                self._ended_holds.clear()
            return info

        def _has_other_info(self) -> bool:
            return (
                streamer.has_additional_customized_info
                and super().should_build_additional_customized_info()
            )

    return ForRust if has_rust_server else ForPython


def add_to_abort(scheduler: Scheduler, abort: AbortReq, req: Req) -> None:
    # SGLang removes the request from the queue only after it sends the abort. Remove
    # the request now, so that its hold has ended and can be reported.
    if req.owner_list is scheduler.waiting_queue:
        scheduler.waiting_queue._leave([req])
    seconds = hold_s(req.time_stats)
    if seconds is not None and scheduler.rust_server is None:
        # Sent as a string, since a finish reason cannot hold a float over msgpack.
        abort.finished_reason = {**(abort.finished_reason or {}), KEY: str(seconds)}


def add_to_log(original: Callable[..., str], stats: SchedulerReqTimeStats) -> str:
    seconds = hold_s(stats)
    return original(stats) + ("" if seconds is None else f", {KEY}={seconds}")


# ---- In the tokenizer manager ----


def read_from_output(
    original: Callable[..., None],
    meta_info: dict,
    state: ReqState,
    customized_info: dict,
    index: int,
    finish_reason: dict | None,
) -> None:
    """Copies the hold time to `meta_info`. SGLang's own code would wrap the value in a
    list, and add the key to every request of the batch."""
    if KEY in customized_info:
        if (seconds := customized_info[KEY][index]) is not None:
            meta_info[KEY] = seconds
        customized_info = {k: v for k, v in customized_info.items() if k != KEY}
    original(meta_info, state, customized_info, index, finish_reason)


def read_from_abort(
    original: Callable[..., None], manager: TokenizerManager, abort: AbortReq
) -> None:
    seconds = (abort.finished_reason or {}).pop(KEY, None)
    state = manager.rid_to_state.get(abort.rid)
    original(manager, abort)
    if seconds is not None and state is not None and state.out_list:
        state.out_list[-1]["meta_info"][KEY] = float(seconds)
