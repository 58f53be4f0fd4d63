"""When each request of a trace is sent, and sent again."""

from __future__ import annotations

import bisect
import heapq
import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from ..traces.trace import TraceRequest
from .sessions import trees_of, waits_of
from .timeline import Timeline

# In a timed run, each client joins its first session between these fractions of the
# session's turns.
_JOINS_AT = 0.25, 0.75
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Load(msgspec.Struct, frozen=True):
    # Timestamps pass this many times as fast. The pauses within a session do not.
    rate: float = 1.0
    # Each client works through one session after another. With None, sessions begin at
    # their timestamps.
    clients: int | None = None
    # The run ends `duration_s` after its warm-up, and clients repeat sessions to fill
    # that time. With None, the run ends when the trace does.
    warm_up_s: float = 0.0
    duration_s: float | None = None
    longest_pause_s: float = math.inf
    # A client gives up a try that has no first token after this long.
    timeout_s: float = math.inf
    # A client tries each turn this many times, and then abandons the session. With
    # None, a client tries once and continues with the next turn.
    tries: int | None = None
    # Seeds a timed run's order of sessions, and the turns at which clients join them.
    seed: int = 0
    # In a closed loop, the time between the starts of consecutive clients.
    ramp_s: float = 0.0
    # A client gives up a try after this long with no data. Keep-alives count as data.
    idle_timeout_s: float = math.inf
    # `warm_up_s` counts from when the last client starts, and not from the first.
    warms_up_after_ramp: bool = False
    # In a timed run, clients join sessions in proportion to their length, as on a
    # server that has run for hours. Otherwise contexts start shorter than the trace's
    # mean.
    joins_by_length: bool = False
    # In a timed run, clients join their first session midway, and not at its start.
    joins_midway: bool = True

    @property
    def start_s(self) -> float:
        """When the measured part of the run begins."""
        later_clients = (self.clients or 1) - 1
        return self.warm_up_s + self.warms_up_after_ramp * later_clients * self.ramp_s

    def patience_s(self, keep_alive_s: float) -> float:
        """Returns how long a client waits for a try's first token. `keep_alive_s` is
        the interval of the server's keep-alives, or 0 if it sends none."""
        if 0 < keep_alive_s < self.idle_timeout_s:
            return self.timeout_s
        return min(self.timeout_s, self.idle_timeout_s)


class Send(NamedTuple):
    """One try of a turn."""

    turn: int
    attempt: int
    request: TraceRequest
    # A session gets a new number each time that it is sent. None outside any session.
    session: int | None = None
    # How often the trace has been repeated. Repeats share no tokens.
    lap: int = 0
    is_last: bool = True
    # The session's previous turn, if it was served before the run and is in storage.
    stored_turn: TraceRequest | None = None


class Cancel(NamedTuple):
    turn: int
    attempt: int


class Reserved(NamedTuple):
    """The decode server has reserved this try's memory, so it may be prefilled."""

    turn: int
    attempt: int


Action = Send | Cancel | Reserved


class _Session(msgspec.Struct, eq=False):
    """A client's progress through one session and its sub-agents."""

    number: int
    client: int
    lap: int
    turns_left: int
    has_been_served: bool = False
    has_failed: bool = False


class _Turn(msgspec.Struct):
    request: TraceRequest
    session: _Session | None
    followers: list[int] = []
    awaited: int = 0
    attempt: int = 0
    is_in_flight: bool = False
    stored_turn: TraceRequest | None = None


