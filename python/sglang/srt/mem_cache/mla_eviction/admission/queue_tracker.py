"""Tells the admission controller of the scheduler's waiting queue and its passes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from sglang.srt.constants import is_health_check_request
from sglang.srt.environ import envs
from sglang.srt.managers.req_types import FINISH_ABORT
from sglang.srt.runtime_context import get_schedule

from .. import events
from ..extension import client_timeout
from .controller import AdmissionController
from .prefixes import WaitingPrefixes

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.scheduler import Scheduler

    from ..clock import Clock
    from ..radix_cache import MLARadixCache
    from .hold_metrics import HoldMetrics


class ServerLimits(NamedTuple):
    """What admission reads from one rank's environment and sizes."""

    waiting_timeout_s: float
    transfer_timeout_s: float
    max_running_requests: int

    @staticmethod
    def of(scheduler: Scheduler) -> ServerLimits:
        return ServerLimits(
            max(envs.SGLANG_REQ_WAITING_TIMEOUT.get(), 0),
            envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get(),
            scheduler.max_running_requests,
        )


class QueueTracker:
    def __init__(
        self,
        scheduler: Scheduler,
        cache: MLARadixCache,
        clock: Clock,
        limits: ServerLimits,
        metrics: HoldMetrics | None,
    ):
        self._scheduler, self._cache = scheduler, cache
        self._clock, self._limits, self._metrics = clock, limits, metrics
        assert cache.guard.reuse is not None
        # On a prefill server a waiting request has reserved a decode server's memory,
        # and a metadata slot, of which there are two for each request that may run.
        self._only_prefills = scheduler.server_args.disaggregation_mode == "prefill"
        max_overtaken = limits.max_running_requests if self._only_prefills else None
        self.controller: AdmissionController[Req] = AdmissionController(
            cache.guard.reuse,
            cache.capacity,
            clock.now_s(),
            max_overtaken,
            get_schedule().launches_before_result,
        )
        self.prefixes = WaitingPrefixes(cache)
        self._passes = self._launches = scheduler.forward_ct
        self._ran_own_batch = False
        # Prompts whose tokens have come into the cache since the last look.
        self._stored: dict[events.Request, None] = {}

    def handlers(self) -> events.Handlers:
        return {**self.controller.handlers(), events.PrefixStored: self._on_stored}

    def set_max_hold(self, seconds: float | None) -> None:
        if self._only_prefills:
            # That timeout also has to cover the transfer.
            half_s = self._limits.transfer_timeout_s / 2
            seconds = min(seconds or half_s, half_s)
        self.controller.held.set_bounds(seconds, self._limits.waiting_timeout_s)

    def count_launch(self, batch: ScheduleBatch) -> None:
        """Tells the prefill-time estimator of a batch that is being launched."""
        self._count_skipped_passes(self._scheduler.forward_ct - 1)
        mode, prefill_time = batch.forward_mode, self.controller.prefill_time
        # Under DP attention, a rank runs idle batches while others prefill, or has its
        # decode batch relabelled as a prefill.
        self._ran_own_batch = not mode.is_idle()
        is_prefill = mode.is_extend() and batch.decoding_reqs is not batch.reqs
        own_tokens = batch.extend_num_tokens if is_prefill else 0
        flops = 0
        if batch.is_extend_in_batch and (
            not is_prefill or own_tokens < max(batch.global_num_tokens or [0])
        ):
            prefill_time.count_peer_prefill()
        elif is_prefill:
            miss = self._cache.capacity.miss_flops
            spans = zip(batch.prefix_lens, batch.extend_lens, strict=True)
            flops = sum(miss(start, start + tokens) for start, tokens in spans)
        prefill_time.count(self._ran_own_batch, flops)
        self._passes += 1

    def begin_pass(self, running_requests: int) -> None:
        scheduler, controller = self._scheduler, self.controller
        # In a pipeline, one microbatch may be empty while another is under way.
        is_busy = (
            running_requests or controller.launched or scheduler.prefill_launched_reqs
        )
        if scheduler.forward_ct == self._launches and not (
            is_busy or scheduler.chunked_req
        ):
            controller.prefill_time.count_idle()
        self._clock.count_turn(scheduler.forward_ct - self._launches)
        self._launches = scheduler.forward_ct
        self._count_skipped_passes(scheduler.forward_ct)
        controller.time_passed(self._clock.now_s(), running_requests)
        for req in list(controller.launched):
            if req.finished() or req.owner_list in (None, scheduler.waiting_queue):
                controller.end_launch(req)
        if controller.prefilling:
            self._report_evicted_prefixes()
        for req in list(controller.prefilling):
            if req.output_ids:
                controller.served(req)
            elif req.finished() or req.owner_list is None:
                controller.left(req, isinstance(req.finished_reason, FINISH_ABORT))
        self.catch_up()
        # Not after each chunk of a long prompt.
        if self._stored and scheduler.chunked_req is None:
            self._rematch_stored_prefixes()
        controller.held.plan()
        if self._metrics is not None:
            self._metrics.refresh(controller, self._clock.now_s())

    def catch_up(self) -> None:
        """Adds the requests that have joined the waiting queue since the last call."""
        waiting, requests = self._scheduler.waiting_queue, self.controller.requests
        if len(waiting) != len(requests):
            for req in [req for req in waiting if req not in requests]:
                self.add(req)

    def add(self, req: Req) -> None:
        """Hands a new waiting request to the controller. A retracted request, a
        session's turn and a health check are always ready."""
        is_exempt = (
            req.retracted_stain
            or req.session is not None
            or is_health_check_request(req.rid)
        )
        self.controller.end_launch(req)
        self.controller.prefilling.pop(req, None)
        prefix = self.prefixes.match(req)
        self.controller.arrived(
            req,
            prefix.tokens,
            prefix.namespace,
            prefix.hit_tokens,
            self.priority_of(req),
            is_exempt,
            _patience_s(req),
        )
        self._after_enqueue(req)

    def remove(self, req: Req, hung_up: bool) -> None:
        if req not in self.controller.requests:
            return
        if req.lock is not None:
            self.controller.admitted(req)
        else:
            self.controller.left(req, hung_up)
        self.prefixes.forget(req)
        if self._metrics is not None:
            self._metrics.left(req, self._clock.now_s())

    def is_still_ready(self, req: Req) -> bool:
        if req in self.controller.ready and self.prefixes.has_shrunk(req):
            self._rematch(req)
        return req in self.controller.ready

    def note_head_held(self) -> None:
        if self._metrics is not None:
            self._metrics.head_held()

    def priority_of(self, req: Req) -> int:
        """Returns its priority, of which a higher one goes first."""
        if not self._scheduler.enable_priority_scheduling:
            return 0
        low_first = self._scheduler.schedule_low_priority_values_first
        return -req.priority if low_first else req.priority

    def _count_skipped_passes(self, passes: int) -> None:
        """Counts the passes that a simulator has taken within one launch."""
        self.controller.prefill_time.count(
            self._ran_own_batch * (passes - self._passes)
        )
        self._passes = passes

    def _on_stored(self, event: events.PrefixStored) -> None:
        # No held request lacks only an answer, or a warm turn's few new tokens.
        if (request := event.request) is None or not self.controller.held:
            return
        if 2 * request.hit_tokens < len(request.prompt) > event.found_tokens:
            self._stored[request] = None

    def _rematch_stored_prefixes(self) -> None:
        """Matches again the held requests whose prefix another request has just
        cached."""
        held = [waiting.key for waiting in self.controller.held.in_order()]
        found = (self.prefixes.covered_by(each.prompt, held) for each in self._stored)
        for req in dict.fromkeys(req for reqs in found for req in reqs):
            self._rematch(req)
        self._stored.clear()

    def _report_evicted_prefixes(self) -> None:
        """Keeps the load report true after a prefill, which may have evicted a part of
        a held request's prefix."""
        for waiting in self.controller.held.in_order():
            if self.prefixes.has_shrunk(waiting.key):
                self.prefixes.match(waiting.key)

    def _rematch(self, req: Req) -> None:
        self.controller.rematched(req, self.prefixes.match(req).hit_tokens)
        self._after_enqueue(req)

    def _after_enqueue(self, req: Req) -> None:
        if req in self.controller.ready:
            self._cache.keep_for_waiting(self.prefixes[req].match)
            if self._metrics is not None:
                self._metrics.left(req, self._clock.now_s())
        elif self._metrics is not None:
            self._metrics.joined(req, self._clock.now_s())


def _patience_s(req: Req) -> float:
    """Returns how long the client says it waits for a first token. Without streaming,
    half of its timeout is left for the answer."""
    return (client_timeout.patience_s(req) or math.inf) / (1 if req.stream else 2)
