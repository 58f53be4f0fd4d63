"""The limits on a wait when the operator has set none.

A pool that thrashes makes a request wait for up to one *round*, the time to prefill
every live context once. A hold may last that long, and longer by the prefill that warm
turns have saved in the last round. So holds that gain little are short.

Coding agents hang up after 300 s without a token, so the bound stays under that. When
a round takes as long, stock fails them too, and only a longer bound gains anything. It
is used while the clients of such waits are seen to stay or to come back.
"""

from __future__ import annotations

import math

from ..model.capacity import Capacity
from .retries import HangUp

# Those agents' timeout, and the bounds that leave time for one such try and for two.
_CLIENT_TIMEOUT_S = 300
SHORT_BOUND_S, LONG_BOUND_S = 270, 570


class DefaultBound:
    def __init__(self, capacity: Capacity):
        self._capacity = capacity
        # As it was when a request was last held.
        self._round_s = float(SHORT_BOUND_S)
        # The seconds of prefill saved in a second, averaged over a round.
        self._saved_rate = 0.0
        # Of the requests with such a wait: those that were served, less those lost.
        self._net_served = 0

    def time_passed(self, seconds: float, held_requests: int) -> None:
        self._saved_rate *= math.exp(-seconds / self._round_s)
        # What clients did in one overload says nothing of the next.
        self._net_served = max(-held_requests, min(self._net_served, held_requests))

    def saved(self, prefill_s: float) -> None:
        self._saved_rate += prefill_s / self._round_s

    def served(self, waited_s: float) -> None:
        self._net_served += waited_s > _CLIENT_TIMEOUT_S

    def hung_up(self, hang_up: HangUp) -> None:
        self._net_served -= hang_up.waited_s > SHORT_BOUND_S

    def came_back(self, hang_up: HangUp) -> None:
        self._net_served += hang_up.waited_s > SHORT_BOUND_S

    def limits_s(self, held_prefill_s: float, held_tokens: int) -> tuple[float, float]:
        """Returns the bound, and the wait that the holds have earned."""
        if not (held_prefill_s and held_tokens):
            return SHORT_BOUND_S, math.inf
        # Requests are held only while the cache is full, presumably of their like.
        self._round_s = held_prefill_s * (1 + self._capacity.tokens / held_tokens)
        is_long = self._net_served > 0 and self._round_s > SHORT_BOUND_S
        earned_s = self._round_s * (1 + self._saved_rate)
        return LONG_BOUND_S if is_long else SHORT_BOUND_S, earned_s
