"""Decides which waiting requests are ready, and when each held one may go."""

from __future__ import annotations

import enum
import math
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from typing import Generic

from .. import events
from ..model.capacity import Capacity
from ..reuse.decay import kept_share
from ..reuse.hang_ups import fingerprint
from ..reuse.next_turn import is_next_turn
from ..reuse.tracker import ReuseTracker
from .default_bound import LONG_CAP_S, SHORT_CAP_S, DefaultBound
from .held_queue import HeldQueue
from .prefill_time import PrefillTime
from .retries import RetryTracker
from .tenants import Tenants
from .waiting_request import Key, Prefill, WaitingRequest
from .working_set import ContextClass, WorkingSet, add, at_or_above, delayed_requests

# A request is never held if its new tokens are at most this share of a usual context.
_SMALL_SHARE = 0.125
# A request that is not expected back frees its memory when it ends, so it is not held
# unless it is larger than a usual context. If less than this share of the traffic is
# expected back, such a request is not held whatever its size.
_MIN_RETURNING_SHARE = 0.25
# A held request is released only if this share of the cache stays free, since contexts
# grow with every turn and some return unexpectedly. The headroom shrinks as the head of
# the queue waits.
_HEADROOM_SHARE = 0.125
# A tenant within its share of the cache is held for at most this share of its estimated
# wait under stock. The wait is not zero, so that a client cannot jump the queue by its
# choice of cache salts.
_SHARE_OF_STOCKS_WAIT = 0.5


class Verdict(enum.Enum):
    HOLD = enum.auto()
    # Release the request behind the ready requests of the same priority.
    LAST = enum.auto()
    # Release the request among the ready requests, in the order of arrival.
    IN_TURN = enum.auto()


