"""One clock for all the ranks that share a waiting queue.

The rank that receives requests reads the time, and sends it to the others along with
them. Each rank so sees the same time in the same pass, and may decide by it.
"""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.runtime_context import get_parallel, get_schedule

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler

# A tick makes one pass's broadcast non-empty. Holds and hints last far longer.
TICK_S = 0.1
# Ranks can only count their way to a stall, since their own clocks differ. A forward
# pass takes over a millisecond and an idle turn of the event loop over 10 us, so either
# count is at least ten ticks.
_STALL_PASSES, _STALL_TURNS = 1_000, 100_000


class Tick(AbortReq):
    """The first rank's time. It aborts nothing, and has that type only to travel as
    SGLang's timeouts do: to exactly the ranks of one waiting queue."""

    now_s: float = 0.0
    measured: tuple[float, ...] = ()


class Clock:
    """Seconds since `start`, before which it costs nothing."""

    def __init__(self, scheduler: Scheduler):
        self._scheduler = scheduler
        parallel = get_parallel()
        ranks = parallel.attn_tp_size * parallel.attn_cp_size * parallel.pp_size
        self._is_alone = ranks == 1
        self._started_s: float | None = None
        self._received_s = 0.0
        self._own_measured: tuple[float, ...] = ()
        self._received_measured: tuple[float, ...] = ()
        # Since the last tick.
        self._passes = self._turns = 0
        self._recv_interval = get_schedule().scheduler_recv_interval

    def start(self) -> None:
        """Starts the clock, unless it runs. All ranks call this in the same pass."""
        if self._started_s is not None:
            return
        self._started_s = time.monotonic()
        self._scheduler.add_message_handler(Tick, self._set)

    def now_s(self) -> float:
        return self._own_s() if self._is_alone else self._received_s

    def first_ranks(self, measured: tuple[float, ...]) -> tuple[float, ...]:
        """Takes what this rank has measured by its own clock, and returns what the
        first rank had at the last tick. That is empty until a tick has brought it."""
        self._own_measured = tuple(measured)
        return measured if self._is_alone else self._received_measured

    def _own_s(self) -> float:
        return 0.0 if self._started_s is None else time.monotonic() - self._started_s

    def due_ticks(self) -> list[Tick]:
        """Returns what the first rank should send along with the requests. A tick is
        due until it has arrived, since --scheduler-recv-interval drops most."""
        if self._is_alone or (now_s := self._own_s()) < self._received_s + TICK_S:
            return []
        # An empty id would name every request.
        return [Tick(rid=__name__, now_s=now_s, measured=self._own_measured)]

    def count_turn(self, passes: int) -> None:
        """Counts a turn of the event loop, and the forward passes since the last one.
        Raises on all ranks alike if no tick has come for far too many."""
        if self._is_alone:
            return
        self._turns, self._passes = self._turns + 1, self._passes + passes
        if (
            self._passes > _STALL_PASSES + self._recv_interval
            or self._turns > _STALL_TURNS + self._recv_interval
        ):
            self._passes = self._turns = 0
            raise RuntimeError("The clock that the ranks share has stalled.")

    def _set(self, tick: Tick) -> None:
        # SGLang replays the aborts that came while the KV cache was released.
        self._received_s = max(self._received_s, tick.now_s)
        self._received_measured = tick.measured
        self._passes = self._turns = 0
