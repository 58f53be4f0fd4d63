"""Helpers that patch SGLang. A hook's first argument is the original function."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType


def wrap(target: str, hook: Callable[..., Any]) -> None:
    """Patches a function or a class's method, by its name under `sglang.srt`."""
    # Not apply_hooks(): it swallows failures, and skips a target that another plugin
    # has hooked. Either would silently leave the server on LRU.
    HookRegistry._apply_target(f"sglang.srt.{target}", [(HookType.AROUND, hook, None)])


def wrap_method(instance: object, name: str, hook: Callable[..., Any]) -> None:
    """Patches a method of a single instance."""
    setattr(instance, name, functools.partial(hook, getattr(instance, name)))
