"""The contract of whatever says how much a leaf is worth."""

from __future__ import annotations

import abc
from collections.abc import Sequence

from ..reuse.history import AccessRecord, KnownSpan


class Scorer(abc.ABC):
    """Sees all traffic, but not the tree. Time counts admitted requests.

    Ranks must agree, so no wall time, address or set order may reach a result.
    """

    def begin(self, record: AccessRecord, known: Sequence[KnownSpan]) -> None:
        """`known` is the start of the prompt, by the visits that last used it."""
        return None

    def end(self, record: AccessRecord) -> None:
        """The visit's tokens are idle from here on."""
        return None

    def forget(self, record: AccessRecord, now: int) -> None:
        """A return to the visit's tokens could no longer be recognised."""
        return None

    def split_depths(self, record: AccessRecord) -> Sequence[int]:
        """The depths, in tokens, at which the prompt is expected to differ in fate."""
        return ()

    @abc.abstractmethod
    def score(self, record: AccessRecord, end_tokens: int, age: int) -> float:
        """Of a leaf that ends at `end_tokens`, and that `record` was the last to use.

        The lowest goes first. A score is at least 0 and far below 2^32, and is asked
        for again when the age has grown by about a quarter.
        """
