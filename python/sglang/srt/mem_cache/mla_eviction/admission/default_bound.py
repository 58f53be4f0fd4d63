"""The bound on a wait when the operator has set none.

Where holds gain nothing, it is about stock's longest wait. It grows with the gain,
which is the time that stock would need for the turns served, over the time they took.

Coding agents hang up after 300 s without a token, so the bound has a cap below that.
When stock's wait is as long, stock fails them too, and only a longer bound gains
anything. That one is used while such clients are seen to stay or to come back.
"""

from __future__ import annotations

import math

from ..model.capacity import Capacity
from ..reuse.decay import kept_share
from .held_queue import HeldQueue

# They leave time for one try of 300 s, and for two.
SHORT_CAP_S, LONG_CAP_S = 270, 570
# A gain of 5% allows 1.5 times stock's wait, and one of 30% allows 8 times.
_GAIN_EXPONENT = 8


class DefaultBound:
    def __init__(self, capacity: Capacity, held: HeldQueue):
        self._capacity, self._held = capacity, held
        # As it was when a request was last held.
        self._bound_s = float(SHORT_CAP_S)
        # Sums that decay over the bound: the time, what stock would have needed beyond
        # it, the time that it would have spent decoding, and the turns' tokens.
        self._elapsed_s = self._gained_s = self._decode_s = self._turn_tokens = 0.0
        # Requests that were served after a client's first try would have timed out,
        # minus those whose clients left by then.
        self._net_served = 0

    @property
    def seconds(self) -> float:
        return self._bound_s if self._held else SHORT_CAP_S

    def time_passed(self, seconds: float, running_tokens: int, prefills: bool) -> None:
        """Counts the loss: stock would decode the held requests that fit the device in
        the same passes as the running ones."""
        held, decode_s, lost_s = self._held, 0.0, 0.0
        if held and not prefills:
            mean_tokens = held.tokens // len(held) + 1
            free_tokens = max(self._capacity.device_tokens - running_tokens, 0)
            more_tokens = min(free_tokens // mean_tokens, len(held)) * mean_tokens
            decode_s = seconds * running_tokens / (running_tokens + more_tokens or 1)
            lost_s = seconds - decode_s
        kept = kept_share(seconds, self._bound_s)
        self._elapsed_s = self._elapsed_s * kept + seconds
        self._gained_s = self._gained_s * kept - lost_s
        self._decode_s = self._decode_s * kept + decode_s
        self._turn_tokens *= kept

    def count_gain(self, tokens: int, saved_s: float) -> None:
        """Counts the gain: the prefill that a turn has saved, as far as the held
        contexts would have displaced its own."""
        if self._held:
            displaced_share = min(self._held.tokens / self._capacity.tokens, 1)
            self._gained_s += saved_s * displaced_share
            self._turn_tokens += tokens

    def served(self, waited_s: float) -> None:
        self._net_served += waited_s > LONG_CAP_S - SHORT_CAP_S

    def count_client(self, waited_s: float, sign: int) -> None:
        """Counts one that has hung up as -1, and as 1 if it comes back."""
        self._net_served += sign * (waited_s > SHORT_CAP_S)

    def update(self, held_prefill_s: float, other_tokens: int) -> None:
        """`other_tokens` are those of the running and the ready requests."""
        held, capacity = self._held, self._capacity
        # What clients did in one overload says nothing of the next.
        self._net_served = max(-len(held), min(self._net_served, len(held)))
        if not (held_prefill_s and held.tokens):
            return
        # A pool that thrashes prefills every live context in turn. Requests are held
        # only while the cache is full, presumably of their like.
        round_s = held_prefill_s * (1 + capacity.tokens / held.tokens)
        # What does not fit the device also waits for others' answers to end.
        excess_tokens = max(other_tokens + held.tokens - capacity.device_tokens, 0)
        stock_s = round_s
        if self._turn_tokens:
            stock_s += excess_tokens * self._decode_s / self._turn_tokens
        gain = 1 + max(self._gained_s, 0) / max(self._elapsed_s, stock_s)
        # Not `**`, which may round differently on another rank's machine.
        earned_s = math.prod([gain] * _GAIN_EXPONENT, start=stock_s)
        is_long = self._net_served > 0 and round_s > SHORT_CAP_S
        self._bound_s = min(earned_s, LONG_CAP_S if is_long else SHORT_CAP_S)
