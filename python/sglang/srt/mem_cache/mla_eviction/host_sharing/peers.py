"""The group of ranks that share a host pool, and their collectives."""

from __future__ import annotations

import datetime
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


class HostSharingError(RuntimeError):
    """Raised on every rank of a group."""


def all_gather_object(value: T, group: dist.ProcessGroup) -> list[T]:
    """Like `GroupCoordinator.all_gather_object`, for a bare process group."""
    values = [value] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


class Peers:
    """Each method is a collective. The first rank writes the shared pools."""

    def __init__(self, group: dist.ProcessGroup, timeout_s: float):
        """`group` is a gloo group. `all_have` needs exclusive use of the group."""
        self._group, self._timeout_s = group, timeout_s
        self.ranks: list[int] = dist.get_process_group_ranks(group)
        self.index: int = dist.get_rank(group)

    @property
    def is_writer(self) -> bool:
        return self.index == 0

    def run(self, step: Callable[[], T]) -> T:
        """Runs a start-up step on every rank, and waits for the other ranks. If the
        step fails on any rank, all ranks raise, so that none is left waiting."""
        failure = None
        try:
            result = step()
        except HostSharingError as error:
            # Raised by a subgroup's step, so the message already names the rank.
            failure = str(error)
        except (MemoryError, OSError, RuntimeError, ValueError) as error:
            failure = f"rank {self.ranks[self.index]}: {error}"
        if first := next(filter(None, self.gather(failure)), None):
            raise HostSharingError(first)
        return result

    def gather(self, value: T) -> list[T]:
        return all_gather_object(value, self._group)

    def all_have(self, digest: int) -> bool:
        """Waits for the other ranks, and returns whether all have the same digest."""
        bounds = torch.tensor([digest, -digest], device="cpu")
        work = dist.all_reduce(bounds, dist.ReduceOp.MIN, self._group, async_op=True)
        try:
            work.wait(datetime.timedelta(seconds=self._timeout_s))
        except RuntimeError as error:
            raise HostSharingError(
                f"Ranks {self.ranks} share a host pool, and one of them has died, or "
                f"has not reached the same transfer within {self._timeout_s:.0f} s."
            ) from error
        lowest, highest_negated = bounds.tolist()
        return lowest == -highest_negated
