"""What became of each request that the clients sent."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..traces.tokens import answer_length
from ..traces.trace import TraceRequest

# Each array's initial value. A time is NaN until its event occurs.
_EMPTY = {
    **dict.fromkeys(("sent_s", "first_token_s", "ended_s"), np.nan),
    **dict.fromkeys(("prompt_tokens", "answer_tokens", "hit_tokens", "rank"), 0),
    "client": -1,
    "aborted": False,
    "prefill_flops": 0.0,
}


class Timeline:
    """Arrays with an entry for each turn. The trace's requests come first, and each
    repeated session appends more entries."""

    # When the turn's first try was sent.
    sent_s: np.ndarray
    first_token_s: np.ndarray
    ended_s: np.ndarray
    prompt_tokens: np.ndarray
    answer_tokens: np.ndarray
    hit_tokens: np.ndarray
    rank: np.ndarray
    # In an open loop each session is a client. A turn outside any session has -1.
    client: np.ndarray
    # Whether the turn's last try was refused or timed out.
    aborted: np.ndarray
    # Includes what was prefilled again after a retraction or for another try.
    prefill_flops: np.ndarray

    def __init__(self, requests: Sequence[TraceRequest]):
        for name, value in _EMPTY.items():
            setattr(self, name, np.full(0, value))
        # For each abandoned session, whether any of its turns had been served.
        self.failed_sessions: list[bool] = []
        # When the measured period starts, and the run's current time.
        self.start_s = self.now_s = 0.0
        self.add(requests)

    def add(self, requests: Sequence[TraceRequest]) -> int:
        """Adds turns, and returns the number of the first."""
        first = len(self.sent_s)
        for name, value in _EMPTY.items():
            more = np.full(len(requests), value)
            setattr(self, name, np.append(getattr(self, name), more))
        self.prompt_tokens[first:] = [request.input_length for request in requests]
        self.answer_tokens[first:] = [answer_length(r) for r in requests]
        return first

    def turns_by_client(self) -> list[np.ndarray]:
        """Returns the numbers of the turns sent, for each client that sent any."""
        turns = np.flatnonzero((self.client >= 0) & ~np.isnan(self.sent_s))
        turns = turns[np.argsort(self.client[turns])]
        firsts = np.unique(self.client[turns], return_index=True)[1]
        return np.split(turns, firsts)[1:]
