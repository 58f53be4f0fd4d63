"""Lets tensor-parallel ranks keep one copy of the host pools that they replicate."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    import torch

    from sglang.srt.managers.cache_controller import CacheOperation, HiCacheAck
    from sglang.srt.mem_cache.hicache_storage import (
        HiCacheStorage,
        HiCacheStorageExtraInfo,
        PoolTransfer,
    )
    from sglang.srt.mem_cache.l2_transfer import L2Transfer
    from sglang.srt.mem_cache.pool_host.base import HostKVCache
    from sglang.srt.mem_cache.pool_host.group import HostPoolGroup


class PageBatch(NamedTuple):
    """One read from storage, as the arguments of `_page_transfer_kv_batch`."""

    keys: list[str]
    host_indices: torch.Tensor
    extra_info: HiCacheStorageExtraInfo
    # The other pools that store a page for each of the keys.
    sidecars: list[PoolTransfer]


class HostPoolSharing(Protocol):
    """All ranks make the same calls in the same order, so each may be a collective. The
    exception is `read_from_storage`, which a storage thread calls."""

    # Scales a hybrid model's host pool of recurrent states, which is not shared.
    state_growth: float

    def try_building(self, build: Callable[[], None]) -> bool:
        """Calls `build`, which makes a cache's host pools and controller. If any group
        cannot share its pools, all ranks free their pools and return False."""

    def check_other_groups(self) -> None:
        """Called before each collective in `build` that involves other groups of ranks.
        Raises if another group has failed, since that group would never join."""

    def note_pinned(self, buffer: torch.Tensor) -> None:
        """Called after a private buffer is pinned, so that a failure can unpin it."""

    def grow(self, pages: int, page_tokens: int) -> int:
        """Returns a shared pool's page count. Unshared, each rank has `pages`."""

    def building(self, pool: HostKVCache) -> AbstractContextManager[None]:
        """Wraps the constructor of a replicated pool."""

    def allocate(
        self,
        dims: tuple[int, ...],
        dtype: torch.dtype,
        pin_memory: bool,
        granularity_bytes: int | None,
    ) -> torch.Tensor:
        """Replaces `alloc_with_host_register` within `building`."""

    def attach(self, pools: HostPoolGroup) -> None:
        """Called with the finished pools, before any of the methods below."""

    def check_storage_backend(self, name: str, extra_config: dict | None) -> None:
        """Raises ValueError if this backend may not be attached."""

    def order_released(self, slots: list[torch.Tensor]) -> list[torch.Tensor]:
        """Returns a pool's released slots in the order in which to reuse them."""

    def own_writes(self, transfers: list[L2Transfer]) -> list[L2Transfer]:
        """Returns the copies to the host that this rank has to make."""

    def copying(
        self,
        operations: Sequence[CacheOperation],
        acks: list[HiCacheAck],
        is_write: bool,
    ) -> AbstractContextManager[None]:
        """Wraps the submission of queued copies, which appends one ack to `acks`."""

    def before_prefetch(
        self, host_indices: torch.Tensor, transfers: Iterable[PoolTransfer]
    ) -> None:
        """Called before a storage thread fills these slots."""

    def read_from_storage(
        self,
        batch: PageBatch,
        read: Callable[[PageBatch], int],
        backend: HiCacheStorage,
    ) -> int:
        """Reads this rank's part with `read`. Like `read`, returns the index of the
        first page in the batch that this rank failed to read, or the batch's length."""


# Set while a cache's host pools are built, and while one replicated pool is built.
cache_sharing: ContextVar[HostPoolSharing | None] = ContextVar("cache", default=None)
pool_sharing: ContextVar[HostPoolSharing | None] = ContextVar("pool", default=None)


@contextlib.contextmanager
def sharing_host_pools(sharing: HostPoolSharing | None) -> Iterator[None]:
    """Shares the replicated pools built in this block, unless `sharing` is None."""
    token = cache_sharing.set(sharing)
    try:
        yield
    finally:
        cache_sharing.reset(token)


def falls_back_to_private_pools(init: Callable[..., None]) -> Callable[..., None]:
    """Decorates the host pools' builder, to rerun it unshared if sharing fails."""

    @functools.wraps(init)
    def build(*args: Any) -> None:
        sharing = cache_sharing.get()
        if sharing is None or not sharing.try_building(lambda: init(*args)):
            with sharing_host_pools(None):
                init(*args)

    return build


def check_other_groups() -> None:
    if (sharing := cache_sharing.get()) is not None:
        sharing.check_other_groups()


def state_growth() -> float:
    """The factor for both the ratio and the size of a host pool of recurrent states."""
    sharing = cache_sharing.get()
    return 1 if sharing is None else sharing.state_growth


def replicated(init: Callable[..., None]) -> Callable[..., None]:
    """Decorates the constructor of a pool that has the same bytes on every rank."""

    @functools.wraps(init)
    def build(pool: HostKVCache, *args: Any, **kwargs: Any) -> None:
        if (sharing := cache_sharing.get()) is None:
            return init(pool, *args, **kwargs)
        token = pool_sharing.set(sharing)
        try:
            with sharing.building(pool):
                init(pool, *args, **kwargs)
        finally:
            pool_sharing.reset(token)

    return build


def grow_if_shared(pool: HostKVCache) -> None:
    """Enlarges a shared pool before allocation. A draft pool has its target's size."""
    sharing = pool_sharing.get()
    if sharing is not None and not pool.pool_label.startswith("draft"):
        pool.page_num = sharing.grow(pool.page_num, pool.page_size)
        pool.size = pool.page_num * pool.page_size
