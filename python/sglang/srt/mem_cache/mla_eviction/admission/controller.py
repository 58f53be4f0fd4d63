"""Decides which waiting requests are ready, and when each held one may go."""

from __future__ import annotations

import enum
from array import array
from collections import Counter
from collections.abc import Iterator
from typing import Generic

from .. import events
from ..model.capacity import Capacity
from ..reuse.next_turn import is_next_turn
from ..reuse.tracker import ReuseTracker
from .held_queue import HeldQueue, Key, WaitingRequest
from .prefill_time import PrefillTimeEstimator
from .working_set import ContextClass, WorkingSet, add, at_or_above

# Halving or doubling one of these cost at most 3.3% of throughput in our benchmarks.
# A turn is warm with this much of it cached. Holding it would put more at risk than its
# missing tokens displace. With this much it still goes first if there is room.
_WARM_SHARE, _PARTLY_WARM_SHARE = 0.75, 0.25
# This share of a usual context is too little to wait for.
_SMALL_SHARE = 0.125
# A request that is not expected back frees its room as it ends, so it may take more.
_ONE_OFF_SHARE = 0.75
# With less of the traffic expected back, there is nothing for such a request to harm.
_MIN_RETURNING_SHARE = 0.25
# The head waits as long as its prefill would delay the running requests and itself,
# added up, for at most this many. Forced prefills then take a ninth of the time, and a
# longer wait could win back no more than that.
_MAX_DELAYED_REQUESTS = 8
# Held requests leave this share of the cache free, since contexts grow with every turn
# and some come back unexpected. The head may take more of it the longer it has waited.
_HEADROOM_SHARE = 0.125
# The usual context is averaged over about this many caches' worth of tokens.
_CACHES_REMEMBERED = 2


class Verdict(enum.Enum):
    HOLD = enum.auto()
    # Behind the ready requests of its priority.
    GO = enum.auto()
    # Ahead of them.
    AHEAD = enum.auto()


