"""Whether anything is alive behind a stream, as its HTTP process can tell."""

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
        # Its scheduler's silence counts from here.
        self.alive_s = -math.inf
        self.is_accepted = False


# The HTTP server sets it for the task that handles a request.
STREAM: ContextVar[Stream | None] = ContextVar("stream", default=None)


class Liveness:
    """Follows the heartbeats that reach one tokenizer manager."""

    def __init__(self, manager: TokenizerManager, timeout_s: float):
        self._manager, self._timeout_s = manager, timeout_s
        self._streams: WeakValueDictionary[str, Stream] = WeakValueDictionary()
        # When a stream was first sent after the manager's last message came in.
        self._last_message: float | None = None
        self._unanswered_s = 0.0
        # Of two handlers for one type, the first stays.
        handlers = TypeBasedDispatcher([(HealthCheckOutput, self._on_heartbeat)])
        handlers += manager._result_dispatcher
        manager._result_dispatcher = handlers

    def on_dispatch(self, message: object) -> None:
        """Sees what the manager sends to the schedulers. They take a request in only
        between passes, so it has as long to be named as a health check would."""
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
        """Without `has_status`, a keep-alive would also promise the client a 200."""
        manager = self._manager
        if manager.is_pause:
            return True
        states = map(manager.rid_to_state.get, stream.rids)
        if all(state is None or state.finished for state in states):
            # The route is at work, and may yet fail with a status that clients retry.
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
