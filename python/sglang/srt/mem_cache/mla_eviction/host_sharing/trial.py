"""Tries a small shared buffer at start-up, and measures what pinning it costs."""

from __future__ import annotations

import secrets
import time
from typing import NamedTuple

import torch

from .peers import Peers
from .pinning import pin, shared_buffer, unpin

# A device hands out its memory in steps of 2 MiB, which a smaller trial would hide.
LARGEST_TRIAL_BYTES = 4 << 30
_PROBE_BYTES = 1 << 20


class PinningCost(NamedTuple):
    """What each byte of a shared buffer costs this rank."""

    seconds: float
    device_bytes: float


def free_device_bytes(device: torch.device) -> int:
    """0 where the device has no memory of its own."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


def run_trial(
    peers: Peers, pool_bytes: int, device: torch.device, cpus: set[int]
) -> PinningCost:
    """The writer fills both ends of a buffer from its device, and all read them back to
    theirs. Raises HostSharingError on every rank if a step fails on one."""
    size_bytes = min(max(pool_bytes, 2 * _PROBE_BYTES), LARGEST_TRIAL_BYTES)
    random = torch.Generator().manual_seed(peers.gather(secrets.randbits(32))[0])
    pattern = torch.randint(
        256, (2, _PROBE_BYTES), generator=random, dtype=torch.uint8, device="cpu"
    )
    start = time.monotonic()
    buffer = shared_buffer(peers, (size_bytes,), torch.uint8, cpus)

    def pin_and_measure() -> PinningCost:
        free_before = free_device_bytes(device)
        pin(buffer)
        taken_bytes = max(free_before - free_device_bytes(device), 0)
        seconds = time.monotonic() - start
        return PinningCost(seconds / size_bytes, taken_bytes / size_bytes)

    ends = buffer[:_PROBE_BYTES], buffer[-_PROBE_BYTES:]

    def write() -> None:
        if peers.is_writer:
            for end, part in zip(ends, pattern.to(device), strict=True):
                end.copy_(part)

    def read() -> None:
        found = torch.stack([end.to(device) for end in ends])
        if not torch.equal(found.cpu(), pattern):
            raise ValueError("it read other bytes than the first rank wrote")

    try:
        cost = peers.run(pin_and_measure)
        peers.run(write)
        peers.run(read)
    finally:
        unpin(buffer)
    return cost
