"""Reads rows of lengths and `hash_ids`, as in Mooncake's traces and our recordings."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable
from typing import Annotated, cast

import msgspec

from ...observe.recording import RECORDING_VERSION, RecordedServer
from .arrivals import build_trace, choose_unit
from .blocks import as_words
from .lines import Line, decode, decode_lines
from .reading import (
    BlockTokens,
    Duration,
    RawRequest,
    RawTrace,
    ReadOptions,
    Time,
    Tokens,
)
from .trace import Trace
from .turns import with_whole_prompts

logger = logging.getLogger(__name__)

MOONCAKE_BLOCK_TOKENS, BAILIAN_BLOCK_TOKENS = 512, 16
# mypy does not accept a union where a `type` is expected.
_Server = cast("type[RecordedServer | None]", RecordedServer | None)


class _RecordedFields(msgspec.Struct):
    """Read only from our recordings. Other traces may use these names differently."""

    duration_ms: Duration | None = None
    namespace: Annotated[int, msgspec.Meta(ge=0)] | None = None
    priority: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] | None = None


class MooncakeRow(msgspec.Struct):
    """One line of a trace."""

    timestamp: Time | None = None
    # `input_length` is required. Its default only lets it follow `timestamp` in the
    # field order.
    input_length: Tokens = -1
    output_length: Tokens = -1
    hash_ids: list[int] | None = None
    # Marks a Bailian trace.
    chat_id: int | str | None = None
    # In AIPerf's traces.
    session_id: int | str | None = None
    delay: Duration | None = None
    # In our own recordings.
    block_size: BlockTokens | None = None
    version: Annotated[int, msgspec.Meta(le=RECORDING_VERSION)] = RECORDING_VERSION
    flushes: Annotated[int, msgspec.Meta(ge=0)] = 0
    # Marks a recording. Kept raw, since other traces may use the name differently.
    server: msgspec.Raw = msgspec.Raw(b"null")


def read(lines: Iterable[Line], name: str, options: ReadOptions) -> Trace:
    raw, sizes = RawTrace(name), _BlockSizeCheck()
    servers: dict[bytes, RecordedServer | None] = {}
    block, unit, is_stated, has_ids = MOONCAKE_BLOCK_TOKENS, "ms", False, False
    unanswered = 0
    for line, row in decode_lines(lines, MooncakeRow):
        unanswered += row.output_length < 0
        row.output_length = max(row.output_length, 0)
        if not raw.requests:
            if row.chat_id is not None:
                block, unit = BAILIAN_BLOCK_TOKENS, "s"
            is_stated = bool(options.block_size or row.block_size)
            block = options.block_size or row.block_size or block
        if problem := _contradiction(row, block):
            raise ValueError(f"{line}: {problem}")
        has_ids |= row.hash_ids is not None
        if row.block_size and (stated := bytes(row.server)) not in servers:
            servers[stated] = decode(row.server, _Server, f"{line}, server")
        sizes.add(line, row, block)
        request = _add(raw, row, block)
        if row.block_size and servers[stated]:
            more = decode(line.text, _RecordedFields, str(line))
            request.duration_ms, request.priority = more.duration_ms, more.priority
            request.namespace = more.namespace or 0

    if unanswered:
        logger.warning(
            "%s: rows with no `output_length`, which count with no answer: %s.",
            *(name, f"{unanswered:,}"),
        )
    if any(servers.values()):
        unit = options.time_unit or unit
    else:
        unit = choose_unit(raw, options, unit)
    trace = build_trace(raw, block, options, unit)
    if not has_ids and all(request.session is None for request in trace.requests):
        raise ValueError(
            f"{name} has no `hash_ids` or `session_id`, so nothing says which prompts "
            "share a prefix."
        )
    sizes.finish(name, block, is_stated)
    if any(server and server.has_storage for server in servers.values()):
        logger.warning(
            "%s was recorded with a storage backend, from which most of these misses "
            "would be read. `simulate` models one if you pass "
            "--hicache-storage-backend, and `replay` does not.",
            name,
        )
    # Recordings of different servers may have been joined.
    distinct = set(servers.values())
    return msgspec.structs.replace(
        trace,
        requests=with_whole_prompts(trace.requests, raw, block, options),
        server=distinct.pop() if len(distinct) == 1 else None,
    )


def trace_of(rows: Iterable[MooncakeRow], block_size: int) -> Trace:
    """Builds a trace from rows that have whole prompts, and times in milliseconds."""
    raw = RawTrace("The generated trace")
    for row in sorted(rows, key=lambda row: row.timestamp or 0.0):
        _add(raw, row, block_size)
    return build_trace(raw, block_size, ReadOptions(), "ms")


def _add(raw: RawTrace, row: MooncakeRow, block: int) -> RawRequest:
    contents = as_words((row.hash_ids or [])[: _most_ids(row, block)])
    session = None if row.session_id in (None, "") else str(row.session_id)
    lengths = row.input_length, row.output_length
    blocks = raw.ids.chain(contents, namespace=(row.flushes,))
    return raw.add(
        RawRequest(
            row.timestamp, *lengths, blocks, session, row.delay, flushes=row.flushes
        )
    )


def _most_ids(row: MooncakeRow, block: int) -> int:
    """Counts the blocks of the prompt and the answer, since ids may cover both."""
    return -(-(row.input_length + row.output_length) // block)


def _contradiction(row: MooncakeRow, block: int) -> str | None:
    if row.input_length < 0:
        return "`input_length` is missing."
    if row.input_length == 0:
        return "input_length is 0."
    if row.block_size not in (None, block):
        return f"block_size is {row.block_size}, and the trace's is {block}."
    return None


class _BlockSizeCheck:
    """Compares the ids with the lengths, as nothing else shows a wrong block size."""

    def __init__(self) -> None:
        self._rows = self._ids = self._tokens = 0
        self._short = self._long = self._uncovered_tokens = 0
        self._examples: dict[bool, str] = {}

    def add(self, line: Line, row: MooncakeRow, block: int) -> None:
        ids = len(row.hash_ids or ())
        if ids:
            self._rows += 1
            self._ids += ids
            self._tokens += row.input_length
        # A row's ids may omit the prompt's last, partial block.
        short, long = ids < row.input_length // block, ids > _most_ids(row, block)
        if short:
            self._uncovered_tokens += row.input_length - ids * block
        if ids and (short or long):
            self._short += short
            self._long += long
            self._examples.setdefault(
                long,
                f"{line}: {ids} hash_ids of {block} tokens do not fit an input_length "
                f"of {row.input_length}",
            )

    def finish(self, name: str, block: int, is_stated: bool) -> None:
        too_long = self._long > (self._rows / 2 if is_stated else 0)
        if too_long or (self._short > self._rows / 2 and not is_stated):
            each = self._tokens / self._ids
            likely = 2 ** max(0, round(math.log2(each)))
            hint = f" The file has {each:.0f} tokens per id, which suggests {likely}."
            raise ValueError(
                f"{self._examples[too_long]}. Set the trace's --block-size."
                + (hint if likely != block else "")
            )
        findings = []
        if self._uncovered_tokens:
            findings.append(
                f"{self._uncovered_tokens:,} prompt tokens have no hash id, and count "
                "as unique"
            )
        if self._long:
            findings.append(f"{self._long:,} rows have spare ids, which are dropped")
        if findings:
            logger.warning("%s: %s.", name, "; ".join(findings))
