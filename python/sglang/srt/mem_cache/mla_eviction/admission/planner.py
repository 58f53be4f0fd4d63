"""Stands in for the scheduler's planner, and keeps held requests from it."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from sglang.srt.constants import is_health_check_request
from sglang.srt.mem_cache.base_prefix_cache import MatchPrefixParams, MatchResult
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.utils.common import ceil_align

from ..cache.guard import raise_if_rank_local
from ..cache.requests import namespace_hash
from ..policy.admission.gate import Gate, Verdict, Waiter, is_warm

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.scheduler_components.request_list import IndexedReqList

    from ..radix_cache import MLARadixCache
    from .metrics import HoldMetrics

logger = logging.getLogger(__name__)

# Of the requests that go at once, this many may cut into a long prefill, and together
# take this share of a chunk from it.
_CUT_IN_REQUESTS, _CUT_IN_SHARE = 16, 0.75


class AdmissionPlanner:
    """The stock planner ranks the requests that go at once, and sees no others.

    Those stand in the gate's line. A bug puts the stock planner back.
    """

    # Makes the scheduler ask for `admission_candidates`, and report those it skips.
    bounded_lpm_active = True

    def __init__(self, scheduler: Any, metrics: HoldMetrics | None):
        self._scheduler, self._stock = scheduler, scheduler.schedule_planner
        self._cache: MLARadixCache = scheduler.tree_cache
        assert self._cache.guard.policy is not None
        cost = self._cache.cost.weighted(self._cache.config.cost_weight)
        self.gate = Gate(
            self._cache.guard.policy, cost, self._cache.capacity_tokens, self._look_up
        )
        self._metrics = metrics
        # Each with the tokens that it lacked when it was last looked up.
        self._at_once: dict[Req, int] = {}
        self._passes = scheduler.forward_ct
        # Of the pass under way.
        self._ranked: list[Req] = []
        self._cut_ins: list[Req] | None = None
        self._skipped: Req | None = None
        self._is_busy = False

        self._stock_state_change = self._stock.on_bounded_lpm_state_change
        self._stock.on_bounded_lpm_state_change = None
        scheduler.waiting_queue.set_on_leave(self._on_leave)
        self._cache.events.subscribe(self.gate.handlers(), self._fall_back)
        scheduler.schedule_planner = self

    def step_aside(self) -> None:
        """Held requests are in the scheduler's queue, where stock finds them."""
        self._cache.events.unsubscribe(self._fall_back)
        self._scheduler.schedule_planner = self._stock
        self._stock.on_bounded_lpm_state_change = self._stock_state_change
        self._stock_state_change(self._stock.bounded_lpm_active)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    # ---- The scheduler's calls, in the order of a pass ----

    def calc_priority(
        self, waiting: IndexedReqList, running_reqs: list[Req], **more: Any
    ) -> Iterable[Req]:
        """The queue keeps its order: `admission_candidates` gives ours."""
        try:
            self._catch_up(waiting)
        except Exception as error:
            self._fall_back(error)
            return self._stock.calc_priority(waiting, running_reqs, **more)
        self._is_busy = bool(running_reqs) or self._scheduler.chunked_req is not None
        self._cut_ins = None
        self._ranked = self._stock.calc_priority(self._at_once, running_reqs, **more)
        return waiting

    def chunked_req_limit(
        self,
        chunked_req: Req,
        waiting_queue: IndexedReqList,
        budget: int,
        page_size: int,
        **more: Any,
    ) -> int | None:
        """Leaves a part of the chunk to warm turns, which a new context's prefill
        would keep waiting for many passes."""
        left_tokens = (
            len(chunked_req.full_untruncated_fill_ids) - chunked_req.prefix_len
        )
        if (
            self._stock.ranker.ranks_by_prefill_work
            or self._scheduler.truncation_align_size
            or self._has_priority(chunked_req)
            or left_tokens <= budget
        ):
            arguments = chunked_req, self._ranked, budget, page_size
            return self._stock.chunked_req_limit(*arguments, **more)
        try:
            self._cut_ins, given_tokens = self._choose_cut_ins(budget, page_size)
        except Exception as error:
            self._fall_back(error)
            return None
        return (
            (budget - given_tokens) // page_size * page_size if given_tokens else None
        )

    def admission_candidates(self, waiting: IndexedReqList) -> Iterator[Req]:
        """The scheduler asks for the next only if it took or skipped the last."""
        if self._cut_ins is not None:
            yield from self._cut_ins
            return
        try:
            yield from self._candidates()
        except Exception as error:
            self._fall_back(error)

    def allows_admission(self, req: Req) -> bool:
        return req not in self._at_once or self._stock.allows_admission(req)

    def mark_admission_skipped(self, req: Req) -> None:
        self._skipped = req
        self._stock.mark_admission_skipped(req)

    def _on_leave(self, reqs: list[Req]) -> None:
        self._stock.retire_waiting_members(reqs)
        try:
            for req in reqs:
                self._at_once.pop(req, None)
                if req in self.gate.line:
                    self.gate.leave(req, admitted=req.lock is not None)
                    if self._metrics is not None:
                        self._metrics.left(req)
        except Exception as error:
            self._fall_back(error)

    # ---- Our part ----

    def _catch_up(self, waiting: IndexedReqList) -> None:
        if self._cache.guard.policy is None:
            raise RuntimeError("The eviction policy, which it judges by, has stopped.")
        passes, self._passes = self._passes, self._scheduler.forward_ct
        in_prefill = self._scheduler.chunked_req is not None
        chunk_tokens = self._scheduler.chunked_prefill_size if in_prefill else None
        self.gate.count_passes(self._passes - passes, chunk_tokens)
        # Requests join at the back, and all before them went through a pass.
        for req in waiting[len(self._at_once) + len(self.gate.line) :]:
            if req in self._at_once or req in self.gate.line:
                raise RuntimeError("A request has joined the queue out of turn.")
            waiter, match = self._match(req)
            if self._is_exempt(req) or self.gate.goes_at_once(waiter):
                self._at_once[req] = waiter.new_tokens + len(req.output_ids)
                self._cache.keep_for_waiting(match)
            else:
                self._join_line(req, waiter)

    def _join_line(self, req: Req, waiter: Waiter) -> None:
        # Bounded LPM may have it in its batch.
        self._stock.retire_waiting_members([req])
        self.gate.join(req, waiter)
        if self._metrics is not None:
            self._metrics.joined(req)

    def _keeps_its_place(self, req: Req) -> bool:
        """A turn may lose its context while it waits. If it still went at once, it
        would take the next one's in turn, and a full queue would thrash for good."""
        if req in self._at_once and not self._is_exempt(req):
            waiter = self._look_up(req)
            was_warm = is_warm(len(waiter.prompt), self._at_once[req])
            self._at_once[req] = waiter.new_tokens
            if was_warm and not self.gate.goes_at_once(waiter):
                del self._at_once[req]
                self._join_line(req, waiter)
        return req in self._at_once

    def _still_at_once(self) -> Iterator[Req]:
        for req in self._stock.admission_candidates(self._ranked):
            if self._keeps_its_place(req):
                yield req
            else:
                # Bounded LPM may have taken it from `_ranked` again.
                self._stock.retire_waiting_members([req])

    def _choose_cut_ins(self, budget: int, page_size: int) -> tuple[list[Req], int]:
        """Also returns their tokens, which are wasted if the scheduler refuses them."""
        batch, chosen, given_tokens = self._scheduler.running_batch, [], 0
        places = self._scheduler.get_admission_cap() - len(batch.reqs) - 1
        places = 0 if batch.batch_is_full else min(max(places, 0), _CUT_IN_REQUESTS)
        for req in filter(self._keeps_its_place, self._ranked[:places]):
            # A match never covers the last token.
            tokens = ceil_align(self._at_once[req] + 1, page_size)
            if given_tokens + tokens <= min(_CUT_IN_SHARE * budget, budget - page_size):
                chosen.append(req)
                given_tokens += tokens
            elif self._has_priority(req):
                break
        return chosen, given_tokens

    def _candidates(self) -> Iterator[Req]:
        gate, promised_tokens, self._skipped = self.gate, 0, None
        at_once = self._still_at_once()
        # What stock leaves of a long prefill's chunk is for short requests.
        head = None if self._scheduler.chunked_req else next(iter(gate.line), None)
        if head is not None and gate.verdict(head) is Verdict.OVERDUE:
            outranking = dict.fromkeys(takewhile(self._has_priority, self._ranked))
            yield from (*outranking, head)
            yield from (req for req in at_once if req not in outranking)
            return
        for req in at_once:
            yield req
            if req is not self._skipped:
                self._is_busy = True
                promised_tokens += self._at_once[req]
        for req in gate.line:
            # With nothing to run, the server does no work that could end a wait.
            if self._is_busy and gate.verdict(req, promised_tokens) is Verdict.HOLD:
                if self._metrics is not None:
                    self._metrics.line_stopped()
                return
            yield req
            if req is not self._skipped:
                self._is_busy = True
                promised_tokens += gate.line[req].new_tokens

    def _is_exempt(self, req: Req) -> bool:
        """A retracted request was admitted before, and a session holds its own KV."""
        return (
            self._has_priority(req)
            or req.retracted_stain
            or req.session is not None
            or is_health_check_request(req.rid)
        )

    def _has_priority(self, req: Req) -> bool:
        # The scheduler gives a request without one the lowest priority there is.
        enabled = self._scheduler.enable_priority_scheduling
        return enabled and abs(req.priority) < sys.maxsize

    def _look_up(self, req: Req) -> Waiter:
        return self._match(req)[0]

    def _match(self, req: Req) -> tuple[Waiter, MatchResult]:
        """With no request, so that the cache does not keep a held one's prefix."""
        key = RadixKey.from_req(req, req.origin_input_ids)
        result = self._cache.match_prefix(MatchPrefixParams(key=key))
        hit_tokens = result.device_prefix_len + result.host_hit_length
        waiter = Waiter(key.token_ids, namespace_hash(key), hit_tokens)
        return waiter, result

    def _fall_back(self, error: Exception) -> None:
        raise_if_rank_local(error)
        logger.exception("Cache-aware admission hit a bug. Admitting as stock does.")
        self.step_aside()
        if self._metrics is not None:
            self._metrics.set_state(active=False, fell_back=True)
