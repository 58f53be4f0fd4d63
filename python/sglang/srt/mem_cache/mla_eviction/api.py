"""All that SGLang calls, from the plugin's hooks or from the upstream patches.

Imports are late, so that nothing more is loaded while the flag is off.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from . import factory
from .admission.conflicts import check_admission
from .config import MLAEvictionConfig, parse_config

if TYPE_CHECKING:
    from sglang.srt.managers.data_parallel_controller import DataParallelController
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.registry import TreeCacheBuildContext
    from sglang.srt.server_args import ServerArgs

    from .assembly import Parts
    from .radix_cache import MLARadixCache


def check_args(args: ServerArgs) -> None:
    """Raises ValueError if the flag is on, and cannot work with these arguments."""
    enabled, raw = args.enable_mla_aware_eviction, args.mla_eviction_config
    factory.warn_if_config_is_unused(enabled, raw)
    if enabled:
        parse_config(raw)
        factory.check_conflicts(args)
        check_admission(parse_config(raw), args)


def cache_class(ctx: TreeCacheBuildContext) -> Callable[..., MLARadixCache] | None:
    """What the cache factory should build with the flag on. None is the stock cache."""
    from .census.monitor import census_backend

    config = parse_config(ctx.server_args.mla_eviction_config, MLAEvictionConfig)
    for_boot_line: dict[str, str] = {}
    for_boot_line["census"] = census_backend(ctx.params)
    return factory.select_cache_class(ctx, config, **for_boot_line)


def attach(scheduler: Scheduler) -> Parts:
    """With the flag on, once the scheduler has its cache, planner and checker."""
    from .assembly import Parts

    return Parts(scheduler)


def attach_controller(controller: DataParallelController) -> None:
    """With the flag on, once the controller has its ranks and its dispatcher."""
    from .placement.dispatcher import Dispatcher

    Dispatcher(controller)
