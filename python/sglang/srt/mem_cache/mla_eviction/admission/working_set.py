"""The working set: the contexts that are running, or are expected back soon.

"Soon" means within the time that a request of the same size would be held at the head
of the queue. Everything else in the cache counts as free room.

A context counts as returned when its next request arrives, whether or not its tokens
are still cached and however long the request then waits. So if holding requests delays
the clients' next requests, as with questions about documents, the measured pauses grow
and the holding stops.
"""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import msgspec

from ..reuse.history import AccessRecord, KnownSpan
from ..reuse.ledger import Ledger, Share
from ..reuse.next_turn import is_next_turn
from ..reuse.pauses import RecentPauses

T = TypeVar("T")

# The most idle contexts, and the most cache namespaces, that are remembered. Idle
# contexts need a limit because they are remembered even after their eviction.
MAX_REMEMBERED = 8192
# The head of the queue waits at most as long as the total delay that its prefill would
# cause: its prefill time, once for itself and once for each running request. This caps
# that multiplier. At the cap, forced prefills take a ninth of the time, so waiting
# longer could save no more than that ninth.
_MAX_DELAYED_REQUESTS = 8
# This many recent pauses of a context class predict the next pause.
_PAUSES_REMEMBERED = 32


class ContextClass(NamedTuple):
    """Contexts of one class are assumed to return after similar pauses."""

    is_under_way: bool
    # A bucket of prompt length. Each bucket spans a factor of 4.
    size: int

    @staticmethod
    def of(prompt_tokens: int, is_under_way: bool) -> ContextClass:
        return ContextClass(is_under_way, (prompt_tokens.bit_length() + 1) // 2)


class _Context(msgspec.Struct, gc=False):
    kind: ContextClass
    priority: int
    # When the context became idle. None while it runs, and once its pause is recorded.
    idle_since_s: float | None = None
    is_expected: bool = False


def delayed_requests(running_requests: int) -> int:
    """Returns how many requests a prefill is assumed to delay, including its own."""
    return min(running_requests + 1, _MAX_DELAYED_REQUESTS)


def add(counts: Counter[T], key: T, amount: int) -> None:
    """Adds to a count. Deletes a count that reaches zero, since clients choose the keys
    and could otherwise grow the counter without limit."""
    counts[key] += amount
    if not counts[key]:
        del counts[key]


def at_or_above(by_priority: Counter[int], priority: int) -> int:
    return sum(amount for level, amount in by_priority.items() if level >= priority)


class WorkingSet:
    def __init__(self, prefill_s: Callable[[int, int], float]):
        """`prefill_s` returns the seconds to prefill the tokens between two depths."""
        self._prefill_s = prefill_s
        # By class, and under None for all classes together.
        self._pauses = RecentPauses(_PAUSES_REMEMBERED)
        self._now_s, self._running_requests = 0.0, 0
        self.clear()

    def clear(self) -> None:
        """Forgets all contexts, but keeps the recorded pauses."""
        self._ledger = Ledger()
        self._contexts: dict[AccessRecord, _Context] = {}
        # A heap of the times at which to check each idle context again.
        self._timers: list[tuple[float, int, int, AccessRecord]] = []
        # By priority.
        self.running_tokens: Counter[int] = Counter()
        self.running_contexts: Counter[int] = Counter()
        self.idle_tokens: Counter[int] = Counter()
        self.idle_contexts: Counter[int] = Counter()

    def expected_for_s(self, kind: ContextClass, prefill_s: float) -> float:
        """Returns how long an idle context of this class is expected back, or 0 if it
        is not expected back at all."""
        within_s = prefill_s * delayed_requests(self._running_requests)
        short_s, missing = self._pauses.returns(
            kind if kind in self._pauses else None, within_s
        )
        # If any context stayed away, the returns must lead by at least two, since a
        # lead of one is too often chance.
        if missing and len(short_s) <= missing + 1:
            return 0.0
        # The margin makes contexts expected back before any pause has been recorded, so
        # that a new server does not have to thrash before it starts to hold requests.
        return max(short_s, default=0.0) + prefill_s / _MAX_DELAYED_REQUESTS

    def claim(self, known: Sequence[KnownSpan]) -> int:
        """Removes the known part of an arriving request's prompt from the idle
        contexts. Returns the number of tokens removed."""
        return sum(
            self._take(owner, share, end_tokens)
            for owner, _, end_tokens in known
            if (share := self._ledger.idle.get(owner))
        )

    def begin(
        self,
        record: AccessRecord,
        known: Sequence[KnownSpan],
        hit_tokens: int,
        kind: ContextClass,
        priority: int,
    ) -> None:
        for owner, _, end_tokens in known:
            if share := self._ledger.share_of(owner):
                self._take(owner, share, end_tokens)
        # Hit tokens beyond the history's last known block remain counted for the
        # request that cached them.
        borrowed = max(hit_tokens - (known[-1].end_tokens if known else 0), 0)
        tokens = record.prompt_tokens - borrowed
        self._ledger.begin(record, tokens, record.prompt_tokens)
        self._contexts[record] = _Context(kind, priority)
        add(self.running_contexts, priority, 1)
        add(self.running_tokens, priority, tokens)

    def end(self, record: AccessRecord) -> None:
        ledger = self._ledger
        if (running := ledger.running.get(record)) is None:
            return
        context = self._contexts[record]
        add(self.running_contexts, context.priority, -1)
        add(self.running_tokens, context.priority, -running.tokens)
        share = ledger.end(record, record.prompt_tokens + record.answer_tokens)
        if share is None:
            del self._contexts[record]
            return
        prefill_s = self._prefill_s(share.end_tokens - share.tokens, share.end_tokens)
        expected_s = self.expected_for_s(context.kind, prefill_s)
        if prefill_s and not record.wont_return:
            context.idle_since_s, context.is_expected = self._now_s, expected_s > 0
            gone_s = max(prefill_s * _MAX_DELAYED_REQUESTS, expected_s)
            for is_gone, after_s in enumerate((expected_s, gone_s)):
                timer = self._now_s + after_s, record.number, is_gone, record
                heapq.heappush(self._timers, timer)
        add(self.idle_tokens, context.priority, share.tokens * context.is_expected)
        add(self.idle_contexts, context.priority, context.is_expected)
        if len(ledger.idle) > MAX_REMEMBERED:
            oldest, share = next(iter(ledger.idle.items()))
            self._stop_expecting(self._contexts.pop(oldest), share)
            ledger.take(oldest, share, share.tokens)

    def advance(self, now_s: float, running_requests: int) -> None:
        """Stops expecting the contexts that have stayed away."""
        self._now_s, self._running_requests = now_s, running_requests
        while self._timers and self._timers[0][0] <= now_s:
            *_, is_gone, record = heapq.heappop(self._timers)
            if (context := self._contexts.get(record)) is not None:
                self._stop_expecting(context, self._ledger.idle[record])
                if is_gone:
                    self._end_pause(context, math.inf)

    def _take(self, record: AccessRecord, share: Share, up_to_tokens: int) -> int:
        context, is_running = self._contexts[record], record in self._ledger.running
        wanted = up_to_tokens - (share.end_tokens - share.tokens)
        tokens = self._ledger.take(record, share, wanted)
        if is_running:
            add(self.running_tokens, context.priority, -tokens)
            return tokens
        add(self.idle_tokens, context.priority, -tokens * context.is_expected)
        # Reusing only a shared system prompt does not count as the context's return.
        if tokens > share.tokens or is_next_turn(up_to_tokens, record.prompt_tokens):
            self._end_pause(context, self._now_s)
            self._stop_expecting(context, share)
        if not share.tokens:
            del self._contexts[record]
        return tokens

    def _end_pause(self, context: _Context, end_s: float) -> None:
        if context.idle_since_s is not None:
            for kind in (context.kind, None):
                self._pauses.add(kind, end_s - context.idle_since_s)
            context.idle_since_s = None

    def _stop_expecting(self, context: _Context, share: Share) -> None:
        if context.is_expected:
            context.is_expected = False
            add(self.idle_tokens, context.priority, -share.tokens)
            add(self.idle_contexts, context.priority, -1)
