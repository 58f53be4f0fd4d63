"""Admission on a prefill server, where a request is held before its KV sender exists.

The KV sender tells the decode server which rank has the request. Until then the decode
server reserves no memory for the request, and neither server's timeout runs.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from sglang.srt.runtime_context import get_parallel

from .controller import Verdict

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.scheduler import Scheduler

    from .queue_tracker import QueueTracker


def why_no_gate(scheduler: Scheduler) -> str | None:
    """Returns why a prefill server cannot hold requests before their bootstrap."""
    parallel = get_parallel()
    if (
        parallel.num_dp_ranks == 1
        or parallel.load_balance_method == "follow_bootstrap_room"
    ):
        return (
            "the decode server knows each request's rank, and reserves memory at once"
        )
    if parallel.pp_size > 1:
        return "its pipeline stages see a request's bootstrap at different times"
    if scheduler.disagg_prefill_bootstrap_queue.kv_manager.deferred_bootstrap:
        return "SGLang defers the bootstrap itself under `prefill_complete`"
    return None


class BootstrapGate:
    """Holds requests before their bootstrap. A request counts as admitted once it may
    bootstrap, and SGLang schedules it as usual from there."""

    def __init__(
        self,
        scheduler: Scheduler,
        queue: QueueTracker,
        catching_bugs: Callable[[], AbstractContextManager[None]],
    ):
        self._scheduler, self._queue = scheduler, queue
        self._catching_bugs = catching_bugs

    def release(self) -> list[Req]:
        """Returns the requests that may bootstrap now. Call it once an iteration."""
        queue, controller = self._queue, self._queue.controller
        with self._catching_bugs():
            queue.begin_pass(len(self._scheduler.running_reqs))
            released = list(filter(queue.is_still_ready, list(controller.ready)))
            for waiting, verdict in controller.verdicts(set()):
                is_busy = released or controller.prefilling
                if verdict is Verdict.HOLD or (verdict is Verdict.LAST and is_busy):
                    controller.held.delay_all()
                    break
                released.append(waiting.key)
            for req in released:
                queue.remove(req, is_admitted=True)
            return released
        return []

    def on_leave(self, reqs: list[Req]) -> None:
        with self._catching_bugs():
            for req in reqs:
                self._queue.remove(req, hung_up=True)
