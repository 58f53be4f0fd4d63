"""The hazard model's data: how long tokens were idle, and whether they were reused.

An idle period that has not ended in a reuse is right-censored: it counts for the time
observed so far, with no reuse.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import msgspec
import numpy as np

from .covariates import Covariates

# Each level is a ring buffer. Level k gets one request in 2^(k+1), so higher levels are
# overwritten more slowly, and bounded memory holds all recent traffic and an ever
# thinner sample of older traffic. Eight levels reach back about as far as the age bins
# do, and fitting their rows takes a millisecond.
_LEVELS, _LEVEL_ROWS = 8, 2048
# Traffic changes, so idle time and reuses within the latest requests have full weight,
# and earlier ones have little. A shorter window would hold too few reuses to fit.
_RECENT_REQUESTS, _OLD_WEIGHT = 1200, 0.1
_STILL_IDLE = np.iinfo(np.int64).max


class Sample(msgspec.Struct, gc=False):
    row: int
    serial: int


class Observations(NamedTuple):
    """Idle periods, each starting at age 0. If a period began before the recent window,
    an extra row with a negative weight discounts the part before the window."""

    covariates: np.ndarray
    weight: np.ndarray
    # The age at reuse, or the age observed so far if the period is right-censored.
    age: np.ndarray
    reused: np.ndarray


class Samples:
    def __init__(self) -> None:
        rows = _LEVELS * _LEVEL_ROWS
        self._serial = np.zeros(rows, np.int64)  # 0 marks an empty row
        self._covariates = np.zeros((len(Covariates._fields), rows), np.int64)
        self._weight = np.zeros(rows)
        self._idle_from = np.zeros(rows, np.int64)
        self._idle_until = np.zeros(rows, np.int64)
        self._reused = np.zeros(rows, bool)
        self._serials = itertools.count(1)
        self._written = [0] * _LEVELS

    def open_sample(
        self, covariates: Covariates, tokens: int, request: int, now: int
    ) -> Sample:
        """Starts timing tokens that have just become idle."""
        level = min((request & -request).bit_length(), _LEVELS) - 1
        row = level * _LEVEL_ROWS + self._written[level] % _LEVEL_ROWS
        self._written[level] += 1
        self._serial[row] = serial = next(self._serials)
        for column, value in enumerate(covariates):
            self._covariates[column, row] = value
        # The square root is a compromise: a long segment matters more to the cache, but
        # is still a single observation.
        self._weight[row] = math.sqrt(tokens)
        self._idle_from[row], self._idle_until[row] = now, _STILL_IDLE
        self._reused[row] = False
        return Sample(row, serial)

    def close_sample(self, sample: Sample, now: int, reused: bool) -> None:
        if self._serial[sample.row] == sample.serial:
            self._idle_until[sample.row] = now
            self._reused[sample.row] = reused

    def observations(self, now: int) -> Observations | None:
        if not len(rows := np.flatnonzero(self._serial)):
            return None
        weight = self._weight[rows]
        # Not sum(), whose order of additions depends on the processor.
        weight *= len(rows) / np.cumsum(weight)[-1]
        since = self._idle_from[rows]
        age = np.minimum(self._idle_until[rows], now) - since
        old_age = now - _RECENT_REQUESTS - since
        is_old = old_age >= age
        weight[is_old] *= _OLD_WEIGHT
        began_old = np.flatnonzero(~is_old & (old_age > 0))
        return Observations(
            self._covariates[:, np.append(rows, rows[began_old])],
            np.append(weight, (_OLD_WEIGHT - 1) * weight[began_old]),
            np.append(age, old_age[began_old]),
            np.append(self._reused[rows], np.zeros(len(began_old), bool)),
        )
