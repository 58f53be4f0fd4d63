"""Reads LMCache's agent traces, which have the text of each prompt and answer."""

from __future__ import annotations

from collections.abc import Iterable

import msgspec

from .arrivals import build_trace, choose_unit
from .blocks import as_words, hash_groups
from .lines import Line, decode_lines
from .reading import RawRequest, RawTrace, ReadOptions, Time
from .trace import Trace


class _TextRow(msgspec.Struct):
    input: str
    output: str | None
    timestamp: Time | None = None
    session_id: int | str | None = None


def read(lines: Iterable[Line], name: str, options: ReadOptions) -> Trace:
    raw, block = RawTrace(name), options.hashed_tokens
    for line, row in decode_lines(lines, _TextRow):
        if not (prompt := options.tokenize(row.input, True)):
            raise ValueError(f"{line}: `input` has no tokens.")
        answer = options.tokenize(row.output or "", False)
        blocks = raw.ids.chain(hash_groups(as_words(prompt + answer), block))
        session = None if row.session_id in (None, "") else str(row.session_id)
        raw.add(RawRequest(row.timestamp, len(prompt), len(answer), blocks, session))
    unit = choose_unit(raw, options, "us")
    return build_trace(raw, block, options, unit)
