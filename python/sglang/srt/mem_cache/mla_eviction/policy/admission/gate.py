"""Which requests go at once, and how long the oldest of the others has to wait.

Time is counted in FLOPs, from passes and prefills, which all ranks see alike.
"""

from __future__ import annotations

import enum
import math
from array import array
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

from ...cache import events
from ..cost import PrefillCost
from ..eviction import EvictionPolicy
from ..learned import LearnedScorer
from .room import Room

# A pass reads the weights whatever its batch, in the time that a GPU takes to prefill
# about this many tokens.
_TOKENS_PER_PASS = 288
# A long prefill counts as passes of this size, SGLang's default. Else the small chunks
# of DP attention would use up every wait.
_USUAL_CHUNK_TOKENS = 8192
# With less of it cached, a turn would win its room back from the next context, and
# that one from the next.
_WARM_SHARE = 0.75
# A request is short if its new tokens are worth under this share of a usual context.
_SHORT_SHARE = 0.22
# A hold wastes the passes' fixed cost, which a larger batch would have shared. The head
# of the line goes once that has cost as much as the line's mean prefill, at the latest.
# Prefill wastes nothing, and counts for this share only so that no wait is endless.
_PREFILL_SHARE = 0.125
# Displacing contexts that save this share of all work earns the whole wait.
_COSTLY_SHARE = 1 / 32
# So does a line that wants this share of the cache. A shorter one cannot thrash it.
_LONG_LINE_SHARE = 0.4
# This share of the longest wait is not worth the latency.
_LEAST_PATIENCE = 0.125
# The work for a request is averaged over about fifty, and the usual context over about
# two caches' worth of tokens.
_WORK_KEPT_PER_REQUEST, _CONTEXT_CACHES = 0.98, 2

Key = TypeVar("Key", bound=Hashable)


class Waiter(NamedTuple):
    prompt: array
    namespace: int
    # On the device or the host.
    hit_tokens: int

    @property
    def new_tokens(self) -> int:
        return len(self.prompt) - self.hit_tokens


def is_warm(prompt_tokens: int, new_tokens: int) -> bool:
    return prompt_tokens - new_tokens >= _WARM_SHARE * prompt_tokens


class Verdict(enum.Enum):
    HOLD = enum.auto()
    # Behind the warm and short requests.
    GO = enum.auto()
    # Ahead of them.
    OVERDUE = enum.auto()


class _Mean:
    """A weighted mean that forgets."""

    def __init__(self) -> None:
        self._sum = self._weight = 0.0

    def add(self, value: float, weight: float, kept: float) -> None:
        self._sum = self._sum * kept + value * weight
        self._weight = self._weight * kept + weight

    @property
    def value(self) -> float:
        return self._sum / self._weight if self._weight else 0.0


