"""The interface of a scorer, which says how much a leaf is worth."""

from __future__ import annotations

import abc
from collections.abc import Sequence

from ..reuse.history import AccessRecord, KnownSpan


class Scorer(abc.ABC):
    """A scorer sees all requests, but not the tree. Its clock counts admissions.

    All ranks must compute the same scores, so no result may depend on wall time, memory
    addresses or the iteration order of a set.
    """

    def begin(self, record: AccessRecord, known: Sequence[KnownSpan]) -> None:
        """Notes an admission. `known` is the part of the prompt used before."""
        return None

    def end(self, record: AccessRecord) -> None:
        """Notes a release. The request's tokens are idle from here on."""
        return None

    def forget(self, record: AccessRecord, now: int) -> None:
        """Notes that the history can no longer recognise the request's tokens."""
        return None

    def split_depths(self, record: AccessRecord) -> Sequence[int]:
        """Returns the depths, in tokens, at which the chance of reuse changes."""
        return ()

    @abc.abstractmethod
    def score(self, record: AccessRecord, end_tokens: int, age: int) -> float:
        """Scores a leaf that ends at `end_tokens`, and that `record` last used.

        The leaf with the lowest score is evicted first. A score must be at least 0 and
        far below 2^32. The leaf is rescored when its age has grown by about a quarter.
        """
