"""Adds the flags to an unmodified SGLang.

This module runs in every SGLang process, on any version and even with the flag off, so
it hooks only argument parsing. The other hooks are installed once the flag is known to
be on.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Mapping
from typing import Any

from ..config import CONFIG_FLAG, CONFIG_HELP, FLAG, FLAG_HELP, warn_if_config_is_unused
from .compatibility import check_sglang_version, is_built_in

_ENGINE = "sglang.srt.entrypoints.engine"


def register() -> None:
    """The `sglang.srt.plugins` entry point."""
    from sglang.srt import server_args
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    if is_built_in():
        return

    def hook(name: str, function: Callable[..., Any], kind: HookType) -> None:
        HookRegistry.register(f"{server_args.__name__}.{name}", function, kind)

    hook("ServerArgs.add_cli_args", _add_cli_args, HookType.AFTER)
    hook("ServerArgs.from_cli_args", _from_cli_args, HookType.AROUND)
    if hasattr(server_args, "reject_removed_kwargs"):
        hook("reject_removed_kwargs", _choose_engine_args_class, HookType.BEFORE)
    elif _ENGINE in sys.modules:
        _refuse_our_keywords(sys.modules[_ENGINE].Engine)


def _args_class(values: Mapping[str, Any]) -> type | None:
    """MLAServerArgs if `values` turn the flag on, and None for SGLang's own class."""
    enabled = bool(values.get("enable_mla_aware_eviction"))
    warn_if_config_is_unused(enabled, values.get("mla_eviction_config"))
    if not enabled:
        return None
    check_sglang_version()
    from .server_args import MLAServerArgs

    return MLAServerArgs


def _add_cli_args(_: None, parser: argparse.ArgumentParser) -> None:
    parser.add_argument(FLAG, action="store_true", help=FLAG_HELP)
    parser.add_argument(CONFIG_FLAG, type=str, metavar="JSON", help=CONFIG_HELP)


def _from_cli_args(
    original: Callable[..., Any], cls: type, args: argparse.Namespace
) -> Any:
    ours = _args_class(vars(args))
    if ours is None or issubclass(cls, ours):
        return original(cls, args)
    if not issubclass(ours, cls):
        raise ValueError(
            f"{FLAG} cannot be added to {cls.__name__}. Derive that class from "
            "sglang_mla_eviction.plugin.server_args.MLAServerArgs."
        )
    return original(ours, args)


def _choose_engine_args_class(cls: type, kwargs: dict[str, Any]) -> None:
    """Runs in Engine.__init__, just before `server_args_class(**kwargs)`."""
    from sglang.srt.server_args import ServerArgs

    ours = _args_class(kwargs)
    if ours is None:
        _drop_our_keywords(kwargs)
    # Leave a class that other code chose. That class rejects our keywords by itself.
    if cls is ServerArgs or cls.__module__ == f"{__name__}.server_args":
        engine = sys.modules[_ENGINE].Engine
        engine.server_args_class = ours or ServerArgs


def _refuse_our_keywords(engine: Any) -> None:
    """On an older SGLang, makes Engine report the unsupported version instead of an
    unexpected keyword argument."""
    stock: Any = getattr(engine, "server_args_class", None)

    def build(**kwargs: Any) -> Any:
        if kwargs.get("enable_mla_aware_eviction"):
            check_sglang_version()
        _drop_our_keywords(kwargs)
        return stock(**kwargs)

    if stock is not None:
        engine.server_args_class = staticmethod(build)


def _drop_our_keywords(kwargs: dict[str, Any]) -> None:
    kwargs.pop("enable_mla_aware_eviction", None)
    kwargs.pop("mla_eviction_config", None)
