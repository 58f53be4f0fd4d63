"""Maps one anonymous file into each rank of a group. It needs torch alone.

A memfd has no name and no quota, and the kernel frees it when the last rank dies.
"""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch

if TYPE_CHECKING:
    from .peers import Peers

FILE_NAME = "sglang_mla_host_pool"
_STRIPE_BYTES = 64 << 20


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

    Each rank faults in its own stripes, on `cpus` if given. That spreads the pages over
    the group's NUMA nodes without `mbind`, which containers often forbid.
    """
    page_bytes = huge_page_bytes or mmap.PAGESIZE
    length = -(-size_bytes // page_bytes) * page_bytes
    with contextlib.ExitStack() as files:

        def create() -> _Address | None:
            if not peers.is_writer:
                return None
            files.callback(os.close, fd := _create(length, huge_page_bytes))
            found = os.fstat(fd)
            return _Address(f"/proc/{os.getpid()}/fd/{fd}", found.st_dev, found.st_ino)

        address = peers.gather(peers.run(create))[0]
        assert address is not None
        memory = peers.run(lambda: _map(address, length))
    buffer = torch.frombuffer(memory, dtype=torch.uint8, count=size_bytes)
    peers.run(lambda: _fault_in(buffer, peers, page_bytes, cpus))
    return buffer


def _create(length: int, huge_page_bytes: int) -> int:
    flags = os.MFD_CLOEXEC
    if huge_page_bytes:
        log_size = huge_page_bytes.bit_length() - 1
        flags |= os.MFD_HUGETLB | log_size << os.MFD_HUGE_SHIFT
    fd = os.memfd_create(FILE_NAME, flags)
    try:
        os.ftruncate(fd, length)
    except OSError:
        os.close(fd)
        raise
    return fd


def _map(address: _Address, length: int) -> mmap.mmap:
    found = os.stat(address.path)
    if (found.st_dev, found.st_ino) != (address.device, address.inode):
        raise OSError(f"{address.path} is another file in this rank's PID namespace")
    with open(address.path, "r+b") as file:
        memory = mmap.mmap(file.fileno(), length)
    # A core dump of each rank would hold the whole pool.
    memory.madvise(mmap.MADV_DONTDUMP)
    return memory


def _fault_in(
    buffer: torch.Tensor, peers: Peers, page_bytes: int, cpus: set[int] | None
) -> None:
    stripe, array = max(_STRIPE_BYTES, page_bytes), buffer.numpy()
    with _running_on(cpus):
        for start in range(peers.index * stripe, len(array), len(peers.ranks) * stripe):
            array[start : start + stripe : page_bytes] = 0


@contextlib.contextmanager
def _running_on(cpus: set[int] | None) -> Iterator[None]:
    """Moves the calling thread alone."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus or before)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
