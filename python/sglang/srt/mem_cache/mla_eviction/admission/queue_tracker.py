"""Tells the admission controller of the scheduler's waiting queue and its passes."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING, NamedTuple

from sglang.srt.constants import is_health_check_request
from sglang.srt.environ import envs
from sglang.srt.managers.req_types import FINISH_ABORT

from .. import events
from ..extension import client_timeout
from ..extension.hold_time import note_hold
from .controller import AdmissionController
from .holds import Holds
from .prefill_time import PrefillTime, PrefillTimer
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
            scheduler.chunked_prefill_size or cache.capacity.device_tokens,
            max_overtaken,
        )
        self.prefixes = WaitingPrefixes(cache)
        self.holds: Holds[Req] = Holds()
        self._timer = PrefillTimer()
        self._launches = scheduler.forward_ct
        self._ran_for_peers = False
        # Prompts whose tokens have come into the cache since the last look.
        self._stored: dict[events.Request, None] = {}

    def handlers(self) -> events.Handlers:
        return {**self.controller.handlers(), events.PrefixStored: self._on_stored}

    def set_max_hold(self, seconds: float | None) -> None:
        if self._only_prefills:
            # That timeout also has to cover the transfer.
            half_s = self._limits.transfer_timeout_s / 2
            seconds = min(seconds or half_s, half_s)
        self.controller.set_bounds(seconds, self._limits.waiting_timeout_s)

    def on_launch(self, batch: ScheduleBatch) -> None:
        mode, number = batch.forward_mode, batch.forward_iter
        # Under DP attention, a rank runs idle batches while others prefill, or has its
        # decode batch relabelled as a prefill.
        is_prefill = mode.is_extend() and batch.decoding_reqs is not batch.reqs
        own_tokens = batch.extend_num_tokens if is_prefill else 0
        waits_for_peer = batch.is_extend_in_batch and (
            not is_prefill or own_tokens < max(batch.global_num_tokens or [0])
        )
        self._ran_for_peers = waits_for_peer or mode.is_idle()
        if waits_for_peer:
            self._timer.launched(number, batch.launch_ts, 0)
        elif is_prefill:
            miss = self._cache.capacity.miss_flops
            spans = zip(batch.prefix_lens, batch.extend_lens, strict=True)
            flops = sum(miss(start, start + tokens) for start, tokens in spans)
            self._timer.launched(number, batch.launch_ts, flops)

    def on_result(self, batch: ScheduleBatch) -> None:
        self._timer.finished(batch.forward_iter, time.monotonic())

    def begin_pass(self, running_requests: int) -> None:
        scheduler, controller, clock = self._scheduler, self.controller, self._clock
        passes, self._launches = (
            scheduler.forward_ct - self._launches,
            scheduler.forward_ct,
        )
        clock.count_turn(passes)
        controller.prefill_time = PrefillTime(*clock.first_ranks(self._timer.estimate))
        for_peers = self._ran_for_peers and passes > 0
        controller.time_passed(clock.now_s(), running_requests, for_peers)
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
        controller.plan()
        if self._metrics is not None:
            held = len(self.holds.delayed), controller.held.is_overrun
            self._metrics.show(controller.bound_s, *held, *controller.backlog())

    def catch_up(self) -> None:
        """Adds the requests that have joined the waiting queue since the last call."""
        waiting, requests = self._scheduler.waiting_queue, self.controller.requests
        if len(waiting) != len(requests):
            # They usually join at the back.
            joined = waiting[len(requests) :]
            if any(req in requests for req in joined):
                joined = [req for req in waiting if req not in requests]
            for req in joined:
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
        self.end_hold(req)
        if req.lock is not None:
            controller = self.controller
            order, place = controller.held.order, controller.requests[req].place()
            if order and order[0].place() < place:
                self.holds.delay_all()
            controller.admitted(req)
        else:
            self.controller.left(req, hung_up)
        self.prefixes.forget(req)

    def end_hold(self, req: Req) -> None:
        if (seconds := self.holds.left(req, self._clock.now_s())) is not None:
            note_hold(self._scheduler, req, seconds)
            if self._metrics is not None:
                self._metrics.holds.observe(seconds)

    def is_still_ready(self, req: Req) -> bool:
        if req in self.controller.ready and self.prefixes.has_shrunk(req):
            self._rematch(req)
        return req in self.controller.ready

    def priority_of(self, req: Req) -> int:
        """Returns its priority, of which a higher one goes first."""
        if not self._scheduler.enable_priority_scheduling:
            return 0
        low_first = self._scheduler.schedule_low_priority_values_first
        return -req.priority if low_first else req.priority

    def _on_stored(self, event: events.PrefixStored) -> None:
        # No held request lacks only an answer, or a warm turn's few new tokens.
        if (request := event.request) is None or not self.controller.held:
            return
        if 2 * request.hit_tokens < len(request.prompt) > event.found_tokens:
            self._stored[request] = None

    def _rematch_stored_prefixes(self) -> None:
        """Matches again the held requests whose prefix another request has just
        cached."""
        found = (self.prefixes.covered_by(each.prompt) for each in self._stored)
        for req in dict.fromkeys(req for reqs in found for req in reqs):
            if req in self.controller.held:
                self._rematch(req)
        self._stored.clear()

    def _report_evicted_prefixes(self) -> None:
        """Keeps the load report true after a prefill, which may have evicted a part of
        a held request's prefix."""
        for req in self.prefixes.all_shrunk():
            if req in self.controller.held:
                self.prefixes.match(req)

    def _rematch(self, req: Req) -> None:
        self.controller.rematched(req, self.prefixes.match(req).hit_tokens)
        self._after_enqueue(req)

    def _after_enqueue(self, req: Req) -> None:
        if req in self.controller.ready:
            self._cache.keep_for_waiting(self.prefixes[req].match)
            self.end_hold(req)
        else:
            self.holds.joined(req, self._clock.now_s())


def _patience_s(req: Req) -> float:
    """Returns how long the client says it waits for a first token. Without streaming,
    half of its timeout is left for the answer."""
    return (client_timeout.patience_s(req) or math.inf) / (1 if req.stream else 2)
