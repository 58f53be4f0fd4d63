"""The lifecycle that features share: on, off, standing aside, or failed.

Every rank receives a /set_internal_state update in the same pass, so a feature has the
same status on all ranks.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Collection, Iterator
from typing import Any, ClassVar, Protocol

from sglang.srt.managers.scheduler_components.internal_state import (
    UpdateRejected,
    _UpdateHandler,
)

from ..fallback import log_fallback, raise_if_rank_local

# The /set_internal_state key that switches every feature that has a switch.
SWITCH_ALL_KEY = "mla_eviction_all"
SWITCH_PLACEMENT_KEY = "mla_eviction_placement"
# Present in a scheduler's start-up report if the scheduler kept SGLang's own cache.
STOCK_CACHE_KEY = "mla_eviction_stock_cache"

UpdateHandlers = dict[str, _UpdateHandler]
# What SGLang sends as JSON: a rank's part of /server_info, or its start-up report.
State = dict[str, Any]


def check_bit(key: str, value: object) -> None:
    if value not in (0, 1):
        raise UpdateRejected(f"{key} must be 0 or 1, not {value!r}.")


def check_lone_switches(keys: Collection[str]) -> None:
    """Rejects an update that combines one of these switches with another key. The
    data-parallel controller acts on the switch before the ranks could reject the other
    key. For consistency, a server with one rank has the same rule."""
    for key in (SWITCH_ALL_KEY, SWITCH_PLACEMENT_KEY):
        if key in keys and len(keys) > 1:
            raise UpdateRejected(f"{key} needs an update with no other key.")


class Status(enum.StrEnum):
    ON = enum.auto()
    OFF = enum.auto()
    # The feature was requested, but cannot run on this server.
    STANDING_ASIDE = enum.auto()
    # A bug has stopped the feature.
    FAILED = enum.auto()


class Reporter(Protocol):
    """Receives each change of a feature's status."""

    def log(self, feature: Feature) -> None: ...

    def set_gauges(self, feature: Feature) -> None: ...


class Feature:
    """A subclass defines what prevents the feature from running, and how the feature
    starts and stops."""

    # The feature's name in the log, in its gauges' names and in /server_info.
    name: ClassVar[str]
    # A sentence for the log on what the server does after a bug in the feature.
    fallback: ClassVar[str] = "The feature is now off."
    # The feature's key in /set_internal_state and its boolean in /server_info, if any.
    switch_key: ClassVar[str | None] = None
    state_key: ClassVar[str | None] = None
    # Whether the ranks would build different batches if the feature stopped on only one
    # rank.
    is_replicated: ClassVar[bool] = True

    def __init__(self, is_wanted: bool, setting: bool | None = True):
        """`setting` is the feature's value in the config. None means that the operator
        did not set it, so `default_obstacle` applies."""
        self._is_wanted, self._setting = is_wanted, setting
        self._is_default = setting is None
        self.status = Status.OFF
        self.reason: str | None = None
        # A few words for the log on how the feature runs.
        self.detail = ""
        self._reporter: Reporter | None = None

    # ---- For subclasses ----

    def obstacle(self) -> str | None:
        """Returns why the feature cannot run until restart, if so. An attempt to switch
        the feature on is rejected with this reason."""
        return None

    def default_obstacle(self) -> str | None:
        """Returns why the feature does not run by default on this server, if so. Its
        own config key or switch overrides this."""
        return None

    def advice(self) -> str | None:
        """Returns a sentence for the start-up log on what would let the feature run."""
        return None

    def temporary_obstacle(self) -> str | None:
        """Returns why the feature cannot run for now, if so. Call `refresh` when the
        answer may have changed."""
        return None

    def start(self) -> None:
        pass

    def stop(self) -> None:
        pass

    def on_intake(self) -> None:
        """Called in every scheduler iteration, after messages have been received."""

    def on_idle(self) -> None:
        """Called after a scheduler iteration that ran no batch."""

    def add_to_init_info(self, info: State) -> None:
        """Adds to what the scheduler tells its parent process as it starts."""

    # ---- The lifecycle ----

    @property
    def is_on(self) -> bool:
        return self.status is Status.ON

    def activate(self, reporter: Reporter | None = None) -> None:
        """Starts the feature for the first time, if it is wanted and able to run."""
        # The reporter is set afterwards, since `log_start` logs all the initial
        # statuses together.
        self.refresh()
        self._reporter = reporter
        if reporter is not None:
            reporter.set_gauges(self)

    def switch(self, on: bool, is_default: bool = False) -> None:
        """Turns the feature on or off. This also works after a failure, unless the
        failure has left an obstacle."""
        self._is_wanted, self._is_default = on, is_default
        if self.status is not Status.FAILED or not self.obstacle():
            self._set_status(*self._due_status())

    def switch_with_all(self, on: bool) -> None:
        """Applies SWITCH_ALL_KEY to this feature. The feature stays off if the config
        turns it off, and `default_obstacle` applies if the config does not set it."""
        if self.switch_key is not None:
            self.switch(on and self._setting is not False, self._setting is None)

    def refresh(self) -> None:
        """Starts or stops the feature if an obstacle has appeared or gone away."""
        if self.status is not Status.FAILED:
            self._set_status(*self._due_status())

    def fall_back(self, error: Exception) -> None:
        """Stops the feature after an exception in its code, and keeps the server
        running."""
        if self.is_replicated:
            raise_if_rank_local(error)
        if self.is_on:
            log_fallback(self.name, self.fallback, error)
            self.mark_failed()

    @contextlib.contextmanager
    def catching_bugs(self) -> Iterator[None]:
        """Falls back if the block raises."""
        try:
            yield
        except Exception as error:
            self.fall_back(error)

    def mark_failed(self) -> None:
        self._set_status(Status.FAILED, "a bug has stopped it")

    def add_to_state(self, state: State) -> None:
        """`state` is one entry of /server_info's `internal_states`."""
        ours = state.setdefault("mla_eviction", {})
        entry = {"status": str(self.status), "reason": self.reason}
        ours.setdefault("features", {})[self.name] = entry
        if self.state_key is not None:
            ours[self.state_key] = self.is_on

    def update_handlers(self) -> UpdateHandlers:
        if self.switch_key is None:
            return {}
        handler = _UpdateHandler(self.check_switch, lambda _, on: self.switch(bool(on)))
        return {self.switch_key: handler}

    def check_switch(self, key: str, value: object) -> None:
        check_bit(key, value)
        if value and (reason := self.obstacle()):
            raise UpdateRejected(f"{key} cannot be switched on: {reason}.")

    def _due_status(self) -> tuple[Status, str | None]:
        if not self._is_wanted:
            return Status.OFF, None
        reason = self.obstacle() or self.temporary_obstacle()
        if self._is_default:
            reason = reason or self.default_obstacle()
        return Status.STANDING_ASIDE if reason else Status.ON, reason

    def _set_status(self, status: Status, reason: str | None) -> None:
        if (status, reason) == (self.status, self.reason):
            return
        was_on, self.status, self.reason = self.is_on, status, reason
        if self.is_on != was_on:
            (self.start if self.is_on else self.stop)()
        if self._reporter is not None:
            self._reporter.log(self)
            self._reporter.set_gauges(self)
