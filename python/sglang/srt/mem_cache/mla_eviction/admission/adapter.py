"""Stands in for the scheduler's planner, and offers only the requests that may go."""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from sglang.srt.managers.schedule_policies.rankers.base import prefill_work

from .cut_ins import CANDIDATES, choose_cut_ins
from .gate import Verdict

if TYPE_CHECKING:
    from sglang.srt.managers.prefill_delayer import PrefillDelayerSinglePassExecutor
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder
    from sglang.srt.managers.scheduler_components.request_list import IndexedReqList

    from ..events import OnFailure
    from .gated_queue import GatedQueue


class SchedulerAdapter:
    """The stock planner ranks the requests that go at once, and sees no others.

    Held requests stay in the scheduler's queue, where stock finds them after `remove`.
    """

    # SGLang's name for "ask `admission_candidates`, and report those that you skip".
    bounded_lpm_active = True

    def __init__(self, scheduler: Scheduler, queue: GatedQueue, on_failure: OnFailure):
        self._scheduler, self._planner = scheduler, scheduler.schedule_planner
        self._queue, self._gate, self._on_failure = queue, queue.gate, on_failure
        # Of the pass under way.
        self._adder: PrefillAdder | None = None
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

        ours = {
            "schedule_planner": self,
            "_get_new_batch_prefill_raw": self._plan_prefill,
            "_coalesce_pending_tokens": self._pending_tokens,
            "_abort_on_queued_limit": self._abort_on_queued_limit,
            "get_prefill_adder_class": self._noting_adder_class(),
        }
        self._stock = {name: getattr(scheduler, name) for name in ours}
        vars(scheduler).update(ours)
        self._on_lpm_change = self._planner.on_bounded_lpm_state_change
        self._planner.on_bounded_lpm_state_change = None
        scheduler.waiting_queue.set_on_leave(self._on_leave)

    def remove(self) -> None:
        vars(self._scheduler).update(self._stock)
        self._planner.on_bounded_lpm_state_change = self._on_lpm_change
        self._on_lpm_change(self._planner.bounded_lpm_active)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._on_failure(error)

    # ---- The scheduler's own methods ----

    def _plan_prefill(
        self,
        prefill_delayer_single_pass: PrefillDelayerSinglePassExecutor | None,
        running_batch: ScheduleBatch,
    ) -> tuple[ScheduleBatch | None, ScheduleBatch]:
        delayer = prefill_delayer_single_pass
        self._cut_ins, self._passed_over, self._last_offered = {}, set(), None
        with self._guarded():
            self._begin_pass(running_batch)
            # Left alone, the delayer tells its peers that this rank has no prefill.
            if delayer is not None and not self._has_prefill():
                delayer = None
        planned = self._stock["_get_new_batch_prefill_raw"](delayer, running_batch)
        if self._scheduler.schedule_planner is self:
            with self._guarded():
                self._end_pass(planned[1])
        return planned

    def _pending_tokens(self) -> int:
        scheduler, pending = self._scheduler, 0
        budget = scheduler.prefill_delayer._coalesce_params.chunk
        if (chunked := scheduler.chunked_req) is not None:
            pending = len(chunked.full_untruncated_fill_ids) - chunked.prefix_len
        with self._guarded():
            for req in itertools.chain(self._gate.at_once, self._let_go()):
                if (
                    pending := pending + prefill_work(scheduler.tree_cache, req)
                ) > budget:
                    break
        return min(pending, budget)

    def _abort_on_queued_limit(self, recv_req: Req) -> bool:
        """Held requests fill the queue, so it is one of those that has to leave."""
        scheduler, limit = self._scheduler, self._scheduler.max_queued_requests
        if limit is None or len(scheduler.waiting_queue) < limit:
            return False
        with self._guarded():
            self._queue.catch_up()
            self._queue.add(recv_req)
            last = self._gate.line.last_in()
            priority = self._queue.priority_of(recv_req)
            if (
                last is not None
                and last.key is not recv_req
                and last.priority <= priority
            ):
                self._queue.remove(last.key, gave_up=False)
                message = "The request queue is full."
                scheduler._abort_unavailable(last.key, message=message)
        if refused := self._stock["_abort_on_queued_limit"](recv_req):
            with self._guarded():
                self._queue.remove(recv_req, gave_up=False)
        return refused

    def _noting_adder_class(self) -> Any:
        """The planner is not shown the pass's budget, which cut-ins have to fit."""
        adapter = self

        class Noted(self._scheduler.get_prefill_adder_class()):  # type: ignore[misc]
            def __init__(self, *args: Any, **kwargs: Any):
                super().__init__(*args, **kwargs)
                adapter._adder = self

        return lambda: Noted

    def _on_leave(self, reqs: list[Req]) -> None:
        self._planner.retire_waiting_members(reqs)
        with self._guarded():
            for req in reqs:
                if req in self._gate.line:
                    self._misfits = 0
                self._queue.remove(req, gave_up=True)

    # ---- The planner's methods, in the order of a pass ----

    def poll_storage_prefetches(self, waiting_queue: Iterable[Req]) -> None:
        self._planner.poll_storage_prefetches(waiting_queue)

    def calc_priority(
        self,
        waiting: IndexedReqList,
        running_reqs: list[Req] | None = None,
        **more: Any,
    ) -> Iterable[Req]:
        """The queue keeps its order: `admission_candidates` gives ours."""
        at_once = self._gate.at_once
        self._ranked = self._planner.calc_priority(at_once, running_reqs, **more)
        return waiting

    def chunked_req_limit(
        self,
        chunked_req: Req,
        waiting_queue: IndexedReqList,
        budget: int,
        page_size: int,
        **more: Any,
    ) -> int | None:
        left_tokens = (
            len(chunked_req.full_untruncated_fill_ids) - chunked_req.prefix_len
        )
        if (
            self._planner.ranker.ranks_by_prefill_work
            or self._scheduler.truncation_align_size
            or left_tokens <= budget
            or not self._ranked
        ):
            arguments = chunked_req, self._ranked, budget, page_size
            return self._planner.chunked_req_limit(*arguments, **more)
        with self._guarded():
            self._cut_ins = self._choose_cut_ins(chunked_req)
        given_tokens = sum(self._cut_ins.values())
        return (
            (budget - given_tokens) // page_size * page_size if given_tokens else None
        )

    def admission_candidates(self, waiting: IndexedReqList) -> Iterator[Req]:
        """The scheduler asks for the next only if it took or skipped the last."""
        with self._guarded():
            for req in self._cut_ins or self._offers():
                self._last_offered = req
                yield req

    def allows_admission(self, req: Req) -> bool:
        return req in self._gate.line or self._planner.allows_admission(req)

    def mark_admission_skipped(self, req: Req) -> None:
        self._passed_over.add(req)
        self._planner.mark_admission_skipped(req)

    def waiting_queue_prefix_matched(self, waiting_queue: IndexedReqList) -> bool:
        """For the load report. Each request is matched as it arrives."""
        return True

    # ---- Our part ----

    def _begin_pass(self, running_batch: ScheduleBatch) -> None:
        running = len(self._scheduler.running_reqs)
        if running < self._running_requests or not running:
            self._refused.clear()
            self._stuck = None
        self._running_requests = running
        self._queue.begin_pass(running)

    def _end_pass(self, running_batch: ScheduleBatch) -> None:
        gate = self._gate
        self._refused.update(req for req in self._cut_ins if req in gate.at_once)
        if (
            self._last_offered in gate.line
            and self._scheduler.prefill_admission_no_token
        ):
            # It did not fit, which would shut the batch until a request ends. Warm
            # turns may go on, until the batch has turned over without making room.
            self._misfits += self._last_verdict is Verdict.AHEAD
            if self._misfits <= self._running_requests and not gate.is_head_due:
                self._stuck, running_batch.batch_is_full = self._last_offered, False

    def _has_prefill(self) -> bool:
        has_begun = self._scheduler.chunked_req is not None
        return has_begun or bool(self._gate.at_once) or any(self._let_go())

    def _let_go(self) -> Iterator[Req]:
        return (req for req, _ in self._line_offers())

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

    def _choose_cut_ins(self, chunked_req: Req) -> dict[Req, int]:
        queue, adder, scheduler = self._queue, self._adder, self._scheduler
        assert adder is not None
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
