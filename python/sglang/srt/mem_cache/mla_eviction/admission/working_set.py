"""The working set: the contexts that are running, or are expected back soon.

Soon is as long as a request of that size would be held at the head of the queue.
Whatever else the cache holds is room.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import msgspec

from ..reuse.history import AccessRecord, KnownSpan
from ..reuse.ledger import Ledger, Share
from ..reuse.next_turn import is_next_turn
from .reuse_intervals import AGE_EDGES_S, ReuseIntervalHistogram

T = TypeVar("T")

# Idle contexts are watched after their eviction too. This bounds the memory for them,
# and that for cache namespaces.
MAX_REMEMBERED = 8192
# The head waits as long as its prefill would delay the running requests and itself,
# added up, for at most this many. Forced prefills then take a ninth of the time, and a
# longer wait could win back no more than that.
_MAX_DELAYED_REQUESTS = 8


class ContextClass(NamedTuple):
    """Contexts of one class are assumed to return after similar intervals."""

    is_under_way: bool
    # Sizes within a factor of 4 share it.
    size: int

    @staticmethod
    def of(prompt_tokens: int, is_under_way: bool) -> ContextClass:
        return ContextClass(is_under_way, (prompt_tokens.bit_length() + 1) // 2)


class Usage(NamedTuple):
    tokens: int
    # The time to recompute those of them that are idle.
    idle_s: float
    # Each of these needs its recurrent state, in a hybrid.
    running_contexts: int
    idle_contexts: int


class _Context(msgspec.Struct, gc=False):
    kind: ContextClass
    priority: int
    # From its release on.
    idle_since_s: float = 0.0
    age: int = 0
    flops_per_token: int = 0
    # Its next turn has come. The tokens that this left over need no recurrent state.
    is_continued: bool = False


class _Cohort(msgspec.Struct, gc=False):
    """The idle contexts of one priority, kind and age."""

    contexts: int = 0
    open_contexts: int = 0
    tokens: int = 0
    flops: int = 0


def delayed_requests(running_requests: int) -> int:
    """Returns how many requests a prefill counts as delaying, its own among them."""
    return min(running_requests + 1, _MAX_DELAYED_REQUESTS)


def add(counts: Counter[T], key: T, amount: int) -> None:
    """Adds to a count, and drops it at zero, since clients can choose any key."""
    counts[key] += amount
    if not counts[key]:
        del counts[key]


def at_or_above(by_priority: Counter[int], priority: int) -> int:
    return sum(amount for level, amount in by_priority.items() if level >= priority)


class WorkingSet:
    """Every call is amortized O(1) in the number of contexts."""

    def __init__(
        self, flops: Callable[[int, int], int], seconds: Callable[[int, int], float]
    ):
        """`flops` prices the tokens between two depths, and `seconds` a prefill of so
        many tokens and FLOPs."""
        self._flops, self._seconds = flops, seconds
        self._histograms: defaultdict[ContextClass, ReuseIntervalHistogram] = (
            defaultdict(ReuseIntervalHistogram)
        )
        self.clear()

    def clear(self) -> None:
        """Forgets all contexts, and keeps the reuse intervals that it has learned."""
        self._ledger = Ledger()
        self._contexts: dict[AccessRecord, _Context] = {}
        self._running_tokens: Counter[int] = Counter()
        self._running_contexts: Counter[int] = Counter()
        self._cohorts: dict[tuple[int, ContextClass, int], _Cohort] = {}
        # The records that entered each bin of age, the oldest first. Some have left.
        self._by_age: list[deque[tuple[float, AccessRecord]]] = [
            deque() for _ in AGE_EDGES_S
        ]
        self._usages: dict[tuple[int, int], Usage] = {}

    def usage(self, priority: int, running_requests: int) -> Usage:
        """Returns the size of the working set at this priority and above."""
        if (key := (priority, running_requests)) not in self._usages:
            tokens = at_or_above(self._running_tokens, priority)
            idle_s, idle = 0.0, 0
            for (level, kind, age), cohort in self._cohorts.items():
                count = cohort.contexts
                prefill_s = self._seconds(cohort.tokens // count, cohort.flops // count)
                if level >= priority and self.expects(
                    kind, prefill_s, running_requests, age
                ):
                    tokens += cohort.tokens
                    idle_s += count * prefill_s
                    idle += cohort.open_contexts
            running = at_or_above(self._running_contexts, priority)
            self._usages[key] = Usage(tokens, idle_s, running, idle)
        return self._usages[key]

    @property
    def running_tokens(self) -> int:
        return self._running_tokens.total()

    def expects(
        self, kind: ContextClass, prefill_s: float, running_requests: int, age: int = 0
    ) -> bool:
        """Whether such a context is likely to return soon."""
        within_s = prefill_s * delayed_requests(running_requests)
        return self._histograms[kind].is_expected(age, prefill_s, within_s)

    def claim(self, known: Sequence[KnownSpan]) -> int:
        """Takes these tokens out of the idle contexts, for a request that has arrived
        for them. Returns how many were idle."""
        idle = self._ledger.idle
        return sum(
            self._take(owner, share, end_tokens)
            for owner, _, end_tokens in known
            if (share := idle.get(owner))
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
        # A hit that is too fine for the history stays with whoever brought it.
        borrowed = max(hit_tokens - (known[-1].end_tokens if known else 0), 0)
        self._ledger.begin(
            record, record.prompt_tokens - borrowed, record.prompt_tokens
        )
        self._contexts[record] = _Context(kind, priority)
        add(self._running_contexts, priority, 1)
        self._count_running(priority, record.prompt_tokens - borrowed)

    def end(self, record: AccessRecord, now_s: float) -> None:
        ledger = self._ledger
        if (running := ledger.running.get(record)) is None:
            return
        context = self._contexts[record]
        add(self._running_contexts, context.priority, -1)
        self._count_running(context.priority, -running.tokens)
        share = ledger.end(record, record.prompt_tokens + record.answer_tokens)
        if share is None:
            del self._contexts[record]
            return
        flops = self._flops(share.end_tokens - share.tokens, share.end_tokens)
        context.idle_since_s, context.flops_per_token = now_s, flops // share.tokens
        self._count_idle(context, 1, share.tokens)
        self._by_age[0].append((now_s, record))
        if record.wont_return:
            self._forget(record)
        elif len(ledger.idle) > MAX_REMEMBERED:
            self._forget(next(iter(ledger.idle)))

    def advance(self, now_s: float) -> None:
        """Ages the idle contexts, and counts those that have stayed away."""
        for age, entered in enumerate(self._by_age):
            while entered and entered[0][0] + AGE_EDGES_S[age] <= now_s:
                since_s, record = entered.popleft()
                if (share := self._ledger.idle.get(record)) is None:
                    continue
                context = self._contexts[record]
                histogram = self._histograms[context.kind]
                histogram.observe(age, share.tokens, share.end_tokens, returned=False)
                if age + 1 == len(AGE_EDGES_S):
                    self._forget(record)
                    continue
                self._count_idle(context, -1, -share.tokens)
                context.age += 1
                self._count_idle(context, 1, share.tokens)
                self._by_age[age + 1].append((since_s, record))

    def _take(self, record: AccessRecord, share: Share, up_to_tokens: int) -> int:
        context, is_running = self._contexts[record], record in self._ledger.running
        wanted = up_to_tokens - (share.end_tokens - share.tokens)
        if not (tokens := self._ledger.take(record, share, wanted)):
            return 0
        if is_running:
            self._count_running(context.priority, -tokens)
            return tokens
        histogram = self._histograms[context.kind]
        histogram.observe(context.age, tokens, share.end_tokens, returned=True)
        self._count_idle(context, 0 if share.tokens else -1, -tokens)
        if not share.tokens:
            del self._contexts[record]
        elif is_next_turn(up_to_tokens, record.prompt_tokens):
            cohort = self._cohorts[context.priority, context.kind, context.age]
            cohort.open_contexts -= not context.is_continued
            context.is_continued = True
        return tokens

    def _forget(self, record: AccessRecord) -> None:
        share = self._ledger.idle[record]
        self._count_idle(self._contexts.pop(record), -1, -share.tokens)
        self._ledger.take(record, share, share.tokens)

    def _count_running(self, priority: int, tokens: int) -> None:
        add(self._running_tokens, priority, tokens)
        self._usages.clear()

    def _count_idle(self, context: _Context, contexts: int, tokens: int) -> None:
        key = context.priority, context.kind, context.age
        cohort = self._cohorts.setdefault(key, _Cohort())
        cohort.contexts += contexts
        cohort.open_contexts += 0 if context.is_continued else contexts
        cohort.tokens += tokens
        cohort.flops += tokens * context.flops_per_token
        if not cohort.contexts:
            del self._cohorts[key]
        self._usages.clear()
