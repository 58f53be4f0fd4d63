"""How soon idle contexts of one kind come back, as this server has seen it.

A return is seen when the request arrives, whether or not its tokens are still cached
and however long it then waits. So if holds keep clients from coming back, as with
questions about documents, contexts are seen to return later and the holds stop.
"""

from __future__ import annotations

import bisect
import math

# Ages fall in bins that end here. Each is twice as wide as the one before it.
AGE_EDGES_S = tuple(2.0**power for power in range(-4, 12))
_STARTS_S = (0.0, *AGE_EDGES_S)
# Each bin's share of returns is averaged over about this many contexts.
_CONTEXTS_REMEMBERED = 16
# Contexts keep coming back if this share of them is back in time after a turn.
_RETURNING_SHARE = 0.5
# One of those is then expected for as long as this share of those as old as it is.
_STILL_EXPECTED_SHARE = 0.125
# Each bin counts as if this many more had stayed away, so one return proves little.
_PRIOR_ABSENCES = 2
# Until as many have stayed away for this share of their prefill's time, contexts are
# expected back for that long. Without that, a new server would have to thrash to learn.
_TRIAL_SHARE = 0.125


class ReuseIntervalHistogram:
    def __init__(self) -> None:
        # For each bin, in tokens: those that entered it, and came back from it.
        self._entered = [0.0] * len(AGE_EDGES_S)
        self._returned = [0.0] * len(AGE_EDGES_S)
        self._absences = [0] * len(AGE_EDGES_S)
        self._prior_tokens = 1
        self._waits_s: dict[tuple[int, float], float] = {}

    def observe(self, age: int, tokens: int, of_tokens: int, returned: bool) -> None:
        """Counts `tokens` of a context of `of_tokens` that have left the bin `age`, by
        returning or by growing older."""
        kept = 1 / (1 + tokens / (_CONTEXTS_REMEMBERED * of_tokens))
        self._entered[age] = self._entered[age] * kept + tokens
        self._returned[age] = self._returned[age] * kept + tokens * returned
        self._absences[age] += not returned and 2 * tokens > of_tokens
        self._prior_tokens = _PRIOR_ABSENCES * of_tokens
        self._waits_s.clear()

    def is_expected(self, age: int, prefill_s: float, within_s: float) -> bool:
        """Whether a context in the bin `age` is likely to be back `within_s`."""
        if _STARTS_S[age] < (trial_s := _TRIAL_SHARE * prefill_s):
            last = min(bisect.bisect(AGE_EDGES_S, trial_s), len(AGE_EDGES_S) - 1)
            if self._absences[last] < _PRIOR_ABSENCES:
                return True
        return (
            max(
                self._wait_s(0, _RETURNING_SHARE),
                self._wait_s(age, _STILL_EXPECTED_SHARE),
            )
            <= within_s
        )

    def _wait_s(self, age: int, share: float) -> float:
        """Returns the time until that share of the contexts in the bin `age` is
        back."""
        if (age, share) in self._waits_s:
            return self._waits_s[age, share]
        away, wait_s = 1.0, math.inf
        for later in range(age, len(AGE_EDGES_S)):
            entered, before = self._entered[later] + self._prior_tokens, away
            away *= 1 - self._returned[later] / entered
            if away <= 1 - share:
                into = (before - 1 + share) / (before - away)
                width_s = AGE_EDGES_S[later] - _STARTS_S[later]
                wait_s = _STARTS_S[later] + into * width_s - _STARTS_S[age]
                break
        self._waits_s[age, share] = wait_s
        return wait_s