class AdmissionController(Generic[Key]):
    """Holds a request while its context would overflow the working set.

    The controller's only inputs are its methods' arguments and the cache's events, so
    ranks that pass the same values make the same decisions.
    """

    def __init__(
        self,
        reuse: ReuseTracker,
        capacity: Capacity,
        now_s: float,
        chunk_tokens: int,
        on_hold_end: Callable[[Key, float], None],
        max_overtaken: int | None = None,
    ):
        """With `max_overtaken`, no request waits for room in the cache. Warm turns only
        go first, and overtake at most `max_overtaken` held requests."""
        self._on_hold_end = on_hold_end
        self._reuse, self._capacity, self._now_s = reuse, capacity, now_s
        self._chunk_tokens, self._max_overtaken = chunk_tokens, max_overtaken
        self.prefill_time = PrefillTime()
        self._working_set = WorkingSet(self._seconds)
        self.held: HeldQueue[Key] = HeldQueue(self._prefill_s)
        self._default_bound = DefaultBound(capacity, self.held)
        self._max_hold_s: float | None = None
        self._tenants = Tenants()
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
        # Sums over the ready requests' prefills.
        self._ready_passes = self._ready_flops = 0
        # The head's wait so far, divided by the number of requests that its prefill
        # would delay. The head is released once this credit reaches its prefill time.
        self._wait_credit_s = 0.0
        # Sums over admitted contexts, which decay with the cache's size as their
        # horizon.
        self._tokens = self._returning_tokens = self._returning_squares = 0.0

    def handlers(self) -> events.Handlers:
        return {
            events.RequestAdmitted: self._on_admitted,
            events.RequestReleased: self._on_released,
            events.Flushed: lambda _: self._working_set.clear(),
        }

    # ---- Requests and time ----

    def set_bounds(self, max_hold_s: float | None, timeout_s: float) -> None:
        """Sets the limits on waiting. `max_hold_s` is None for the default bound, or 0
        for no bound. `timeout_s` is SGLang's waiting timeout, or 0 if there is none."""
        self._max_hold_s = max_hold_s
        longest_s = LONG_CAP_S if max_hold_s is None else max_hold_s or math.inf
        self.held.set_timeout(timeout_s if 0 < timeout_s < longest_s else math.inf)

    @property
    def bound_s(self) -> float:
        """The bound that is in force, which may be infinite."""
        if self._max_hold_s is None:
            return self._default_bound.seconds
        return self._max_hold_s or math.inf

    def time_passed(self, now_s: float, running: int, stalled_s: float = 0.0) -> None:
        """Advances the clock. Call it once a pass. `stalled_s` is time spent waiting
        for other DP attention ranks or in a pause, and does not count as waited, since
        holding requests saves nothing during it."""
        seconds = max(now_s - self._now_s - max(stalled_s, 0.0), 0.0)
        if not self.held or any(w.was_held for w in self.prefilling.values()):
            self.held.start_s = now_s
        else:
            self._wait_credit_s += seconds / delayed_requests(self._running_requests)
        if not self.held:
            self._wait_credit_s = 0.0
        running_tokens = self._working_set.running_tokens.total()
        self._default_bound.time_passed(seconds, running_tokens, bool(self.prefilling))
        # Prefill estimates and the default bound drift, so each second counts as one
        # change towards pacing the queue again.
        self.held.changes += now_s - self._now_s
        self._now_s, self._running_requests = now_s, running
        self._working_set.advance(now_s, running)

    def update_deadlines(self) -> None:
        """Brings the deadlines up to date. Call it once a pass, after the arrivals."""
        if not (held := self.held).needs_pacing:
            return
        for each in (order := held.order):
            if each.spared_s <= self._now_s and each.priority == order[0].priority:
                self._dequeue(each)
                self._enqueue(each, ready=True)
        others = self._working_set.running_tokens + self._reserved_tokens
        self._default_bound.update(self._held_prefill_s, others.total())
        held.set_pace(self.bound_s)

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
        """Adds a new waiting request, and classifies it as ready or held."""
        known = self._reuse.history.known(prompt, namespace)
        known_tokens = known[-1].end_tokens if known else 0
        # Over half of the prompt must be known, so that a shared system prompt alone
        # does not count as an ongoing conversation.
        is_under_way = 2 * known_tokens > len(prompt) and is_next_turn(
            known_tokens, known[-1].owner.prompt_tokens
        )
        shared_tokens = max(hit_tokens - self._working_set.claim(known), 0)
        mark = fingerprint(prompt, namespace)
        self.requests[key] = waiting = WaitingRequest(
            key=key,
            fingerprint=mark,
            tenant=self._tenants.tenant_of(namespace, mark, is_under_way),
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
        self._tenants.enter(key, waiting.tenant, waiting.need_tokens)
        if self._tenants.is_within_share(waiting.tenant, self._capacity.tokens):
            # Under stock, this request would wait about as long as it takes to prefill
            # all the held requests.
            wait_s = _SHARE_OF_STOCKS_WAIT * self._held_prefill_s
            waiting.spared_s = self._now_s + wait_s
        if (last_try := self._retries.arrived(waiting)) is not None:
            self._enqueue_retry(waiting, last_try)
        else:
            self._enqueue(waiting)

    def rematched(self, key: Key, hit_tokens: int) -> None:
        """Classifies a waiting request again, after its cached prefix has changed."""
        waiting = self.requests[key]
        if not (gained := hit_tokens - waiting.hit_tokens):
            return
        was_ready, was_warm = key in self.ready, waiting.is_warm
        self._dequeue(waiting)
        saved_s = self._saved_s(waiting)
        waiting.hit_tokens = hit_tokens
        waiting.shared_tokens = min(waiting.shared_tokens + max(gained, 0), hit_tokens)
        # A warm turn that has lost its context may be held. If it stayed ready, its
        # prefill would evict the next turn's context, and a full queue would never stop
        # thrashing.
        self._enqueue(waiting, ready=was_ready and not was_warm)
        # Count the prefill that the lost context would have saved. Otherwise a bound
        # that is too short to let warm turns through would never grow.
        if was_ready and key in self.held:
            self._default_bound.count_gain(0, saved_s)

    def await_storage(self, key: Key) -> bool:
        """Whether enough of the prompt is uncached for the request to queue for a
        storage lookup. If so, the request counts as ready until `looked_up`."""
        waiting = self.requests[key]
        if key in self.held:
            self._dequeue(waiting)
            self._enqueue(waiting, ready=True)
            return True
        is_long = waiting.prompt_tokens - waiting.hit_tokens > self._chunk_tokens
        return is_long and not (waiting.is_warm or waiting.is_exempt)

    def looked_up(self, key: Key, hit_tokens: int) -> None:
        """Classifies a waiting request again, after its storage lookup has ended."""
        self._dequeue(waiting := self.requests[key])
        waiting.hit_tokens = hit_tokens
        waiting.shared_tokens = min(waiting.shared_tokens, hit_tokens)
        self._enqueue(waiting)

    def is_overdue(self, key: Key) -> bool:
        """Whether the request has waited too long for storage. The default bound tracks
        what holding saves, which is unrelated to storage reads, so its fixed cap
        applies here instead."""
        bound_s = SHORT_CAP_S if self._max_hold_s is None else self.bound_s
        return self._now_s >= self.requests[key].arrival_s + bound_s

    def admitted(self, key: Key) -> None:
        """Notes that the scheduler has put the request in a batch."""
        waiting = self.launched[key] = self.prefilling[key] = self.requests.pop(key)
        self._retries.left_queue(waiting)
        if is_held := key in self.held:
            self._wait_credit_s = 0.0
        saved_s = 0 if is_held else self._saved_s(waiting)
        self._default_bound.count_gain(waiting.need_tokens, saved_s)
        if self.held and self.held.order[0].place() < waiting.place():
            self.held.delay_all()
        self._dequeue(waiting)
        self.end_hold(waiting)
        self._reserve(waiting, 1)

    def served(self, key: Key) -> None:
        """Notes an admitted request's first token."""
        waiting = self.prefilling.pop(key)
        this_try_s = self._now_s - waiting.try_start_s
        self._default_bound.served(waiting.earlier_tries_s + this_try_s)
        self.held.changes += waiting.was_held

    def left(self, key: Key, hung_up: bool = False) -> None:
        """Forgets a request that will get no first token. The next held request
        inherits the head's wait credit."""
        if (waiting := self.prefilling.pop(key, None)) is not None:
            self.end_launch(key)
        else:
            waiting = self.requests.pop(key)
            self._retries.left_queue(waiting)
            self._dequeue(waiting)
            self.end_hold(waiting)
            self._tenants.leave(key)
        if hung_up:
            retry = self._retries.hung_up(waiting, self._now_s)
            self._default_bound.count_client(waiting.earlier_tries_s, -1)
            if retry is not None:
                self._dequeue(retry)
                self._enqueue_retry(retry, waiting)

    def end_hold(self, waiting: WaitingRequest[Key]) -> None:
        if self.held.is_delayed(waiting):
            self._on_hold_end(waiting.key, self._now_s - waiting.held_since_s)

    def end_launch(self, key: Key) -> None:
        """Frees the room that was reserved for an admitted request, if any still is."""
        if (waiting := self.launched.pop(key, None)) is not None:
            self._reserve(waiting, -1)
            self._tenants.leave(key)

    def backlog(self) -> tuple[float, float]:
        """Returns the longest current wait, and the seconds needed to prefill all
        waiting requests."""
        firsts = [*islice(self.requests.values(), 1), *self.held.order[:1]]
        firsts += [self.requests[key] for key in islice(self.ready, 1)]
        oldest_s = min((waiting.arrival_s for waiting in firsts), default=self._now_s)
        ready_s = self.prefill_time.seconds(self._ready_passes, self._ready_flops)
        return self._now_s - oldest_s, ready_s + self._held_prefill_s

    # ---- Verdicts ----

    def verdicts(
        self, passed_over: set[Key]
    ) -> Iterator[tuple[WaitingRequest[Key], Verdict]]:
        """Yields each held request in order, with its verdict. Each verdict assumes
        that the earlier requests are admitted, except those that the caller has added
        to `passed_over` in the meantime."""
        ahead_tokens = ahead = 0
        for waiting in self.held.order:
            yield waiting, self._verdict(waiting, ahead_tokens, ahead)
            if waiting.key not in passed_over:
                ahead_tokens, ahead = ahead_tokens + waiting.need_tokens, ahead + 1

    @property
    def is_head_due(self) -> bool:
        return self._now_s >= self.held.head_due_s

    def _verdict(
        self, waiting: WaitingRequest[Key], ahead_tokens: int, ahead: int
    ) -> Verdict:
        wait_credit_s = 0.0 if ahead else self._wait_credit_s
        prefill_s = self._prefill_s(waiting)
        is_late = self._now_s >= waiting.arrival_s + self.bound_s
        # `prefill_s` is 0 until prefills have been timed, so nothing waits before then.
        if wait_credit_s >= prefill_s or is_late or (not ahead and self.is_head_due):
            return Verdict.IN_TURN
        if self._max_overtaken is not None:
            is_long = len(self.held) > self._max_overtaken
            return Verdict.IN_TURN if is_long else Verdict.LAST
        room, level = self._working_set, waiting.priority
        idle_tokens = at_or_above(room.idle_tokens, level)
        tokens = at_or_above(room.running_tokens + self._reserved_tokens, level)
        active = at_or_above(room.running_contexts + self._reserved_requests, level)
        filled_tokens = self._capacity.filled_tokens(
            tokens + idle_tokens + ahead_tokens + waiting.need_tokens,
            active + ahead + 1,
            at_or_above(room.idle_contexts, level),
        )
        headroom_share = _HEADROOM_SHARE * (1 - wait_credit_s / prefill_s)
        if filled_tokens <= (1 - headroom_share) * self._capacity.tokens or not (
            idle_tokens or self._is_expected_back(waiting)
        ):
            return Verdict.IN_TURN
        # Stop holding once the wait exceeds the time to recompute all idle contexts.
        is_paid = wait_credit_s * waiting.need_tokens >= prefill_s * idle_tokens
        # Storage keeps the contexts that get evicted, so there is no need to wait for
        # room. A held ongoing conversation shows that storage is losing contexts.
        is_stored = self._capacity.has_storage and not self.held.requests_under_way
        return Verdict.LAST if is_paid or is_stored else Verdict.HOLD

    def _is_ready(self, waiting: WaitingRequest[Key]) -> bool:
        usual_tokens = self._returning_squares / (self._returning_tokens or 1)
        new_tokens = waiting.prompt_tokens - waiting.hit_tokens
        is_short = new_tokens <= _SMALL_SHARE * usual_tokens
        if waiting.is_exempt or waiting.is_warm or is_short:
            return True
        return not self._is_expected_back(waiting) and (
            waiting.need_tokens <= usual_tokens
            or self._returning_tokens < _MIN_RETURNING_SHARE * self._tokens
        )

    def _is_expected_back(self, waiting: WaitingRequest[Key]) -> bool:
        kind = ContextClass.of(waiting.prompt_tokens, waiting.is_under_way)
        prefill_s = self._prefill_s(waiting)
        return not prefill_s or self._working_set.expected_for_s(kind, prefill_s) > 0

    def _prefill(self, hit_tokens: int, prompt_tokens: int) -> Prefill:
        passes = -((hit_tokens - prompt_tokens) // self._chunk_tokens)
        return Prefill(passes, self._capacity.miss_flops(hit_tokens, prompt_tokens))

    def _seconds(self, hit_tokens: int, prompt_tokens: int) -> float:
        return self.prefill_time.seconds(*self._prefill(hit_tokens, prompt_tokens))

    def _saved_s(self, waiting: WaitingRequest[Key]) -> float:
        warm_s = self._seconds(waiting.hit_tokens, waiting.prompt_tokens)
        return self._prefill_s(waiting) - warm_s

    def _prefill_s(self, waiting: WaitingRequest[Key]) -> float:
        return self.prefill_time.seconds(*waiting.cold)

    @property
    def _held_prefill_s(self) -> float:
        return self.prefill_time.seconds(self.held.passes, self.held.flops)

    def _enqueue(self, waiting: WaitingRequest[Key], ready: bool = False) -> None:
        waiting.cold = self._prefill(waiting.shared_tokens, waiting.prompt_tokens)
        if not (ready or self._is_ready(waiting)):
            self.held.join(waiting, self._now_s)
            return
        self.end_hold(waiting)
        waiting.held_since_s = waiting.held_number = math.inf
        # Only a retry, or a request that changes sides, came before any of the others.
        others = (self.requests[key] for key in reversed(self.ready))
        later = [*takewhile(lambda w: w.arrival_s > waiting.arrival_s, others)]
        for each in (waiting, *reversed(later)):
            self.ready[each.key] = self.ready.pop(each.key, None)
        self._count_ready(waiting, 1)

    def _enqueue_retry(self, retry: WaitingRequest[Key], last: WaitingRequest) -> None:
        retry.follow(last)
        self._default_bound.count_client(last.earlier_tries_s, 1)
        self._enqueue(retry)

    def _dequeue(self, waiting: WaitingRequest[Key]) -> None:
        if waiting.key in self.held:
            self.held.remove(waiting)
        else:
            del self.ready[waiting.key]
            self._count_ready(waiting, -1)

    def _count_ready(self, waiting: WaitingRequest[Key], sign: int) -> None:
        self._reserve(waiting, sign)
        passes, flops = self._prefill(waiting.hit_tokens, waiting.prompt_tokens)
        self._ready_passes += sign * passes
        self._ready_flops += sign * flops

    def _reserve(self, waiting: WaitingRequest[Key], sign: int) -> None:
        add(self._reserved_tokens, waiting.priority, sign * waiting.need_tokens)
        add(self._reserved_requests, waiting.priority, sign)

    # ---- The cache's events ----

    def _on_admitted(self, event: events.RequestAdmitted) -> None:
        # The controller does not know requests admitted before admission was turned on.
        if (waiting := self.launched.get(event.req)) is None:
            return
        self.end_launch(waiting.key)
        self._tenants.enter(event.request, waiting.tenant, waiting.need_tokens)
        record, known = self._reuse.access_of(event.request)
        kind = ContextClass.of(tokens := waiting.prompt_tokens, waiting.is_under_way)
        hit_tokens = event.request.hit_tokens
        self._working_set.begin(record, known, hit_tokens, kind, waiting.priority)
        kept = kept_share(tokens, self._capacity.tokens)
        returning = tokens * self._is_expected_back(waiting)
        self._tokens = self._tokens * kept + tokens
        self._returning_tokens = self._returning_tokens * kept + returning
        self._returning_squares = self._returning_squares * kept + returning * tokens

    def _on_released(self, event: events.RequestReleased) -> None:
        record, _ = self._reuse.access_of(event.request)
        self._working_set.end(record)
        self._tenants.leave(event.request)
