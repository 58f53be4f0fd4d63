"""Learns how soon idle tokens are used again.

The hazard of reuse (reuses per request of idle time) is a falling prior times one
multiplier from each of a few tables. A Poisson fit updates the tables in turn: each
entry becomes observed reuses over expected reuses, shrunk toward 1.

Ranks must agree to the last bit, so this uses arithmetic and square roots alone:
exp, log and BLAS round differently from one processor to the next.
"""

from __future__ import annotations

import bisect
import enum
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np


class Kind(enum.IntEnum):
    """What a run of tokens was to the last request that used it."""

    SHARED = 0  # seen before, in other conversations
    CONTEXT = 1  # the earlier turns of its own conversation
    NEW = 2  # the rest of the prompt
    ANSWER = 3


# Ages count requests, in half-octave bins up to 2^19.
_EDGE_LIST = [0, *(math.isqrt(2**power) for power in range(4, 39))]
_EDGES = np.array(_EDGE_LIST)
_WIDTHS = np.diff(_EDGES)
_BINS = len(_WIDTHS)
_MAX_AGE = _EDGE_LIST[-1] - 1
_BIN_OF_AGE = np.repeat(np.arange(_BINS, dtype=np.int8), _WIDTHS)
# Ranks by cost over idle time, until there is evidence.
_PRIOR_HAZARD = 1 / (16 * _EDGES[1:])
# The reuses that it takes to move a table entry halfway from 1 to its data.
_PRIOR_REUSES = 8

_REPEAT_CLASSES = 4  # 0, 1, 2 or 3, more
_CURVES = (len(Kind), _REPEAT_CLASSES, 1 + _BINS)
_OCTAVES = 32

_LEVELS, _LEVEL_ROWS = 8, 2048
_MOST_REQUESTS_PER_STEP = 32
_STILL_IDLE = np.iinfo(np.int64).max


class Features(NamedTuple):
    """Table indices: one for the hazard's curve over age, the rest for its height."""

    curve: int
    new_tokens: int
    answer_tokens: int


def features(kind: Kind, repeats: int, pause: float, new: int, answer: int) -> Features:
    """Lengths count by their octave, so that the model has no scale of its own."""
    repeat_class = min(repeats.bit_length(), _REPEAT_CLASSES - 1)
    pause_bin = bisect.bisect(_EDGE_LIST, min(pause, _MAX_AGE)) if repeats else 0
    return Features(
        (kind * _REPEAT_CLASSES + repeat_class) * (1 + _BINS) + pause_bin,
        kind * _OCTAVES + new.bit_length(),
        kind * _OCTAVES + answer.bit_length(),
    )


def _curve_table_indices() -> list[np.ndarray]:
    """For each table, its entry at each [curve, age bin]. Broad tables come first, so
    that narrow ones explain only what is left."""
    kind, repeats, pause, age = np.indices((*_CURVES, _BINS)).reshape(4, -1, _BINS)
    age_against_pause = np.where(pause > 0, np.clip(age + 1 - pause, -6, 6) + 7, 0)
    return [
        np.zeros_like(age),
        age,
        kind * _REPEAT_CLASSES + repeats,
        kind * _BINS + age,
        repeats * _BINS + age,
        age_against_pause,
    ]


class Sample(msgspec.Struct, gc=False):
    row: int
    serial: int


