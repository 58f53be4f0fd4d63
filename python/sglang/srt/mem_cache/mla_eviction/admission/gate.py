"""Which requests go at once, and when each of the others may."""

from __future__ import annotations

import enum
from array import array
from collections import Counter
from collections.abc import Iterator
from typing import Generic

from .. import events
from ..capacity import Capacity
from ..policy.eviction import EvictionPolicy
from .line import Key, Line, Waiter
from .meter import Meter
from .room import REPEATED_SHARE, Kind, Room, add, at_or_above

# Halving or doubling one of these cost at most 3.3% of throughput in our benchmarks.
# A turn is warm with this much of it cached. Holding it would put more at risk than its
# missing tokens displace. With this much it still goes first if there is room.
_WARM_SHARE, _PARTLY_WARM_SHARE = 0.75, 0.25
# This share of a usual context is too little to wait for.
_SMALL_SHARE = 0.125
# A request that is not expected back frees its room as it ends, so it may take more.
_PASSING_SHARE = 0.75
# With less of the traffic expected back, there is nothing for such a request to harm.
_LEAST_RETURNING_SHARE = 0.25
# The head waits as long as its prefill would delay the running requests and itself,
# added up, for at most this many. Forced prefills then take a ninth of the time, and a
# longer wait could win back no more than that.
_MOST_DELAYED = 8
# The line leaves this share of the cache free, since contexts grow with every turn and
# some come back unexpected. The head may take more of it the longer it has waited.
_HEADROOM_SHARE = 0.125
# The usual context is averaged over about this many caches' worth of tokens.
_CACHES_REMEMBERED = 2


class Verdict(enum.Enum):
    HOLD = enum.auto()
    # Behind the requests of its priority that go at once.
    GO = enum.auto()
    # Ahead of them.
    AHEAD = enum.auto()


