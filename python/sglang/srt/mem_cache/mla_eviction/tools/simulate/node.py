"""Routes requests to one server's ranks, and advances the ranks' clocks."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from ..routing import Router
from .clients import Action, Cancel, Clients, Send
from .hardware import Work
from .store import Job, JobProgress, Store

if TYPE_CHECKING:
    from sglang.srt.managers.load_snapshot import LoadSnapshot

# While requests wait and nothing runs, each step advances the clock by this share of
# the time stalled so far.
_STALL_STEP, _MIN_STALL_STEP_S, _MAX_STALL_S = 0.02, 0.001, 3600
# Bounds how late a replica sees a request triggered by another replica's answer.
_MAX_SKIPPED_WITH_REPLICAS = 16


class Prefilled(NamedTuple):
    turn: int
    attempt: int
    flops: int
    # Set only for the request's first chunk.
    hit_tokens: int | None
    gives_first_token: bool


class Ended(NamedTuple):
    turn: int
    attempt: int
    aborted: bool


class Bootstrapping(NamedTuple):
    turn: int
    attempt: int


Event = Prefilled | Ended | Bootstrapping


class RankReady(NamedTuple):
    """A rank is ready for new requests."""

    events: list[Event]
    has_requests: bool
    reports: list[LoadSnapshot]
    storage_jobs: Sequence[Job] = ()


class Delivery(NamedTuple):
    """The reply to RankReady."""

    now_s: float
    # None ends the run.
    actions: list[Action] | None
    storage_progress: Sequence[JobProgress] = ()


class PassDone(NamedTuple):
    """The reply to Work."""

    now_s: float
    # How many further decode passes the rank is to skip.
    skipped: int


class _Replica(msgspec.Struct, eq=False):
    """Ranks that take every pass together, as under DP attention."""

    ranks: range
    now_s: float = 0.0
    last_pass_s: float = 0.0
    has_run: bool = True
    # Set once a replica with no requests has been through an idle pass, in which SGLang
    # checks its pools for leaks.
    is_idle: bool = False
    awaited: set[int] = set()
    works: dict[int, Work] = {}
    # For each rank that decodes during another rank's long prefill: the passes that it
    # has taken without being woken.
    unanswered_passes: dict[int, int] = {}


Replies = list[tuple[int, Delivery | PassDone]]
# Returns a pass's seconds, given each rank's work and the tokens by which the contexts
# have grown.
PassTime = Callable[[list[Work], int], float]


class SimulatedNode:
    """Steps one replica at a time: the one whose clock is furthest behind."""

    def __init__(
        self,
        clients: Clients,
        router: Router,
        replicas: int,
        attn_dp_size: int,
        pass_s: PassTime,
        store: Store | None = None,
    ):
        self._store = store
        self._clients, self._router, self._pass_s = clients, router, pass_s
        self._attn_dp_size, ranks = attn_dp_size, replicas * attn_dp_size
        self._replicas = [
            _Replica(range(r, r + attn_dp_size)) for r in range(0, ranks, attn_dp_size)
        ]
        self._inboxes: list[list[Action]] = [[] for _ in range(ranks)]
        self._is_busy = [False] * ranks
        self._idle_ranks: set[int] = set()
        self._unready = set(range(ranks))
        # The rank of each try that is under way.
        self._sent: dict[tuple[int, int], tuple[int, Send]] = {}
        self.now_s = 0.0

    def receive(self, rank: int, message: RankReady | Work) -> Replies:
        """Takes a rank's message, and returns the replies that are now due. A rank
        sends RankReady, and then Work if it has a batch."""
        replica = self._replicas[rank // self._attn_dp_size]
        if isinstance(message, RankReady):
            self._is_busy[rank] = message.has_requests
            for event in message.events:
                self._record(event, replica.now_s)
            for report in message.reports:
                self._router.reported(rank, report)
            if self._store is not None:
                for job in message.storage_jobs:
                    replica.now_s = max(replica.now_s, self._store.submit(rank, job))
        else:
            replica.works[rank] = message
        if self._unready:
            self._unready.remove(rank)
            return [] if self._unready else self._resume()
        replica.awaited.remove(rank)
        if replica.awaited:
            return []
        if replica.works and not replica.has_run:
            return self._step(replica)
        if not replica.has_run:
            self._idle(replica)
        return self._resume()

    def _record(self, event: Event, now_s: float) -> None:
        timeline, turn = self._clients.timeline, event.turn
        is_current = self._clients.is_current(turn, event.attempt)
        if isinstance(event, Ended):
            self._router.ended(*self._sent.pop((turn, event.attempt)))
            if is_current:
                self._clients.end(turn, now_s, event.aborted)
            return
        if isinstance(event, Bootstrapping):
            if is_current:
                self._clients.bootstrapping(turn)
            return
        timeline.prefill_flops[turn] += event.flops
        if is_current and event.hit_tokens is not None:
            timeline.hit_tokens[turn] = event.hit_tokens
        if is_current and event.gives_first_token:
            timeline.first_token_s[turn] = now_s

    def _step(self, replica: _Replica) -> Replies:
        works, start_s = list(replica.works.values()), replica.now_s
        skipped = min(work.skippable for work in works)
        if len(self._replicas) > 1:
            skipped = min(skipped, _MAX_SKIPPED_WITH_REPLICAS)
        first_s = self._pass_s(works, 0)
        growth_s = self._pass_s(works, 1) - first_s if skipped else 0.0

        def end_s(count: int) -> float:
            return start_s + (count + 1) * (first_s + count * growth_s / 2)

        # Skip no further than the pass that is running when the next event occurs.
        skipped = bisect.bisect_left(range(skipped), self._next_event_s(), key=end_s)
        replica.now_s = replica.last_pass_s = end_s(skipped)
        going_on = self._decodes_that_go_on(replica)
        replica.has_run, replica.awaited = True, replica.works.keys() - going_on.keys()
        replica.works, passes = going_on, replica.unanswered_passes
        for rank in going_on:
            passes[rank] = passes.get(rank, 0) + 1
        return [
            (rank, PassDone(replica.now_s, skipped + passes.pop(rank, 0)))
            for rank in sorted(replica.awaited)
        ]

    def _decodes_that_go_on(self, replica: _Replica) -> dict[int, Work]:
        """Returns each decoding rank's next pass, if a long prefill continues and no
        decoding rank has anything to decide. Waking those ranks for each prefill chunk
        would take most of the simulation's CPU time."""
        decodes = {r: work for r, work in replica.works.items() if not work.prefills}
        if (
            not any(work.has_more_chunks for work in replica.works.values())
            or not all(work.skippable for work in decodes.values())
            or self._next_event_s() <= replica.now_s
            or any(self._inboxes[rank] for rank in replica.ranks)
        ):
            return {}
        return {
            rank: Work((), [n + 1 for n in work.decodes], 0, work.skippable - 1)
            for rank, work in decodes.items()
        }

    def _next_event_s(self) -> float:
        """When a client next acts, or a job in storage may end."""
        return min(
            self._clients.next_s, self._store.next_s if self._store else math.inf
        )

    def _idle(self, replica: _Replica) -> None:
        if not any(self._is_busy[rank] for rank in replica.ranks):
            replica.is_idle = True
            return
        stalled_s = replica.now_s - replica.last_pass_s
        if stalled_s > _MAX_STALL_S:
            raise ValueError(
                f"With these flags the Scheduler left {self._clients.in_flight:,} "
                "requests waiting for a simulated hour, and ran nothing."
            )
        step_s = max(_MIN_STALL_STEP_S, _STALL_STEP * stalled_s)
        replica.now_s = max(
            replica.now_s, min(replica.now_s + step_s, self._next_event_s())
        )

    def _resume(self) -> Replies:
        clients = self._clients
        while True:
            active = (replica for replica in self._replicas if not replica.is_idle)
            replica = min(active, key=lambda replica: replica.now_s, default=None)
            replica_s = math.inf if replica is None else replica.now_s
            if replica is None and clients.is_over(self.now_s):
                break
            self.now_s = max(self.now_s, min(replica_s, clients.next_s))
            if self.now_s >= clients.end_s:
                break
            if replica is None or clients.next_s <= replica_s:
                self._deliver()
                continue
            ranks = self._ranks_to_wake(replica)
            replica.has_run, replica.awaited = False, set(ranks)
            return [(rank, self._take_inbox(rank, replica.now_s)) for rank in ranks]
        clients.timeline.now_s = min(self.now_s, clients.end_s)
        return [
            (rank, Delivery(self.now_s, None)) for rank in range(len(self._inboxes))
        ]

    def _ranks_to_wake(self, replica: _Replica) -> Sequence[int]:
        """Returns the replica's ranks that are not in a pass.

        While some of them have requests, it omits each empty rank that has already had
        an idle pass.
        """
        free = [rank for rank in replica.ranks if rank not in replica.works]
        busy = [rank for rank in free if self._is_busy[rank] or self._inboxes[rank]]
        # An idle rank's writes to storage still go on.
        if busy and (self._store is None or replica.works):
            free = [r for r in free if r in busy or r not in self._idle_ranks]
        self._idle_ranks = self._idle_ranks.union(free).difference(busy)
        return free

    def _deliver(self) -> None:
        for action in self._clients.act(self.now_s):
            if isinstance(action, Send):
                rank = self._clients.timeline.rank[action.turn] = self._router.choose(
                    action, self.now_s
                )
                self._sent[action.turn, action.attempt] = rank, action
            else:
                rank, sent = self._sent[action.turn, action.attempt]
                if isinstance(action, Cancel):
                    self._router.aborted(sent, self.now_s)
            self._inboxes[rank].append(action)
            if (replica := self._replicas[rank // self._attn_dp_size]).is_idle:
                replica.is_idle = False
                replica.now_s = replica.last_pass_s = max(replica.now_s, self.now_s)

    def _take_inbox(self, rank: int, now_s: float) -> Delivery:
        actions, self._inboxes[rank] = self._inboxes[rank], []
        progress = self._store.take_progress(rank, now_s) if self._store else ()
        return Delivery(now_s, actions, progress)
