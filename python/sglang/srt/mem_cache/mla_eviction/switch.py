"""Keys of /set_internal_state that take 0 or 1, and the policy's among them.

The scheduler hands each rank such a request at the same pass.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from sglang.srt.managers.scheduler_components.internal_state import (
    UpdateRejected,
    _UpdateHandler,
)

from . import events

if TYPE_CHECKING:
    from .metrics import Metrics
    from .radix_cache import MLARadixCache

logger = logging.getLogger(__name__)

LEARNED_KEY = "mla_eviction_learned"
UpdateHandlers = dict[str, _UpdateHandler]
_GAUGES = {
    "active": "1 while the learned policy chooses the victims.",
    "fallback": "1 after a bug has stopped the learned policy.",
    "recency_lean": "How far victims follow LRU: 0 while the policy is ahead, up to 1.",
}


def switch_handler(
    obstacle: Callable[[], str | None], flip: Callable[[bool], None]
) -> _UpdateHandler:
    """`obstacle` says why it cannot be switched on. It can always be switched off."""

    def validate(key: str, value: object) -> None:
        if value not in (0, 1):
            raise UpdateRejected(f"{key} must be 0 or 1, not {value!r}.")
        if value and (reason := obstacle()):
            raise UpdateRejected(f"{key} cannot be switched on: {reason}.")

    def apply(key: str, value: object) -> None:
        flip(bool(value))
        logger.info("%s is now %d.", key, value)

    return _UpdateHandler(validate, apply)


def policy_obstacle(cache: MLARadixCache | None) -> str | None:
    """Why there is no policy to switch on, or to judge by."""
    if cache is None:
        return "the cache is stock's, for the reason in the start-up log"
    if cache.guard.policy is None:
        return "a bug has stopped the eviction policy until restart"
    return None


class PolicySwitch:
    """Switches the policy, and shows its state. `cache` is None if it is stock's."""

    def __init__(self, cache: MLARadixCache | None, metrics: Metrics | None):
        self._cache, self._gauges = cache, []
        if metrics is not None:
            self._gauges = [metrics.gauge(f"eviction_{k}", _GAUGES[k]) for k in _GAUGES]
            self._show()
        if cache is not None and self._gauges:
            changes = events.RequestReleased, events.PolicyStopped
            cache.events.subscribe(
                dict.fromkeys(changes, lambda _: self._show()),
                lambda _: logger.exception("The policy's gauges failed, and are off."),
            )

    def add_to_state(self, state: dict[str, Any]) -> None:
        latent, cache = None, self._cache
        if cache is not None:
            latent = msgspec.to_builtins(cache.layout)
            latent["compression"] = cache.layout.compression
        active = cache is not None and cache.policy_active
        state["mla_eviction"] |= {"active": active, "latent": latent}

    def update_handlers(self) -> UpdateHandlers:
        handler = switch_handler(lambda: policy_obstacle(self._cache), self._switch)
        return {LEARNED_KEY: handler}

    def _switch(self, on: bool) -> None:
        if self._cache is not None:
            self._cache.switch_policy(on)
            self._show()

    def _show(self) -> None:
        values = (0.0, 0.0, 1.0)
        if (cache := self._cache) is not None:
            if (policy := cache.guard.policy) is None:
                values = (0, 1, 1)
            elif cache.policy_active:
                values = (1, 0, policy.net.lean)
        for gauge, value in zip(self._gauges, values, strict=False):
            gauge.set(value)
