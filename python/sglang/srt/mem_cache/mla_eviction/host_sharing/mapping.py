"""Maps one anonymous file into each rank of a group. This module needs only torch.

A memfd has no name and no quota, and the kernel frees it when the last rank dies.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch

if TYPE_CHECKING:
    from .peers import Peers

FILE_NAME = "sglang_mla_host_pool"
TRANSPARENT_HUGE_PAGE_BYTES = 2 << 20
# The kernel may have to compact memory to grant huge pages. A rank stops asking once it
# has spent this long, plus this long for each GiB granted. On an H200 machine, huge
# pages save about that much time per GiB in page faults, pinning and locking.
COLLAPSE_BUDGET_S = 1.0
_STRIPE_BYTES = 64 << 20
# Python's mmap module defines neither constant.
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p


class _Address(NamedTuple):
    path: str
    # In another PID namespace, the path may lead to some other process's file.
    device: int
    inode: int


def map_shared(
    peers: Peers,
    size_bytes: int,
    huge_page_bytes: int = 0,
    cpus: set[int] | None = None,
) -> torch.Tensor:
    """Returns the same `size_bytes` of resident, zeroed memory on every rank.

    With `huge_page_bytes`, the memory comes from the hugetlb pool. Otherwise it is
    plain RAM, on transparent huge pages as far as the kernel grants them.

    Each rank allocates its own stripes, on `cpus` if given. This first-touch placement
    spreads the pages over the group's NUMA nodes without `mbind`, which containers
    often forbid.
    """
    page_bytes = huge_page_bytes or mmap.PAGESIZE
    length = -(-size_bytes // page_bytes) * page_bytes
    stripe_bytes = max(_STRIPE_BYTES, page_bytes)
    starts = range(0, length, stripe_bytes)[peers.index :: len(peers.ranks)]
    stripes = [slice(start, min(start + stripe_bytes, length)) for start in starts]
    with contextlib.ExitStack() as held:

        def create() -> _Address | None:
            if not peers.is_writer:
                return None
            held.callback(os.close, fd := _create_file(huge_page_bytes))
            os.ftruncate(fd, length)
            found = os.fstat(fd)
            return _Address(f"/proc/{os.getpid()}/fd/{fd}", found.st_dev, found.st_ino)

        def open_and_reserve() -> int:
            held.enter_context(_running_on(cpus))
            held.callback(os.close, fd := _open_file(address))
            # Mapping first would reserve the whole file on one rank's NUMA node.
            for stripe in stripes if huge_page_bytes else ():
                os.posix_fallocate(fd, stripe.start, stripe.stop - stripe.start)
            return fd

        address = peers.gather(peers.run(create))[0]
        fd = peers.run(open_and_reserve)
        memory, offset = peers.run(lambda: _map_aligned(fd, length, page_bytes))
        buffer = torch.frombuffer(
            memory, dtype=torch.uint8, count=length, offset=offset
        )
        if not huge_page_bytes:
            peers.run(lambda: _fault_in([buffer[stripe] for stripe in stripes]))
    return buffer[:size_bytes]


def _create_file(huge_page_bytes: int) -> int:
    flags = os.MFD_CLOEXEC
    if huge_page_bytes:
        log_size = huge_page_bytes.bit_length() - 1
        flags |= os.MFD_HUGETLB | log_size << os.MFD_HUGE_SHIFT
    return os.memfd_create(FILE_NAME, flags)


def _open_file(address: _Address | None) -> int:
    assert address is not None
    found = os.stat(address.path)
    if (found.st_dev, found.st_ino) != (address.device, address.inode):
        raise OSError(f"{address.path} is another file in this rank's PID namespace")
    return os.open(address.path, os.O_RDWR)


def _map_aligned(fd: int, length: int, page_bytes: int) -> tuple[mmap.mmap, int]:
    """Returns an address range, and the offset in the range at which the file is
    mapped. Huge pages need an aligned address, which the kernel does not choose for a
    plain memfd."""
    alignment = max(page_bytes, TRANSPARENT_HUGE_PAGE_BYTES)
    # Reserve the range with a shared mapping, which the kernel does not count against
    # its overcommit limit.
    with open(_create_file(0), "r+b") as empty:
        empty.truncate(length + alignment)
        memory = mmap.mmap(empty.fileno(), 0)
    base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    offset = -base % alignment
    where = ctypes.c_void_p(base + offset), ctypes.c_size_t(length)
    how = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if _libc.mmap(*where, *how, fd, ctypes.c_long(0)) != base + offset:
        raise OSError(error := ctypes.get_errno(), os.strerror(error))
    # Otherwise each rank's core dump would contain the whole pool.
    memory.madvise(mmap.MADV_DONTDUMP)
    return memory, offset


def _fault_in(stripes: list[torch.Tensor]) -> None:
    budget_s = COLLAPSE_BUDGET_S
    for stripe in stripes:
        if budget_s > 0:
            start = time.monotonic()
            if _collapse(stripe):
                budget_s += COLLAPSE_BUDGET_S * len(stripe) / 2**30
            budget_s -= time.monotonic() - start
        stripe.numpy()[:: mmap.PAGESIZE] = 0


def _collapse(stripe: torch.Tensor) -> bool:
    """Asks for huge pages, which Linux 6.1 and later can grant with no setting."""
    # The kernel skips a huge page's range if nothing in it is resident.
    stripe.numpy()[::TRANSPARENT_HUGE_PAGE_BYTES] = 0
    where = ctypes.c_void_p(stripe.data_ptr()), ctypes.c_size_t(len(stripe))
    return _libc.madvise(*where, _MADV_COLLAPSE) == 0


@contextlib.contextmanager
def _running_on(cpus: set[int] | None) -> Iterator[None]:
    """Temporarily binds the calling thread, and no other thread, to `cpus`."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus or before)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
