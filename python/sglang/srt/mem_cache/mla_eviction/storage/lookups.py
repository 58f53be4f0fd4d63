"""Starts waiting requests' storage lookups in queue order, instead of on arrival.

SGLang starts a lookup for each request that arrives, until ongoing reads take half of
the host tier, and prefills the remaining requests from scratch. Pages that were read
are not locked, so in a long queue a context can be evicted again before its request
runs. Here a lookup waits while too many tokens have been read ahead for requests that
are not admitted yet.
"""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from sglang.srt.runtime_context import get_memory

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle

    from ..clock import Clock
    from ..radix_cache import MLARadixCache

# The share of the host's capacity beyond the device that read-ahead may take. The rest
# is for the other waiting requests' contexts, and for pages on their way to storage.
_READ_AHEAD_SHARE = 0.5
# A request's negated priority and its arrival time. The lowest tuple goes first.
Place = tuple[int, float]


class Lookups:
    def __init__(self, scheduler: Scheduler, cache: MLARadixCache, clock: Clock):
        self._scheduler, self._cache, self._clock = scheduler, cache, clock
        # The requests that wait for a lookup to start, in their order.
        self._deferred: list[Req] = []
        self._places: dict[Req, Place] = {}
        self._deferred_at_s: dict[Req, float] = {}
        # By rid, the requests whose lookup has started. SGLang may repeat these
        # lookups.
        self._started: dict[str, Req] = {}
        # The requests whose lookup or read is in progress, oldest first.
        self._fetching: dict[Req, None] = {}
        # The prompt tokens of each deferred request whose lookup has started, until the
        # request is admitted or turns out not to be warm.
        self._read_ahead: dict[Req, int] = {}
        self._read_ahead_tokens = 0
        # How often each request has lost its cached prefix while it waited.
        self._repeats: Counter[Req] = Counter()
        self._is_store_hung = False
        cache.may_prefetch = self._may_prefetch

    def close(self) -> None:
        """Hands control of the lookups back to SGLang."""
        self._cache.may_prefetch = None
        for req in self._scheduler.waiting_queue:
            if req.rid not in self._started:
                self._scheduler._prefetch_kvcache(req)

    def defer(self, req: Req, place: Place) -> None:
        self._reset(req)
        self._places[req], self._deferred_at_s[req] = place, self._clock.now_s()
        bisect.insort(self._deferred, req, key=self._places.__getitem__)

    def is_deferred(self, req: Req) -> bool:
        return req in self._places

    def start(self, req: Req) -> None:
        self._started[req.rid] = req
        self._scheduler._prefetch_kvcache(req)

    def start_deferred(self) -> Iterator[tuple[Req, float]]:
        """Starts the deferred lookups that the host has room for. Yields each request
        with the seconds that it waited."""
        while self._deferred and self._has_room_for(self._deferred[0]):
            req = self._deferred[0]
            waited_s = self._clock.now_s() - self._deferred_at_s[req]
            self._reset(req)
            self._read_ahead[req] = len(req.origin_input_ids)
            self._read_ahead_tokens += self._read_ahead[req]
            self.start(req)
            is_ongoing = self._cache.has_ongoing_prefetch(req.cache_request_handle)
            if self._cache.is_write_back and not is_ongoing:
                self._start_below_device_prefix(req)
            self._fetching[req] = None
            yield req, waited_s

    def _has_room_for(self, req: Req) -> bool:
        tokens = self._read_ahead_tokens + len(req.origin_input_ids)
        most_tokens = _READ_AHEAD_SHARE * self._cache.capacity.host_tokens
        if self._read_ahead and tokens > most_tokens:
            return False
        return not self._cache.cache_controller.prefetch_rate_limited()

    def _start_below_device_prefix(self, req: Req) -> None:
        """Copies the request's device-only prefix to the host, and starts the lookup
        again. SGLang looks nothing up below a prefix that is only on the device, such
        as a shared system prompt under write-back."""
        cache = self._cache
        if not (cache.is_root(req.last_node) or cache.is_backuped(req.last_node)):
            for step in cache.nodes.path(req.last_node):
                if not cache.is_backuped(step.node_id):
                    cache.backup_node_for_write_back(step.node_id)
            self.start(req)

    def find_ended(self) -> list[Req]:
        """Returns the requests whose lookup and read have ended, and for which `ended`
        has not been called yet."""
        is_ongoing = self._cache.has_ongoing_prefetch
        ended = [r for r in self._fetching if not is_ongoing(r.cache_request_handle)]
        self._is_store_hung &= not ended
        return ended

    def ended(self, req: Req, is_warm: bool) -> None:
        """Call this after a request's lookup has ended and its prefix has been
        matched."""
        self._fetching.pop(req, None)
        # SGLang repeats a lookup only if the match falls below this.
        req.storage_prefetch_last_match_len = req.num_matched_prefix_tokens
        if not is_warm:
            self._end_read_ahead(req)

    def may_repeat(self, req: Req) -> bool:
        """Counts another lookup, and returns whether SGLang's retry limit allows it.

        The request's `storage_prefetch_retry_attempts` cannot serve as the count.
        SGLang also raises it each time it polls storage for the prompt's new tokens, so
        it reaches the limit within the request's first seconds in the queue.
        """
        self._repeats[req] += 1
        most = get_memory().hicache_storage_prefetch_retry_max_attempts
        return self._repeats[req] <= most

    def poll(self, req: Req, is_late: bool) -> bool:
        """Whether the request has stopped waiting for storage.

        SGLang's timeout for a read runs from the first poll. Reads are serial, so only
        the oldest read is polled. Otherwise a slow disk would time out every read that
        is queued behind the oldest. If the oldest times out with nothing read, the
        store counts as hung, and no request waits longer than it would under stock.
        """
        cache, handle = self._cache, req.cache_request_handle
        is_late |= self._is_store_hung or cache.prefetch_stop_policy == "best_effort"
        if self.is_deferred(req):
            return is_late
        if (ongoing := cache.ongoing_prefetch.get(handle)) is None:
            return True
        oldest = next((r for r in self._fetching if r in self._read_ahead), req)
        if not (is_late or req is oldest):
            return False
        if has_ended := cache.check_prefetch_progress(handle):
            read = ongoing.operation
            self._is_store_hung = read.deadline_expired and not read.completed_tokens
        return has_ended

    def _end_read_ahead(self, req: Req) -> None:
        self._read_ahead_tokens -= self._read_ahead.pop(req, 0)

    def forget(self, req: Req) -> None:
        self._reset(req)
        self._repeats.pop(req, None)

    def _reset(self, req: Req) -> None:
        """Drops the request's current lookup, but keeps its count of repeats."""
        if req in self._places:
            self._deferred.remove(req)
            del self._places[req], self._deferred_at_s[req]
        self._started.pop(req.rid, None)
        self._fetching.pop(req, None)
        self._end_read_ahead(req)

    def _may_prefetch(self, handle: CacheRequestHandle) -> bool:
        if (req := self._started.get(handle.rid)) is not None:
            self._fetching[req] = None
        return req is not None
