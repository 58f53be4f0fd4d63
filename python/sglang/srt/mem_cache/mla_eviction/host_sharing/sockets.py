"""Finds the CPU socket that a rank's device is attached to."""

from __future__ import annotations

import os
from pathlib import Path

import torch

from sglang.srt.utils import numa_utils

_SYSTEM = Path("/sys/devices/system")


def local_cpus(device: torch.device) -> set[int]:
    """The CPUs that this rank may use, narrowed to its GPU's NUMA node if possible."""
    allowed = os.sched_getaffinity(0)
    if device.type != "cuda":
        return allowed
    nodes = numa_utils._query_numa_node_for_gpu(torch.cuda.current_device())
    near = {
        int(path.name.removeprefix("cpu"))
        for node in nodes
        for path in _SYSTEM.glob(f"node/node{node}/cpu[0-9]*")
    }
    return allowed & near or allowed


def sockets_of(cpus: set[int]) -> tuple[int, ...]:
    """Returns the sockets of `cpus`. The result is empty if sysfs does not report them,
    which puts all ranks on one socket."""
    paths = [_SYSTEM / f"cpu/cpu{cpu}/topology/physical_package_id" for cpu in cpus]
    return tuple(sorted({int(path.read_text()) for path in paths if path.exists()}))
