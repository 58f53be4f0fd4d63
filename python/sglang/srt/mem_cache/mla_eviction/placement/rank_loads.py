"""Each rank's load: its last report, plus the requests sent to it since."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from .arrivals import Arrivals

if TYPE_CHECKING:
    from sglang.srt.managers.load_snapshot import LoadSnapshot

# A rank receives new requests only after its current pass and report. So a request is
# assumed to be in a report once the rank has prefilled again, or after this long.
_INTAKE_S = 0.5
# A rank is silent after this long without a report. A busy rank reports several times a
# second, and an idle rank at least once a second.
_STALE_S = 10
# The run time of requests and the gap between their arrivals are exponential moving
# averages over about this many requests.
_MEAN_REQUESTS = 64


class RankLoad(NamedTuple):
    # Running and waiting.
    requests: int
    tokens: int
    # A new request's expected wait, as the tokens that are prefilled in that time.
    wait_tokens: float


class _Sent(NamedTuple):
    at_s: float
    # The request is included in any report with at least this many prefill passes.
    shown_at_steps: float
    tokens: int
    uncached_tokens: int


class _Work(msgspec.Struct, gc=False):
    requests: int = 0
    tokens: int = 0
    uncached_tokens: int = 0

    def add(self, sent: _Sent, sign: int = 1) -> None:
        self.requests += sign
        self.tokens += sign * sent.tokens
        self.uncached_tokens += sign * sent.uncached_tokens


class RankLoads:
    def __init__(self) -> None:
        self._reports: dict[int, LoadSnapshot] = {}
        self._arrivals, self._resumed_s = Arrivals(), -math.inf
        # The requests that no report shows yet, and their sums.
        self._sent: defaultdict[int, deque[_Sent]] = defaultdict(deque)
        self._unreported: defaultdict[int, _Work] = defaultdict(_Work)
        self._run_s = float(_STALE_S)
        self._mean_gap_s = float(_STALE_S)
        self._last_sent_s: float | None = None
        self._prefill_tokens_per_s: float | None = None

    def update(self, reports: Iterable[LoadSnapshot], now_s: float) -> None:
        # Until a rank reports, its slot holds a blank with no timestamp.
        self._reports |= {r.dp_rank: r for r in reports if r.timestamp}
        timestamps = {rank: r.timestamp for rank, r in self._reports.items()}
        self._arrivals.update(timestamps, now_s)
        for rank, sent in self._sent.items():
            report = self._reports.get(rank)
            until_s = self._arrivals[rank] - _INTAKE_S if report else now_s - _STALE_S
            steps = report.total_prefill_steps if report else 0
            while sent and (sent[0].at_s < until_s or sent[0].shown_at_steps <= steps):
                self._unreported[rank].add(sent.popleft(), sign=-1)
        latest = self._reports.values()
        if busy_us := sum(r.total_prefill_busy_us for r in latest):
            tokens = sum(r.total_prefill_uncached_tokens for r in latest)
            self._prefill_tokens_per_s = 1e6 * tokens / busy_us

    def count(self, rank: int, tokens: int, uncached_tokens: int, now_s: float) -> None:
        """Counts a request as it is sent."""
        steps = math.inf
        if (report := self._reports.get(rank)) is not None:
            is_prefilling = self._sent[rank] or report.num_waiting_uncached_tokens
            steps = report.total_prefill_steps + (2 if is_prefilling else 1)
        self._sent[rank].append(sent := _Sent(now_s, steps, tokens, uncached_tokens))
        self._unreported[rank].add(sent)
        # Little's law: mean run time = running requests * mean gap between arrivals.
        gap_s = min(now_s - (self._last_sent_s or now_s), _STALE_S)
        running = sum(r.num_running_reqs for r in self._reports.values())
        self._run_s += (running * gap_s - self._run_s) / _MEAN_REQUESTS
        self._mean_gap_s += (gap_s - self._mean_gap_s) / _MEAN_REQUESTS
        self._last_sent_s = now_s

    def arrivals_per_token(self) -> float:
        """How many requests reach the server while one rank prefills a token."""
        tokens_per_gap = (self._prefill_tokens_per_s or math.inf) * self._mean_gap_s
        return 1 / max(tokens_per_gap, 1)

    def is_after_report(self, rank: int, sent_s: float) -> bool:
        """Whether `sent_s` is after the rank's last report. If so, a request sent then
        is assumed to have no answer yet."""
        return rank in self._reports and self._arrivals[rank] < sent_s

    def responsive(self, ranks: Sequence[int], now_s: float) -> Sequence[int]:
        """Leaves out the ranks that have fallen silent, unless all of them have."""
        since_s = now_s - _STALE_S
        if self._resumed_s > since_s:
            return ranks
        # Keep ranks that have never reported, such as the ranks that elastic EP adds.
        return [
            rank
            for rank in ranks
            if rank not in self._reports or self._arrivals[rank] > since_s
        ] or ranks

    def resumed(self, now_s: float) -> None:
        """Gives all ranks time to report after a pause, during which they send nothing.
        Otherwise all requests that waited would go to the first rank that reports."""
        self._resumed_s = now_s

    def forget(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            self._sent.pop(rank, None)
            self._unreported.pop(rank, None)

    def load(self, rank: int, new_tokens: int) -> RankLoad:
        """Returns the load seen by a request that needs `new_tokens` of the pool."""
        return self._load(rank, new_tokens, self._unreported[rank])

    def reported_load(self, rank: int, new_tokens: int) -> RankLoad:
        """Like `load`, but without unreported requests, which may have finished."""
        return self._load(rank, new_tokens, _Work())

    def _load(self, rank: int, new_tokens: int, sent: _Work) -> RankLoad:
        if (report := self._reports.get(rank)) is None:
            return RankLoad(sent.requests, sent.tokens, sent.uncached_tokens)
        requests = sent.requests + report.num_running_reqs + report.num_waiting_reqs
        tokens = sent.tokens + report.num_total_tokens
        wait_tokens: float = sent.uncached_tokens + report.num_waiting_uncached_tokens
        batches = max(
            (requests + 1) / report.max_running_requests,
            (tokens + new_tokens) / report.max_total_num_tokens,
        )
        if batches > 1:
            # At least one request has to end first.
            wait_s = self._run_s * max(batches - 1, 1 / max(requests, 1))
            rate = self._prefill_tokens_per_s or report.max_total_num_tokens / _STALE_S
            wait_tokens += wait_s * rate
        return RankLoad(requests, tokens, wait_tokens)
