"""How soon and how often contexts come back. Until one has, none is expected to."""

from __future__ import annotations

from collections import Counter, deque

_REMEMBERED = 256
# A context is live for as long as this share of recent returns took.
_LIVE_QUANTILE = 0.75


class Returns:
    def __init__(self) -> None:
        self.live_s = 0.0
        self._gaps_s: deque[float] = deque(maxlen=_REMEMBERED)
        # By size class: recent requests, and whether each was a next turn.
        self._recent: dict[int, deque[bool]] = {}

    def count(self, prompt_tokens: int, gap_s: float | None) -> None:
        """Counts a request. `gap_s` is the time since its last turn, if it had one."""
        size = prompt_tokens.bit_length()
        recent = self._recent.setdefault(size, deque(maxlen=_REMEMBERED))
        recent.append(gap_s is not None)
        if gap_s is not None:
            self._gaps_s.append(gap_s)
            self.live_s = sorted(self._gaps_s)[int(_LIVE_QUANTILE * len(self._gaps_s))]

    def expected_turns(self, prompt_tokens: int) -> float:
        """The next turns for each new context, among prompts of about this length."""
        counts = Counter(self._recent.get(prompt_tokens.bit_length(), ()))
        return counts[True] / (counts[False] + 1)
