"""Patches a stock SGLang to call the methods of `HostPoolSharing`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sglang.srt.mem_cache.pool_host import common

from ..extension import host_pool_sharing as extension
from ..extension.host_pool_sharing import HostPoolSharing
from .wrapping import wrap, wrap_method

if TYPE_CHECKING:
    import torch

    from sglang.srt.mem_cache.pool_host.base import HostKVCache
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

REPLICATED_POOLS = (
    "pool_host.mla.MLATokenToKVPoolHost",
    "pool_host.dsa.DSAIndexerPoolHost",
    "memory_pool_host.DeepSeekV4PagedHostPool",
    "memory_pool_host.DeepSeekV4StateHostPool",
)


@functools.cache
def hook_host_pools() -> None:
    """Patches how pools are built. Nothing changes outside `sharing_host_pools`."""
    for pool in REPLICATED_POOLS:
        wrap(f"mem_cache.{pool}.__init__", _build_replicated)
    wrap("mem_cache.pool_host.base.HostKVCache._allocate_host_buffer", _grow_pool)
    wrap(
        "mem_cache.hybrid_cache.hybrid_pool_assembler._deepseek_v4_num_host_pages",
        _grow_v4_pools,
    )
    wrap("mem_cache.pool_host.mamba.MambaPoolHost.__init__", _grow_state_pool)
    wrap("mem_cache.unified_radix_cache.UnifiedRadixCache.init_hicache", _build_pools)
    wrap("mem_cache.pool_host.base.sync_fixed_hicache_size", _sync_fixed_size)
    wrap("managers.cache_controller.HiCacheController.__init__", _build_controller)
    # ALLOC_MEMORY_FUNCS caches the allocator on first use, and so may already hold the
    # unpatched function.
    stock, table = common.alloc_with_host_register, common.ALLOC_MEMORY_FUNCS
    wrap("mem_cache.pool_host.common.alloc_with_host_register", _allocate)
    for device in [device for device in table if table[device] is stock]:
        del table[device]


def set_host_pool_sharing(cache: UnifiedRadixCache, sharing: HostPoolSharing) -> None:
    """Patches the controller instance of a cache whose pools are shared."""
    controller = cache.cache_controller
    sharing.attach(controller.mem_pool_host)

    def start_writing(original: Callable[[], None]) -> None:
        if queue := controller.write_queue:
            with sharing.copying(queue, controller.ack_write_queue, is_write=True):
                original()

    def start_loading(original: Callable[[], int]) -> int:
        if not (queue := controller.load_queue):
            return original()
        with sharing.copying(queue, controller.ack_load_queue, is_write=False):
            return original()

    def submit_device_to_host(
        original: Callable[..., Any], transfers: list, **options: Any
    ) -> Any:
        return original(sharing.own_writes(transfers), **options)

    def attach_storage_backend(
        original: Callable[..., None], storage_backend: str, **options: Any
    ) -> None:
        extra_config = options.get("storage_backend_extra_config")
        sharing.check_storage_backend(storage_backend, extra_config)
        original(storage_backend, **options)

    def read_pages(original: Callable[..., int], operation: Any, *batch: Any) -> int:
        return sharing.read_from_storage(
            extension.PageBatch(*batch),
            lambda share: original(operation, *share),
            controller.storage_backend,
        )

    wrap_method(controller, "start_writing", start_writing)
    wrap_method(controller, "start_loading", start_loading)
    wrap_method(controller, "attach_storage_backend", attach_storage_backend)
    wrap_method(controller, "_page_transfer_kv_batch", read_pages)
    engine = controller.l2_transfer_engine
    wrap_method(engine, "submit_device_to_host", submit_device_to_host)
    _hook_prefetches(cache, sharing)
    for entry in controller.mem_pool_host.entries:
        _hook_released_slots(entry.host_pool, sharing)


def _hook_prefetches(cache: UnifiedRadixCache, sharing: HostPoolSharing) -> None:
    """Calls `before_prefetch` once all of a prefetch's slots are known. SGLang
    allocates the token slots, then the other pools' slots, and then queues the read."""
    host_indices = None

    def allocate_tokens(original: Callable[..., Any], *args: Any, **more: Any) -> Any:
        nonlocal host_indices
        host_indices, _ = result = original(*args, **more)
        return result

    def allocate_others(original: Callable[..., bool], info: Any, tokens: int) -> bool:
        if is_allocated := original(info, tokens):
            transfers = [t for part in info.comp_xfers.values() for t in part]
            sharing.before_prefetch(host_indices, transfers)
        return is_allocated

    wrap_method(cache.cache_controller, "allocate_storage_hit", allocate_tokens)
    wrap_method(cache, "_alloc_prefetch_aux_staging", allocate_others)


def _hook_released_slots(pool: HostKVCache, sharing: HostPoolSharing) -> None:
    def merge(original: Callable[[], None]) -> None:
        if pool.num_release_slots:
            pool.release_slots = sharing.order_released(pool.release_slots)
        original()

    wrap_method(pool, "_merge_release_slots", merge)


def _build_pools(original: Callable[..., None], *args: Any) -> None:
    extension.falls_back_to_private_pools(original)(*args)


def _sync_fixed_size(original: Callable[..., int], size: int, host_size: int) -> int:
    if host_size > 0:
        extension.check_other_groups()
    return original(size, host_size)


def _build_controller(original: Callable[..., None], *args: Any, **more: Any) -> None:
    # With a storage backend, the constructor creates process groups, a collective.
    extension.check_other_groups()
    original(*args, **more)


def _build_replicated(original: Callable[..., None], *args: Any, **more: Any) -> None:
    extension.replicated(original)(*args, **more)


def _grow_pool(original: Callable[..., None], pool: HostKVCache) -> None:
    extension.grow_if_shared(pool)
    original(pool)


def _grow_state_pool(
    original: Callable[..., None],
    pool: HostKVCache,
    buffer_info: object,
    host_to_device_ratio: float,
    host_size: float,
    **options: Any,
) -> None:
    growth = extension.state_growth()
    sizes = growth * host_to_device_ratio, growth * host_size
    original(pool, buffer_info, *sizes, **options)


def _grow_v4_pools(original: Callable[..., Any], **inputs: Any) -> tuple[int, ...]:
    counts = original(**inputs)
    if (sharing := extension.cache_sharing.get()) is None:
        return counts
    return tuple(sharing.grow(pages, inputs["page_size"]) for pages in counts)


def _allocate(
    original: Callable[..., torch.Tensor],
    dims: tuple[int, ...],
    dtype: torch.dtype,
    device: str,
    pin_memory: bool,
    allocator: common.HostTensorAllocator,
    registration_granularity_bytes: int | None = None,
) -> torch.Tensor:
    granularity_bytes = registration_granularity_bytes
    if (sharing := extension.pool_sharing.get()) is not None:
        return sharing.allocate(dims, dtype, pin_memory, granularity_bytes)
    buffer = original(dims, dtype, device, pin_memory, allocator, granularity_bytes)
    if pin_memory and (sharing := extension.cache_sharing.get()) is not None:
        sharing.note_pinned(buffer)
    return buffer
