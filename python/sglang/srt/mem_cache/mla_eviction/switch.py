"""A key of /set_internal_state that takes 0 or 1.

The scheduler hands each rank such a request at the same pass.
"""

import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.managers.scheduler_components.internal_state import (
    UpdateRejected,
    _UpdateHandler,
)

from .radix_cache import MLARadixCache

logger = logging.getLogger(__name__)


def switch_handler(
    obstacle: Callable[[], str | None], flip: Callable[[bool], None]
) -> _UpdateHandler:
    """`obstacle` says why it cannot be switched on. It can always be switched off."""

    def validate(key: str, value: Any) -> None:
        if value not in (0, 1):
            raise UpdateRejected(f"{key} must be 0 or 1, not {value!r}.")
        if value and (reason := obstacle()):
            raise UpdateRejected(f"{key} cannot be switched on: {reason}.")

    def apply(key: str, value: Any) -> None:
        flip(bool(value))
        logger.info("%s is now %d.", key, value)

    return _UpdateHandler(validate, apply)


def policy_obstacle(cache: Any) -> str | None:
    """Why there is no policy to switch on, or to judge by."""
    if not isinstance(cache, MLARadixCache):
        return "the cache is stock's, for the reason in the start-up log"
    if cache.guard.policy is None:
        return "a bug has stopped the eviction policy until restart"
    return None
