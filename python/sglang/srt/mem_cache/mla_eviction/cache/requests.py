"""Turns SGLang's calls into one event for each step of a request's life."""

from __future__ import annotations

import time
import weakref
from array import array
from typing import TYPE_CHECKING

import xxhash

from sglang.srt.constants import is_health_check_request
from sglang.srt.mem_cache.radix_cache import RadixKey

from ..events import Events, Request, RequestAdmitted, RequestFinished, RequestReleased

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req


def namespace_hash(key: RadixKey) -> int:
    return xxhash.xxh3_64_intdigest(ascii((key.extra_key, key.cache_salt)).encode())


class RequestLog:
    """Publishes admissions, releases and finishes, except those of health checks."""

    def __init__(self, events: Events):
        self._events = events
        self._admitted: weakref.WeakKeyDictionary[Req, Request] = (
            weakref.WeakKeyDictionary()
        )
        self._running: weakref.WeakSet[Req] = weakref.WeakSet()

    def clear(self) -> None:
        self._admitted.clear()
        self._running.clear()

    def __len__(self) -> int:
        return len(self._admitted)

    def checkpoint(self, req: Req) -> Request | None:
        """Returns the request, and publishes its admission at its first checkpoint."""
        if is_health_check_request(req.rid):
            return None
        if (request := self._admitted.get(req)) is None:
            request = self._admitted[req] = _describe(req)
            self._running.add(req)
            self._events.publish(RequestAdmitted(request, req))
            # SGLang released the request before this checkpoint, its only one.
            if req.finished():
                self._stop_running(req)
        return request

    def release(self, req: Req) -> None:
        """Publishes the request's first release, and its finish. A request that is
        released unfinished is being retracted, and will be released again later."""
        if req in self._running:
            self._stop_running(req)
        if req.finished() and not is_health_check_request(req.rid):
            request = self._admitted.get(req) or _describe(req)
            arrival_s = req.time_stats.scheduler_recv_time or time.perf_counter()
            self._events.publish(
                RequestFinished(request, req.output_ids, arrival_s, req.priority)
            )

    def direct_insert(self, key: RadixKey) -> Request:
        tokens = key.raw_token_ids()
        request = Request(tokens, namespace_hash(key), is_direct_insert=True)
        self._events.publish(RequestAdmitted(request))
        self._events.publish(RequestReleased(request, array("q")))
        return request

    def _stop_running(self, req: Req) -> None:
        self._running.remove(req)
        self._events.publish(RequestReleased(self._admitted[req], req.output_ids[:-1]))


def _describe(req: Req) -> Request:
    key = RadixKey.from_req(req, req.origin_input_ids)
    lower_tiers = req.cached_tokens_host + req.cached_tokens_storage
    on_device = req.cached_tokens - lower_tiers
    return Request(key.token_ids, namespace_hash(key), on_device, lower_tiers)
