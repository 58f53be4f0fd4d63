"""SGLang's data-parallel controller, with no sockets and no processes of its own."""

from __future__ import annotations

import functools
import math
import random
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from sglang.srt.managers import data_parallel_controller as stock
from sglang.srt.managers import io_struct
from sglang.srt.runtime_context import get_parallel

from ...features.dispatcher import Dispatcher
from ...plugin.dispatch_hook import set_dispatch_policy
from ..routing import Router
from .clients import Send
from .rank import Rank, request_id

if TYPE_CHECKING:
    from sglang.srt.managers.load_snapshot import LoadSnapshot
    from sglang.srt.managers.scheduler import Scheduler


class _Socket:
    def __init__(self, on_send: Callable[[], None]):
        self.send = self.send_pyobj = lambda *_, **__: on_send()


class _Reports:
    """Delays each load report until its timestamp, as a rank's clock may be ahead."""

    def __init__(self, ranks: int):
        self.queues: list[deque[LoadSnapshot]] = [deque() for _ in range(ranks)]
        # When each rank was last sent a request.
        self.sent_s = [-math.inf] * ranks

    def read_all(self) -> list[LoadSnapshot]:
        now_s = time.time()
        for queue in self.queues:
            while len(queue) > 1 and queue[1].timestamp <= now_s:
                queue.popleft()
        due = (q[0] for q in self.queues if q and q[0].timestamp <= now_s)
        return [self._repeated_if_idle(report, now_s) for report in due]

    def _repeated_if_idle(self, report: LoadSnapshot, now_s: float) -> LoadSnapshot:
        """Refreshes an idle rank's report. A real idle rank keeps reporting, but the
        simulation does not run idle ranks."""
        is_empty = not (report.num_running_reqs or report.num_total_tokens)
        if is_empty and report.timestamp > self.sent_s[report.dp_rank]:
            return msgspec.structs.replace(report, timestamp=now_s)
        return report


class _Controller(stock.DataParallelController):
    """Sets only what dispatch reads, since SGLang's constructor starts a server."""

    def __init__(self, scheduler: Scheduler, ranks: int):
        self.server_args = scheduler.server_args
        self.max_total_num_tokens = scheduler.max_total_num_tokens
        self._scheduler_init_infos = [scheduler.get_init_info()]
        self.last_rank = 0
        self.workers = [
            _Socket(functools.partial(setattr, self, "last_rank", rank))
            for rank in range(ranks)
        ]
        self.status, self._active_workers = [True] * ranks, list(range(ranks))
        self._draining_slots: set[int] = set()
        self.round_robin_counter, self._last_refresh_time = 0, 0.0
        self.dp_budget = stock.DPBudget(ranks)
        self.load_snapshot_reader = _Reports(ranks)
        method = get_parallel().load_balance_method
        self.dispatching = getattr(self, f"{method}_scheduler")
        self.refresh_load_budget_on_dispatch = method.startswith("total_")
        self.init_dispatcher()


class ControllerRouter(Router):
    """Dispatches as a server does: by --load-balance-method, or by our placement."""

    def __init__(self, scheduler: Scheduler, frontend: Rank, ranks: int):
        super().__init__(ranks)
        self._frontend, self.has_placement = frontend, False
        self._random = random.Random(0)
        # Every rank is a fork of one Scheduler, which was built with a DP size of 1.
        with get_parallel().override(num_dp_ranks=ranks):
            self._controller = controller = _Controller(scheduler, ranks)
            if getattr(scheduler, "mla_eviction", None) is not None:
                set_dispatch_policy(controller, dispatcher := Dispatcher(controller))
                self.has_placement = dispatcher.is_on
        self.reads_loads = (
            self.has_placement or controller.refresh_load_budget_on_dispatch
        )

    def choose(self, sent: Send, now_s: float) -> int:
        self._frontend.clock.now_s = now_s
        request = self._frontend.request(sent)[0]
        # A real router gives each request to a prefill server a random bootstrap room.
        request.bootstrap_room = self._random.getrandbits(63)
        self._controller._request_dispatcher(request)
        rank = self._controller.last_rank
        self._controller.load_snapshot_reader.sent_s[rank] = time.time()
        return rank

    def aborted(self, sent: Send, now_s: float) -> None:
        self._frontend.clock.now_s = now_s
        abort = io_struct.AbortReq(rid=request_id(sent.turn, sent.attempt))
        self._controller._request_dispatcher(abort)

    def reported(self, rank: int, report: LoadSnapshot) -> None:
        report.dp_rank = rank
        self._controller.load_snapshot_reader.queues[rank].append(report)
