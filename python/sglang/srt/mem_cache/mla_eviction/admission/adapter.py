"""The scheduler's admission policy: it offers only the requests that may go."""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ..extension.admission_policy import AdmissionPolicy
from .cut_ins import CANDIDATES, choose_cut_ins
from .gate import Verdict

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder

    from ..events import OnFailure
    from .gated_queue import GatedQueue


class SchedulerAdapter(AdmissionPolicy):
    """The stock planner ranks the requests that go at once, and sees no others."""

    def __init__(self, scheduler: Scheduler, queue: GatedQueue, on_failure: OnFailure):
        self._scheduler, self._planner = scheduler, scheduler.schedule_planner
        self._queue, self._gate, self._on_failure = queue, queue.gate, on_failure
        # Of the pass under way.
        self._ranked: list[Req] = []
        self._cut_ins: dict[Req, int] = {}
        self._passed_over: set[Req] = set()
        self._last_offered: Req | None = None
        self._last_verdict = Verdict.HOLD
        # Since a running request last left: the cut-ins that the scheduler refused, and
        # the head of the line if it did not fit.
        self._refused: set[Req] = set()
        self._stuck: Req | None = None
        self._running_requests = self._misfits = 0

    def begin_pass(self) -> None:
        self._cut_ins, self._passed_over, self._last_offered = {}, set(), None
        running = len(self._scheduler.running_reqs)
        if running < self._running_requests or not running:
            self._refused.clear()
            self._stuck = None
        self._running_requests = running
        with self._guarded():
            self._queue.begin_pass(running)

    def rank(self, running_reqs: list[Req], **planner_options: Any) -> None:
        self._ranked = self._planner.calc_priority(
            self._gate.at_once, running_reqs, **planner_options
        )

    def pending(self) -> Iterator[Req]:
        with self._guarded():
            yield from self._gate.at_once
            yield from (req for req, _ in self._line_offers())

    def chunked_req_limit(self, chunked_req: Req, adder: PrefillAdder) -> int | None:
        budget, page = adder.rem_chunk_tokens or 0, adder.page_size
        prompt_tokens = len(chunked_req.full_untruncated_fill_ids)
        if (
            self._planner.ranker.ranks_by_prefill_work
            or self._scheduler.truncation_align_size
            # Without chunks, or with unified memory, there is no count to share out.
            or adder.rem_chunk_tokens is None
            or adder.memory_budget.prices_by_demand
            or prompt_tokens - chunked_req.prefix_len <= budget
            or not self._ranked
        ):
            processed = self._scheduler.processed_tokens_counter
            return self._planner.chunked_req_limit(
                chunked_req, self._ranked, budget, page, processed_tokens=processed
            )
        with self._guarded():
            self._cut_ins = self._choose_cut_ins(chunked_req, adder)
        given_tokens = sum(self._cut_ins.values())
        return (budget - given_tokens) // page * page if given_tokens else None

    def admission_candidates(self, waiting: Iterable[Req]) -> Iterator[Req]:
        with self._guarded():
            for req in self._cut_ins or self._offers():
                self._last_offered = req
                yield req

    def allows_admission(self, req: Req) -> bool:
        return req in self._gate.line or self._planner.allows_admission(req)

    def mark_admission_skipped(self, req: Req) -> None:
        self._passed_over.add(req)
        self._planner.mark_admission_skipped(req)

    def end_pass(self, running_batch: ScheduleBatch) -> None:
        gate = self._gate
        self._refused.update(req for req in self._cut_ins if req in gate.at_once)
        if not (
            self._last_offered in gate.line
            and self._scheduler.prefill_admission_no_token
        ):
            return
        # It did not fit, which would shut the batch until a request ends. Warm turns
        # may go on, until the batch has turned over without making room.
        self._misfits += self._last_verdict is Verdict.AHEAD
        with self._guarded():
            if self._misfits <= self._running_requests and not gate.is_head_due:
                self._stuck, running_batch.batch_is_full = self._last_offered, False

    def on_leave(self, reqs: list[Req]) -> None:
        with self._guarded():
            for req in reqs:
                if req in self._gate.line:
                    self._misfits = 0
                self._queue.remove(req, gave_up=True)

    def displaced_by(self, recv_req: Req) -> Req | None:
        """Held requests fill the queue, so it is one of those that has to leave."""
        with self._guarded():
            self._queue.catch_up()
            self._queue.add(recv_req)
            last, priority = (
                self._gate.line.last_in(),
                self._queue.priority_of(recv_req),
            )
            leaves = last.key if last and last.priority <= priority else recv_req
            self._queue.remove(leaves, gave_up=False)
            if leaves is not recv_req:
                return leaves
        return None

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._on_failure(error)

    def _line_offers(self) -> Iterator[tuple[Req, Verdict]]:
        for waiter, verdict in self._gate.verdicts(self._passed_over):
            if verdict is Verdict.HOLD:
                self._queue.note_line_stopped()
                return
            if waiter.key is self._stuck and not self._gate.is_head_due:
                return
            self._last_verdict = verdict
            yield waiter.key, verdict

    def _offers(self) -> Iterator[Req]:
        """The two orders, merged by priority."""
        level = self._queue.priority_of
        at_once = self._still_at_once()
        upcoming = deque(itertools.islice(at_once, 1))
        # What stock leaves of a long prefill's chunk is for short requests.
        line = () if self._scheduler.chunked_req else self._line_offers()
        for req, verdict in line:
            least = level(req) + (verdict is Verdict.AHEAD)
            while upcoming and level(upcoming[0]) >= least:
                yield upcoming.pop()
                upcoming.extend(itertools.islice(at_once, 1))
            yield req
        yield from upcoming
        yield from at_once

    def _still_at_once(self) -> Iterator[Req]:
        for req in self._planner.admission_candidates(self._ranked):
            if self._queue.still_goes_at_once(req):
                yield req
            else:
                # Bounded LPM may have it in its batch.
                self._planner.retire_waiting_members([req])

    def _choose_cut_ins(self, chunked_req: Req, adder: PrefillAdder) -> dict[Req, int]:
        queue, scheduler = self._queue, self._scheduler
        batch, least = adder.running_batch, queue.priority_of(chunked_req)
        places = scheduler.get_num_allocatable_reqs(len(batch.reqs), None, batch, 1) - 1
        if batch.batch_is_full or places <= 0:
            return {}
        candidates = (
            (req, queue.prefixes[req])
            for req in itertools.islice(self._still_at_once(), CANDIDATES)
            if req not in self._refused and queue.priority_of(req) >= least
        )
        nodes = scheduler.tree_cache.nodes
        return choose_cut_ins(candidates, chunked_req, adder, places, nodes)
