"""Our changes to a running SGLang. The upstream patch makes the same ones in place."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from ..factory import select_cache_class


@functools.cache
def install_hooks() -> None:
    _wrap("mem_cache.registry.create_unified_radix_cache", _create_cache)


def _wrap(target: str, hook: Callable[..., Any]) -> None:
    # Not apply_hooks(): it swallows failures, and skips a target that another plugin
    # has hooked. Either would leave the server on LRU without a word.
    HookRegistry._apply_target(f"sglang.srt.{target}", [(HookType.AROUND, hook, None)])


def _enabled(server_args: Any) -> bool:
    """Hooks outlive an Engine, and the next one may run without the flag."""
    return getattr(server_args, "enable_mla_aware_eviction", False)


def _create_cache(original: Callable[..., Any], ctx: Any, **options: Any) -> Any:
    if not _enabled(ctx.server_args):
        return original(ctx, **options)
    if options.get("cache_class") is not None:
        raise ValueError(
            "--enable-mla-aware-eviction conflicts with a plugin that selects the "
            f"cache class {options['cache_class']}. Drop one of the two."
        )
    return original(ctx, cache_class=select_cache_class(ctx))
