"""The working set: the contexts that are running, or are expected back soon.

Soon is as long as prefilling the context again would delay its own request and all
those running, added up. Whatever else the cache holds is room.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from ..policy.history import Run, Visit
from ..policy.ledger import Ledger, Share
from .returns import AGE_EDGES_S, Returns

# Idle contexts are watched after their eviction too. This bounds the memory for that.
_MOST_IDLE = 8192
# A turn repeats at least this share of the one before it, which a template may change.
REPEATED_SHARE = 0.875


class Kind(NamedTuple):
    """Contexts of one kind are taken to come back alike."""

    is_under_way: bool
    # Sizes within a factor of 4 share it.
    size: int

    @staticmethod
    def of(prompt_tokens: int, is_under_way: bool) -> Kind:
        return Kind(is_under_way, (prompt_tokens.bit_length() + 1) // 2)


class Usage(NamedTuple):
    tokens: int
    # To prefill again those of them that are idle.
    idle_s: float
    # Each of these needs its recurrent state, in a hybrid.
    running_contexts: int
    idle_contexts: int


class _Context(msgspec.Struct, gc=False):
    kind: Kind
    priority: int
    # From its release on.
    idle_since_s: float = 0.0
    age: int = 0
    flops_per_token: int = 0
    # Its next turn has come. What that left, such as the answer, is no context.
    has_gone_on: bool = False


class _Cohort(msgspec.Struct, gc=False):
    """The idle contexts of one priority, kind and age."""

    contexts: int = 0
    whole_contexts: int = 0
    tokens: int = 0
    flops: int = 0


def add(by_priority: Counter[int], priority: int, amount: int) -> None:
    """Clients choose priorities, so none is kept at zero."""
    by_priority[priority] += amount
    if not by_priority[priority]:
        del by_priority[priority]


def at_or_above(by_priority: Counter[int], priority: int) -> int:
    return sum(amount for level, amount in by_priority.items() if level >= priority)


class Room:
    """No call takes longer with more contexts, averaged over their lives."""

    def __init__(
        self, flops: Callable[[int, int], int], seconds: Callable[[float], float]
    ):
        """`flops` prices the tokens between two depths, and `seconds` those FLOPs."""
        self._flops, self._seconds = flops, seconds
        self._returns: defaultdict[Kind, Returns] = defaultdict(Returns)
        self.clear()

    def clear(self) -> None:
        """What was learned about returns stays."""
        self._ledger = Ledger()
        self._contexts: dict[Visit, _Context] = {}
        self._running_tokens: Counter[int] = Counter()
        self._running_contexts: Counter[int] = Counter()
        self._cohorts: dict[tuple[int, Kind, int], _Cohort] = {}
        # The visits that entered each bin of age, the oldest first. Some have left.
        self._by_age: list[deque[tuple[float, Visit]]] = [deque() for _ in AGE_EDGES_S]
        self._usages: dict[tuple[int, int], Usage] = {}

    def usage(self, priority: int, running_requests: int) -> Usage:
        """Of the contexts that have this priority or a higher one."""
        if (key := (priority, running_requests)) not in self._usages:
            tokens = at_or_above(self._running_tokens, priority)
            idle_flops = idle = 0
            for (level, kind, age), cohort in self._cohorts.items():
                flops = cohort.flops / cohort.contexts
                if level >= priority and self.expects(
                    kind, flops, running_requests, age
                ):
                    tokens += cohort.tokens
                    idle_flops += cohort.flops
                    idle += cohort.whole_contexts
            running = at_or_above(self._running_contexts, priority)
            self._usages[key] = Usage(tokens, self._seconds(idle_flops), running, idle)
        return self._usages[key]

    def expects(
        self, kind: Kind, flops: float, running_requests: int, age: int = 0
    ) -> bool:
        prefill_s = self._seconds(flops)
        within_s = prefill_s * (running_requests + 1)
        return self._returns[kind].is_expected(age, prefill_s, within_s)

    def claim(self, known: Sequence[Run]) -> int:
        """A request has come for these tokens. Returns how many of them were idle."""
        idle = self._ledger.idle
        return sum(
            self._take(owner, share, end_tokens)
            for owner, _, end_tokens in known
            if (share := idle.get(owner))
        )

    def begin(
        self,
        visit: Visit,
        known: Sequence[Run],
        hit_tokens: int,
        kind: Kind,
        priority: int,
    ) -> None:
        for owner, _, end_tokens in known:
            if share := self._ledger.share_of(owner):
                self._take(owner, share, end_tokens)
        # A hit that is too fine for the history stays with whoever brought it.
        borrowed = max(hit_tokens - (known[-1].end_tokens if known else 0), 0)
        self._ledger.begin(visit, visit.prompt_tokens - borrowed, visit.prompt_tokens)
        self._contexts[visit] = _Context(kind, priority)
        add(self._running_contexts, priority, 1)
        self._count_running(priority, visit.prompt_tokens - borrowed)

    def end(self, visit: Visit, now_s: float, may_return: bool) -> None:
        ledger = self._ledger
        if (running := ledger.running.get(visit)) is None:
            return
        context = self._contexts[visit]
        add(self._running_contexts, context.priority, -1)
        self._count_running(context.priority, -running.tokens)
        share = ledger.end(visit, visit.prompt_tokens + visit.answer_tokens)
        if share is None:
            del self._contexts[visit]
            return
        flops = self._flops(share.end_tokens - share.tokens, share.end_tokens)
        context.idle_since_s, context.flops_per_token = now_s, flops // share.tokens
        self._count_idle(context, 1, share.tokens)
        self._by_age[0].append((now_s, visit))
        if not may_return:
            self._forget(visit)
        elif len(ledger.idle) > _MOST_IDLE:
            self._forget(next(iter(ledger.idle)))

    def grow_old(self, now_s: float) -> None:
        for age, entered in enumerate(self._by_age):
            while entered and entered[0][0] + AGE_EDGES_S[age] <= now_s:
                since_s, visit = entered.popleft()
                if (share := self._ledger.idle.get(visit)) is None:
                    continue
                context = self._contexts[visit]
                returns = self._returns[context.kind]
                returns.observe(age, share.tokens, share.end_tokens, returned=False)
                if age + 1 == len(AGE_EDGES_S):
                    self._forget(visit)
                    continue
                self._count_idle(context, -1, -share.tokens)
                context.age += 1
                self._count_idle(context, 1, share.tokens)
                self._by_age[age + 1].append((since_s, visit))

    def _take(self, visit: Visit, share: Share, up_to_tokens: int) -> int:
        context, is_running = self._contexts[visit], visit in self._ledger.running
        wanted = up_to_tokens - (share.end_tokens - share.tokens)
        if not (tokens := self._ledger.take(visit, share, wanted)):
            return 0
        if is_running:
            self._count_running(context.priority, -tokens)
            return tokens
        returns = self._returns[context.kind]
        returns.observe(context.age, tokens, share.end_tokens, returned=True)
        self._count_idle(context, 0 if share.tokens else -1, -tokens)
        if not share.tokens:
            del self._contexts[visit]
        elif up_to_tokens >= REPEATED_SHARE * visit.prompt_tokens:
            cohort = self._cohorts[context.priority, context.kind, context.age]
            cohort.whole_contexts -= not context.has_gone_on
            context.has_gone_on = True
        return tokens

    def _forget(self, visit: Visit) -> None:
        share = self._ledger.idle[visit]
        self._count_idle(self._contexts.pop(visit), -1, -share.tokens)
        self._ledger.take(visit, share, share.tokens)

    def _count_running(self, priority: int, tokens: int) -> None:
        add(self._running_tokens, priority, tokens)
        self._usages.clear()

    def _count_idle(self, context: _Context, contexts: int, tokens: int) -> None:
        key = context.priority, context.kind, context.age
        cohort = self._cohorts.setdefault(key, _Cohort())
        cohort.contexts += contexts
        cohort.whole_contexts += 0 if context.has_gone_on else contexts
        cohort.tokens += tokens
        cohort.flops += tokens * context.flops_per_token
        if not cohort.contexts:
            del self._cohorts[key]
        self._usages.clear()
