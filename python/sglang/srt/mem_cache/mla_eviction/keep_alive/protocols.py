"""The keep-alive and the in-stream error format of each streaming API."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

# Blank lines reset any timeout that counts bytes, and SSE parsers skip them. An SSE
# comment would break SGLang's benchmark, which parses every non-blank line as JSON. An
# empty chunk would have a different id from the answer, and a client might time it as a
# token.
_BLANK = b"\n\n"
_PING = b'event: ping\ndata: {"type":"ping"}\n\n'
_IN_PROGRESS = b"event: response.in_progress\n"

Error = dict[str, Any]


class Protocol(NamedTuple):
    # Builds a keep-alive from the last event sent, which is empty before the first
    # event.
    keep_alive: Callable[[bytes], bytes]
    # Builds the events that end the stream, from an error and its HTTP status.
    error_events: Callable[[Error, int], bytes]


def parse_error(body: bytes) -> Error:
    """Returns the error in a response's body. SGLang nests it on some routes only."""
    try:
        parsed = msgspec.json.decode(body)
    except msgspec.DecodeError:
        parsed = None
    error = parsed.get("error", parsed) if isinstance(parsed, dict) else None
    if isinstance(error, dict) and "message" in error:
        return error
    return {"message": body.decode(errors="replace")}


def _event(name: str | None, data: dict[str, Any]) -> bytes:
    head = f"event: {name}\n".encode() if name else b""
    return head + b"data: " + msgspec.json.encode(data) + b"\n\n"


def _completion_error(error: Error, status: int) -> bytes:
    return _event(None, {"error": {"code": status} | error}) + b"data: [DONE]\n\n"


def _messages_error(error: Error, _: int) -> bytes:
    return _event("error", {"type": "error", "error": {"type": "api_error"} | error})


def _responses_error(error: Error, status: int) -> bytes:
    fields = {"code": str(status), "message": error["message"], "param": None}
    # The `openai` client raises only for the nested form.
    data = {"type": "error", "sequence_number": 0, **fields, "error": error}
    return _event("error", data)


def _responses_keep_alive(last_event: bytes) -> bytes:
    """Repeats `response.in_progress`, since only events reset Codex's idle timeout.
    Once output has begun, the empty response in that event would be out of date, so
    blank lines are sent instead."""
    return last_event if last_event.startswith(_IN_PROGRESS) else _BLANK


_COMPLETIONS = Protocol(lambda _: _BLANK, _completion_error)
PROTOCOLS = {
    "/generate": _COMPLETIONS,
    "/v1/chat/completions": _COMPLETIONS,
    "/v1/completions": _COMPLETIONS,
    "/v1/messages": Protocol(lambda _: _PING, _messages_error),
    "/v1/responses": Protocol(_responses_keep_alive, _responses_error),
}