class Gate(Generic[Key]):
    """Subscribes after the policy. No call takes longer with a longer line."""

    def __init__(
        self,
        policy: EvictionPolicy,
        cost: PrefillCost,
        capacity_tokens: int,
        look_up: Callable[[Key], Waiter],
    ):
        assert isinstance(policy.scorer, LearnedScorer)
        self._policy, self._scorer, self._cost = policy, policy.scorer, cost
        self._capacity_tokens, self._look_up = capacity_tokens, look_up
        self._room = Room(self._scorer, capacity_tokens)
        self.line: OrderedDict[Key, Waiter] = OrderedDict()
        self._line_tokens = self._line_flops = 0
        self._now = self._head_since = 0.0
        self._flops_since_admission = 0
        self._request_flops, self._context_worth = _Mean(), _Mean()
        self._answer_tokens = 1.0
        # Kept until the cache or the line changes, since each pass asks again.
        self._losses: dict[tuple[Key, int], float] = {}

    def handlers(self) -> events.Handlers:
        return {
            events.RequestAdmitted: self._on_admitted,
            events.RequestReleased: self._on_released,
            events.Flushed: self._on_flush,
        }

    def count_passes(self, passes: int, chunk_tokens: int | None = None) -> None:
        """`chunk_tokens` is given if they were chunks of a long prefill."""
        share = 1 if chunk_tokens is None else chunk_tokens / _USUAL_CHUNK_TOKENS
        flops = round(share * passes * _TOKENS_PER_PASS * self._cost.per_token)
        self._now += flops
        self._flops_since_admission += flops

    def goes_at_once(self, waiter: Waiter) -> bool:
        """Whether it is a warm turn or a short request."""
        prompt_tokens = len(waiter.prompt)
        if is_warm(prompt_tokens, waiter.new_tokens):
            return True
        history = self._policy.history
        score = self._scorer.forecast(
            history.prospect(prompt_tokens),
            history.known(waiter.prompt, waiter.namespace),
            (waiter.hit_tokens + prompt_tokens) // 2,
            int(self._answer_tokens),
        )
        return score * waiter.new_tokens <= _SHORT_SHARE * self._context_worth.value

    # ---- The line ----

    def join(self, key: Key, waiter: Waiter) -> None:
        if not self.line:
            self._head_since = max(self._head_since, self._now)
        self._put(key, waiter)

    def leave(self, key: Key, admitted: bool) -> None:
        waiter = self.line.pop(key)
        self._count(waiter, -1)
        self._losses.clear()
        if admitted:
            # Its prefill is about to be counted, and is no part of the next one's wait.
            self._head_since = self._now + _PREFILL_SHARE * self._flops(waiter)

    def verdict(self, key: Key, promised_tokens: int = 0) -> Verdict:
        """`promised_tokens` are on their way into the cache, ahead of this request."""
        loss, waited = self._loss(key, promised_tokens), 0.0
        if key is next(iter(self.line)):
            mean_flops = self._line_flops / len(self.line)
            waited = max(self._now - self._head_since, 0) / mean_flops
        if waited >= 1:
            return Verdict.OVERDUE
        costly_flops = max(_COSTLY_SHARE * self._request_flops.value, 1)
        length = self._line_tokens / (_LONG_LINE_SHARE * self._capacity_tokens)
        patience = min(loss / costly_flops, 1) * min(length * length, 1)
        return Verdict.HOLD if waited < patience - _LEAST_PATIENCE else Verdict.GO

    def _loss(self, key: Key, promised_tokens: int) -> float:
        """The FLOPs that its victims are expected to save, per request served."""
        if (key, promised_tokens) not in self._losses:
            # Another request may have brought its prefix since it arrived.
            self._put(key, waiter := self._look_up(key))
            loss, tokens = 0.0, waiter.new_tokens + promised_tokens
            if not self.goes_at_once(waiter):
                loss = self._room.loss(tokens, self._policy.history.now)
            self._losses[key, promised_tokens] = loss * self._cost.per_token
        return self._losses[key, promised_tokens]

    def _put(self, key: Key, waiter: Waiter) -> None:
        if (before := self.line.get(key)) is not None:
            self._count(before, -1)
        self._count(waiter, 1)
        self.line[key] = waiter

    def _count(self, waiter: Waiter, sign: int) -> None:
        self._line_tokens += sign * waiter.new_tokens
        self._line_flops += sign * self._flops(waiter)

    def _flops(self, waiter: Waiter) -> int:
        flops = self._cost.of_prefix
        return max(flops(len(waiter.prompt)) - flops(waiter.hit_tokens), 1)

    # ---- The cache ----

    def _on_admitted(self, event: events.RequestAdmitted) -> None:
        request = event.request
        visit, known = self._policy.visit_of(request)
        self._room.admit(visit, known or (), request.hit_tokens)
        self._losses.clear()
        waiter = Waiter(request.prompt, request.namespace, request.hit_tokens)
        self._now += _PREFILL_SHARE * self._flops(waiter)
        flops = self._flops_since_admission + self._flops(waiter)
        self._request_flops.add(flops, 1, _WORK_KEPT_PER_REQUEST)
        self._flops_since_admission = 0

    def _on_released(self, event: events.RequestReleased) -> None:
        visit, _ = self._policy.visit_of(event.request)
        self._room.release(visit)
        self._losses.clear()
        tokens = visit.prompt_tokens
        worth = tokens * self._scorer.learned_score(visit, tokens // 2, 0)
        kept = 1 / (1 + tokens / (_CONTEXT_CACHES * self._capacity_tokens))
        self._context_worth.add(worth, tokens, kept)
        # An eighth of the way there in ratio, so that one long answer counts little.
        ratio = max(visit.answer_tokens, 1) / self._answer_tokens
        self._answer_tokens *= math.sqrt(math.sqrt(math.sqrt(ratio)))

    def _on_flush(self, _: events.Flushed) -> None:
        self._room = Room(self._scorer, self._capacity_tokens)
        self._losses.clear()
