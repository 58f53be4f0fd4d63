"""Decides which waiting requests are ready, and when each held one may go."""

from __future__ import annotations

import enum
import itertools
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
from .default_bound import DefaultBound
from .held_queue import HeldQueue
from .prefill_time import PrefillTime
from .retries import HangUp, RetryTracker
from .tenants import Tenants
from .waiting_request import Key, Prefill, WaitingRequest
from .working_set import ContextClass, WorkingSet, add, at_or_above, delayed_requests

# A turn is warm with this much of it cached. Holding it would put more at risk than its
# missing tokens displace.
_WARM_SHARE = 0.75
# This share of a usual context is too little to wait for.
_SMALL_SHARE = 0.125
# A request that is not expected back frees its room as it ends, so it may take a usual
# context. With less than this share of the traffic expected back, it may take any.
_MIN_RETURNING_SHARE = 0.25
# Held requests leave this share of the cache free, since contexts grow with every turn
# and some come back unexpected. The head may take more of it the longer it has waited.
_HEADROOM_SHARE = 0.125
# A tenant within its share is held for this share of what stock would make it wait,
# which is an estimate. So no choice of salts gets a request to the front.
_SHARE_OF_STOCKS_WAIT = 0.5


class Verdict(enum.Enum):
    HOLD = enum.auto()
    # Behind the ready requests of its priority.
    LAST = enum.auto()
    # Among them, in the order of arrival.
    IN_TURN = enum.auto()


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
        chunk_tokens: int,
        max_overtaken: int | None = None,
    ):
        """With `max_overtaken`, no request waits for room: warm turns only go first,
        past at most that many others."""
        self._reuse, self._capacity, self._now_s = reuse, capacity, now_s
        self._chunk_tokens, self._max_overtaken = chunk_tokens, max_overtaken
        self.prefill_time = PrefillTime()
        self._working_set = WorkingSet(capacity.miss_flops, self._seconds)
        self.held: HeldQueue[Key] = HeldQueue(self._prefill_s)
        self._default_bound = DefaultBound(capacity, self.held)
        self._max_hold_s: float | None = None
        self._timeout_s = math.inf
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
        # The head's wait so far, divided by the requests that its prefill would delay.
        self._wait_credit_s = 0.0
        # Sums over admitted contexts, which decay over a cache's worth of tokens.
        self._tokens = self._returning_tokens = self._returning_squares = 0.0

    def handlers(self) -> events.Handlers:
        return {
            events.RequestAdmitted: self._on_admitted,
            events.RequestReleased: self._on_released,
            events.Flushed: lambda _: self._working_set.clear(),
        }

    # ---- Requests and time ----

    def set_bounds(self, max_hold_s: float | None, timeout_s: float | None) -> None:
        """Sets the bound on waits, where None is the default and 0 is no bound, and the
        wait after which SGLang aborts a request."""
        self._max_hold_s, self._timeout_s = max_hold_s, timeout_s or math.inf
        self.held.note_change(math.inf)

    @property
    def bound_s(self) -> float:
        """The bound that is in force, which may be infinite."""
        if self._max_hold_s is None:
            return self._default_bound.seconds
        return self._max_hold_s or math.inf

    def time_passed(
        self, now_s: float, running_requests: int, was_for_peers: bool = False
    ) -> None:
        """Advances the clock, once a pass. `was_for_peers` says that the time went to
        other ranks of DP attention, so that no hold here has gained anything by it."""
        seconds = 0.0 if was_for_peers else now_s - self._now_s
        if not self.held or any(w.was_held for w in self.prefilling.values()):
            self.held.start_s = now_s
        else:
            self._wait_credit_s += seconds / delayed_requests(self._running_requests)
        if not self.held:
            self._wait_credit_s = 0.0
        running_tokens = self._working_set.running_tokens
        self._default_bound.time_passed(seconds, running_tokens, bool(self.prefilling))
        # Estimates and the default bound drift, so each second counts as a change.
        self.held.note_change(now_s - self._now_s)
        self._now_s, self._running_requests = now_s, running_requests
        self._working_set.advance(now_s)

    def plan(self) -> None:
        """Brings the deadlines up to date. Call it once a pass, after the arrivals."""
        if not (held := self.held).needs_pacing:
            return
        for waiting in (order := held.order):
            if (
                waiting.spared_s <= self._now_s
                and waiting.priority == order[0].priority
            ):
                self._dequeue(waiting)
                self._enqueue(waiting, ready=True)
        other_tokens = self._working_set.running_tokens + self._reserved_tokens.total()
        self._default_bound.update(self._held_prefill_s, other_tokens)
        held.set_pace(self.bound_s, self._timeout_s)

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
            # Under stock it would wait for about the prefills of all that is held here.
            waiting.spared_s = (
                self._now_s + _SHARE_OF_STOCKS_WAIT * self._held_prefill_s
            )
        if (hang_up := self._retries.arrived(waiting)) is not None:
            self._enqueue_retry(waiting, hang_up)
        else:
            self._enqueue(waiting)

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
        self._enqueue(waiting, ready=was_ready and not was_warm)

    def admitted(self, key: Key) -> None:
        """Notes that the scheduler has put the request in a batch."""
        waiting = self.launched[key] = self.prefilling[key] = self.requests.pop(key)
        self._retries.left_queue(waiting)
        saved_s = 0.0
        if key in self.held:
            waiting.was_held, self._wait_credit_s = True, 0.0
        else:
            saved_s = self._prefill_s(waiting) - self.prefill_time.seconds(
                *waiting.warm
            )
        self._default_bound.admitted(waiting.need_tokens, saved_s)
        self._dequeue(waiting)
        self._reserve(waiting, 1)

    def served(self, key: Key) -> None:
        """Notes an admitted request's first token."""
        waiting = self.prefilling.pop(key)
        self._default_bound.served(waiting.waited_s(self._now_s))
        self.held.note_change(waiting.was_held)

    def left(self, key: Key, hung_up: bool = False) -> None:
        """Forgets a request that will get no first token. The next held request
        inherits the head's wait credit."""
        if (waiting := self.prefilling.pop(key, None)) is not None:
            self.end_launch(key)
        else:
            waiting = self.requests.pop(key)
            self._retries.left_queue(waiting)
            self._dequeue(waiting)
            self._tenants.leave(key)
        if not hung_up:
            return
        self._default_bound.hung_up(hang_up := HangUp.of(waiting, self._now_s))
        if (retry := self._retries.hung_up(waiting, hang_up)) is not None:
            self._dequeue(retry)
            self._enqueue_retry(retry, hang_up)

    def end_launch(self, key: Key) -> None:
        """Frees the room that was reserved for an admitted request, if any still is."""
        if (waiting := self.launched.pop(key, None)) is not None:
            self._reserve(waiting, -1)
            self._tenants.leave(key)

    def backlog(self) -> tuple[float, float]:
        """Returns the oldest wait, and the seconds that all waiting prefills take."""
        firsts = [*itertools.islice(self.requests.values(), 1), *self.held.order[:1]]
        firsts += [self.requests[key] for key in itertools.islice(self.ready, 1)]
        oldest_s = min((waiting.arrival_s for waiting in firsts), default=self._now_s)
        ready_s = self.prefill_time.seconds(self._ready_passes, self._ready_flops)
        return self._now_s - oldest_s, ready_s + self._held_prefill_s

    # ---- Verdicts ----

    def verdicts(
        self, passed_over: set[Key]
    ) -> Iterator[tuple[WaitingRequest[Key], Verdict]]:
        """Yields each held request in order, with its verdict. A verdict assumes that
        all before it are admitted, but for those in `passed_over` by then."""
        ahead_tokens = ahead = 0
        for waiting in self.held.order:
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
        if (
            # Both are 0 until prefills have been timed.
            wait_credit_s >= prefill_s
            or (not ahead and self.is_head_due)
            or self._now_s >= waiting.arrival_s + self.bound_s
        ):
            return Verdict.IN_TURN
        if self._max_overtaken is not None:
            is_long = len(self.held) > self._max_overtaken
            return Verdict.IN_TURN if is_long else Verdict.LAST
        usage = self._working_set.usage(waiting.priority, self._running_requests)
        headroom_share = _HEADROOM_SHARE * (1 - wait_credit_s / prefill_s)
        filled_tokens = self._filled_tokens_with(waiting, ahead_tokens, ahead)
        if filled_tokens <= (1 - headroom_share) * self._capacity.tokens or not (
            usage.idle_s or self._has_returning_traffic
        ):
            return Verdict.IN_TURN
        # Stop holding once the wait exceeds the time to recompute all idle contexts.
        return Verdict.LAST if wait_credit_s >= usage.idle_s else Verdict.HOLD

    @property
    def _has_returning_traffic(self) -> bool:
        return self._returning_tokens >= _MIN_RETURNING_SHARE * self._tokens

    def _filled_tokens_with(
        self, waiting: WaitingRequest[Key], ahead_tokens: int, ahead: int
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
        return not self._is_expected_back(waiting) and (
            waiting.need_tokens <= usual_tokens or not self._has_returning_traffic
        )

    def _is_expected_back(self, waiting: WaitingRequest[Key]) -> bool:
        kind = ContextClass.of(waiting.prompt_tokens, waiting.is_under_way)
        prefill_s = self._prefill_s(waiting)
        return not prefill_s or self._working_set.expects(
            kind, prefill_s, self._running_requests
        )

    def _prefill(self, hit_tokens: int, prompt_tokens: int) -> Prefill:
        flops = self._capacity.miss_flops(hit_tokens, prompt_tokens)
        return Prefill(self._passes(prompt_tokens - hit_tokens), flops)

    def _passes(self, tokens: int) -> int:
        return -(-tokens // self._chunk_tokens)

    def _seconds(self, tokens: int, flops: int) -> float:
        return self.prefill_time.seconds(self._passes(tokens), flops)

    def _prefill_s(self, waiting: WaitingRequest[Key]) -> float:
        return self.prefill_time.seconds(*waiting.cold)

    @property
    def _held_prefill_s(self) -> float:
        return self.prefill_time.seconds(self.held.passes, self.held.flops)

    def _enqueue(self, waiting: WaitingRequest[Key], ready: bool = False) -> None:
        waiting.cold = self._prefill(waiting.shared_tokens, waiting.prompt_tokens)
        waiting.warm = self._prefill(waiting.hit_tokens, waiting.prompt_tokens)
        if not (ready or self._is_ready(waiting)):
            self.held.join(waiting)
            return
        # Only a retry, or a request that changes sides, came before any of the others.
        later = [
            *itertools.takewhile(
                lambda key: self.requests[key].arrival_s > waiting.arrival_s,
                reversed(self.ready),
            )
        ]
        self.ready[waiting.key] = None
        for key in reversed(later):
            self.ready[key] = self.ready.pop(key)
        self._count_ready(waiting, 1)

    def _enqueue_retry(self, retry: WaitingRequest[Key], hang_up: HangUp) -> None:
        """Gives a retry the place of its first try."""
        hang_up.pass_to(retry)
        self._default_bound.came_back(hang_up)
        self._enqueue(retry)

    def _dequeue(self, waiting: WaitingRequest[Key]) -> None:
        if waiting.key in self.held:
            self.held.remove(waiting)
        else:
            del self.ready[waiting.key]
            self._count_ready(waiting, -1)

    def _count_ready(self, waiting: WaitingRequest[Key], sign: int) -> None:
        self._reserve(waiting, sign)
        self._ready_passes += sign * waiting.warm.passes
        self._ready_flops += sign * waiting.warm.flops

    def _reserve(self, waiting: WaitingRequest[Key], sign: int) -> None:
        add(self._reserved_tokens, waiting.priority, sign * waiting.need_tokens)
        add(self._reserved_requests, waiting.priority, sign)

    # ---- The cache's events ----

    def _on_admitted(self, event: events.RequestAdmitted) -> None:
        # It is unknown if it was admitted before admission was switched on.
        if (waiting := self.launched.get(event.req)) is None:
            return
        self.end_launch(waiting.key)
        self._tenants.enter(event.request, waiting.tenant, waiting.need_tokens)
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
        self._tenants.leave(event.request)


def _is_warm(waiting: WaitingRequest[Key]) -> bool:
    return waiting.hit_tokens >= _WARM_SHARE * waiting.prompt_tokens
