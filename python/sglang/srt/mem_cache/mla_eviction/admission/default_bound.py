"""The bound on a held request's wait when the operator has not set `max_hold_s`.

If holding requests saves no time, the bound is about the longest wait under stock
SGLang. The bound grows with the *gain*: the time that stock would have needed for the
recent turns, divided by the time that they took.

Coding agents hang up after 300 s without a token, so the bound is capped below 300 s.
When stock's wait exceeds that cap, those clients time out under stock too, and only a
longer bound saves time. A longer cap then applies, as long as most clients that wait so
long stay connected or retry.
"""

from __future__ import annotations

import math

from ..model.capacity import Capacity
from ..reuse.decay import kept_share
from .held_queue import HeldQueue

# The short cap fits within one client try of 300 s, and the long cap within two.
SHORT_CAP_S, LONG_CAP_S = 270, 570
# A gain of 5% allows 1.5 times stock's wait, and one of 30% allows 8 times.
_GAIN_EXPONENT = 8


class DefaultBound:
    def __init__(self, capacity: Capacity, held: HeldQueue):
        self._capacity, self._held = capacity, held
        # The bound as last computed. It is only updated while requests are held.
        self._bound_s = float(SHORT_CAP_S)
        # Sums that decay with the bound as their horizon: elapsed time, the extra time
        # that stock would have needed, stock's decode time, and the turns' tokens.
        self._elapsed_s = self._gained_s = self._decode_s = self._turn_tokens = 0.0
        # Requests that waited over 300 s and were served, minus those whose clients
        # hung up after more than 270 s and have not retried.
        self._net_served = 0

    @property
    def seconds(self) -> float:
        return self._bound_s if self._held else SHORT_CAP_S

    def time_passed(self, seconds: float, running_tokens: int, prefills: bool) -> None:
        """Counts the decode time that holding loses. Stock would decode the held
        requests that fit on the device in the same passes as the running requests."""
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
        """Counts the prefill time that a turn's cache hit saved, scaled by the share of
        the cache that the held requests would have displaced."""
        if self._held:
            displaced_share = min(self._held.tokens / self._capacity.tokens, 1)
            self._gained_s += saved_s * displaced_share
            self._turn_tokens += tokens

    def served(self, waited_s: float) -> None:
        self._net_served += waited_s > LONG_CAP_S - SHORT_CAP_S

    def count_client(self, waited_s: float, sign: int) -> None:
        """Counts a client that waited longer than the short cap. `sign` is -1 when the
        client hangs up, and 1 when it retries."""
        self._net_served += sign * (waited_s > SHORT_CAP_S)

    def update(self, held_prefill_s: float, other_tokens: int) -> None:
        """Recomputes the bound. `other_tokens` covers running and ready requests."""
        held, capacity = self._held, self._capacity
        # Clamp to the queue's length, so that the count does not carry over from one
        # overload to the next.
        self._net_served = max(-len(held), min(self._net_served, len(held)))
        if not (held_prefill_s and held.tokens):
            return
        # A pool that thrashes prefills every live context in turn. Requests are held
        # only while the cache is full, so assume that it is full of contexts like the
        # held ones.
        round_s = held_prefill_s * (1 + capacity.tokens / held.tokens)
        # Requests that do not fit on the device also wait for other decodes to end.
        excess_tokens = max(other_tokens + held.tokens - capacity.device_tokens, 0)
        stock_s = round_s
        if self._turn_tokens:
            stock_s += excess_tokens * self._decode_s / self._turn_tokens
        gain = 1 + max(self._gained_s, 0) / max(self._elapsed_s, stock_s)
        # Not `**`, which may round differently on another rank's machine.
        earned_s = math.prod([gain] * _GAIN_EXPONENT, start=stock_s)
        is_long = self._net_served > 0 and round_s > SHORT_CAP_S
        self._bound_s = min(earned_s, LONG_CAP_S if is_long else SHORT_CAP_S)
