"""The covariates of the reuse hazard, encoded as indices into the model's tables."""

from __future__ import annotations

import enum
from typing import NamedTuple

import numpy as np

from .ages import BINS, bin_of


class SegmentKind(enum.IntEnum):
    """The role that a run of tokens had in the last request that used the run."""

    SHARED = 0  # seen before, in other conversations
    CONTEXT = 1  # the earlier turns of the same conversation
    NEW = 2  # the rest of the prompt
    ANSWER = 3
    ABANDONED = 4  # tokens that the conversation's next turn did not repeat


_REPEAT_CLASSES = 4  # 0, 1, 2 or 3, more
# There is a hazard curve for each segment kind, repeat class and age bin of the usual
# pause. Pause index 0 means that there has been no pause yet.
CURVE_SHAPE = (len(SegmentKind), _REPEAT_CLASSES, 1 + BINS)
_LENGTH_OCTAVES = 32  # any length that fits an int32
HEIGHT_ENTRIES = len(SegmentKind) * _LENGTH_OCTAVES
# An age's distance from the usual pause is clipped to this many bins, a factor of 8.
_BINS_FROM_PAUSE = 6


class Covariates(NamedTuple):
    """`curve` selects the hazard's curve over age. The other indices select multipliers
    that scale the whole curve."""

    curve: int
    new_tokens: int
    answer_tokens: int


def covariates_of(
    kind: SegmentKind, repeats: int, pause: float, new: int, answer: int
) -> Covariates:
    """Bins a segment's properties. Lengths are binned by powers of two, so that the
    model assumes no typical length."""
    repeat_class = min(repeats.bit_length(), _REPEAT_CLASSES - 1)
    pause_bin = 1 + bin_of(pause) if repeats else 0
    return Covariates(
        (kind * _REPEAT_CLASSES + repeat_class) * (1 + BINS) + pause_bin,
        kind * _LENGTH_OCTAVES + new.bit_length(),
        kind * _LENGTH_OCTAVES + answer.bit_length(),
    )


class CurveTable(NamedTuple):
    # Maps each [curve, age bin] to an index into the table.
    entries: np.ndarray
    # Whether adjacent entries stand for adjacent ages, and so may be smoothed together.
    is_smooth: bool


def curve_tables() -> list[CurveTable]:
    """Lists the multiplier tables. Coarse tables come first, so that the finer tables
    fit only the residual."""
    kind, repeats, pause, age = np.indices((*CURVE_SHAPE, BINS)).reshape(4, -1, BINS)
    distance = np.clip(age + 1 - pause, -_BINS_FROM_PAUSE, _BINS_FROM_PAUSE)
    return [
        CurveTable(np.zeros_like(age), False),
        CurveTable(age, True),
        CurveTable(kind * _REPEAT_CLASSES + repeats, False),
        CurveTable(kind * BINS + age, True),
        CurveTable(repeats * BINS + age, True),
        # Age relative to the usual pause. Not smoothed, since a conversation with a
        # steady pace has a sharp peak here.
        CurveTable(np.where(pause > 0, distance + _BINS_FROM_PAUSE + 1, 0), False),
    ]
