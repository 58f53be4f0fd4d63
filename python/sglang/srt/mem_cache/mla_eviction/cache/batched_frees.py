"""Frees the slots of many victims in one allocator call, which is faster than one call
for each."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch

from sglang.srt.mem_cache.unified_cache.component_type import (
    BASE_COMPONENT_TYPE as FULL,
)

if TYPE_CHECKING:
    from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

# The slots that an eviction step has taken out of the tree.
Frees = dict["ComponentType", list[torch.Tensor]]


class BatchedFrees:
    """Batches one tier's frees. Outside `batch`, slots are freed immediately."""

    def __init__(self, free: Callable[[Frees], None]):
        self._free = free
        self._pending: list[torch.Tensor] | None = None

    @contextlib.contextmanager
    def batch(self, enabled: bool = True) -> Iterator[None]:
        """Defers freeing latent slots until the outermost `batch` block ends."""
        if not enabled or self._pending is not None:
            yield
            return
        self._pending = []
        try:
            yield
        finally:
            self.flush()
            self._pending = None

    @property
    def is_batching(self) -> bool:
        return self._pending is not None

    def free(self, frees: Frees) -> None:
        # With sharded KV the slots are tagged objects, which cannot be concatenated.
        if self._pending is not None and all(
            isinstance(slots, torch.Tensor) for slots in frees.get(FULL, ())
        ):
            self._pending += frees.pop(FULL, ())
        self._free(frees)

    def flush(self) -> None:
        if pending := self._pending:
            self._pending = []
            self._free(
                {FULL: [pending[0] if len(pending) == 1 else torch.cat(pending)]}
            )
