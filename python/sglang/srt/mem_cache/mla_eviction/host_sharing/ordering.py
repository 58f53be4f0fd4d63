"""Keeps ranks from reading a page before it is written, or rewriting it during a read.

Before any copy to or from the shared pools, each rank waits for its own earlier copies
that conflict with the new copy. Then the ranks meet at a barrier, and compare the pages
that they are about to use.

SGLang's own synchronisation is not enough. Under `write_back` a rank waits only for its
own copy, and later pipeline stages follow the first stage's count of finished copies.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from .peers import HostSharingError

# Page numbers, keyed by the name of the pool that allocates the pages.
Pages = Mapping[str, np.ndarray]


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class _Copy(NamedTuple):
    pages: Pages
    is_write: bool
    finished: Event


class CopyOrder:
    """Orders one rank's copies. All ranks make the same calls in the same order."""

    def __init__(self, all_have: Callable[[int], bool]):
        """`all_have` is a barrier that returns whether all ranks' values match."""
        self._all_have = all_have
        self._in_flight: list[_Copy] = []

    def begin(self, pages: Pages, is_write: bool, free_tokens: int) -> None:
        """Blocks until the copy is safe to start on every rank. Raises on all ranks if
        they disagree on the copy's pages, or on their host pools' `free_tokens`."""
        self._wait_for_conflicts(pages, is_write)
        if not self._all_have(_digest(pages, is_write, free_tokens)):
            raise HostSharingError(
                "The ranks that share a host pool have allocated different pages of "
                "it, so a rank could serve another request's KV. Stopping to prevent "
                "that. Please report this."
            )

    def started(self, pages: Pages, is_write: bool, finished: Event) -> None:
        self._in_flight.append(_Copy(pages, is_write, finished))

    def _wait_for_conflicts(self, pages: Pages, is_write: bool) -> None:
        self._in_flight = [c for c in self._in_flight if not c.finished.query()]
        for copy in self._in_flight:
            if (is_write or copy.is_write) and _overlap(pages, copy.pages):
                copy.finished.synchronize()


def _overlap(one: Pages, other: Pages) -> bool:
    return any(np.isin(one[name], other[name]).any() for name in one if name in other)


def _digest(pages: Pages, is_write: bool, free_tokens: int) -> int:
    digest = zlib.crc32(f"{is_write} {free_tokens}".encode())
    for name in sorted(pages):
        digest = zlib.crc32(name.encode() + pages[name].tobytes(), digest)
    return digest
