"""One reply, which both its route and the keep-alives write to."""

from __future__ import annotations

import asyncio
import time
from http import HTTPStatus
from typing import TYPE_CHECKING

from .protocols import Protocol, parse_error

if TYPE_CHECKING:
    from starlette.types import Message, Send

_START, _BODY = "http.response.start", "http.response.body"
_EVENT_STREAM = b"text/event-stream"
# Without this header, nginx keeps small writes in its buffers.
_UNBUFFERED = (b"x-accel-buffering", b"no")
_EARLY_HEADERS = (
    (b"content-type", _EVENT_STREAM + b"; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    _UNBUFFERED,
)


class Reply:
    """Forwards what the route sends. If a keep-alive is due before the route has sent
    its headers, this class opens the stream itself, and turns a later error response
    into a stream event."""

    def __init__(self, send: Send, protocol: Protocol, interval_s: float | None):
        """With an `interval_s` of None, the route's messages pass through unchanged."""
        self._send, self._protocol, self._interval_s = send, protocol, interval_s
        # A write may block until the client reads, and no other write may overtake it.
        self._lock = asyncio.Lock()
        self._sent_s = time.monotonic()
        self._last_event = b""
        # The status and the body so far of a non-streaming response that the route
        # began after a keep-alive had opened the stream.
        self._error_status: int | None = None
        self._error_body = b""
        self.has_headers = self.has_route_begun = False

    def due_in_s(self) -> float | None:
        """Returns the time until the next keep-alive, or None if none will come."""
        if self._interval_s is None:
            return None
        return self._sent_s + self._interval_s - time.monotonic()

    async def send(self, message: Message) -> None:
        """The route's ASGI `send`."""
        async with self._lock:
            if message["type"] == _START:
                await self._start(message)
            elif self._error_status is None:
                await self._write(message)
            else:
                self._error_body += message.get("body", b"")
                if not message.get("more_body"):
                    await self._write_error(self._error_body, self._error_status)

    async def keep_alive(self) -> None:
        """Sends a keep-alive if one is due."""
        async with self._lock:
            if (due_in_s := self.due_in_s()) is None or due_in_s > 0:
                return
            self._sent_s = time.monotonic()
            if not self.has_headers:
                self.has_headers = True
                headers = list(_EARLY_HEADERS)
                await self._send({"type": _START, "status": 200, "headers": headers})
            # Never send a keep-alive in the middle of a partly written event.
            if not self._last_event or self._last_event.endswith(b"\n\n"):
                body = self._protocol.keep_alive(self._last_event)
                await self._send({"type": _BODY, "body": body, "more_body": True})

    async def end_after_crash(self) -> None:
        """Sends an error event in place of the 500 that the client would have received
        if a keep-alive had not sent the headers already."""
        if self.has_headers and not self.has_route_begun:
            status = HTTPStatus.INTERNAL_SERVER_ERROR
            await self._write_error(status.phrase.encode(), status.value)

    async def _start(self, message: Message) -> None:
        self.has_route_begun = True
        headers = message.get("headers", ())
        is_stream = dict(headers).get(b"content-type", b"").startswith(_EVENT_STREAM)
        if self.has_headers:
            self._error_status = None if is_stream else message["status"]
            return
        if not is_stream:
            self._interval_s = None
        elif self._interval_s is not None:
            message = {**message, "headers": [*headers, _UNBUFFERED]}
        self.has_headers = True
        await self._send(message)

    async def _write(self, message: Message) -> None:
        if body := message.get("body"):
            self._last_event, self._sent_s = bytes(body), time.monotonic()
        if not message.get("more_body"):
            self._interval_s = None
        await self._send(message)

    async def _write_error(self, body: bytes, status: int) -> None:
        events = self._protocol.error_events(parse_error(body), status)
        await self._write({"type": _BODY, "body": events})
