"""Reports the scheduler's waiting queue and passes to the admission controller."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING, NamedTuple

from sglang.srt.constants import is_health_check_request
from sglang.srt.environ import envs
from sglang.srt.managers.req_types import FINISH_ABORT
from sglang.srt.runtime_context import get_disagg

from .. import events
from ..extension import client_timeout
from ..extension.hold_time import note_hold
from ..storage.lookups import Lookups
from .controller import AdmissionController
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
    """The limits that admission derives from one rank's environment and settings."""

    waiting_timeout_s: float
    longest_hold_s: float
    max_overtaken: int | None

    @staticmethod
    def of(scheduler: Scheduler) -> ServerLimits:
        timeout_s = max(envs.SGLANG_REQ_WAITING_TIMEOUT.get(), 0)
        if get_disagg().disaggregation_mode != "prefill":
            return ServerLimits(timeout_s, 0, None)
        # On a prefill server, a waiting request already holds memory on the decode
        # server, and a metadata slot, of which there are twice `max_running_requests`.
        # So limit the number of held requests, and leave half of the decode server's
        # timeout for the prefill and the KV transfer.
        half_s = envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get() / 2
        return ServerLimits(timeout_s, half_s, scheduler.max_running_requests)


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
        assert cache.supervisor.reuse is not None
        self.controller: AdmissionController[Req] = AdmissionController(
            cache.supervisor.reuse,
            cache.capacity,
            clock.now_s(),
            scheduler.chunked_prefill_size or cache.capacity.device_tokens,
            self._on_hold_end,
            limits.max_overtaken,
        )
        self.prefixes = WaitingPrefixes(cache)
        self._lookups = Lookups(scheduler, cache, clock)
        # The ready requests that are not offered until their lookup has ended.
        self._awaiting_storage: set[Req] = set()
        self._timer = PrefillTimer()
        self._launches, self._stalled_s = scheduler.forward_ct, 0.0
        # Requests whose prompts have been cached since `_follow_the_cache` last
        # checked.
        self._stored: dict[events.Request, None] = {}

    def handlers(self) -> events.Handlers:
        return {**self.controller.handlers(), events.PrefixStored: self._on_stored}

    def close(self) -> None:
        self._lookups.close()
        for waiting in self.controller.held.order:
            self.controller.end_hold(waiting)

    def set_max_hold(self, seconds: float | None) -> None:
        if longest_s := self._limits.longest_hold_s:
            seconds = min(seconds or longest_s, longest_s)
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
        if waits_for_peer or mode.is_idle():
            self._timer.launched(number, batch.launch_ts, 0)
        elif is_prefill:
            miss = self._cache.capacity.miss_flops
            spans = zip(batch.prefix_lens, batch.extend_lens, strict=True)
            flops = sum(miss(start, start + tokens) for start, tokens in spans)
            self._timer.launched(number, batch.launch_ts, flops)

    def on_result(self, batch: ScheduleBatch) -> None:
        launches = self._scheduler.forward_ct
        self._timer.finished(batch.forward_iter, time.monotonic(), launches)

    def begin_pass(self, running: int) -> None:
        scheduler, controller, clock = self._scheduler, self.controller, self._clock
        clock.count_turn(scheduler.forward_ct - self._launches)
        measured = clock.first_ranks((self._timer.stalled_s, *self._timer.estimate))
        stalled_s, *estimate = measured or [0.0]
        controller.prefill_time = PrefillTime(*estimate)
        controller.time_passed(clock.now_s(), running, stalled_s - self._stalled_s)
        self._launches, self._stalled_s = scheduler.forward_ct, stalled_s
        for req in list(controller.launched):
            if req.finished() or req.owner_list in (None, scheduler.waiting_queue):
                controller.end_launch(req)
        was_prefilling = bool(controller.prefilling)
        for req in list(controller.prefilling):
            if req.output_ids:
                controller.served(req)
            elif req.finished() or req.owner_list is None:
                controller.left(req, isinstance(req.finished_reason, FINISH_ABORT))
        self.catch_up()
        self._follow_the_cache(was_prefilling)
        if self._cache.capacity.has_storage:
            self._follow_storage()
        controller.update_deadlines()
        if self._metrics is not None:
            held = controller.held.delayed_requests, controller.held.is_overrun
            self._metrics.show(controller.bound_s, *held, *controller.backlog())

    def catch_up(self) -> None:
        """Adds the requests that have joined the waiting queue since the last call."""
        waiting, requests = self._scheduler.waiting_queue, self.controller.requests
        if len(waiting) != len(requests):
            # New requests usually join at the back.
            joined = waiting[len(requests) :]
            if any(req in requests for req in joined):
                joined = [req for req in waiting if req not in requests]
            for req in joined:
                self.add(req)
                if self._cache.capacity.has_storage and not self._defer_if_cold(req):
                    self._lookups.start(req)

    def add(self, req: Req) -> None:
        """Hands a new waiting request to the controller. A retracted request, a
        session's turn and a health check are always ready."""
        is_exempt = req.retracted_stain or req.session is not None
        self.controller.end_launch(req)
        self.controller.prefilling.pop(req, None)
        prefix = self.prefixes.match(req)
        self.controller.arrived(
            req,
            prefix.tokens,
            prefix.namespace,
            prefix.hit_tokens,
            self.priority_of(req),
            is_exempt or is_health_check_request(req.rid),
            _patience_s(req),
        )
        self._protect_if_ready(req)

    def remove(self, req: Req, hung_up: bool) -> None:
        if req not in self.controller.requests:
            return
        if req.lock is not None:
            self.controller.admitted(req)
        else:
            self.controller.left(req, hung_up)
        self.prefixes.forget(req)
        self._lookups.forget(req)
        self._awaiting_storage.discard(req)

    def is_still_ready(self, req: Req) -> bool:
        if req in self._awaiting_storage:
            is_overdue = self.controller.is_overdue(req)
            if not self._lookups.poll(req, is_overdue):
                return False
            if self._lookups.is_deferred(req):
                return True
            self._end_lookup(req)
        if req in self.controller.ready and self.prefixes.has_shrunk(req):
            self._rematch(req)
            if self._cache.capacity.has_storage and self._lookups.may_repeat(req):
                self._defer_if_cold(req)
        return req in self.controller.ready and req not in self._awaiting_storage

    def priority_of(self, req: Req) -> int:
        """Returns the request's priority, signed so that higher values go first."""
        if not self._scheduler.enable_priority_scheduling:
            return 0
        low_first = self._scheduler.schedule_low_priority_values_first
        return -req.priority if low_first else req.priority

    def _on_hold_end(self, req: Req, seconds: float) -> None:
        note_hold(req, seconds)
        if self._metrics is not None:
            self._metrics.holds.observe(seconds)

    def _on_stored(self, event: events.PrefixStored) -> None:
        # Ignore inserts that add only an answer or a warm turn's few new tokens, since
        # those are too small to make a held request warm.
        if (request := event.request) is None or not self.controller.held:
            return
        if 2 * request.hit_tokens < len(request.prompt) > event.found_tokens:
            self._stored[request] = None

    def _follow_the_cache(self, was_prefilling: bool) -> None:
        """Matches again the held requests whose prefix may have changed."""
        held = self.controller.held
        # A prefill may have evicted part of a held request's prefix, and SGLang's load
        # report needs the new length.
        for req in self.prefixes.all_shrunk() if was_prefilling else ():
            if req in held:
                self.prefixes.match(req)
        # Another request may have cached a held request's prefix. Wait until a chunked
        # prefill has ended, to avoid matching again after every chunk.
        if self._stored and self._scheduler.chunked_req is None:
            found = (self.prefixes.covered_by(each.prompt) for each in self._stored)
            for req in dict.fromkeys(req for reqs in found for req in reqs):
                if req in held:
                    self._rematch(req)
            self._stored.clear()

    def _defer_if_cold(self, req: Req) -> bool:
        if is_cold := self.controller.await_storage(req):
            self._awaiting_storage.add(req)
            self._lookups.defer(req, self.controller.requests[req].place())
        return is_cold

    def _follow_storage(self) -> None:
        for req in self._lookups.find_ended():
            self._end_lookup(req)
        for req, waited_s in self._lookups.start_deferred():
            if waited_s:
                self._on_hold_end(req, waited_s)

    def _end_lookup(self, req: Req) -> None:
        hit_tokens = self.prefixes.match(req).hit_tokens
        if req in self._awaiting_storage or req in self.controller.held:
            self._awaiting_storage.discard(req)
            self.controller.looked_up(req, hit_tokens)
        self._lookups.ended(req, is_warm=self.controller.requests[req].is_warm)
        self._protect_if_ready(req)

    def _rematch(self, req: Req) -> None:
        self.controller.rematched(req, self.prefixes.match(req).hit_tokens)
        self._protect_if_ready(req)

    def _protect_if_ready(self, req: Req) -> None:
        if req in self.controller.ready:
            self._cache.keep_for_waiting(self.prefixes[req].match)


def _patience_s(req: Req) -> float:
    """Returns how long the client says it waits for a first token. Without streaming,
    half of its timeout is left for the answer."""
    return (client_timeout.patience_s(req) or math.inf) / (1 if req.stream else 2)
