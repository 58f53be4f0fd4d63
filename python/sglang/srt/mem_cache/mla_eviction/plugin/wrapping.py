"""The two ways in which we patch SGLang. A hook gets the original first."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType


def wrap(target: str, hook: Callable[..., Any]) -> None:
    """Patches a function or a class's method, by its name under `sglang.srt`."""
    # Not apply_hooks(): it swallows failures, and skips a target that another plugin
    # has hooked. Either would leave the server on LRU without a word.
    HookRegistry._apply_target(f"sglang.srt.{target}", [(HookType.AROUND, hook, None)])


def wrap_method(instance: object, name: str, hook: Callable[..., Any]) -> None:
    """Patches one object."""
    setattr(instance, name, functools.partial(hook, getattr(instance, name)))
