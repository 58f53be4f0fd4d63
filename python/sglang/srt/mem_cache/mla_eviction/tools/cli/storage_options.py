"""The options that describe a storage tier, which SGLang's flags do not."""

from __future__ import annotations

import argparse

import msgspec

from ..simulate.store import StorageTier
from .options import Add, number

_USUAL = StorageTier()
_FIELDS = {
    "storage_gb": "size_gb",
    "storage_gb_s": "gb_s",
    "storage_latency_ms": "latency_ms",
    "storage_drained": "is_drained",
}


def add_storage_size(add: Add) -> None:
    add(
        "--storage-gb",
        type=number(float, 0.001, 10**9),
        metavar="GB",
        help="the size of the tier behind --hicache-storage-backend; by default the "
        f"backend's `max_size`, or else {_USUAL.size_gb:,g}",
    )


def add_storage_arguments(add: Add) -> None:
    add_storage_size(add)
    add(
        "--storage-gb-s",
        type=number(float, 0.001, 10**6),
        metavar="GB",
        help="the storage tier's bandwidth in GB/s, for reads and writes together; by "
        f"default {_USUAL.gb_s:g}",
    )
    add(
        "--storage-latency-ms",
        type=number(float, 0, 10**5),
        metavar="MS",
        help="the storage tier's latency for each batch of 128 pages; by default "
        f"{_USUAL.latency_ms:g}",
    )
    add(
        "--storage-drained",
        action="store_true",
        help="the storage tier starts with the clients' contexts, as after a restart, "
        "and not empty",
    )


def storage_of(options: argparse.Namespace, given: argparse.Namespace) -> StorageTier:
    """Builds the storage tier from `options` and from SGLang's flags in `given`.

    Raises ValueError if the options conflict with those flags.
    """
    values = {name: getattr(options, name, None) for name in _FIELDS}
    named = {n: v for n, v in values.items() if v is not None and v is not False}
    if not given.hicache_storage_backend:
        if flag := next(iter(named), "").replace("_", "-"):
            raise ValueError(f"--{flag} needs --hicache-storage-backend.")
        return _USUAL
    if given.hicache_ratio == 0 and not given.hicache_size:
        raise ValueError("--hicache-storage-backend needs a --hicache-ratio above 0.")
    size_gb = _max_size_bytes(given) / 1e9 or _USUAL.size_gb
    fields = {"size_gb": size_gb} | {_FIELDS[n]: value for n, value in named.items()}
    return msgspec.convert(fields, StorageTier)


def _max_size_bytes(given: argparse.Namespace) -> int:
    from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import (
        HybridCacheController,
    )
    from sglang.srt.mem_cache.storage.fast_file.lru_file_evictor import (
        parse_size_to_bytes,
    )

    text = given.hicache_storage_backend_extra_config
    try:
        config, *_ = HybridCacheController.parse_storage_backend_extra_config(text)
        return parse_size_to_bytes(config.get("max_size"))
    # SGLang's parser raises TypeError or AttributeError for JSON that is not an object.
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise ValueError(
            f"--hicache-storage-backend-extra-config is invalid: {error}"
        ) from None
