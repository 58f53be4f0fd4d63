"""The lifecycle that features share: on, off, standing aside, or failed.

The scheduler hands every rank an update of /set_internal_state in the same pass, so a
feature has the same status on all of them.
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

# In /set_internal_state, for all the features that have a switch.
SWITCH_ALL_KEY = "mla_eviction_all"
SWITCH_PLACEMENT_KEY = "mla_eviction_placement"
# In a scheduler's start-up report, if it has kept SGLang's own cache.
STOCK_CACHE_KEY = "mla_eviction_stock_cache"

UpdateHandlers = dict[str, _UpdateHandler]
# What SGLang sends as JSON: a rank's part of /server_info, or its start-up report.
State = dict[str, Any]


def check_bit(key: str, value: object) -> None:
    if value not in (0, 1):
        raise UpdateRejected(f"{key} must be 0 or 1, not {value!r}.")


def check_lone_switches(keys: Collection[str]) -> None:
    """The data-parallel controller acts on these before the ranks can refuse another
    key. A server with one rank keeps the same rule."""
    for key in (SWITCH_ALL_KEY, SWITCH_PLACEMENT_KEY):
        if key in keys and len(keys) > 1:
            raise UpdateRejected(f"{key} needs an update with no other key.")


class Status(enum.StrEnum):
    ON = enum.auto()
    OFF = enum.auto()
    # It was asked for, and cannot run here.
    STANDING_ASIDE = enum.auto()
    # A bug has stopped it.
    FAILED = enum.auto()


class Reporter(Protocol):
    """Is told of each change of a feature's status."""

    def log(self, feature: Feature) -> None: ...

    def set_gauges(self, feature: Feature) -> None: ...


class Feature:
    """A subclass says what keeps it from running, and how it starts and stops."""

    # In the log, the gauges' names and /server_info.
    name: ClassVar[str]
    # What the server does after a bug in it, for the log.
    fallback: ClassVar[str] = "It is off."
    # Its key in /set_internal_state, and its boolean in /server_info, if it has them.
    switch_key: ClassVar[str | None] = None
    state_key: ClassVar[str | None] = None
    # Whether the ranks would build different batches if it stopped on one alone.
    is_replicated: ClassVar[bool] = True

    def __init__(self, is_wanted: bool, setting: bool | None = True):
        """`setting` is its key in the config. With None, it is wanted by default."""
        self._is_wanted, self._setting = is_wanted, setting
        self._is_default = setting is None
        self.status = Status.OFF
        self.reason: str | None = None
        # A few words on how it runs, for the log.
        self.detail = ""
        self._reporter: Reporter | None = None

    # ---- For subclasses ----

    def obstacle(self) -> str | None:
        """Why it cannot run until restart. The switch is refused with this reason."""
        return None

    def default_obstacle(self) -> str | None:
        """Why it runs here only if its own key or switch asks for it."""
        return None

    def advice(self) -> str | None:
        """A sentence for the log at start-up, on what would let it run."""
        return None

    def temporary_obstacle(self) -> str | None:
        """Why it cannot run for now. Call `refresh` when the answer may change."""
        return None

    def start(self) -> None:
        pass

    def stop(self) -> None:
        pass

    def on_intake(self) -> None:
        """The scheduler has taken in its messages, as it does in every turn."""

    def on_idle(self) -> None:
        """The scheduler's event loop has made a turn with no batch."""

    def add_to_init_info(self, info: State) -> None:
        """Adds to what the scheduler tells its parent process as it starts."""

    # ---- The lifecycle ----

    @property
    def is_on(self) -> bool:
        return self.status is Status.ON

    def activate(self, reporter: Reporter | None = None) -> None:
        """Starts it for the first time, if it is wanted and able to run."""
        # The first status is logged with the others', by `log_start`.
        self.refresh()
        self._reporter = reporter
        if reporter is not None:
            reporter.set_gauges(self)

    def switch(self, on: bool, is_default: bool = False) -> None:
        """Turns it on or off, also after a failure that has left no obstacle."""
        self._is_wanted, self._is_default = on, is_default
        if self.status is not Status.FAILED or not self.obstacle():
            self._set_status(*self._due_status())

    def switch_with_all(self, on: bool) -> None:
        """Leaves it off if the config says so, and aside where a default would be."""
        if self.switch_key is not None:
            self.switch(on and self._setting is not False, self._setting is None)

    def refresh(self) -> None:
        """Starts or stops it, if an obstacle has come or gone."""
        if self.status is not Status.FAILED:
            self._set_status(*self._due_status())

    def fall_back(self, error: Exception) -> None:
        """Stops it after an exception in its code, and lets the server go on."""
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
