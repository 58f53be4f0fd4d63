"""Times the device's prefill passes, and estimates other prefills from those times."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from typing import NamedTuple

# A sample averages at most this many consecutive passes. It is also the number of
# samples kept for each size of pass.
_SAMPLE_LENGTH = 5
# Passes are grouped into sizes by their FLOPs, in steps of this factor.
_SIZE_RATIO = 4
# A decode pass that takes over twice the usual time has waited for another rank or for
# a pause. The usual time starts low and tracks a low quantile: with each pass, it rises
# or falls by at most these shares.
_FIRST_DECODE_S, _DECODE_RISE, _DECODE_FALL = 0.01, 0.001, 0.01


class PrefillTime(NamedTuple):
    """A fixed time for each pass, and a time for each FLOP. Both are 0 until passes
    have been timed."""

    pass_s: float = 0.0
    flop_s: float = 0.0
    # Caps the FLOPs counted for one pass, so that the fit is not extrapolated far
    # beyond the largest pass that was timed.
    most_flops: float = 0.0

    def seconds(self, passes: int, flops: float) -> float:
        return passes * self.pass_s + min(flops, passes * self.most_flops) * self.flop_s


class PrefillTimer:
    """Times each pass up to its result, from its launch or from the end of the previous
    pass, whichever is later. Reading a result waits for the device, so the time is
    right however far the host runs ahead."""

    def __init__(self) -> None:
        self.estimate = PrefillTime()
        # By the number of each pass: its launch time, and its FLOPs.
        self._in_flight: dict[int, tuple[float, int]] = {}
        self._launches, self._usual_s = 0, _FIRST_DECODE_S
        # `stalled_s` adds up the passes that have waited for other ranks or a pause.
        self._last_end_s = self._decode_s = self.stalled_s = 0.0
        # The seconds and FLOPs of each pass of the sample that is being taken.
        self._run: list[tuple[float, int]] = []
        self._follows_sample = False
        # By size, the mean seconds and FLOPs of a pass in the latest samples.
        self._samples: defaultdict[int, deque[tuple[float, float]]] = defaultdict(
            lambda: deque(maxlen=_SAMPLE_LENGTH)
        )

    def launched(self, number: int, now_s: float, flops: int) -> None:
        """`flops` is 0 for a pass whose duration is set by another rank's work."""
        self._in_flight[number] = now_s, flops

    def finished(self, number: int, now_s: float, launches: int) -> None:
        """`launches` counts all passes so far, since one result may cover several."""
        passes, self._launches = max(launches - self._launches, 1), launches
        if (launch := self._in_flight.pop(number, None)) is None:
            # A decode pass, whose result is read late if a prefill was launched since.
            if self._in_flight:
                now_s = min(now_s, self._last_end_s + self._decode_s)
            seconds, self._last_end_s = now_s - self._last_end_s, now_s
            self._decode_s, usual_s = seconds / passes, self._usual_s
            least_s = max(self._decode_s, usual_s / (1 + _DECODE_FALL * passes))
            self._usual_s = min(least_s, usual_s * (1 + _DECODE_RISE * passes))
            self.stalled_s += seconds * (self._decode_s > 2 * self._usual_s)
            return
        launch_s, flops = launch
        seconds, self._last_end_s = now_s - max(launch_s, self._last_end_s), now_s
        if flops:
            self._run.append((seconds, flops))
        else:
            self.stalled_s += seconds
        # A slow launch of the next pass delays this result, and makes the next pass
        # look shorter. So consecutive passes are averaged into one sample, and a
        # partial sample that follows a full one is dropped.
        is_whole = len(self._run) == _SAMPLE_LENGTH
        if is_whole or not self._in_flight:
            if self._run and (is_whole or not self._follows_sample):
                self._add_sample()
            self._run, self._follows_sample = [], bool(self._in_flight)

    def _add_sample(self) -> None:
        seconds, flops = (sum(x) / len(x) for x in zip(*self._run, strict=True))
        self._samples[int(math.log(flops, _SIZE_RATIO))].append((seconds, flops))
        # Medians, since a pass may have compiled a kernel or waited out a pause.
        medians = [
            sorted(each, key=lambda s: s[0] / s[1])[(len(each) - 1) // 2]
            for _, each in sorted(self._samples.items())
            if len(each) > 1
        ]
        if not medians:
            return
        # Fit a line through the medians of the smallest and the largest size.
        (low_s, low_flops), (high_s, high_flops) = medians[0], medians[-1]
        span_flops = high_flops - low_flops or 1
        pass_s = (low_s * high_flops - high_s * low_flops) / span_flops
        pass_s = min(max(pass_s, 0.0), high_s)
        flop_s = (high_s - pass_s) / high_flops
        self.estimate = PrefillTime(pass_s, flop_s, _SIZE_RATIO * high_flops)