class Clients:
    """The load generator. A turn is named by its number in the timeline."""

    def __init__(
        self,
        requests: Sequence[TraceRequest],
        load: Load,
        keep_alive_s: float = 0,
        follows_drain: bool = False,
    ):
        """With `follows_drain`, the turns that clients skip as they join a session were
        served before the run, and are in storage."""
        self._patience_s = load.patience_s(keep_alive_s)
        self.timeline, self._requests, self._load = Timeline(requests), requests, load
        self.timeline.start_s = load.start_s
        self.end_s = load.start_s + (load.duration_s or math.inf)
        self.in_flight = 0
        self._turns: dict[int, _Turn] = {}
        # A heap of (time, turn, attempt). With an attempt of -1, the turn's next try is
        # sent at that time. Otherwise that attempt times out then.
        self._due: list[tuple[float, int, int]] = []
        self._session_numbers, self._random = (
            itertools.count(),
            random.Random(load.seed),
        )
        trees, closed = trees_of(requests), load.clients is not None
        for index, request in enumerate(requests):
            if request.session is None:
                self._turns[index] = _Turn(request, None)
                self._send_at(request.arrival_ms / 1e3 / load.rate, index)
        self._backlog: Iterator[tuple[int, list[int]]] = iter(())
        if not closed:
            for client, tree in enumerate(trees):
                self._begin(client, 0, tree, None)
            return
        is_timed = load.duration_s is not None and bool(trees)
        if is_timed:
            self._random.shuffle(trees)
        laps = itertools.count() if is_timed else (0,)
        self._backlog = ((lap, tree) for lap in laps for tree in trees)
        by_length = is_timed and load.joins_by_length
        sessions = self._by_length(trees) if by_length else self._backlog
        firsts = itertools.islice(sessions, load.clients)
        for client, (lap, tree) in enumerate(firsts):
            turns = self._joined(tree) if is_timed and load.joins_midway else tree
            stored = sorted(set(tree).difference(turns)) if follows_drain else ()
            self._begin(client, lap, turns, client * load.ramp_s, stored)

    @property
    def next_s(self) -> float:
        """When a client next acts, unless a request ends first."""
        due = self._due
        while due and due[0][2] >= 0 and not self._awaits_token(*due[0][1:]):
            heapq.heappop(due)
        return min(due[0][0] if due else math.inf, self.end_s)

    def is_over(self, now_s: float) -> bool:
        return not self._turns or now_s >= self.end_s

    def share_done(self, now_s: float) -> float:
        if self.end_s < math.inf:
            return min(now_s / self.end_s, 1.0)
        return float((self.timeline.ended_s >= 0).mean())

    def act(self, now_s: float) -> Iterator[Action]:
        while self._due and self._due[0][0] <= now_s:
            at_s, number, attempt = heapq.heappop(self._due)
            if attempt < 0:
                yield self._send(number, self._turns[number], at_s)
            elif self._awaits_token(number, attempt):
                self.end(number, at_s, aborted=True)
                yield Cancel(number, attempt)

    def bootstrapping(self, number: int) -> None:
        """A prefill server's rank asks the decode server for this turn's memory."""
        raise NotImplementedError

    def is_current(self, number: int, attempt: int) -> bool:
        """Whether the turn's client is still waiting for this attempt."""
        turn = self._turns.get(number)
        return turn is not None and turn.is_in_flight and turn.attempt == attempt

    def end(self, number: int, now_s: float, aborted: bool) -> None:
        turn, tries, timeline = self._turns[number], self._load.tries, self.timeline
        turn.is_in_flight = False
        self.in_flight -= 1
        if aborted and tries is not None and turn.attempt + 1 < tries:
            turn.attempt += 1
            timeline.first_token_s[number] = math.nan
            self._send_at(now_s + 2**turn.attempt, number)
            return
        timeline.ended_s[number], timeline.aborted[number] = now_s, aborted
        if (session := turn.session) is not None:
            session.has_been_served |= not aborted
            if aborted and tries is not None and not session.has_failed:
                session.has_failed = True
                timeline.failed_sessions.append(session.has_been_served)
        self._retire(number, now_s)

    def _by_length(self, trees: list[list[int]]) -> Iterator[tuple[int, list[int]]]:
        """Draws sessions in proportion to their turn counts, each with its own lap
        number. Stepping by the golden ratio spreads even a few draws evenly."""
        trees = sorted(trees, key=len)
        ends, share = list(itertools.accumulate(map(len, trees))), self._random.random()
        for lap in itertools.count(-1, -1):
            share = (share + _GOLDEN_RATIO) % 1
            yield lap, trees[bisect.bisect(ends, share * ends[-1])]

    def _joined(self, tree: list[int]) -> list[int]:
        """Skips a session's first turns. If a sub-agent is then under way, its parent's
        last turn is kept, so that the warm-up caches that context too."""
        skipped = int(self._random.uniform(*_JOINS_AT) * len(tree))
        if (parent := self._requests[tree[skipped]].parent) is None:
            return tree[skipped:]
        earlier = [i for i in tree[:skipped] if self._requests[i].session == parent]
        return earlier[-1:] + tree[skipped:]

    def _awaits_token(self, number: int, attempt: int) -> bool:
        has_none = math.isnan(self.timeline.first_token_s[number])
        return has_none and self.is_current(number, attempt)

    def _begin(
        self,
        client: int,
        lap: int,
        tree: list[int],
        at_s: float | None,
        stored: Sequence[int] = (),
    ) -> None:
        """Starts a session. If `at_s` is None, a turn that has no delay or waits for no
        other turn is sent at its timestamp."""
        last_stored = {self._requests[i].session: self._requests[i] for i in stored}
        requests = [self._requests[index] for index in tree]
        if lap:
            tree = list(range(first := self.timeline.add(requests), first + len(tree)))
        session = _Session(next(self._session_numbers), client, lap, len(tree))
        self.timeline.client[tree] = client
        for number, request, waits in zip(
            tree, requests, waits_of(requests), strict=True
        ):
            self._turns[number] = turn = _Turn(request, session)
            turn.stored_turn = last_stored.pop(request.session, None)
            if at_s is None and (request.delay_ms is None or not waits):
                self._send_at(request.arrival_ms / 1e3 / self._load.rate, number)
            elif not waits:
                self._send_at(at_s or 0.0, number)
            else:
                turn.awaited = len(waits)
                for place in waits:
                    self._turns[tree[place]].followers.append(number)

    def _send_at(self, at_s: float, number: int) -> None:
        heapq.heappush(self._due, (at_s, number, -1))

    def _send(self, number: int, turn: _Turn, at_s: float) -> Send:
        if not turn.attempt:
            self.timeline.sent_s[number] = at_s
        turn.is_in_flight = True
        self.in_flight += 1
        if self._patience_s < math.inf:
            heapq.heappush(self._due, (at_s + self._patience_s, number, turn.attempt))
        sent = number, turn.attempt, turn.request
        if (session := turn.session) is None:
            return Send(*sent)
        is_last, stored_turn, turn.stored_turn = (
            session.turns_left == 1,
            turn.stored_turn,
            None,
        )
        return Send(*sent, session.number, session.lap, is_last, stored_turn)

    def _retire(self, number: int, now_s: float) -> None:
        """Drops an ended turn, and schedules the turns that waited for it. If the
        session has failed, those turns are dropped too."""
        over = [number]
        while over:
            turn = self._turns.pop(over.pop())
            if (session := turn.session) is None:
                return
            for number in turn.followers:
                follower = self._turns[number]
                follower.awaited -= 1
                if not follower.awaited and session.has_failed:
                    over.append(number)
                elif not follower.awaited:
                    pause_s = (follower.request.delay_ms or 0) / 1e3
                    self._send_at(
                        now_s + min(pause_s, self._load.longest_pause_s), number
                    )
            session.turns_left -= 1
            if not session.turns_left and (following := next(self._backlog, None)):
                self._begin(session.client, *following, now_s)
