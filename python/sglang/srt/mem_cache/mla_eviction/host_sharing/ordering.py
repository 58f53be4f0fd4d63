"""Keeps the ranks from reading a page early, or rewriting one that is being read.

There is one rule. Before any copy to or from the shared pools, each rank waits for its
own earlier copies that conflict with it. Then the ranks meet, and compare the pages
that they are about to use.

SGLang's own agreements are not enough. Under `write_back` a rank waits only for its own
copy, and later pipeline stages follow the first stage's count of finished copies.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from .peers import HostSharingError

# By the name of the pool that allocates them.
Pages = Mapping[str, np.ndarray]


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class _Copy(NamedTuple):
    pages: Pages
    is_write: bool
    finished: Event


class CopyOrder:
    """One rank's side. All ranks make the same calls, in the same order."""

    def __init__(self, all_have: Callable[[int], bool]):
        """`all_have` waits for the other ranks, and tells whether all agree."""
        self._all_have = all_have
        self._in_flight: list[_Copy] = []

    def begin(self, pages: Pages, is_write: bool, free_tokens: int) -> None:
        """Returns once any rank may start the copy. Raises on all ranks if they differ
        in its pages, or in the `free_tokens` of their host pools."""
        self._wait_for_conflicts(pages, is_write)
        if not self._all_have(_digest(pages, is_write, free_tokens)):
            raise HostSharingError(
                "The ranks that share a host pool have allocated different pages of "
                "it, so one could serve another request's KV. Stopping before it does. "
                "Please report this."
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
