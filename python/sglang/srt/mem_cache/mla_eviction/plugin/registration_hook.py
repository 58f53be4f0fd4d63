"""Splits the host pools' copies where a CUDA registration ends."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sglang.srt.mem_cache.pool_host import common

from ..extension.transfer_splitting import note_registrations, split_at_registrations
from .wrapping import wrap, wrap_method

if TYPE_CHECKING:
    import torch

    from sglang.srt.mem_cache.pool_host.base import HostKVCache


@functools.cache
def hook_registrations() -> None:
    wrap_method(common, "_cuda_host_register", _register)
    for copy in ("backup_from_device_all_layer", "load_to_device_per_layer"):
        wrap(f"mem_cache.pool_host.base.HostKVCache.{copy}_physical", _copy_in_parts)


def _register(
    original: Callable[..., None],
    buffer: torch.Tensor,
    registration_granularity_bytes: int | None = None,
) -> None:
    original(buffer, registration_granularity_bytes)
    ranges = getattr(buffer, common._CUDA_HOST_REGISTERED_RANGES_ATTR, ())
    note_registrations(buffer, ranges, registration_granularity_bytes)


def _copy_in_parts(
    original: Callable[..., None],
    pool: HostKVCache,
    device_pool: Any,
    host_indices: torch.Tensor,
    device_indices: torch.Tensor,
    *args: Any,
    **more: Any,
) -> None:
    for part in split_at_registrations(pool, host_indices, device_indices):
        original(pool, device_pool, *part, *args, **more)
