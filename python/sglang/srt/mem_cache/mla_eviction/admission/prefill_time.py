"""Estimates how long this rank's prefills take, by the clock that its peers share."""

from __future__ import annotations

# The usual pass is averaged over about this many.
_PASSES_REMEMBERED = 256
# A pass may wait for a pause of the engine, or under DP attention for a rank with
# longer contexts. So one reading counts for at most this many usual ones.
_SLOWEST_PASS, _SLOWEST_PREFILL = 1.25, 4


class PrefillTimeEstimator:
    def __init__(self, memory_flops: int, now_s: float, has_overlap: bool = False):
        """Averages the time of prefill over about the last `memory_flops`."""
        self._memory_flops, self._read_s = memory_flops, now_s
        self._has_overlap = has_overlap
        self._pass_s = self._passes_seen = 0.0
        self._prefill_s = self._prefill_flops = 0.0
        # Since the last reading.
        self._passes = self._flops = 0
        self._was_idle = self._follows_prefill = False
        self._has_peer = self._follows_peer = False

    def seconds(self, flops: float) -> float:
        """Returns the time to prefill that much, or 0 until a prefill has been
        timed."""
        return flops * self._prefill_s / (self._prefill_flops or 1)

    def count(self, passes: int, prefill_flops: int = 0) -> None:
        """Counts passes that ran this rank's own requests, and their prefill FLOPs."""
        self._passes += passes
        self._flops += prefill_flops

    def count_peer_prefill(self) -> None:
        """Notes a pass that will take as long as another rank's larger prefill."""
        self._has_peer = True

    def count_idle(self) -> None:
        """Notes a turn of the event loop that ran no pass."""
        self._was_idle = True

    def read(self, now_s: float) -> float:
        """Times the passes counted since the last reading. Returns the seconds since
        then that were not spent waiting for other ranks."""
        if (elapsed_s := now_s - self._read_s) <= 0:
            return 0.0
        passes, flops, own_s = self._passes, self._flops, elapsed_s
        if not self._was_idle:
            # With overlap scheduling, a pass's time shows one reading late.
            if self._follows_peer if self._has_overlap else self._has_peer:
                self._time_prefill(0.0, flops if self._has_overlap else 0)
            elif flops or self._follows_prefill:
                self._time_prefill(elapsed_s - passes * self._pass_s, flops)
            elif passes:
                self._time_passes(elapsed_s / passes, passes)
            own_s = passes * self._pass_s + self.seconds(flops)
        self._read_s, self._follows_prefill = now_s, flops > 0
        self._passes, self._flops, self._was_idle = 0, 0, False
        self._follows_peer = self._has_peer
        self._has_peer = False
        return own_s

    def _time_prefill(self, seconds: float, flops: int) -> None:
        if flops and self._prefill_flops > flops:
            seconds = min(
                seconds, _SLOWEST_PREFILL * self.seconds(flops) + self._pass_s
            )
        kept = 1 / (1 + flops / self._memory_flops)
        self._prefill_s = max(self._prefill_s * kept + seconds, 0.0)
        self._prefill_flops = self._prefill_flops * kept + flops

    def _time_passes(self, each_s: float, passes: int) -> None:
        if self._passes_seen:
            each_s = min(each_s, _SLOWEST_PASS * self._pass_s)
        self._passes_seen = min(self._passes_seen, _PASSES_REMEMBERED) + passes
        self._pass_s += (each_s - self._pass_s) * passes / self._passes_seen
