"""Learns how soon idle tokens are reused, with a piecewise-exponential hazard model.

The hazard (reuses per unit of idle time) is constant within each age bin. It is a prior
that falls with age, times one multiplier from each of a few tables. The fit is a
Poisson regression by iterative proportional fitting, which updates the tables in turn:
each entry becomes observed reuses over expected reuses, shrunk toward 1.

All ranks must get bit-identical results, so the model uses only arithmetic and square
roots: exp, log and BLAS round differently on different processors.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from .ages import BIN_OF_AGE, EDGE_LIST, EDGES, MAX_AGE, WIDTHS, bin_of
from .covariates import CURVE_SHAPE, HEIGHT_ENTRIES, Covariates, curve_tables
from .samples import Samples

# Until there is data, this prior orders leaves by cost over idle time. It is low, about
# a 2% chance of reuse per bin, so that tokens score high only once reuse is observed.
_PRIOR_HAZARD = 1 / (16 * EDGES[1:])
# The strength of the shrinkage: with this many expected reuses, a table entry lies
# halfway between 1 and the ratio in its data.
_PRIOR_REUSES = 8
# At first the fit takes a step every few requests, since a few samples still change the
# model. Later, steps are rare enough to cost tens of microseconds per request.
_FEWEST_REQUESTS_PER_STEP, _MOST_REQUESTS_PER_STEP = 2, 48
_REQUESTS_PER_SLOWDOWN = 128
# Stored as floats, since Python multiplies two floats faster than a float and an int.
_WIDTH_LIST: list[float] = WIDTHS.astype(float).tolist()


class HazardModel:
    def __init__(self) -> None:
        self.samples = Samples()
        self._curve_tables = [
            (np.ones(t.entries.max() + 1), *t) for t in curve_tables()
        ]
        self._height_tables = [np.ones(HEIGHT_ENTRIES) for _ in Covariates._fields[1:]]
        self._curves = np.tile(_PRIOR_HAZARD, (math.prod(CURVE_SHAPE), 1))
        self._fitting: Iterator[bool] = iter(())
        self._next_step = self._bins_seen = 0

    def learn(self, now: int) -> None:
        """Does at most one short step of the fit, so the scheduler never waits long."""
        if now < self._next_step:
            return
        pause = _FEWEST_REQUESTS_PER_STEP + now // _REQUESTS_PER_SLOWDOWN
        self._next_step = now + min(pause, _MOST_REQUESTS_PER_STEP)
        if not next(self._fitting, False):
            self._fitting = self._fit(now)
            next(self._fitting, False)

    def reuse_rate(self, covariates: Covariates, age: int) -> float:
        """Returns the chance of reuse divided by the expected time in the cache,
        maximised over how long the tokens are kept."""
        curve, new_tokens, answer_tokens = covariates
        by_new, by_answer = self._height_tables
        height = by_new.item(new_tokens) * by_answer.item(answer_tokens)
        first = bin_of(age)
        # Beyond the bins that have data the hazard only falls, so those bins cannot
        # raise the rate.
        hazards = self._curves[curve, first : max(first + 1, self._bins_seen)].tolist()
        peak = first + hazards.index(max(hazards))
        # The time left in each bin. Part of the current bin has already passed.
        times = _WIDTH_LIST.copy()
        times[first] = float(max(EDGE_LIST[first + 1] - age, 1))
        still_idle, time_held, best = 1.0, 0.0, 0.0
        for age_bin, hazard in enumerate(hazards, first):
            time = times[age_bin]
            x = hazard * height * time
            # 1 / (1 + x + x^2/2) approximates exp(-x), the chance of no reuse.
            growth = 1.0 + x * 0.5
            still_idle /= 1.0 + x * growth
            time_held += still_idle * time * growth
            if 1.0 - still_idle > best * time_held:
                best = (1.0 - still_idle) / time_held
            elif age_bin > peak:
                break
        return best

    def _fit(self, now: int) -> Iterator[bool]:
        """Runs one round of updates, and yields between its steps."""
        if (seen := self.samples.observations(now)) is None:
            return
        (curve, *sizes), weight = seen.covariates, seen.weight
        reuses, ages = seen.reused * weight, np.minimum(seen.age, MAX_AGE)
        last_bin = BIN_OF_AGE[ages].astype(np.int64)
        time_in_last_bin = ages - EDGES[last_bin] + 0.5
        yield True

        # Most (curve, age) cells are empty, so fit only the curves and ages with data.
        in_use = np.bincount(curve, minlength=len(self._curves)) > 0
        bins = self._bins_seen = int(last_bin.max()) + 1
        curves, widths = self._curves[in_use, :bins], WIDTHS[:bins]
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
        for table, index, is_smooth in self._curve_tables:
            expected = exposure * curves
            curves *= _refit(table, index[in_use, :bins], observed, expected, is_smooth)
        yield True

        before_bin = (np.cumsum(curves * widths, axis=1) - curves * widths).ravel()
        expected = height * (before_bin[cell] + curves.ravel()[cell] * time_in_last_bin)
        for table, index in zip(self._height_tables, sizes, strict=True):
            expected *= _refit(table, index, reuses, expected, is_smooth=True)
        self._curves[:] = _PRIOR_HAZARD
        for table, index, _ in self._curve_tables:
            self._curves *= table[index]


def _refit(
    table: np.ndarray,
    index: np.ndarray,
    observed: np.ndarray,
    expected: np.ndarray,
    is_smooth: bool,
) -> np.ndarray:
    """Updates `table` in place, and returns the factor by which `expected` changes."""
    seen = np.bincount(index.ravel(), observed.ravel(), len(table))
    predicted = np.bincount(index.ravel(), expected.ravel(), len(table))
    if is_smooth:
        seen = _with_neighbours(seen)
        predicted = _with_neighbours(predicted / table) * table
    change = (seen + _PRIOR_REUSES) / (predicted + _PRIOR_REUSES * table)
    table *= change
    return change[index]


def _with_neighbours(values: np.ndarray) -> np.ndarray:
    """Smooths by adding each entry's two neighbours to the entry. One spurious dip in a
    curve is enough to evict a leaf, so noise does more harm than smoothing."""
    sums = values.copy()
    sums[1:] += values[:-1]
    sums[:-1] += values[1:]
    return sums
