"""All that SGLang calls, from the plugin's hooks or from the upstream patches.

Imports are late, so that nothing more is loaded while the flag is off.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import factory
from .admission.config import AdmissionConfig, check_conflicts
from .config import MLAEvictionConfig, parse_config

if TYPE_CHECKING:
    from sglang.srt.mem_cache.registry import TreeCacheBuildContext


def check_args(args: Any, kind: type[MLAEvictionConfig] = MLAEvictionConfig) -> None:
    """Raises ValueError if the flag is on, and cannot work with these arguments."""
    enabled, config = args.enable_mla_aware_eviction, args.mla_eviction_config
    factory.warn_if_config_is_unused(enabled, config)
    if enabled:
        parse_config(config, kind)
        factory.check_conflicts(args)


def cache_class(
    ctx: TreeCacheBuildContext,
    kind: type[MLAEvictionConfig] = MLAEvictionConfig,
    **more_for_boot_line: str,
) -> Callable[..., Any] | None:
    """What the cache factory should build with the flag on. None is the stock cache."""
    config = parse_config(ctx.server_args.mla_eviction_config, kind)
    return factory.select_cache_class(ctx, config, **more_for_boot_line)


# ---- The census ----


def census_backend(ctx: TreeCacheBuildContext) -> str:
    from .census import monitor

    return monitor.census_backend(ctx.params)


def start_monitor(scheduler: Any) -> Any:
    """The scheduler calls its `on_idle`, `add_to_state` and `add_update_handlers`."""
    from .census.monitor import LatentMonitor

    return LatentMonitor(scheduler.invariant_checker, scheduler.metrics_collector)


# ---- Admission ----


def check_admission_args(
    args: Any, kind: type[AdmissionConfig] = AdmissionConfig
) -> None:
    """Raises ValueError if admission is on, and cannot work with these arguments."""
    if args.enable_mla_aware_eviction:
        check_conflicts(parse_config(args.mla_eviction_config, kind), args)


def start_admission(scheduler: Any) -> Any:
    """The scheduler calls its `add_to_state` and `add_update_handlers`."""
    from .admission.control import AdmissionControl

    return AdmissionControl(scheduler)
