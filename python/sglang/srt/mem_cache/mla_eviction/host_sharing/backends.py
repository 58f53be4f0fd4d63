"""The storage backends that can use a shared host pool."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import (
    HybridCacheController,
)

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs

# These backends read and write pages at addresses that the caller gives, and any rank
# can read a page that the first rank wrote. Other backends allocate their own memory,
# or have not been checked.
STORAGE_BACKENDS = "file", "fast_file", "mooncake", "nixl", "hf3fs"


def why_storage_cannot_share(args: ServerArgs) -> str | None:
    """Returns why --hicache-storage-backend cannot use a shared pool, or None."""
    if (backend := args.hicache_storage_backend) is None:
        return None
    extra_config, *_ = HybridCacheController.parse_storage_backend_extra_config(
        args.hicache_storage_backend_extra_config
    )
    return why_backend_cannot_share(backend, extra_config)


def why_backend_cannot_share(
    backend: str, extra_config: dict[str, Any] | None
) -> str | None:
    if backend not in STORAGE_BACKENDS:
        return (
            f"the {backend} backend cannot use a shared pool, as only "
            f"{', '.join(STORAGE_BACKENDS)} can"
        )
    if backend == "mooncake" and _is_standalone(extra_config):
        return "Mooncake's standalone_storage needs pools from its own allocator"
    return None


def _is_standalone(extra_config: dict[str, Any] | None) -> bool:
    from sglang.srt.mem_cache.storage.mooncake_store.mooncake_store import (
        load_mooncake_store_config,
    )

    try:
        return load_mooncake_store_config(extra_config).standalone_storage
    except (ValueError, RuntimeError):
        # SGLang reports a bad config itself, when it builds the backend.
        return False
