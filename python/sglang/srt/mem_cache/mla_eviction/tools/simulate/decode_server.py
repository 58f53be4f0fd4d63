"""A decode server behind a simulated prefill server: a pool, and its decode passes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import msgspec

from ..traces.tokens import answer_length
from ..traces.trace import TraceRequest
from .clients import Action, Clients, Load, Reserved, Send
from .hardware import Work

if TYPE_CHECKING:
    from .node import PassTime
    from .scenario import Scenario


def reserved_tokens(request: TraceRequest) -> int:
    """SGLang reserves 512 tokens beyond a prompt. A longer answer takes more later."""
    return request.input_length + max(512, answer_length(request))


class DisaggregatedClients(Clients):
    """Clients of a prefill server, together with a model of its decode server.

    A request is prefilled only once the decode server has reserved its memory.
    Reservations are granted in the order in which the ranks ask. The prefill yields the
    first token, and the decode server the rest. Transfers take no time.
    """

    def __init__(
        self,
        scenario: Scenario,
        pass_s: PassTime,
        requests: Sequence[TraceRequest],
        load: Load,
        keep_alive_s: float,
        follows_drain: bool,
    ):
        super().__init__(requests, load, keep_alive_s, follows_drain)
        self._ranks, self._attn_dp_size = scenario.ranks, scenario.attn_dp_size
        self._pass_s, self._free_tokens = pass_s, scenario.decode_pool_tokens or 0
        # By turn number: the latest try, with its full answer length, and the tries
        # that wait for decode memory.
        self._sent: dict[int, Send] = {}
        self._waiting: dict[int, Send] = {}
        self._reserved: dict[int, TraceRequest] = {}
        # For each decoding turn, the value of `_passes` at which the turn ends.
        self._last_passes: dict[int, float] = {}
        self._passes = self._now_s = 0.0
        self._seconds_a_pass = math.inf

    @property
    def next_s(self) -> float:
        return min(super().next_s, self._now_s if self._head_fits() else self._end_s())

    def act(self, now_s: float) -> Iterator[Action]:
        self._decode_until(now_s)
        for action in super().act(now_s):
            if isinstance(action, Send):
                self._sent[action.turn] = action
                prefill = msgspec.structs.replace(action.request, output_length=1)
                action = action._replace(request=prefill)
            yield action
        while self._head_fits():
            send = self._waiting.pop(next(iter(self._waiting)))
            self._reserved[send.turn] = send.request
            self._free_tokens -= reserved_tokens(send.request)
            yield Reserved(send.turn, send.attempt)

    def bootstrapping(self, number: int) -> None:
        self._waiting[number] = self._sent[number]

    def end(self, number: int, now_s: float, aborted: bool) -> None:
        """The prefill has ended, or the client has given up waiting for it."""
        self._decode_until(now_s)
        del self._sent[number]
        if aborted:
            self._waiting.pop(number, None)
            self._release(number, now_s, aborted=True)
        else:
            passes = answer_length(self._reserved[number]) - 1
            self._last_passes[number] = self._passes + passes
            self._time_a_pass()

    def _head_fits(self) -> bool:
        head = next(iter(self._waiting.values()), None)
        return head is not None and reserved_tokens(head.request) <= self._free_tokens

    def _end_s(self) -> float:
        """When the next answer is complete, unless another request joins the batch."""
        passes = min(self._last_passes.values(), default=math.inf) - self._passes
        return self._now_s + max(passes, 0) * self._seconds_a_pass

    def _decode_until(self, now_s: float) -> None:
        while (end_s := self._end_s()) <= now_s:
            number = min(self._last_passes, key=self._last_passes.__getitem__)
            self._now_s, self._passes = end_s, self._last_passes.pop(number)
            self._release(number, end_s, aborted=False)
            self._time_a_pass()
        if now_s > self._now_s:
            self._passes += (now_s - self._now_s) / self._seconds_a_pass
            self._now_s = now_s

    def _release(self, number: int, now_s: float, aborted: bool) -> None:
        if (request := self._reserved.pop(number, None)) is not None:
            self._free_tokens += reserved_tokens(request)
        super().end(number, now_s, aborted)

    def _time_a_pass(self) -> None:
        """Spreads the batch evenly over the ranks, and times one replica's pass."""
        contexts = [self._reserved[number].input_length for number in self._last_passes]
        ranks = range(self._attn_dp_size)
        works = [Work(decodes=contexts[rank :: self._ranks]) for rank in ranks]
        self._seconds_a_pass = self._pass_s(works, 0) if contexts else math.inf
