"""Watches the client's connection while a generation route works on its request."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from ..extension.client_timeout import PATIENCE_S, timeout_in
from .liveness import STREAM, Liveness, Stream
from .protocols import PROTOCOLS, Protocol
from .reply import Reply

if TYPE_CHECKING:
    from starlette.applications import Starlette
    from starlette.types import ASGIApp, Message, Receive, Scope, Send

# A client's timeout can shorten the keep-alive interval, but not below this.
SHORTEST_INTERVAL_S = 0.25
# nginx's status for a client that has hung up. Only the HTTP metrics see it.
_CLIENT_CLOSED = 499


def add_keep_alives(app: Starlette, interval_s: float, liveness: Liveness) -> None:
    """Wraps the generation routes. With an interval of 0 no keep-alive is sent, and the
    wrappers only record the client's timeout and detect hang-ups.

    This does not use `add_middleware`, because a tokenizer worker's app no longer
    accepts middleware by the time that the worker has its arguments. Wrapping the
    routes also lets the early headers pass through the CORS middleware."""
    for route in app.routes:
        if isinstance(route, Route) and route.path in PROTOCOLS:
            inner = route.app.app if isinstance(route.app, KeepAlive) else route.app
            route.app = KeepAlive(inner, PROTOCOLS[route.path], interval_s, liveness)


class KeepAlive:
    """ASGI middleware for one route."""

    def __init__(
        self, app: ASGIApp, protocol: Protocol, interval_s: float, liveness: Liveness
    ):
        self.app, self._protocol, self._interval_s = app, protocol, interval_s
        self._liveness = liveness

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            client = _Client(b"".join([c async for c in request.stream()]), receive)
        except ClientDisconnect:
            return await _note_hang_up(scope, receive, send)
        timeout_s, interval_s = timeout_in(request.headers), None
        context, stream = contextvars.copy_context(), Stream()
        if client.mode.stream and self._interval_s:
            interval_s = self._interval_for(timeout_s)
            context.run(STREAM.set, stream)
        elif not client.mode.is_detached:
            context.run(PATIENCE_S.set, timeout_s)
        reply = Reply(send, self._protocol, interval_s)
        work = context.run(
            asyncio.ensure_future, self.app(scope, client.receive, reply.send)
        )
        may_keep_alive = functools.partial(self._liveness.may_keep_alive, stream)
        try:
            await _attend(work, client, reply, may_keep_alive)
        finally:
            work.cancel()
            client.hang_up.cancel()
        if work.cancelled():
            if not reply.has_headers:
                await _note_hang_up(scope, receive, send)
        elif (error := work.exception()) is not None:
            await reply.end_after_crash()
            raise error

    def _interval_for(self, timeout_s: float | None) -> float:
        if timeout_s is None:
            return self._interval_s
        return min(self._interval_s, max(timeout_s / 2, SHORTEST_INTERVAL_S))


class _Mode(msgspec.Struct):
    """What we read of a request's body."""

    stream: bool | None = None
    background: bool | None = None

    @property
    def is_detached(self) -> bool:
        """Whether the request is meant to outlive its connection."""
        return bool(self.background and not self.stream)


class _Client:
    """Replays the already read body to the route, and then reports any disconnect."""

    def __init__(self, body: bytes, receive: Receive):
        try:
            self.mode = msgspec.json.decode(body, type=_Mode, strict=False)
        except (ValueError, RecursionError):
            # The route will report the malformed body.
            self.mode = _Mode()
        self._unread: list[Message] = [{"type": "http.request", "body": body}]
        # After the body, the only message is `http.disconnect`.
        self.hang_up = asyncio.ensure_future(receive())

    async def receive(self) -> Message:
        return (
            self._unread.pop() if self._unread else await asyncio.shield(self.hang_up)
        )


async def _attend(
    work: asyncio.Future,
    client: _Client,
    reply: Reply,
    may_keep_alive: Callable[[bool], bool],
) -> None:
    """Sends keep-alives until the route has ended or the client has hung up, and then
    waits for the route."""
    # Some ASGI servers raise OSError from a write after a hang-up.
    with contextlib.suppress(OSError):
        while not await _any_done(work, client.hang_up, timeout_s=reply.due_in_s()):
            if may_keep_alive(reply.has_headers):
                await reply.keep_alive()
            else:
                await _any_done(work, client.hang_up, timeout_s=SHORTEST_INTERVAL_S)
    # Until a stream begins, SGLang checks for a hang-up only every few seconds, so a
    # retry would arrive before the abort. Cancelling the route makes SGLang abort the
    # request at once.
    if not (reply.has_route_begun or client.mode.is_detached):
        work.cancel()
    await asyncio.wait([work])


async def _any_done(*futures: asyncio.Future, timeout_s: float | None) -> bool:
    done, _ = await asyncio.wait(
        futures, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED
    )
    return bool(done)


async def _note_hang_up(scope: Scope, receive: Receive, send: Send) -> None:
    with contextlib.suppress(OSError):
        await Response(status_code=_CLIENT_CLOSED)(scope, receive, send)
