"""A host tier whose replicated pools are mapped once for a group of ranks."""

from __future__ import annotations

import contextlib
import gc
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from sglang.srt.mem_cache.pool_host.base import _host_memory_budget

from .backends import why_backend_cannot_share
from .ordering import CopyOrder, Pages
from .peers import HostSharingError, Peers
from .pinning import logging_progress, pin, shared_buffer, unpin
from .storage_reads import read_own_share

if TYPE_CHECKING:
    from sglang.srt.managers.cache_controller import CacheOperation, HiCacheAck
    from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolTransfer
    from sglang.srt.mem_cache.l2_transfer import L2Transfer
    from sglang.srt.mem_cache.pool_host.base import HostKVCache
    from sglang.srt.mem_cache.pool_host.group import HostPoolGroup

    from ..extension.host_pool_sharing import PageBatch

logger = logging.getLogger(__name__)


class SharedHostTier:
    """Implements `HostPoolSharing`, which documents when SGLang calls each method."""

    def __init__(
        self,
        world: Peers,
        peers: Peers,
        growth: float,
        cpus: set[int],
        off_setting: str,
        seconds_per_byte: float = 0,
        draft_bytes: int = 0,
        state_growth: float = 1.0,
    ):
        """`world` has all of the server's ranks, and `peers` has this group's ranks.
        `draft_bytes` is the size of the draft pools, which SGLang builds later."""
        self._world, self.peers, self.growth = world, peers, growth
        self._cpus, self._seconds_per_byte = cpus, seconds_per_byte
        self._draft_bytes, self.state_growth = draft_bytes, state_growth
        self._off_setting = off_setting
        self._order = CopyOrder(peers.all_have)
        self._shared_pools: list[HostKVCache] = []
        self._pinned: list[torch.Tensor] = []
        self._plain_budget_bytes = 0
        self.shared_bytes = 0
        self.stock_tokens = 0
        # Why the shared pools could not be built. Each rank then has private pools.
        self.failure: str | None = None

    # ---- Building the pools ----

    def try_building(self, build: Callable[[], None]) -> bool:
        budget = _host_memory_budget.get()
        try:
            with self._holding_room_for_drafts():
                build()
            self.check_other_groups()
            return True
        except HostSharingError as error:
            own_failure = str(error)
        # If the failure was in this group, the other groups still have to be told.
        self.failure = self.failure or self._first_failure(own_failure)
        for buffer in self._pinned:
            unpin(buffer)
        self._pinned.clear()
        self._shared_pools.clear()
        _host_memory_budget.set(budget)
        # The private pools need the same RAM, so every rank must release it first.
        self._world.run(gc.collect)
        return False

    def check_other_groups(self) -> None:
        if failure := self._first_failure(None):
            self.failure = failure
            raise HostSharingError(failure)

    def _first_failure(self, own: str | None) -> str | None:
        return next(filter(None, self._world.gather(own)), None)

    @contextlib.contextmanager
    def _holding_room_for_drafts(self) -> Iterator[None]:
        """Reserves memory for the draft pools while the cache's pools are built. By the
        time that SGLang builds the draft pools, it is too late to fall back."""
        if not self._draft_bytes:
            yield
            return
        from_hugetlb = all(self.peers.gather(memory_budget()[1] >= self._draft_bytes))
        room = self._map_and_pin((self._draft_bytes,), torch.uint8, from_hugetlb)
        yield
        unpin(room)
        self._pinned = [buffer for buffer in self._pinned if buffer is not room]

    def note_pinned(self, buffer: torch.Tensor) -> None:
        self._pinned.append(buffer)

    def grow(self, pages: int, page_tokens: int) -> int:
        # The first pool to be sized is the one whose tokens the radix tree counts.
        self.stock_tokens = self.stock_tokens or pages * page_tokens
        return int(pages * self.growth)

    @contextlib.contextmanager
    def building(self, pool: HostKVCache) -> Iterator[None]:
        # SGLang's RAM budget is per rank, but this pool may use the whole group's.
        _scale_budget(len(self.peers.ranks))
        self._plain_budget_bytes = memory_budget()[0]
        self._shared_pools.append(pool)
        try:
            yield
        finally:
            _scale_budget(1 / len(self.peers.ranks))

    def allocate(
        self,
        dims: tuple[int, ...],
        dtype: torch.dtype,
        pin_memory: bool,
        granularity_bytes: int | None,
    ) -> torch.Tensor:
        if granularity_bytes is None and len(dims) > 2:
            # SGLang pins a layer-first buffer in one call, which fails from 512 GiB.
            rows_per_page = dims[1] // self._shared_pools[-1].page_num
            granularity_bytes = rows_per_page * math.prod(dims[2:]) * dtype.itemsize
        # SGLang has just charged the pool to either its plain RAM or its hugetlb
        # budget. Allocate from the same kind of memory.
        is_plain = memory_budget()[0] < self._plain_budget_bytes
        from_hugetlb = all(self.peers.gather(not is_plain))
        options = from_hugetlb, pin_memory, granularity_bytes
        buffer = self._map_and_pin(dims, dtype, *options)
        self.shared_bytes += buffer.nbytes
        return buffer

    def _map_and_pin(
        self,
        dims: tuple[int, ...],
        dtype: torch.dtype,
        from_hugetlb: bool,
        pin_memory: bool = True,
        granularity_bytes: int | None = None,
    ) -> torch.Tensor:
        size_bytes = math.prod(dims) * dtype.itemsize
        progress = logging_progress(size_bytes, size_bytes * self._seconds_per_byte)
        try:
            if len(set(self.peers.gather((tuple(dims), dtype)))) > 1:
                raise HostSharingError("the pool's shape differs between them")
            with progress if self.peers.is_writer else contextlib.nullcontext():
                buffer = shared_buffer(
                    self.peers, dims, dtype, self._cpus, from_hugetlb
                )
                if pin_memory:
                    self.note_pinned(buffer)
                    self.peers.run(lambda: pin(buffer, granularity_bytes))
        except HostSharingError as error:
            raise HostSharingError(
                f"ranks {self.peers.ranks} could not share a host pool of "
                f"{size_bytes / 1e9:.2f} GB ({error})"
            ) from error
        return buffer

    def attach(self, pools: HostPoolGroup) -> None:
        self.pools = pools

    # ---- Serving ----

    def check_storage_backend(self, name: str, extra_config: dict | None) -> None:
        if reason := why_backend_cannot_share(name, extra_config):
            raise ValueError(
                f"The ranks share their host pools, and {reason}. Name the backend "
                "with --hicache-storage-backend at start-up, or set "
                f"{self._off_setting}."
            )

    def order_released(self, slots: list[torch.Tensor]) -> list[torch.Tensor]:
        # SGLang may free a subtree's nodes in a different order on each rank. The
        # stable sort is fast here: it merges sorted runs, and a node has only a few.
        return [torch.from_numpy(np.sort(torch.cat(slots).numpy(), kind="stable"))]

    def own_writes(self, transfers: list[L2Transfer]) -> list[L2Transfer]:
        if self.peers.is_writer:
            return transfers
        return [t for t in transfers if t.host_pool not in self._shared_pools]

    @contextlib.contextmanager
    def copying(
        self,
        operations: Sequence[CacheOperation],
        acks: list[HiCacheAck],
        is_write: bool,
    ) -> Iterator[None]:
        pages = self._pages(
            [operation.host_indices for operation in operations],
            [t for operation in operations for t in operation.pool_transfers or ()],
        )
        self._begin(pages, is_write)
        yield
        self._order.started(pages, is_write, acks[-1].finish_event)

    def before_prefetch(
        self, host_indices: torch.Tensor, transfers: Iterable[PoolTransfer]
    ) -> None:
        # SGLang waits for the last rank's read before it uses or frees the pages.
        self._begin(self._pages([host_indices], transfers), is_write=True)

    def read_from_storage(
        self,
        batch: PageBatch,
        read: Callable[[PageBatch], int],
        backend: HiCacheStorage,
    ) -> int:
        private = [
            entry.name
            for entry in self.pools.entries
            if entry.host_pool not in self._shared_pools
        ]
        position, ranks = self.peers.index, len(self.peers.ranks)
        return read_own_share(batch, read, backend, position, ranks, private)

    def _begin(self, pages: Pages, is_write: bool) -> None:
        try:
            self._order.begin(pages, is_write, self.pools.available_size())
        except HostSharingError as error:
            # Log now: during an eviction, the tree raises a second error that would
            # hide this one.
            logger.critical(
                "%s To give each rank its own pool, set %s.", error, self._off_setting
            )
            raise

    def _pages(
        self, host_indices: list[torch.Tensor], transfers: Iterable[PoolTransfer]
    ) -> Pages:
        """Returns the page numbers that a transfer uses, by pool. Sidecar pools are
        left out, since they use another pool's slots."""
        slots = defaultdict(list, {self.pools.anchor_entry.name: host_indices})
        for transfer in transfers:
            if (
                transfer.indices_from_pool is None
                and transfer.host_indices is not None
                and self.pools.get_pool(transfer.name) in self._shared_pools
            ):
                slots[transfer.name].append(transfer.host_indices)
        return {
            str(name): _page_numbers(parts, self.pools.get_pool(name).page_size)
            for name, parts in slots.items()
        }


def _page_numbers(slots: list[torch.Tensor], page_tokens: int) -> np.ndarray:
    numbers = np.concatenate([part.numpy(force=True) for part in slots]) // page_tokens
    return numbers[np.diff(numbers, prepend=-1) != 0]


def memory_budget() -> tuple[int, int]:
    """The bytes of plain RAM and of the hugetlb pool that SGLang has left to spend."""
    return _host_memory_budget.get() or (0, 0)


def _scale_budget(factor: float) -> None:
    if (budget := _host_memory_budget.get()) is not None:
        plain_bytes, huge_bytes = budget
        _host_memory_budget.set((int(plain_bytes * factor), int(huge_bytes * factor)))