class AdmissionController(Generic[Key]):
    """Holds a request while its context would overflow the working set.

    Its only inputs are its methods' arguments and the cache's events, so ranks that
    pass the same values decide alike.
    """

    def __init__(
        self,
        reuse: ReuseTracker,
        capacity: Capacity,
        now_s: float,
        max_overtaken: int | None = None,
        has_overlap: bool = False,
    ):
        """With `max_overtaken`, no request waits for room: warm turns only go first,
        past at most that many others."""
        self._reuse, self._capacity, self._now_s = reuse, capacity, now_s
        self._max_overtaken = max_overtaken
        pool_flops = capacity.miss_flops(0, 1) * capacity.device_tokens
        self.prefill_time = PrefillTimeEstimator(pool_flops, now_s, has_overlap)
        self._working_set = WorkingSet(capacity.miss_flops, self.prefill_time.seconds)
        self.held: HeldQueue[Key] = HeldQueue(self._prefill_s)
        self.requests: dict[Key, WaitingRequest[Key]] = {}
        # In the order of their arrival.
        self.ready: dict[Key, None] = {}
        # Admitted, and not in the cache yet.
        self.launched: dict[Key, WaitingRequest[Key]] = {}
        # By priority, the tokens and the number of the ready and launched requests.
        self._reserved_tokens: Counter[int] = Counter()
        self._reserved_requests: Counter[int] = Counter()
        self._running_requests = 0
        # The head's wait so far, divided by the requests that its prefill would delay.
        self._wait_credit_s = 0.0
        # What is left of the last released request's prefill, which earns no credit.
        self._prefill_backlog_s = 0.0
        # Decaying sums over admitted contexts.
        self._tokens = self._returning_tokens = self._returning_squares = 0.0

    def handlers(self) -> events.Handlers:
        return {
            events.RequestAdmitted: self._on_admitted,
            events.RequestReleased: self._on_released,
            events.Flushed: lambda _: self._working_set.clear(),
        }

    # ---- Requests and time ----

    def time_passed(self, now_s: float, running_requests: int) -> None:
        """Advances the clock. Call it once a pass, after counting the last pass in
        `prefill_time`."""
        own_s = self.prefill_time.read(now_s)
        paid_s = min(own_s, self._prefill_backlog_s)
        self._prefill_backlog_s -= paid_s
        if self.held:
            delayed = min(self._running_requests + 1, _MAX_DELAYED_REQUESTS)
            self._wait_credit_s += (own_s - paid_s) / delayed
        else:
            self._wait_credit_s = 0.0
        self._now_s, self._running_requests = now_s, running_requests
        self._working_set.advance(now_s)

    def arrived(
        self,
        key: Key,
        prompt: array,
        namespace: int,
        hit_tokens: int,
        priority: int = 0,
        is_exempt: bool = False,
    ) -> None:
        """Takes in a new waiting request, as ready or as held."""
        known = self._reuse.history.known(prompt, namespace)
        known_tokens = known[-1].end_tokens if known else 0
        # A next turn whose prompt is mostly old, so not just a shared system prompt.
        is_under_way = 2 * known_tokens > len(prompt) and is_next_turn(
            known_tokens, known[-1].owner.prompt_tokens
        )
        shared_tokens = max(hit_tokens - self._working_set.claim(known), 0)
        self.requests[key] = waiting = WaitingRequest(
            *(key, priority, self._now_s, len(prompt), hit_tokens),
            *(shared_tokens, is_under_way, is_exempt),
        )
        self._enqueue(waiting, self._is_ready(waiting))

    def rematched(self, key: Key, hit_tokens: int) -> None:
        """Classifies a waiting request again, after its cached prefix has changed."""
        waiting = self.requests[key]
        if not (gained := hit_tokens - waiting.hit_tokens):
            return
        was_ready, was_warm = key in self.ready, _is_warm(waiting)
        self._dequeue(waiting)
        waiting.hit_tokens = hit_tokens
        waiting.shared_tokens = min(waiting.shared_tokens + max(gained, 0), hit_tokens)
        # A warm turn that stayed ready after losing its context would evict the next
        # turn's, and a full queue would thrash for good.
        keeps_its_place = was_ready and not was_warm
        self._enqueue(waiting, keeps_its_place or self._is_ready(waiting))

    def admitted(self, key: Key) -> None:
        """Notes that the scheduler has put the request in a batch."""
        waiting = self.launched[key] = self.requests.pop(key)
        if key in self.held:
            self._wait_credit_s = 0.0
            self._prefill_backlog_s += self._prefill_s(waiting)
            self.held.set_next_start(self._now_s + self._prefill_backlog_s)
        self._dequeue(waiting)
        self._reserve(waiting, 1)

    def left(self, key: Key, gave_up: bool = False) -> None:
        """Forgets a request that will not reach the cache. The next held request
        inherits the head's wait credit."""
        if (waiting := self.launched.pop(key, None)) is not None:
            self._reserve(waiting, -1)
            return
        waiting = self.requests.pop(key)
        if gave_up and key in self.held:
            self.held.note_given_up(waiting, self._now_s)
        self._dequeue(waiting)

    # ---- Verdicts ----

    def verdicts(
        self, passed_over: set[Key]
    ) -> Iterator[tuple[WaitingRequest[Key], Verdict]]:
        """Yields each held request in order, with its verdict. A verdict assumes that
        all before it are admitted, but for those in `passed_over` by then."""
        ahead_tokens = ahead = 0
        for waiting in self.held.in_order():
            yield waiting, self._verdict(waiting, ahead_tokens, ahead)
            if waiting.key not in passed_over:
                ahead_tokens, ahead = ahead_tokens + waiting.need_tokens, ahead + 1

    @property
    def is_head_due(self) -> bool:
        """Whether a bound on waits, or a timeout, leaves the first held request no more
        time."""
        return self._now_s >= self.held.head_due_s

    def _verdict(
        self, waiting: WaitingRequest[Key], ahead_tokens: int, ahead: int
    ) -> Verdict:
        wait_credit_s = 0.0 if ahead else self._wait_credit_s
        prefill_s = self._prefill_s(waiting)
        if wait_credit_s > prefill_s or (not ahead and self.is_head_due):
            return self._by_arrival(waiting)
        if self._max_overtaken is not None:
            is_long = len(self.held) > self._max_overtaken
            return self._by_arrival(waiting) if is_long else Verdict.GO
        usage = self._working_set.usage(waiting.priority, self._running_requests)
        headroom_share = _HEADROOM_SHARE * (1 - wait_credit_s / (prefill_s or 1))
        filled_tokens = self._filled_tokens_with(waiting, ahead_tokens, ahead)
        if filled_tokens <= (1 - headroom_share) * self._capacity.tokens or not (
            usage.idle_s or self._has_returning_traffic
        ):
            return self._by_arrival(waiting)
        # Stop holding once the wait exceeds the time to recompute all idle contexts.
        return Verdict.GO if wait_credit_s >= usage.idle_s else Verdict.HOLD

    def _by_arrival(self, waiting: WaitingRequest[Key]) -> Verdict:
        """Releases a request in order of arrival among the ready ones, so that neither
        group starves."""
        first = self.requests[next(iter(self.ready), waiting.key)]
        ours, theirs = ((-w.priority, w.arrival_s) for w in (waiting, first))
        return Verdict.AHEAD if ours <= theirs else Verdict.GO

    @property
    def _has_returning_traffic(self) -> bool:
        return self._returning_tokens >= _MIN_RETURNING_SHARE * self._tokens

    def _filled_tokens_with(
        self, waiting: WaitingRequest[Key], ahead_tokens: int = 0, ahead: int = 0
    ) -> int:
        """Returns how full the cache would be with this request, and those ahead of
        it."""
        usage = self._working_set.usage(waiting.priority, self._running_requests)
        reserved_tokens = at_or_above(self._reserved_tokens, waiting.priority)
        reserved = at_or_above(self._reserved_requests, waiting.priority)
        return self._capacity.filled_tokens(
            usage.tokens + reserved_tokens + ahead_tokens + waiting.need_tokens,
            usage.running_contexts + reserved + ahead + 1,
            usage.idle_contexts,
        )

    def _is_ready(self, waiting: WaitingRequest[Key]) -> bool:
        usual_tokens = self._returning_squares / (self._returning_tokens or 1)
        new_tokens = waiting.prompt_tokens - waiting.hit_tokens
        if (
            waiting.is_exempt
            or _is_warm(waiting)
            or new_tokens <= _SMALL_SHARE * usual_tokens
        ):
            return True
        # If held, it would lose its cached part too, so it gets any room first.
        if (
            waiting.is_under_way
            and waiting.hit_tokens > _PARTLY_WARM_SHARE * waiting.prompt_tokens
            and self._filled_tokens_with(waiting) <= self._capacity.tokens
        ):
            return True
        return not self._is_expected_back(waiting) and (
            waiting.need_tokens <= _ONE_OFF_SHARE * usual_tokens
            or not self._has_returning_traffic
        )

    def _is_expected_back(self, waiting: WaitingRequest[Key]) -> bool:
        flops = self._capacity.miss_flops(waiting.shared_tokens, waiting.prompt_tokens)
        kind = ContextClass.of(waiting.prompt_tokens, waiting.is_under_way)
        return not self.prefill_time.seconds(flops) or self._working_set.expects(
            kind, flops, self._running_requests
        )

    def _prefill_s(self, waiting: WaitingRequest[Key]) -> float:
        """Estimates its prefill time. Only shared tokens count as cached, since its own
        may be evicted while it is held."""
        flops = self._capacity.miss_flops(waiting.shared_tokens, waiting.prompt_tokens)
        return self.prefill_time.seconds(flops)

    def _enqueue(self, waiting: WaitingRequest[Key], ready: bool) -> None:
        if ready:
            self.ready[waiting.key] = None
            self._reserve(waiting, 1)
        else:
            self.held.join(waiting, self._now_s)

    def _dequeue(self, waiting: WaitingRequest[Key]) -> None:
        if waiting.key in self.held:
            self.held.remove(waiting.key)
        else:
            del self.ready[waiting.key]
            self._reserve(waiting, -1)

    def _reserve(self, waiting: WaitingRequest[Key], sign: int) -> None:
        add(self._reserved_tokens, waiting.priority, sign * waiting.need_tokens)
        add(self._reserved_requests, waiting.priority, sign)

    # ---- The cache's events ----

    def _on_admitted(self, event: events.RequestAdmitted) -> None:
        # It is unknown if it was admitted before admission was switched on.
        if (waiting := self.launched.get(event.req)) is None:
            return
        self.left(waiting.key)
        record, known = self._reuse.access_of(event.request)
        kind = ContextClass.of(tokens := waiting.prompt_tokens, waiting.is_under_way)
        hit_tokens = event.request.hit_tokens
        self._working_set.begin(record, known, hit_tokens, kind, waiting.priority)
        kept = 1 / (1 + tokens / (_CACHES_REMEMBERED * self._capacity.tokens))
        returning = tokens * self._is_expected_back(waiting)
        self._tokens = self._tokens * kept + tokens
        self._returning_tokens = self._returning_tokens * kept + returning
        self._returning_squares = self._returning_squares * kept + returning * tokens

    def _on_released(self, event: events.RequestReleased) -> None:
        record, _ = self._reuse.access_of(event.request)
        self._working_set.end(record, self._now_s)


def _is_warm(waiting: WaitingRequest[Key]) -> bool:
    return waiting.hit_tokens >= _WARM_SHARE * waiting.prompt_tokens
