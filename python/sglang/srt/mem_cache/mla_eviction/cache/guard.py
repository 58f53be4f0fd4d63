"""Keeps a bug in the policy from stopping the server."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from ..events import Events, PolicyStopped
from ..feature import log_fallback, raise_if_rank_local

if TYPE_CHECKING:
    from ..policy.eviction import EvictionPolicy

T = TypeVar("T")


class PolicyGuard:
    """Holds the policy until it first raises. Without one, stock LRU evicts."""

    def __init__(self, events: Events, is_switched_on: bool):
        self._events, self.is_switched_on = events, is_switched_on
        self.policy: EvictionPolicy | None = None

    @property
    def is_active(self) -> bool:
        """Whether the policy chooses the victims."""
        return self.is_switched_on and self.policy is not None

    def install(self, policy: EvictionPolicy) -> None:
        """The tree must be empty, since a policy knows only the nodes it saw arrive."""
        self.policy = policy
        self._events.subscribe(policy.handlers(), self._fall_back)

    def ask(self, question: Callable[[EvictionPolicy], T]) -> T | None:
        """None without a policy. `question` must leave the tree as it found it."""
        if self.policy is None:
            return None
        try:
            return question(self.policy)
        except Exception as error:
            self._fall_back(error)
            return None

    def _fall_back(self, error: Exception) -> None:
        raise_if_rank_local(error)
        self.policy = None
        self._events.unsubscribe(self._fall_back)
        log_fallback("eviction", "Evicting by stock LRU until restart.", error)
        self._events.publish(PolicyStopped())
