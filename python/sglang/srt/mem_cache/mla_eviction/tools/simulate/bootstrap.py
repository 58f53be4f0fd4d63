"""A prefill server's bootstrap queue. The simulated node replaces the handshake."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING

from sglang.srt.disaggregation.prefill import PrefillBootstrapQueue
from sglang.srt.managers.scheduler_components.request_list import (
    IndexedReqList,
    ListKind,
    move,
)

if TYPE_CHECKING:
    from sglang.srt.managers.io_struct import AbortReq
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.scheduler import Scheduler


class SimulatedBootstrap(PrefillBootstrapQueue):
    """A request waits here until the decode server has reserved its memory."""

    def __init__(self, scheduler: Scheduler, on_sender: Callable[[str], None]):
        """Leaves out SGLang's constructor, which starts a transfer engine."""
        self.scheduler, self._on_sender = scheduler, on_sender
        self.request_retirer = scheduler.request_retirer
        self.max_input_len = scheduler.max_req_input_len
        self.kv_manager = SimpleNamespace(deferred_bootstrap=None)
        self.queue = IndexedReqList(ListKind.PD_BOOTSTRAP, abort=self._abort)
        self.room_waiters = IndexedReqList(ListKind.PD_ROOM_WAITERS)

    def create_sender(self, req: Req, num_kv_heads: int) -> None:
        self._on_sender(req.rid)

    def reserved(self, rid: str) -> None:
        for req in [req for req in self.queue if req.rid == rid]:
            move([req], self.scheduler.waiting_queue)
            req.time_stats.set_wait_queue_entry_time()
            req.arrival_processed_tokens = self.scheduler.processed_tokens_counter

    def _abort(self, recv_req: AbortReq) -> None:
        for req in [req for req in self.queue if recv_req.matches(req.rid)]:
            self.request_retirer.abort(req, finished_reason=recv_req.finished_reason)