class ReuseModel:
    def __init__(self) -> None:
        rows = _LEVELS * _LEVEL_ROWS
        self._serial = np.zeros(rows, np.int64)  # 0 marks an empty row
        self._features = np.zeros((len(Features._fields), rows), np.int64)
        self._weight = np.zeros(rows)
        self._idle_from = np.zeros(rows, np.int64)
        self._idle_until = np.zeros(rows, np.int64)
        self._reused = np.zeros(rows, bool)
        self._serials = itertools.count(1)
        self._written = [0] * _LEVELS

        self._curve_indices = _curve_table_indices()
        self._curve_tables = [np.ones(i.max() + 1) for i in self._curve_indices]
        self._height_tables = [np.ones(len(Kind) * _OCTAVES) for _ in range(2)]
        self._curves = np.tile(_PRIOR_HAZARD, (math.prod(_CURVES), 1))
        self._fitting: Iterator[bool] = iter(())
        self._next_step = self._bins_seen = 0

    def watch(self, features: Features, blocks: int, request: int, now: int) -> Sample:
        """Starts timing tokens that have just become idle.

        Level k takes one request in 2^(k+1) and so keeps it for longer: bounded
        memory holds all recent traffic and an ever thinner sample of the old.
        """
        level = min((request & -request).bit_length(), _LEVELS) - 1
        row = level * _LEVEL_ROWS + self._written[level] % _LEVEL_ROWS
        self._written[level] += 1
        self._serial[row] = serial = next(self._serials)
        self._features[:, row] = features
        # Long runs matter more to the cache, but are still a single observation.
        self._weight[row] = math.sqrt(blocks)
        self._idle_from[row], self._idle_until[row] = now, _STILL_IDLE
        self._reused[row] = False
        return Sample(row, serial)

    def stop_watching(self, sample: Sample, now: int, reused: bool) -> None:
        if self._serial[sample.row] == sample.serial:
            self._idle_until[sample.row] = now
            self._reused[sample.row] = reused

    def learn(self, now: int) -> None:
        """Does at most one short step of the fit, so the scheduler never waits long."""
        if now < self._next_step:
            return
        # Often at first, while a few requests still change the picture.
        self._next_step = now + min(2 + now // 128, _MOST_REQUESTS_PER_STEP)
        if not next(self._fitting, False):
            self._fitting = self._fit(now)
            next(self._fitting, False)

    def reuse_rate(self, features: Features, age: int) -> float:
        """Chance of reuse per unit of time held, at the horizon where that is best."""
        curve, new_tokens, answer_tokens = features
        by_new, by_answer = self._height_tables
        height = by_new.item(new_tokens) * by_answer.item(answer_tokens)
        first = bisect.bisect(_EDGE_LIST, min(age, _MAX_AGE))
        # Past the bins that have data the curve only falls.
        last = max(first, self._bins_seen)
        hazards = self._curves[curve, first - 1 : last].tolist()
        peak = first + hazards.index(max(hazards))
        still_idle, time_held, best = 1.0, 0.0, 0.0
        for edge, hazard in enumerate(hazards, first):
            time, age = max(_EDGE_LIST[edge] - age, 1), _EDGE_LIST[edge]
            x = hazard * height * time
            # 1 / (1 + x + x^2/2) stands in for exp(-x), the chance of no reuse.
            still_idle /= 1 + x * (1 + x / 2)
            time_held += still_idle * time * (1 + x / 2)
            if 1 - still_idle > best * time_held:
                best = (1 - still_idle) / time_held
            elif edge > peak:
                break
        return best

    def _fit(self, now: int) -> Iterator[bool]:
        """One round of updates, which yields between its steps."""
        if not len(rows := np.flatnonzero(self._serial)):
            return
        curve, *sizes = self._features[:, rows]
        weight = self._weight[rows]
        weight *= len(rows) / np.cumsum(weight)[-1]
        reuses = self._reused[rows] * weight
        # What has not come back yet counts for the time that it has waited so far.
        ages = np.minimum(self._idle_until[rows], now) - self._idle_from[rows]
        ages = np.minimum(ages, _MAX_AGE)
        last_bin = _BIN_OF_AGE[ages].astype(np.int64)
        time_in_last_bin = ages - _EDGES[last_bin] + 0.5
        yield True

        # Most curves and ages have no data: fit on the part of the grid that has.
        in_use = np.bincount(curve, minlength=len(self._curves)) > 0
        bins = self._bins_seen = int(last_bin.max()) + 1
        curves, widths = self._curves[in_use, :bins], _WIDTHS[:bins]
        cell = (np.cumsum(in_use) - 1)[curve] * bins + last_bin

        def per_cell(values: np.ndarray) -> np.ndarray:
            return np.bincount(cell, values, curves.size).reshape(-1, bins)

        height = weight
        for table, index in zip(self._height_tables, sizes, strict=True):
            height = height * table[index]
        ending = per_cell(height)
        passing = np.cumsum(ending[:, ::-1], axis=1)[:, ::-1] - ending
        exposure = passing * widths + per_cell(height * time_in_last_bin)
        observed = per_cell(reuses)
        for table, index in zip(self._curve_tables, self._curve_indices, strict=True):
            curves *= _refit(table, index[in_use, :bins], observed, exposure * curves)
        yield True

        before_bin = (np.cumsum(curves * widths, axis=1) - curves * widths).ravel()
        expected = height * (before_bin[cell] + curves.ravel()[cell] * time_in_last_bin)
        for table, index in zip(self._height_tables, sizes, strict=True):
            expected *= _refit(table, index, reuses, expected)
        self._curves[:] = _PRIOR_HAZARD
        for table, index in zip(self._curve_tables, self._curve_indices, strict=True):
            self._curves *= table[index]


def _refit(
    table: np.ndarray, index: np.ndarray, observed: np.ndarray, expected: np.ndarray
) -> np.ndarray:
    """Updates `table` in place, and returns the factor by which `expected` changes."""
    seen = np.bincount(index.ravel(), observed.ravel(), len(table))
    predicted = np.bincount(index.ravel(), expected.ravel(), len(table))
    change = (seen + _PRIOR_REUSES) / (predicted + _PRIOR_REUSES * table)
    table *= change
    return change[index]
