"""Keeps a bug in the policy from stopping the server."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from ..events import Events, PolicyStopped
from ..fallback import log_fallback, raise_if_rank_local

if TYPE_CHECKING:
    from ..eviction.policy import EvictionPolicy
    from ..reuse.tracker import ReuseTracker

T = TypeVar("T")


class PolicySupervisor:
    """Holds the policy until it first raises. After that, stock LRU evicts."""

    def __init__(self, events: Events, is_switched_on: bool):
        self._events, self.is_switched_on = events, is_switched_on
        self.policy: EvictionPolicy | None = None
        # Kept after the policy fails, since admission and the metrics read the history.
        self.reuse: ReuseTracker | None = None

    @property
    def is_active(self) -> bool:
        """Whether the policy chooses the victims."""
        return self.is_switched_on and self.policy is not None

    def install(self, policy: EvictionPolicy) -> None:
        """Subscribes a policy and its history. The tree must be empty, since a policy
        knows only the nodes that it saw arrive."""
        self.policy, self.reuse = policy, policy.reuse
        self._events.replace(policy.reuse.handlers(), self._lose_history)
        self._events.replace(policy.handlers(), self._fall_back)

    def ask(self, question: Callable[[EvictionPolicy], T]) -> T | None:
        """Returns `question(policy)`, or None if there is no policy or the call raises.
        `question` must leave the tree unchanged."""
        if self.policy is None:
            return None
        try:
            return question(self.policy)
        except Exception as error:
            self._fall_back(error)
            return None

    def _lose_history(self, error: Exception) -> None:
        raise_if_rank_local(error)
        self.reuse = None
        log_fallback("the prefix history", "Features that read it stop.", error)
        self._stop_policy()

    def _fall_back(self, error: Exception) -> None:
        raise_if_rank_local(error)
        # The policy may be stopped already: an event on which the history raised is
        # still delivered to the policy, which may raise too.
        if self.policy is not None:
            log_fallback("eviction", "Evicting by stock LRU until restart.", error)
            self._stop_policy()

    def _stop_policy(self) -> None:
        self.policy = None
        self._events.unsubscribe(self._fall_back)
        self._events.publish(PolicyStopped())
