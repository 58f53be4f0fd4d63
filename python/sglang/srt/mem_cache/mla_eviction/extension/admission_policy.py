"""Lets a policy decide which waiting requests the scheduler may admit in a pass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder


class AdmissionPolicy(ABC):
    """For `Scheduler.set_admission_policy`. Methods are listed in call order.

    A request that the policy leaves out stays in the waiting queue, in its place. So
    aborts and timeouts work as usual, and the policy can be removed at any time. All
    ranks that share the queue must get the same answers. The policy must update each
    waiting request's `num_matched_prefix_tokens`, which the load report reads.
    """

    @abstractmethod
    def begin_pass(self) -> None:
        """Called at the start of every prefill pass, even a pass that ends early."""

    @abstractmethod
    def rank(self, running_reqs: list[Req], **planner_options: Any) -> None:
        """Ranks the requests, in place of the planner's `calc_priority`."""

    @abstractmethod
    def pending(self) -> Iterable[Req]:
        """Returns the admissible requests, in any order, for the prefill delayer to
        count. With none, and no chunked request, the rank reports no prefill to
        peers."""

    @abstractmethod
    def chunked_req_limit(self, chunked_req: Req, adder: PrefillAdder) -> int | None:
        """Returns the chunked request's token limit in this pass. None is no limit."""

    @abstractmethod
    def admission_candidates(self, waiting: Iterable[Req]) -> Iterable[Req]:
        """Yields requests to admit. The scheduler stops at one that does not fit."""

    @abstractmethod
    def allows_admission(self, req: Req) -> bool:
        """Returning False ends the pass at this candidate."""

    @abstractmethod
    def mark_admission_skipped(self, req: Req) -> None:
        """Notes that the scheduler skipped `req`, such as for lack of a LoRA slot."""

    @abstractmethod
    def end_pass(self, running_batch: ScheduleBatch) -> None:
        """May clear `batch_is_full`, so that others pass a request that did not fit."""

    @abstractmethod
    def on_leave(self, reqs: list[Req]) -> None:
        """Notes requests that have left the waiting queue, admitted or not."""

    @abstractmethod
    def displaced_by(self, recv_req: Req) -> list[Req] | None:
        """Returns the waiting requests, possibly none, that a full queue should abort
        in order to accept `recv_req`. With None, the scheduler decides."""
