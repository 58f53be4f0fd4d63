"""One clock for all the ranks that share a waiting queue.

The rank that receives requests reads the time, and broadcasts it along with the
requests. So every rank sees the same time in the same pass, and can base decisions on
it.
"""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.runtime_context import get_parallel, get_schedule

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler

# Each tick makes one pass's broadcast non-empty, so ticks are kept infrequent. Holds
# and hints last far longer than this interval.
TICK_S = 0.1
# The ranks' own clocks differ, so they detect missing ticks by counting passes and
# event loop iterations. A forward pass takes over 1 ms and an idle iteration over 10
# us, so either limit lasts at least ten ticks.
_STALL_PASSES, _STALL_TURNS = 1_000, 100_000


class Tick(AbortReq):
    """Carries the first rank's time. A tick aborts nothing. It subclasses AbortReq only
    to be routed like SGLang's timeout aborts: to exactly the ranks that share one
    waiting queue."""

    now_s: float = 0.0
    measured: tuple[float, ...] = ()


class Clock:
    """Counts the seconds since `start`. The clock has no overhead until then."""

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
        """Starts the clock if it is not running. All ranks call this in the same
        pass."""
        if self._started_s is not None:
            return
        self._started_s = time.monotonic()
        self._scheduler.add_message_handler(Tick, self._set)

    def now_s(self) -> float:
        return self._own_s() if self._is_alone else self._received_s

    def first_ranks(self, measured: tuple[float, ...]) -> tuple[float, ...]:
        """Stores this rank's measurements, and returns the first rank's measurements as
        of the last tick. The result is empty until a tick has delivered them."""
        self._own_measured = tuple(measured)
        return measured if self._is_alone else self._received_measured

    def _own_s(self) -> float:
        return 0.0 if self._started_s is None else time.monotonic() - self._started_s

    def due_ticks(self) -> list[Tick]:
        """Returns the ticks that the first rank should send along with the requests. A
        tick is sent again until one arrives, since --scheduler-recv-interval drops most
        of them."""
        if self._is_alone or (now_s := self._own_s()) < self._received_s + TICK_S:
            return []
        # An abort with an empty rid would match every request.
        return [Tick(rid=__name__, now_s=now_s, measured=self._own_measured)]

    def count_turn(self, passes: int) -> None:
        """Counts one iteration of the event loop, and the forward passes since the
        previous iteration. Raises on every rank alike if either count grows too large
        without a tick."""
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
        # Old ticks can arrive late, since SGLang replays the aborts that it received
        # while the KV cache was released.
        self._received_s = max(self._received_s, tick.now_s)
        self._received_measured = tick.measured
        self._passes = self._turns = 0
