"""How long idle tokens have waited, and whether they were used again."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import msgspec
import numpy as np

from .covariates import Covariates

# Level k takes one request in 2^(k+1) and so keeps it for longer: bounded memory holds
# all recent traffic and an ever thinner sample of the old. Eight levels reach back
# about as far as the age bins do, and their rows take a millisecond to fit.
_LEVELS, _LEVEL_ROWS = 8, 2048
# Habits change, so what happened in the latest requests counts in full, and all before
# that for little. Fewer requests than this would not hold enough reuses to fit.
_RECENT_REQUESTS, _OLD_WEIGHT = 1200, 0.1
_STILL_IDLE = np.iinfo(np.int64).max


class Sample(msgspec.Struct, gc=False):
    row: int
    serial: int


class Observations(NamedTuple):
    """Idle periods from age 0 on. A negative weight discounts the start of another."""

    covariates: np.ndarray
    weight: np.ndarray
    # What has not come back yet counts for the time that it has waited so far.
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
        # Long runs matter more to the cache, but are still a single observation.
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
