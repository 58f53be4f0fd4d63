"""Decides which waiting requests are ready, and when each held one may go."""

from __future__ import annotations

import enum
import math
from array import array
from collections import Counter
from collections.abc import Iterator
from typing import Generic

from .. import events
from ..model.capacity import Capacity
from ..reuse.hang_ups import fingerprint
from ..reuse.next_turn import is_next_turn
from ..reuse.tracker import ReuseTracker
from .held_queue import HeldQueue
from .prefill_time import PrefillTimeEstimator
from .retries import HangUp, RetryTracker
from .waiting_request import Key, WaitingRequest
from .working_set import ContextClass, WorkingSet, add, at_or_above, delayed_requests

# A turn is warm with this much of it cached. Holding it would put more at risk than its
# missing tokens displace. With the rest of it, a turn goes first if there is room.
_WARM_SHARE = 0.75
# This share of a usual context is too little to wait for.
_SMALL_SHARE = 0.125
# A request that is not expected back frees its room as it ends, so it may take more.
_ONE_OFF_SHARE = 0.75
# With less of the traffic expected back, there is nothing for such a request to harm.
_MIN_RETURNING_SHARE = 0.25
# Held requests leave this share of the cache free, since contexts grow with every turn
# and some come back unexpected. The head may take more of it the longer it has waited.
_HEADROOM_SHARE = 0.125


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
        self.held: HeldQueue[Key] = HeldQueue(self._prefill_s, capacity, now_s)
        self._retries: RetryTracker[Key] = RetryTracker()
        self.requests: dict[Key, WaitingRequest[Key]] = {}
        # In the order of their arrival.
        self.ready: dict[Key, None] = {}
        # Admitted, and not in the cache yet.
        self.launched: dict[Key, WaitingRequest[Key]] = {}
        # Admitted, and with no first token yet.
        self.prefilling: dict[Key, WaitingRequest[Key]] = {}
        # By priority, the tokens and the number of the ready and launched requests.
        self._reserved_tokens: Counter[int] = Counter()
        self._reserved_requests: Counter[int] = Counter()
        self._running_requests = 0
        # The head's wait so far, divided by the requests that its prefill would delay.
        self._wait_credit_s = 0.0
        # What is left of the last released request's prefill, which earns no credit.
        self._prefill_backlog_s = 0.0
        # Sums over admitted contexts, which decay over a cache's worth of tokens.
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
            delayed = delayed_requests(self._running_requests)
            self._wait_credit_s += (own_s - paid_s) / delayed
        else:
            self._wait_credit_s = 0.0
        self._now_s, self._running_requests = now_s, running_requests
        self._working_set.advance(now_s)
        self.held.time_passed(now_s)

    def arrived(
        self,
        key: Key,
        prompt: array,
        namespace: int,
        hit_tokens: int,
        priority: int = 0,
        is_exempt: bool = False,
        patience_s: float = math.inf,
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
            key=key,
            fingerprint=fingerprint(prompt, namespace),
            priority=priority,
            arrival_s=self._now_s,
            try_start_s=self._now_s,
            patience_s=patience_s,
            prompt_tokens=len(prompt),
            hit_tokens=hit_tokens,
            shared_tokens=shared_tokens,
            is_under_way=is_under_way,
            is_exempt=is_exempt,
        )
        if (hang_up := self._retries.arrived(waiting)) is not None:
            self._enqueue_retry(waiting, hang_up)
        else:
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
        waiting = self.launched[key] = self.prefilling[key] = self.requests.pop(key)
        self._retries.left_queue(waiting)
        if key in self.held:
            self._wait_credit_s = 0.0
            self._prefill_backlog_s += self._prefill_s(waiting)
            self.held.set_next_start(self._now_s + self._prefill_backlog_s)
        else:
            flops = self._capacity.miss_flops(waiting.shared_tokens, waiting.hit_tokens)
            self.held.default_bound.saved(self.prefill_time.seconds(flops))
        self._dequeue(waiting)
        self._reserve(waiting, 1)

    def served(self, key: Key) -> None:
        """Notes an admitted request's first token."""
        self.held.default_bound.served(self.prefilling.pop(key).waited_s(self._now_s))

    def left(self, key: Key, hung_up: bool = False) -> None:
        """Forgets a request that will get no first token. The next held request
        inherits the head's wait credit."""
        if (waiting := self.prefilling.pop(key, None)) is not None:
            self.end_launch(key)
        else:
            waiting = self.requests.pop(key)
            self._retries.left_queue(waiting)
            self._dequeue(waiting)
        if not hung_up:
            return
        self.held.default_bound.hung_up(hang_up := HangUp.of(waiting, self._now_s))
        if (retry := self._retries.hung_up(waiting, hang_up)) is not None:
            self._dequeue(retry)
            self._enqueue_retry(retry, hang_up)

    def end_launch(self, key: Key) -> None:
        """Frees the room that was reserved for an admitted request, if any still is."""
        if (waiting := self.launched.pop(key, None)) is not None:
            self._reserve(waiting, -1)

    def backlog(self) -> tuple[float, float]:
        """Returns the oldest wait, and the seconds that all waiting prefills take."""
        arrivals_s = (waiting.arrival_s for waiting in self.requests.values())
        ready, miss = (self.requests[k] for k in self.ready), self._capacity.miss_flops
        flops = sum(miss(w.hit_tokens, w.prompt_tokens) for w in ready)
        held_s = sum(map(self._prefill_s, self.held.in_order()))
        return (
            self._now_s - min(arrivals_s, default=self._now_s),
            self.prefill_time.seconds(flops) + held_s,
        )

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
        """Whether a deadline leaves the first held request no more time."""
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
            and waiting.hit_tokens > (1 - _WARM_SHARE) * waiting.prompt_tokens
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
            self.held.join(waiting)

    def _enqueue_retry(self, retry: WaitingRequest[Key], hang_up: HangUp) -> None:
        """Gives a retry the place of its first try."""
        hang_up.pass_to(retry)
        self.held.default_bound.came_back(hang_up)
        self._enqueue(retry, self._is_ready(retry))
        if retry.key in self.ready:
            for key in list(self.ready):
                if self.requests[key].arrival_s > retry.arrival_s:
                    self.ready[key] = self.ready.pop(key)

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
        self.end_launch(waiting.key)
        record, known = self._reuse.access_of(event.request)
        kind = ContextClass.of(tokens := waiting.prompt_tokens, waiting.is_under_way)
        hit_tokens = event.request.hit_tokens
        self._working_set.begin(record, known, hit_tokens, kind, waiting.priority)
        kept = 1 / (1 + tokens / self._capacity.tokens)
        returning = tokens * self._is_expected_back(waiting)
        self._tokens = self._tokens * kept + tokens
        self._returning_tokens = self._returning_tokens * kept + returning
        self._returning_squares = self._returning_squares * kept + returning * tokens

    def _on_released(self, event: events.RequestReleased) -> None:
        record, _ = self._reuse.access_of(event.request)
        self._working_set.end(record, self._now_s)


def _is_warm(waiting: WaitingRequest[Key]) -> bool:
    return waiting.hit_tokens >= _WARM_SHARE * waiting.prompt_tokens
