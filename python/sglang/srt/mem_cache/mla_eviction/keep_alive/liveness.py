"""Decides, in the HTTP process, whether the server is still working on a stream."""

from __future__ import annotations

import math
import time
from contextvars import ContextVar
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from sglang.srt.managers.io_struct import HealthCheckOutput, tokenized_requests
from sglang.srt.utils.common import TypeBasedDispatcher

from .heartbeats import named_in

if TYPE_CHECKING:
    from sglang.srt.managers.tokenizer_manager import TokenizerManager


class Stream:
    """What one HTTP request has sent to the schedulers."""

    def __init__(self) -> None:
        self.rids: list[str] = []
        # The time from which the heartbeat timeout counts.
        self.alive_s = -math.inf
        self.is_accepted = False


# The current request's stream. The middleware sets it in the request's task.
STREAM: ContextVar[Stream | None] = ContextVar("stream", default=None)


class Liveness:
    """Follows the heartbeats that reach one tokenizer manager."""

    def __init__(self, manager: TokenizerManager, timeout_s: float):
        self._manager, self._timeout_s = manager, timeout_s
        self._streams: WeakValueDictionary[str, Stream] = WeakValueDictionary()
        # The timestamp of the last message that the manager received, and the time at
        # which the first stream after that message was sent to the schedulers.
        self._last_message: float | None = None
        self._unanswered_s = 0.0
        # If two handlers have the same type, `+=` keeps the first, so ours goes first.
        handlers = TypeBasedDispatcher([(HealthCheckOutput, self._on_heartbeat)])
        handlers += manager._result_dispatcher
        manager._result_dispatcher = handlers

    def on_dispatch(self, message: object) -> None:
        """Records the requests that the manager sends to the schedulers. A scheduler
        receives requests only between passes, so a new request gets as long to appear
        in a heartbeat as a health check gets to be answered."""
        if (stream := STREAM.get()) is None:
            return
        for request in tokenized_requests(message):
            if self._last_message != self._manager.last_receive_tstamp:
                self._last_message = self._manager.last_receive_tstamp
                self._unanswered_s = time.monotonic()
            stream.rids.append(request.rid)
            stream.alive_s = max(stream.alive_s, self._unanswered_s)
            self._streams[request.rid] = stream

    def may_keep_alive(self, stream: Stream, has_status: bool) -> bool:
        """Whether the stream may get a keep-alive now. `has_status` says whether the
        HTTP status has been sent. If not, a keep-alive also commits the reply to a
        200."""
        manager = self._manager
        if manager.is_pause:
            return True
        states = map(manager.rid_to_state.get, stream.rids)
        if all(state is None or state.finished for state in states):
            # No scheduler has the request. The route handler is still running, and may
            # yet fail with a status that clients retry.
            lock = manager.model_update_lock
            return has_status or lock._writer_active or lock._waiting_writers > 0
        has_queue_limit = manager.server_args.max_queued_requests is not None
        if has_queue_limit and not (has_status or stream.is_accepted):
            return False
        return time.monotonic() - stream.alive_s < self._timeout_s

    def _on_heartbeat(self, message: HealthCheckOutput) -> None:
        now_s = time.monotonic()
        for rid in named_in(message):
            if (stream := self._streams.get(rid)) is not None:
                stream.alive_s, stream.is_accepted = now_s, True