class Gate(Generic[Key]):
    """It is told of requests and of time, and subscribes to the cache after the policy.

    Ranks that are told the same decide the same.
    """

    def __init__(
        self,
        policy: EvictionPolicy,
        capacity: Capacity,
        now_s: float,
        most_overtaken: int | None = None,
        has_overlap: bool = False,
    ):
        """With `most_overtaken` it holds nobody, and only lets warm turns go first,
        past a line of at most that length."""
        self._policy, self._capacity, self._now_s = policy, capacity, now_s
        self._most_overtaken = most_overtaken
        pool_flops = capacity.miss_flops(0, 1) * capacity.device_tokens
        self.meter = Meter(pool_flops, now_s, has_overlap)
        self._room = Room(capacity.miss_flops, self.meter.seconds)
        self.line: Line[Key] = Line(self._prefill_s)
        self.waiters: dict[Key, Waiter[Key]] = {}
        # In the order of their arrival.
        self.at_once: dict[Key, None] = {}
        # Admitted, and not in the cache yet.
        self.launched: dict[Key, Waiter[Key]] = {}
        # By priority, the need and the number of those two groups.
        self._promised_tokens: Counter[int] = Counter()
        self._promised_requests: Counter[int] = Counter()
        self._running_requests = 0
        # The head's wait, in seconds of prefill that it has earned, and what is left of
        # the prefill of the one before it.
        self._earned_s = self._owed_s = 0.0
        # Decaying sums over admitted contexts.
        self._tokens = self._returning_tokens = self._returning_squares = 0.0

    def handlers(self) -> events.Handlers:
        return {
            events.RequestAdmitted: self._on_admitted,
            events.RequestReleased: self._on_released,
            events.Flushed: lambda _: self._room.clear(),
        }

    # ---- What it is told ----

    def time_passed(self, now_s: float, running_requests: int) -> None:
        """Once a pass, after `meter` has counted the last one."""
        own_s = self.meter.read(now_s)
        paid_s = min(own_s, self._owed_s)
        self._owed_s -= paid_s
        if self.line:
            delayed = min(self._running_requests + 1, _MOST_DELAYED)
            self._earned_s += (own_s - paid_s) / delayed
        else:
            self._earned_s = 0.0
        self._now_s, self._running_requests = now_s, running_requests
        self._room.grow_old(now_s)

    def arrived(
        self,
        key: Key,
        prompt: array,
        namespace: int,
        hit_tokens: int,
        priority: int = 0,
        is_exempt: bool = False,
    ) -> None:
        known = self._policy.history.known(prompt, namespace)
        known_tokens = known[-1].end_tokens if known else 0
        # Most of the last turn, and not just a system prompt that it also had.
        is_under_way = 2 * known_tokens > len(prompt) and (
            known_tokens >= REPEATED_SHARE * known[-1].owner.prompt_tokens
        )
        shared_tokens = max(hit_tokens - self._room.claim(known), 0)
        self.waiters[key] = waiter = Waiter(
            *(key, priority, self._now_s, len(prompt), hit_tokens),
            *(shared_tokens, is_under_way, is_exempt),
        )
        self._seat(waiter, self._goes_at_once(waiter))

    def rematched(self, key: Key, hit_tokens: int) -> None:
        """A waiting request has lost cached tokens, or another has brought its own."""
        waiter = self.waiters[key]
        if not (gained := hit_tokens - waiter.hit_tokens):
            return
        was_at_once, was_warm = key in self.at_once, _is_warm(waiter)
        self._unseat(waiter)
        waiter.hit_tokens = hit_tokens
        waiter.shared_tokens = min(waiter.shared_tokens + max(gained, 0), hit_tokens)
        # A turn that went at once after losing its context would take the next one's,
        # and a full queue would thrash for good.
        keeps_its_place = was_at_once and not was_warm
        self._seat(waiter, keeps_its_place or self._goes_at_once(waiter))

    def admitted(self, key: Key) -> None:
        waiter = self.launched[key] = self.waiters.pop(key)
        if key in self.line:
            self._earned_s = 0.0
            self._owed_s += self._prefill_s(waiter)
            self.line.begin_turn(self._now_s + self._owed_s)
        self._unseat(waiter)
        self._promise(waiter, 1)

    def left(self, key: Key, gave_up: bool = False) -> None:
        """It will not reach the cache. The next in line keeps the head's wait."""
        if (waiter := self.launched.pop(key, None)) is not None:
            self._promise(waiter, -1)
            return
        waiter = self.waiters.pop(key)
        if gave_up and key in self.line:
            self.line.note_given_up(waiter, self._now_s)
        self._unseat(waiter)

    # ---- Who may go ----

    def verdicts(self, passed_over: set[Key]) -> Iterator[tuple[Waiter[Key], Verdict]]:
        """Down the line. Each counts on those before it to go, unless they are in
        `passed_over` by the time that it is asked for."""
        ahead_tokens = ahead = 0
        for waiter in self.line.in_order():
            yield waiter, self._verdict(waiter, ahead_tokens, ahead)
            if waiter.key not in passed_over:
                ahead_tokens, ahead = ahead_tokens + waiter.need_tokens, ahead + 1

    @property
    def is_head_due(self) -> bool:
        """Whether a bound on waits, or a timeout, leaves it no more time."""
        return self._now_s >= self.line.head_due_s

    def _verdict(self, waiter: Waiter[Key], ahead_tokens: int, ahead: int) -> Verdict:
        earned_s, prefill_s = 0.0 if ahead else self._earned_s, self._prefill_s(waiter)
        if earned_s > prefill_s or (not ahead and self.is_head_due):
            return self._in_turn(waiter)
        if self._most_overtaken is not None:
            is_long = len(self.line) > self._most_overtaken
            return self._in_turn(waiter) if is_long else Verdict.GO
        idle_s = self._room.usage(waiter.priority, self._running_requests).idle_s
        headroom_share = _HEADROOM_SHARE * (1 - earned_s / (prefill_s or 1))
        filled_tokens = self._filled_tokens_with(waiter, ahead_tokens, ahead)
        if filled_tokens <= (1 - headroom_share) * self._capacity.tokens or not (
            idle_s or self._has_much_to_keep
        ):
            return self._in_turn(waiter)
        # It cannot cost more than all that it might displace.
        return Verdict.GO if earned_s >= idle_s else Verdict.HOLD

    def _in_turn(self, waiter: Waiter[Key]) -> Verdict:
        """In the order of arrival, as under stock, so that neither side starves."""
        first = self.waiters[next(iter(self.at_once), waiter.key)]
        ours, theirs = ((-w.priority, w.arrival_s) for w in (waiter, first))
        return Verdict.AHEAD if ours <= theirs else Verdict.GO

    @property
    def _has_much_to_keep(self) -> bool:
        return self._returning_tokens >= _LEAST_RETURNING_SHARE * self._tokens

    def _filled_tokens_with(
        self, waiter: Waiter[Key], ahead_tokens: int = 0, ahead: int = 0
    ) -> int:
        usage = self._room.usage(waiter.priority, self._running_requests)
        promised_tokens = at_or_above(self._promised_tokens, waiter.priority)
        promised = at_or_above(self._promised_requests, waiter.priority)
        return self._capacity.filled_tokens(
            usage.tokens + promised_tokens + ahead_tokens + waiter.need_tokens,
            usage.running_contexts + promised + ahead + 1,
            usage.idle_contexts,
        )

    def _goes_at_once(self, waiter: Waiter[Key]) -> bool:
        usual_tokens = self._returning_squares / (self._returning_tokens or 1)
        new_tokens = waiter.prompt_tokens - waiter.hit_tokens
        if (
            waiter.is_exempt
            or _is_warm(waiter)
            or new_tokens <= _SMALL_SHARE * usual_tokens
        ):
            return True
        # In the line it would lose the rest too, so it has the first right to any room.
        if (
            waiter.is_under_way
            and waiter.hit_tokens > _PARTLY_WARM_SHARE * waiter.prompt_tokens
            and self._filled_tokens_with(waiter) <= self._capacity.tokens
        ):
            return True
        return not self._is_expected_back(waiter) and (
            waiter.need_tokens <= _PASSING_SHARE * usual_tokens
            or not self._has_much_to_keep
        )

    def _is_expected_back(self, waiter: Waiter[Key]) -> bool:
        flops = self._capacity.miss_flops(waiter.shared_tokens, waiter.prompt_tokens)
        kind = Kind.of(waiter.prompt_tokens, waiter.is_under_way)
        return not self.meter.seconds(flops) or self._room.expects(
            kind, flops, self._running_requests
        )

    def _prefill_s(self, waiter: Waiter[Key]) -> float:
        """What is its own in the cache is not kept for it, and may be gone by then."""
        flops = self._capacity.miss_flops(waiter.shared_tokens, waiter.prompt_tokens)
        return self.meter.seconds(flops)

    def _seat(self, waiter: Waiter[Key], at_once: bool) -> None:
        if at_once:
            self.at_once[waiter.key] = None
            self._promise(waiter, 1)
        else:
            self.line.join(waiter, self._now_s)

    def _unseat(self, waiter: Waiter[Key]) -> None:
        if waiter.key in self.line:
            self.line.remove(waiter.key)
        else:
            del self.at_once[waiter.key]
            self._promise(waiter, -1)

    def _promise(self, waiter: Waiter[Key], sign: int) -> None:
        add(self._promised_tokens, waiter.priority, sign * waiter.need_tokens)
        add(self._promised_requests, waiter.priority, sign)

    # ---- The cache ----

    def _on_admitted(self, event: events.RequestAdmitted) -> None:
        # Unless it was admitted before admission was switched on.
        if (waiter := self.launched.get(event.req)) is None:
            return
        self.left(waiter.key)
        visit, known = self._policy.visit_of(event.request)
        kind = Kind.of(tokens := waiter.prompt_tokens, waiter.is_under_way)
        hit_tokens = event.request.hit_tokens
        self._room.begin(visit, known or (), hit_tokens, kind, waiter.priority)
        kept = 1 / (1 + tokens / (_CACHES_REMEMBERED * self._capacity.tokens))
        returning = tokens * self._is_expected_back(waiter)
        self._tokens = self._tokens * kept + tokens
        self._returning_tokens = self._returning_tokens * kept + returning
        self._returning_squares = self._returning_squares * kept + returning * tokens

    def _on_released(self, event: events.RequestReleased) -> None:
        visit, _ = self._policy.visit_of(event.request)
        self._room.end(visit, self._now_s, not self._policy.scorer.is_abandoned(visit))


def _is_warm(waiter: Waiter[Key]) -> bool:
    return waiter.hit_tokens >= _WARM_SHARE * waiter.prompt_tokens
