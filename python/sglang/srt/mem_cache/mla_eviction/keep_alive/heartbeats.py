"""The message in which a scheduler lists its streaming requests."""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import msgspec

from sglang.srt.managers.io_struct import HealthCheckOutput
from sglang.srt.runtime_context import get_parallel

from ..extension.client_timeout import may_stream

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.scheduler import Scheduler

# Short, because under --max-queued-requests a stream's first keep-alive has to wait for
# a heartbeat.
_INTERVAL_S = 0.25


class HeartbeatSender:
    def __init__(self, scheduler: Scheduler):
        self._scheduler, self._due_s = scheduler, 0.0
        # The other ranks of this waiting queue have the same requests.
        self._is_first_rank = (
            scheduler.metrics_collector_context.is_stats_logging_rank
            and not get_parallel().pp_rank
        )

    def send_if_due(self) -> None:
        scheduler = self._scheduler
        if (
            not self._is_first_rank
            # Any message from a scheduler makes a health check pass, and a paused
            # server has to fail health checks.
            or scheduler.pause_state.paused
            or (now_s := time.monotonic()) < self._due_s
        ):
            return
        self._due_s = now_s + _INTERVAL_S
        reqs = itertools.chain.from_iterable(scheduler.request_lists().values())
        for heartbeat in heartbeats(reqs):
            scheduler.ipc_channels.send_to_tokenizer.send_output(heartbeat)


def heartbeats(reqs: Iterable[Req]) -> Iterator[HealthCheckOutput]:
    """Yields one heartbeat for each HTTP worker that has a stream among `reqs`."""
    rids: defaultdict[str | None, list[str]] = defaultdict(list)
    for req in reqs:
        if may_stream(req):
            rids[req.http_worker_ipc].append(req.rid)
    for worker, own in rids.items():
        # Every front end can decode and relay HealthCheckOutput, and stock front ends
        # ignore its content.
        text = msgspec.json.encode(own).decode()
        yield HealthCheckOutput(rid=text, http_worker_ipc=worker)


def named_in(message: HealthCheckOutput) -> list[str]:
    """Returns the rids in a heartbeat. SGLang's own health check reply has none."""
    return msgspec.json.decode(message.rid or "[]", type=list[str])
