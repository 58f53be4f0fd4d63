"""Which requests wait because of admission, and since when."""

from __future__ import annotations

from typing import Generic

from .waiting_request import Key


class Holds(Generic[Key]):
    """A request of the held queue is *delayed* once that queue has been made to wait,
    or has been passed. Until then it waits only as it would under stock."""

    def __init__(self) -> None:
        self._joined_s: dict[Key, float] = {}
        self.delayed: dict[Key, float] = {}

    def joined(self, key: Key, now_s: float) -> None:
        if key not in self.delayed:
            self._joined_s.setdefault(key, now_s)

    def delay_all(self) -> None:
        self.delayed |= self._joined_s
        self._joined_s.clear()

    def left(self, key: Key, now_s: float) -> float | None:
        """Returns how long it was in the held queue, if it was delayed there."""
        self._joined_s.pop(key, None)
        joined_s = self.delayed.pop(key, None)
        return None if joined_s is None else now_s - joined_s
