"""What SGLang calls, from the plugin's hooks or from the upstream patches.

Imports are late, so that nothing more is loaded while the flag is off. The
data-parallel controller calls none of this: it is given placement's `Dispatcher`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from .config import config_of, warn_if_config_is_unused
from .conflicts import check_conflicts

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.registry import TreeCacheBuildContext
    from sglang.srt.server_args import ServerArgs

    from .host_sharing.options import SharingOptions
    from .radix_cache import MLARadixCache
    from .runtime import Runtime


def check_args(args: ServerArgs) -> None:
    """Raises ValueError if the flag is on, and cannot work with these arguments."""
    warn_if_config_is_unused(args.enable_mla_aware_eviction, args.mla_eviction_config)
    if args.enable_mla_aware_eviction:
        check_conflicts(args, config_of(args))


def resolve_load_balance_method(args: ServerArgs) -> None:
    """Call it once SGLang has resolved that argument, if the flag is on."""
    from .placement.prefill_servers import let_placement_choose_ranks

    let_placement_choose_ranks(args)


def extra_exit_time_s(args: ServerArgs) -> float:
    """How much longer than usual the schedulers get to exit, for the drain."""
    if not (args.enable_mla_aware_eviction and args.enable_hierarchical_cache):
        return 0
    config = config_of(args)
    # A pipeline's schedulers never exit by themselves, so each stop would take all
    # the extra time. They get it only if the config asks for it.
    return config.drain_limit_s if args.pp_size == 1 else config.drain_s or 0


def keep_alive_interval_s(
    args: ServerArgs, scheduler_info: dict[str, object]
) -> float | None:
    """Returns None if the flag has no effect on this server, since the schedulers have
    kept SGLang's own cache."""
    from .features.base import STOCK_CACHE_KEY

    config = config_of(args)
    if STOCK_CACHE_KEY in scheduler_info and not config.keep_alive_s:
        return None
    return config.keep_alive_interval_s


def sharing_options(args: ServerArgs) -> SharingOptions:
    """How the flag shares the host pools of the cache that it builds."""
    return config_of(args).sharing_options


def cache_class(ctx: TreeCacheBuildContext) -> Callable[..., MLARadixCache] | None:
    """What the cache factory should build with the flag on. None is the stock cache."""
    from .factory import select_cache_class

    return select_cache_class(ctx, config_of(ctx.server_args))


def attach(scheduler: Scheduler) -> Runtime:
    """Starts the features, once the scheduler has its cache, planner and checker."""
    from .runtime import Runtime

    return Runtime(scheduler)
