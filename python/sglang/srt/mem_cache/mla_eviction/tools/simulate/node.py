"""The ranks of one server: which gets each request, and how their passes take time."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from .clients import Cancel, Clients, Send
from .hardware import Work
from .routing import Router

# While requests wait and nothing runs, the clock moves on by this share of the stall.
_STALL_STEP, _MIN_STALL_STEP_S, _MAX_STALL_S = 0.02, 0.001, 3600
# Between ranks that are apart, it bounds how late one sees a request that another's
# answer has set off.
_MOST_SKIPPED_APART = 16


class Prefilled(NamedTuple):
    turn: int
    attempt: int
    flops: int
    # Only with its first chunk.
    hit_tokens: int | None
    gives_first_token: bool


class Ended(NamedTuple):
    turn: int
    attempt: int
    aborted: bool


class Report(NamedTuple):
    """A rank is ready for new requests."""

    news: list[Prefilled | Ended]
    has_requests: bool


class Orders(NamedTuple):
    now_s: float
    # None ends the run.
    acts: list[Send | Cancel] | None


class Stepped(NamedTuple):
    now_s: float
    # Decode passes that are to be taken along with this one.
    skipped: int


class _Group(msgspec.Struct, eq=False):
    """Ranks that take every pass together, as under DP attention."""

    ranks: range
    now_s: float = 0.0
    last_pass_s: float = 0.0
    has_run: bool = True
    # It has no requests, and has been through an idle pass since, in which SGLang
    # checks its pools for leaks.
    is_asleep: bool = False
    awaited: set[int] = set()
    works: dict[int, Work] = {}


Replies = list[tuple[int, Orders | Stepped]]
# From the ranks' passes, and a number skipped with each, to their time.
Price = Callable[[list[Work], int], float]


class SimulatedNode:
    """One group is at work at a time: the one whose clock is furthest behind."""

    def __init__(
        self,
        clients: Clients,
        router: Router,
        groups: int,
        attn_dp_size: int,
        price: Price,
    ):
        self._clients, self._router, self._price = clients, router, price
        self._attn_dp_size, ranks = attn_dp_size, groups * attn_dp_size
        self._groups = [
            _Group(range(r, r + attn_dp_size)) for r in range(0, ranks, attn_dp_size)
        ]
        self._inboxes: list[list[Send | Cancel]] = [[] for _ in range(ranks)]
        self._is_busy = [False] * ranks
        self._unready = set(range(ranks))
        # The rank of each try that is under way.
        self._sent: dict[tuple[int, int], tuple[int, Send]] = {}
        self.now_s = 0.0

    def hear(self, rank: int, message: Report | Work) -> Replies:
        """A rank sends a report, then its pass if it has one, and waits for replies."""
        group = self._groups[rank // self._attn_dp_size]
        if isinstance(message, Report):
            self._is_busy[rank] = message.has_requests
            for news in message.news:
                self._note(news, group.now_s)
        else:
            group.works[rank] = message
        if self._unready:
            self._unready.remove(rank)
            return [] if self._unready else self._go_on()
        group.awaited.remove(rank)
        if group.awaited:
            return []
        if group.works:
            return self._step(group)
        if not group.has_run:
            self._rest(group)
        return self._go_on()

    def _note(self, news: Prefilled | Ended, now_s: float) -> None:
        timeline, turn = self._clients.timeline, news.turn
        is_current = self._clients.is_current(turn, news.attempt)
        if isinstance(news, Ended):
            self._router.ended(*self._sent.pop((turn, news.attempt)))
            if is_current:
                self._clients.end(turn, now_s, news.aborted)
            return
        timeline.prefill_flops[turn] += news.flops
        if is_current and news.hit_tokens is not None:
            timeline.hit_tokens[turn] = news.hit_tokens
        if is_current and news.gives_first_token:
            timeline.first_token_s[turn] = now_s

    def _step(self, group: _Group) -> Replies:
        works, start_s = list(group.works.values()), group.now_s
        skipped = min(work.skippable for work in works)
        if len(self._groups) > 1:
            skipped = min(skipped, _MOST_SKIPPED_APART)
        first_s = self._price(works, 0)
        growth_s = self._price(works, 1) - first_s if skipped else 0.0

        def end_s(count: int) -> float:
            return start_s + (count + 1) * (first_s + count * growth_s / 2)

        # The pass that is under way when a client next acts is the last.
        skipped = bisect.bisect_left(range(skipped), self._clients.next_s, key=end_s)
        group.now_s = group.last_pass_s = end_s(skipped)
        group.has_run, group.awaited, group.works = True, set(group.works), {}
        return [(rank, Stepped(group.now_s, skipped)) for rank in sorted(group.awaited)]

    def _rest(self, group: _Group) -> None:
        if not any(self._is_busy[rank] for rank in group.ranks):
            group.is_asleep = True
            return
        stalled_s = group.now_s - group.last_pass_s
        if stalled_s > _MAX_STALL_S:
            raise ValueError(
                f"With these flags the Scheduler left {self._clients.in_flight:,} "
                "requests waiting for a simulated hour, and ran nothing."
            )
        step_s = max(_MIN_STALL_STEP_S, _STALL_STEP * stalled_s)
        group.now_s = max(group.now_s, min(group.now_s + step_s, self._clients.next_s))

    def _go_on(self) -> Replies:
        clients = self._clients
        while True:
            awake = (group for group in self._groups if not group.is_asleep)
            group = min(awake, key=lambda group: group.now_s, default=None)
            group_s = math.inf if group is None else group.now_s
            if group is None and clients.is_over(self.now_s):
                break
            self.now_s = max(self.now_s, min(group_s, clients.next_s))
            if self.now_s >= clients.end_s:
                break
            if group is None or clients.next_s <= group_s:
                self._deliver()
                continue
            group.has_run, group.awaited = False, set(group.ranks)
            return [(rank, self._orders(rank, group.now_s)) for rank in group.ranks]
        clients.timeline.now_s = min(self.now_s, clients.end_s)
        return [(rank, Orders(self.now_s, None)) for rank in range(len(self._inboxes))]

    def _deliver(self) -> None:
        for act in self._clients.act(self.now_s):
            if isinstance(act, Send):
                rank = self._clients.timeline.rank[act.turn] = self._router.choose(
                    act, self.now_s
                )
                self._sent[act.turn, act.attempt] = rank, act
            else:
                rank = self._sent[act.turn, act.attempt][0]
            self._inboxes[rank].append(act)
            if (group := self._groups[rank // self._attn_dp_size]).is_asleep:
                group.is_asleep = False
                group.now_s = group.last_pass_s = max(group.now_s, self.now_s)

    def _orders(self, rank: int, now_s: float) -> Orders:
        acts, self._inboxes[rank] = self._inboxes[rank], []
        return Orders(now_s, acts)
