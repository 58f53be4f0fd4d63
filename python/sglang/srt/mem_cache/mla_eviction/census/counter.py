"""Launches the census in Triton or torch, and reads it later with no device sync."""

from __future__ import annotations

import functools
import itertools
import logging
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from . import twin

logger = logging.getLogger(__name__)


class Row(NamedTuple):
    """A row of the request table. Its first `locked_tokens` belong to the tree."""

    table_row: int
    allocated_tokens: int
    locked_tokens: int


class CensusBytes(NamedTuple):
    """All fields are in bytes. A page that two rows share counts as locked, even if
    both rows treat it as private."""

    locked: int
    private: int
    saved_by_sharing: int
    padding: int
    # For each row, the bytes that no other row holds.
    exclusive: list[int]


@functools.cache
def choose_backend(device: torch.device, max_rows: int) -> str:
    """Returns "triton" or "torch". The trial launch also compiles the kernel before the
    server is busy."""
    if device.type != "cuda":
        return "torch"
    try:
        slots = torch.ones(1, 1, dtype=torch.int32, device=device)
        _backend("triton")(slots, slots.new_tensor([[0, 1, 0]]), 1, 1, [1])
    except Exception as error:
        logger.warning("The census uses torch, since Triton failed: %r", error)
        return "torch"
    from .kernel import MAX_ROWS

    return "triton" if max_rows <= MAX_ROWS else "torch"


def _backend(name: str) -> Callable[..., torch.Tensor]:
    if name == "torch":
        return twin.count_pages
    from .kernel import count_pages

    return count_pages


class PageCounter:
    """Runs one census at a time over the request table `slots`."""

    def __init__(
        self,
        slots: torch.Tensor,
        page_size: int,
        pool_tokens: int,
        bytes_per_token: int,
        backend: str,
    ):
        self._slots, self._page_size = slots, page_size
        self._pool_pages = pool_tokens // page_size
        self._bytes_per_token = bytes_per_token
        self._count_pages = _backend(backend)
        on_device = slots.device.type != "cpu"
        # Pinned once, up front, because pinning syncs the device.
        self._batch, self._result = (
            torch.zeros(len(slots), columns, dtype=torch.int32, pin_memory=on_device)
            for columns in (len(Row._fields), twin.COLUMNS)
        )
        self._done = torch.Event(slots.device) if on_device else None
        self._rows = 0

    def start(self, rows: Sequence[Row]) -> None:
        """Queues a census on the current stream, replacing any census in progress."""
        self._rows = count = len(rows)
        if not count:
            return
        batch = self._batch[:count]
        values = array("i", itertools.chain.from_iterable(rows))
        batch.view(-1).copy_(torch.frombuffer(values, dtype=torch.int32))
        result = self._count_pages(
            self._slots,
            batch.to(self._slots.device, non_blocking=True),
            self._page_size,
            self._pool_pages,
            [-(-row.allocated_tokens // self._page_size) for row in rows],
        )
        self._result[:count].copy_(result, non_blocking=True)
        if self._done is not None:
            self._done.record()

    def poll(self) -> CensusBytes | None:
        """Returns the result of the last `start`, or None if it has not finished."""
        if self._rows and self._done is not None and not self._done.query():
            return None
        counts = self._result[: self._rows].long()
        total = counts.sum(dim=0).tolist()
        own = counts[:, twin.OWN_LOCKED] + counts[:, twin.OWN_PRIVATE]
        page_bytes = self._page_size * self._bytes_per_token
        return CensusBytes(
            locked=(total[twin.FIRST_SEEN] - total[twin.OWN_PRIVATE]) * page_bytes,
            private=total[twin.OWN_PRIVATE] * page_bytes,
            saved_by_sharing=(total[twin.PAGES] - total[twin.FIRST_SEEN]) * page_bytes,
            padding=total[twin.PADDING] * self._bytes_per_token,
            exclusive=(own * page_bytes).tolist(),
        )
