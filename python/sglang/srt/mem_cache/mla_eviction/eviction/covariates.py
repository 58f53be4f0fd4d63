"""What the hazard of reuse may depend on, as indices into the model's tables."""

from __future__ import annotations

import enum
from typing import NamedTuple

import numpy as np

from .ages import BINS, bin_of


class SegmentKind(enum.IntEnum):
    """What a run of tokens was to the last request that used it."""

    SHARED = 0  # seen before, in other conversations
    CONTEXT = 1  # the earlier turns of its own conversation
    NEW = 2  # the rest of the prompt
    ANSWER = 3
    ABANDONED = 4  # what the conversation's next turn did not repeat


_REPEAT_CLASSES = 4  # 0, 1, 2 or 3, more
# By kind, by repeats, and by the usual pause's bin, if there has been a pause.
CURVE_SHAPE = (len(SegmentKind), _REPEAT_CLASSES, 1 + BINS)
_LENGTH_OCTAVES = 32  # any length that fits an int32
HEIGHT_ENTRIES = len(SegmentKind) * _LENGTH_OCTAVES
# Further than this from the usual pause, a factor of 8, one distance is like another.
_BINS_FROM_PAUSE = 6


class Covariates(NamedTuple):
    """One index for the hazard's curve over age, and the rest for its height."""

    curve: int
    new_tokens: int
    answer_tokens: int


def covariates_of(
    kind: SegmentKind, repeats: int, pause: float, new: int, answer: int
) -> Covariates:
    """Bins a segment's properties. Lengths count by octave, so no scale is built in."""
    repeat_class = min(repeats.bit_length(), _REPEAT_CLASSES - 1)
    pause_bin = 1 + bin_of(pause) if repeats else 0
    return Covariates(
        (kind * _REPEAT_CLASSES + repeat_class) * (1 + BINS) + pause_bin,
        kind * _LENGTH_OCTAVES + new.bit_length(),
        kind * _LENGTH_OCTAVES + answer.bit_length(),
    )


class CurveTable(NamedTuple):
    # The table's entry at each [curve, age bin].
    entries: np.ndarray
    # Whether neighbouring entries are neighbouring ages, and so are alike.
    is_smooth: bool


def curve_tables() -> list[CurveTable]:
    """Lists the tables, broad ones first, so that narrow ones explain only the rest."""
    kind, repeats, pause, age = np.indices((*CURVE_SHAPE, BINS)).reshape(4, -1, BINS)
    distance = np.clip(age + 1 - pause, -_BINS_FROM_PAUSE, _BINS_FROM_PAUSE)
    return [
        CurveTable(np.zeros_like(age), False),
        CurveTable(age, True),
        CurveTable(kind * _REPEAT_CLASSES + repeats, False),
        CurveTable(kind * BINS + age, True),
        CurveTable(repeats * BINS + age, True),
        # Sharp, for conversations that keep a steady pace.
        CurveTable(np.where(pause > 0, distance + _BINS_FROM_PAUSE + 1, 0), False),
    ]
