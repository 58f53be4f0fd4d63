"""Makes the ranks that share a waiting queue agree on values that each reads locally.

Each method is a collective, for start-up only: once the event loop runs, pipeline
stages reach the same code at different times.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

from .host_sharing.peers import all_gather_object

if TYPE_CHECKING:
    from sglang.srt.mem_cache.cache_init_params import CacheInitParams

T = TypeVar("T")


class RankGroup:
    """The attention-TP, context-parallel and pipeline ranks of one prefix cache."""

    def __init__(self, params: CacheInitParams):
        groups = (
            params.attn_tp_cache_group,
            params.attn_cp_cache_group,
            params.pp_cache_group,
        )
        self._groups = [g for g in groups if g is not None and g.size() > 1]

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value. The rank that receives requests comes first."""
        values = [value]
        for group in self._groups:
            parts = all_gather_object(values, group)
            values = [each for part in parts for each in part]
        return values

    def first(self, value: T) -> T:
        return self.gather(value)[0]

    def smallest(self, *sizes: int) -> list[int]:
        return [min(column) for column in zip(*self.gather(sizes), strict=True)]
