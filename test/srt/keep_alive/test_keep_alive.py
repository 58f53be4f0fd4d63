"""The middleware before a route that a test scripts, on an in-memory connection."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import anthropic
import httpx
import httpx2
import openai
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from sglang.srt.utils.common import TypeBasedDispatcher
from sglang_mla_eviction.extension.client_timeout import PATIENCE_S
from sglang_mla_eviction.keep_alive.liveness import Liveness
from sglang_mla_eviction.keep_alive.middleware import add_keep_alives
from sglang_mla_eviction.keep_alive.protocols import PROTOCOLS

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
SOON_S, NEVER_S, BLANK = 0.001, 3600, b"\n\n"
IN_PROGRESS = b'event: response.in_progress\ndata: {"sequence_number":1}\n\n'
# On a paused server, every stream is kept alive.
PAUSED = Liveness(
    SimpleNamespace(is_pause=True, _result_dispatcher=TypeBasedDispatcher([])), 0
)


class Connection:
    """One request. `endpoint` gets the connection, and returns the response."""

    def __init__(self, endpoint, path=CHAT, interval_s=SOON_S, timeout=None, **body):
        self.sent, self._changed = [], asyncio.Condition()
        self._endpoint, self._inbox = endpoint, asyncio.Queue()
        self.body = body.get("raw") or json.dumps({"stream": True} | body).encode()
        for part, more in (self.body[:5], True), (self.body[5:], False):
            self._inbox.put_nowait(
                {"type": "http.request", "body": part, "more_body": more}
            )
        headers = [(b"x-stainless-read-timeout", timeout)] if timeout else []
        self._scope = {"type": "http", "method": "POST", "path": path}
        self._scope |= {"headers": headers, "query_string": b""}
        self.app = Starlette(routes=[Route(path, self._route, methods=["POST"])])
        add_keep_alives(self.app, interval_s, PAUSED)

    def run(self):
        work = self.app(self._scope, self._inbox.get, self._send)
        asyncio.run(asyncio.wait_for(work, 60))
        return self

    def hang_up(self):
        self._inbox.put_nowait({"type": "http.disconnect"})

    async def hears(self, count=2):
        """Waits for that many more messages."""
        total = len(self.sent) + count
        async with self._changed:
            await self._changed.wait_for(lambda: len(self.sent) >= total)

    @property
    def status(self):
        (start,) = (each for each in self.sent if "status" in each)
        return start["status"]

    @property
    def chunks(self):
        return [each["body"] for each in self.sent if each.get("body")]

    async def _route(self, request):
        self.request = request
        assert await request.body() == self.body
        return await self._endpoint(self)

    async def _send(self, message):
        assert not self.sent or self.sent[-1].get(
            "more_body", "status" in self.sent[-1]
        )
        async with self._changed:
            self.sent.append(message)
            self._changed.notify_all()


def event_stream(events):
    return StreamingResponse(events, media_type="text/event-stream")


def test_a_late_stream_follows_the_keep_alives_unchanged():
    async def endpoint(connection):
        await connection.hears(3)
        return event_stream(iter([b"data: 1\n\n", b"data: [DONE]\n\n"]))

    connection = Connection(endpoint).run()
    assert connection.status == 200 and connection.chunks[:2] == [BLANK, BLANK]
    events = [chunk for chunk in connection.chunks if chunk != BLANK]
    assert events == [b"data: 1\n\n", b"data: [DONE]\n\n"]
    assert (b"x-accel-buffering", b"no") in connection.sent[0]["headers"]


def test_no_keep_alive_splits_an_event_or_repeats_an_outdated_one():
    async def endpoint(connection):
        async def events():
            yield IN_PROGRESS
            await connection.hears()
            yield b"event: response.output_item.added\n"
            await asyncio.sleep(20 * SOON_S)
            yield b"data: {}\n\n"
            await connection.hears()

        return event_stream(events())

    text = b"".join(Connection(endpoint, RESPONSES).run().chunks).lstrip()
    before, after = text.split(b"event: response.output_item.added\ndata: {}\n\n")
    assert before.count(IN_PROGRESS) >= 3 and not before.replace(IN_PROGRESS, b"")
    assert after.startswith(2 * BLANK) and not after.strip()


@pytest.mark.parametrize(
    "options",
    [
        {"interval_s": NEVER_S},
        {"interval_s": 0},
        {"stream": False},
        {"stream": None},
        {"stream": [True]},
        {"raw": b'{"stream": true'},
        {"raw": b'{"a": ' + b"[" * 100_000},
        {"path": "/v1/embeddings"},
    ],
    ids=lambda options: str(options)[:30],
)
def test_without_a_keep_alive_an_error_keeps_its_status(options):
    async def endpoint(_):
        await asyncio.sleep(20 * SOON_S)
        return JSONResponse({"message": "no"}, 429)

    connection = Connection(endpoint, **options).run()
    assert (connection.status, connection.chunks) == (429, [b'{"message":"no"}'])


def read_with_real_client(path, content):
    def options(library):
        reply = library.Response(200, content=content)
        client = library.Client(transport=library.MockTransport(lambda _: reply))
        return {"api_key": "none", "base_url": "http://test", "http_client": client}

    request = {"model": "tiny", "stream": True}
    if path == MESSAGES:
        client = anthropic.Anthropic(**options(httpx2))
        return list(client.messages.create(**request, messages=[], max_tokens=1))
    client = openai.OpenAI(**options(httpx))
    if path == RESPONSES:
        return list(client.responses.create(**request, input=""))
    return list(client.chat.completions.create(**request, messages=[]))


@pytest.mark.parametrize("path", PROTOCOLS)
@pytest.mark.parametrize(
    "body", [{"message": "too long"}, {"error": {"message": "too long"}}, "too long"]
)
def test_a_late_error_raises_in_the_apis_own_client(path, body):
    async def endpoint(connection):
        await connection.hears()
        return JSONResponse(body, 400)

    connection = Connection(endpoint, path).run()
    assert connection.status == 200 and not connection.sent[-1].get("more_body")
    with pytest.raises((openai.APIError, anthropic.APIError), match="too long"):
        read_with_real_client(path, b"".join(connection.chunks))


@pytest.mark.parametrize("is_late", [False, True])
def test_a_crash_reaches_the_log_and_the_client(is_late):
    async def endpoint(connection):
        await connection.hears(2 * is_late)
        raise KeyError("secret")

    connection = Connection(endpoint, interval_s=SOON_S if is_late else NEVER_S)
    with pytest.raises(KeyError):
        connection.run()
    text = b"".join(connection.chunks)
    assert connection.status == (200 if is_late else 500)
    assert b"Internal Server Error" in text and b"secret" not in text


@pytest.mark.parametrize(
    "options, status",
    [
        ({"stream": False}, 499),
        ({"interval_s": 0}, 499),
        ({"interval_s": NEVER_S}, 499),
        ({}, 200),
    ],
)
def test_a_hang_up_cancels_the_route(options, status):
    cleaned_up = []

    async def endpoint(connection):
        await connection.hears(2 if status == 200 else 0)
        connection.hang_up()
        with contextlib.ExitStack() as stack:
            stack.callback(cleaned_up.append, True)
            await asyncio.sleep(NEVER_S)

    assert Connection(endpoint, **options).run().status == status and cleaned_up


def test_a_background_request_outlives_its_connection_and_sees_it_end():
    async def endpoint(connection):
        assert not await connection.request.is_disconnected()
        connection.hang_up()
        await asyncio.sleep(20 * SOON_S)
        return JSONResponse(await connection.request.is_disconnected())

    assert Connection(endpoint, stream=False, background=True).run().chunks == [b"true"]


def test_a_short_timeout_shortens_the_interval():
    async def endpoint(connection):
        await connection.hears()
        return event_stream(iter([]))

    connection = Connection(endpoint, interval_s=NEVER_S, timeout=b"1e-9").run()
    assert connection.chunks == [BLANK]


@pytest.mark.parametrize(
    "options, patience_s",
    [
        ({}, None),
        ({"interval_s": 0}, 30),
        ({"stream": False}, 30),
        ({"stream": False, "background": True}, None),
    ],
)
def test_a_timeout_counts_only_where_keep_alives_cannot_help(options, patience_s):
    async def endpoint(_):
        return JSONResponse(PATIENCE_S.get())

    connection = Connection(endpoint, timeout=b"30", **{"interval_s": 9} | options)
    assert json.loads(*connection.run().chunks) == patience_s


def test_a_second_start_replaces_the_first_interval():
    async def endpoint(_):
        await asyncio.sleep(20 * SOON_S)
        return JSONResponse(None, 400)

    add_keep_alives((connection := Connection(endpoint)).app, 0, PAUSED)
    assert connection.run().status == 400
