"""The scheduler's admission policy, which offers only ready and released requests."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from ..extension.admission_policy import AdmissionPolicy
from ..extension.client_timeout import may_stream
from .chunk_sharing import CANDIDATES, share_chunk
from .controller import Verdict

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder

    from .queue_tracker import QueueTracker


class SchedulerAdapter(AdmissionPolicy):
    """Lets the stock planner rank the ready requests, and merges in the held requests
    that the controller releases."""

    def __init__(
        self,
        scheduler: Scheduler,
        queue: QueueTracker,
        catching_bugs: Callable[[], AbstractContextManager[None]],
    ):
        """`catching_bugs` returns a context manager that switches to stock admission if
        its block raises."""
        self._scheduler, self._planner = scheduler, scheduler.schedule_planner
        self._queue, self._controller, self._catching_bugs = (
            queue,
            queue.controller,
            catching_bugs,
        )
        # State of the current scheduling pass.
        self._ranked: list[Req] = []
        self._chunk_shares: dict[Req, int] = {}
        self._passed_over: set[Req] = set()
        self._last_offered: Req | None = None
        self._last_verdict = Verdict.HOLD
        # Requests that did not fit: those that the scheduler refused after they were
        # given a share of a chunk, and the head of the held queue. Both are reset when
        # a running request ends.
        self._refused: set[Req] = set()
        self._unfit_head: Req | None = None
        self._running_requests = self._retries = 0

    def begin_pass(self) -> None:
        self._chunk_shares, self._passed_over, self._last_offered = {}, set(), None
        running = len(self._scheduler.running_reqs)
        if running < self._running_requests or not running:
            self._refused.clear()
            self._unfit_head = None
        self._running_requests = running
        with self._catching_bugs():
            self._queue.begin_pass(running)

    def rank(self, running_reqs: list[Req], **planner_options: Any) -> None:
        self._ranked = self._planner.calc_priority(
            self._controller.ready, running_reqs, **planner_options
        )

    def pending(self) -> Iterator[Req]:
        with self._catching_bugs():
            yield from self._controller.ready
            yield from (req for req, _ in self._held_offers())

    def chunked_req_limit(self, chunked_req: Req, adder: PrefillAdder) -> int | None:
        budget, page = adder.rem_chunk_tokens or 0, adder.page_size
        prompt_tokens = len(chunked_req.full_untruncated_fill_ids)
        if (
            self._planner.ranker.ranks_by_prefill_work
            or self._scheduler.truncation_align_size
            # Without chunked prefill, or with unified memory, there is no token budget
            # to divide.
            or adder.rem_chunk_tokens is None
            or adder.memory_budget.prices_by_demand
            or prompt_tokens - chunked_req.prefix_len <= budget
            or not self._ranked
        ):
            processed = self._scheduler.processed_tokens_counter
            return self._planner.chunked_req_limit(
                chunked_req, self._ranked, budget, page, processed_tokens=processed
            )
        with self._catching_bugs():
            self._chunk_shares = self._share_chunk(chunked_req, adder)
        given_tokens = sum(self._chunk_shares.values())
        return (budget - given_tokens) // page * page if given_tokens else None

    def admission_candidates(self, waiting: Iterable[Req]) -> Iterator[Req]:
        with self._catching_bugs():
            for req in self._chunk_shares or self._offers():
                self._last_offered = req
                yield req

    def allows_admission(self, req: Req) -> bool:
        return req in self._controller.held or self._planner.allows_admission(req)

    def mark_admission_skipped(self, req: Req) -> None:
        self._passed_over.add(req)
        self._planner.mark_admission_skipped(req)

    def end_pass(self, running_batch: ScheduleBatch) -> None:
        controller = self._controller
        self._refused |= self._chunk_shares.keys() & controller.ready.keys()
        if not (
            self._last_offered in controller.held
            and self._scheduler.prefill_admission_no_token
        ):
            return
        # A released request did not fit, so SGLang would admit nothing until a running
        # request ends. Let warm turns go ahead of the released request, but at most as
        # many times as there are running requests.
        self._retries += self._last_verdict is Verdict.IN_TURN
        with self._catching_bugs():
            if self._retries <= self._running_requests and not controller.is_head_due:
                self._unfit_head = self._last_offered
                running_batch.batch_is_full = False

    def on_leave(self, reqs: list[Req]) -> None:
        with self._catching_bugs():
            for req in reqs:
                if req in self._controller.held:
                    self._retries = 0
                self._queue.remove(req, hung_up=True)

    def displaced_by(self, recv_req: Req) -> list[Req] | None:
        """Makes room for a warm turn in a queue that is full of held requests, since
        refusing the turn would break its conversation."""
        queue, controller = self._queue, self._controller
        with self._catching_bugs():
            queue.catch_up()
            queue.add(recv_req)
            turn = controller.requests[recv_req]
            is_warm = turn.is_under_way and recv_req in controller.ready
            displaced = self._displaced(turn.priority) if is_warm else None
            for req in [recv_req] if displaced is None else displaced:
                queue.remove(req, hung_up=False)
            return displaced
        return None

    def _displaced(self, level: int) -> list[Req] | None:
        held, scheduler = self._controller.held, self._scheduler
        delayed = [
            w for w in filter(held.is_delayed, held.order) if w.priority <= level
        ]
        # Never displace a stream: a keep-alive may already have sent its client a 200.
        if others := [w for w in reversed(delayed) if not may_stream(w.key)]:
            return [min(others, key=lambda w: (w.priority, w.is_under_way)).key]
        counted = len(scheduler.waiting_queue) - len(delayed)
        return [] if counted < scheduler.max_queued_requests else None

    def _held_offers(self) -> Iterator[tuple[Req, Verdict]]:
        """Yields held requests in order, up to the first that has to stay held."""
        for waiting, verdict in self._controller.verdicts(self._passed_over):
            if verdict is Verdict.HOLD:
                self._controller.held.delay_all()
                return
            if waiting.key is self._unfit_head and not self._controller.is_head_due:
                return
            self._last_verdict = verdict
            yield waiting.key, verdict

    def _offers(self) -> Iterator[Req]:
        """Yields the ready and the released requests, merged by priority."""
        requests, ready = self._controller.requests, self._still_ready()
        upcoming = deque(itertools.islice(ready, 1))
        # During a chunked prefill, the rest of each chunk is only for short requests.
        held = () if self._scheduler.chunked_req else self._held_offers()
        for req, verdict in held:
            level, arrival_s = requests[req].place()
            place = level, arrival_s if verdict is Verdict.IN_TURN else math.inf
            while upcoming and requests[upcoming[0]].place() < place:
                yield upcoming.pop()
                upcoming.extend(itertools.islice(ready, 1))
            yield req
        yield from upcoming
        yield from ready

    def _still_ready(self) -> Iterator[Req]:
        for req in self._planner.admission_candidates(self._ranked):
            if self._queue.is_still_ready(req):
                yield req
            else:
                # The bounded LPM policy may still have this request in its batch.
                self._planner.retire_waiting_members([req])

    def _share_chunk(self, chunked_req: Req, adder: PrefillAdder) -> dict[Req, int]:
        queue, scheduler = self._queue, self._scheduler
        batch, least = adder.running_batch, queue.priority_of(chunked_req)
        free_slots = (
            scheduler.get_num_allocatable_reqs(len(batch.reqs), None, batch, 1) - 1
        )
        if batch.batch_is_full or free_slots <= 0:
            return {}
        candidates = (
            (req, queue.prefixes[req])
            for req in itertools.islice(self._still_ready(), CANDIDATES)
            if req not in self._refused and queue.priority_of(req) >= least
        )
        nodes = scheduler.tree_cache.nodes
        return share_chunk(candidates, chunked_req, adder, free_slots, nodes)
