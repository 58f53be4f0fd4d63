"""Gives a stock Scheduler the `set_admission_policy` that the upstream series adds."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from sglang.srt.managers.schedule_policies.rankers.base import prefill_work

from .wrapping import wrap_method

if TYPE_CHECKING:
    from sglang.srt.managers.prefill_delayer import PrefillDelayerSinglePassExecutor
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder

    from ..extension.admission_policy import AdmissionPolicy


def set_admission_policy(scheduler: Scheduler, policy: AdmissionPolicy | None) -> None:
    if isinstance(scheduler.schedule_planner, PlannerStandIn):
        scheduler.schedule_planner.remove()
    if policy is not None:
        PlannerStandIn(scheduler, policy)


class PlannerStandIn:
    """Replaces the planner and four of the scheduler's methods, until `remove`."""

    # Makes the scheduler call `admission_candidates`, and report the requests it skips.
    bounded_lpm_active = True

    def __init__(self, scheduler: Scheduler, policy: AdmissionPolicy):
        self._scheduler, self._planner = scheduler, scheduler.schedule_planner
        self._policy = policy
        self._adder: PrefillAdder | None = None
        self._pending_requests = 0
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
        wrap_method(scheduler.waiting_queue, "reorder", self._reorder)

    def remove(self) -> None:
        vars(self._scheduler).update(self._stock)
        del self._scheduler.waiting_queue.reorder
        self._planner.on_bounded_lpm_state_change = self._on_lpm_change
        self._on_lpm_change(self._planner.bounded_lpm_active)

    # ---- The scheduler's own methods ----

    def _plan_prefill(
        self,
        prefill_delayer_single_pass: PrefillDelayerSinglePassExecutor | None,
        running_batch: ScheduleBatch,
    ) -> tuple[ScheduleBatch | None, ScheduleBatch]:
        delayer = prefill_delayer_single_pass
        self._policy.begin_pass()
        if delayer is not None:
            # Held requests would make the delayer expect a batch that will not come.
            self._pending_requests = sum(1 for _ in self._policy.pending())
            delayer._waiting_queue_len = self._pending_requests
            if not self._pending_requests and self._scheduler.chunked_req is None:
                delayer = None
        planned = self._stock["_get_new_batch_prefill_raw"](delayer, running_batch)
        if self._scheduler.schedule_planner is self:
            self._policy.end_pass(planned[1])
        return planned

    def _pending_tokens(self) -> int:
        scheduler, pending = self._scheduler, 0
        budget = scheduler.prefill_delayer._coalesce_params.chunk
        if (chunked := scheduler.chunked_req) is not None:
            pending = len(chunked.full_untruncated_fill_ids) - chunked.prefix_len
        for req in self._policy.pending():
            if pending >= budget:
                break
            pending += prefill_work(scheduler.tree_cache, req)
        return min(pending, budget)

    def _abort_on_queued_limit(self, recv_req: Req) -> bool:
        scheduler, limit = self._scheduler, self._scheduler.max_queued_requests
        is_full = limit is not None and len(scheduler.waiting_queue) >= limit
        if is_full and (displaced := self._policy.displaced_by(recv_req)) is not None:
            for req in displaced:
                scheduler._abort_unavailable(req, message="The request queue is full.")
            return False
        return self._stock["_abort_on_queued_limit"](recv_req)

    def _noting_adder_class(self) -> Any:
        """Returns a replacement for `get_prefill_adder_class`, whose class records each
        pass's adder in `self._adder`."""
        stand_in = self

        class Noted(self._scheduler.get_prefill_adder_class()):  # type: ignore[misc]
            def __init__(self, *args: Any, **kwargs: Any):
                super().__init__(*args, **kwargs)
                stand_in._adder = self
                if self.prefill_delayer_single_pass is not None:
                    self.waiting_queue_len = stand_in._pending_requests

        return lambda: Noted

    def _reorder(self, original: Callable[..., None], reqs: Iterable[Req]) -> None:
        # `calc_priority` returns the queue itself, so there is nothing to reorder.
        # SGLang would scan the whole queue to find that out.
        if reqs is not self._scheduler.waiting_queue:
            original(reqs)

    def _on_leave(self, reqs: list[Req]) -> None:
        self._planner.retire_waiting_members(reqs)
        self._policy.on_leave(reqs)

    # ---- The planner's methods ----

    def poll_storage_prefetches(self, waiting_queue: Iterable[Req]) -> None:
        self._planner.poll_storage_prefetches(waiting_queue)

    def calc_priority(
        self, waiting: Iterable[Req], running_reqs: list[Req], **options: Any
    ) -> Iterable[Req]:
        self._policy.rank(running_reqs, **options)
        return waiting

    def chunked_req_limit(self, chunked_req: Req, *_: Any, **__: Any) -> int | None:
        assert self._adder is not None
        return self._policy.chunked_req_limit(chunked_req, self._adder)

    def admission_candidates(self, waiting: Iterable[Req]) -> Iterable[Req]:
        return self._policy.admission_candidates(waiting)

    def allows_admission(self, req: Req) -> bool:
        return self._policy.allows_admission(req)

    def mark_admission_skipped(self, req: Req) -> None:
        self._policy.mark_admission_skipped(req)

    def waiting_queue_prefix_matched(self, waiting_queue: Iterable[Req]) -> bool:
        """Tells the load report that the policy has matched every waiting request."""
        return True
