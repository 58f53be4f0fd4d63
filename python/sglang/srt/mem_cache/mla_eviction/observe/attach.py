"""Calls an observer after some of a cache's methods."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

logger = logging.getLogger(__name__)


def observe(cache: Any, name: str, **callbacks: Callable[..., None]) -> None:
    """Calls `callbacks[method](result, *args)` after each call of that method.

    The first callback to raise turns all of them off, and the server goes on.
    """
    failed = False

    def after(method: Callable[..., Any], callback: Callable[..., None]) -> Any:
        def observed(*args: Any, **kwargs: Any) -> Any:
            nonlocal failed
            result = method(*args, **kwargs)
            if not failed:
                try:
                    callback(result, *args)
                except Exception:
                    failed = True
                    logger.exception("MLA eviction: %s failed, and is off.", name)
            return result

        return observed

    for method, callback in callbacks.items():
        setattr(cache, method, after(getattr(cache, method), callback))
