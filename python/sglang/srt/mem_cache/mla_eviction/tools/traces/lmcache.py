"""Reads LMCache's agent traces, which have the text of each prompt and answer."""

from __future__ import annotations

from collections.abc import Iterable

import msgspec

from .arrivals import choose_unit, in_order
from .blocks import as_words, hash_groups
from .lines import Line, decode_lines
from .reading import Draft, Drafts, Reading, Time
from .trace import Trace


class _Row(msgspec.Struct):
    input: str
    output: str | None
    timestamp: Time | None = None
    session_id: int | str | None = None


def read(lines: Iterable[Line], name: str, reading: Reading) -> Trace:
    drafts, block = Drafts(name), reading.hashed_tokens
    for line, row in decode_lines(lines, _Row):
        if not (prompt := reading.tokenize(row.input, True)):
            raise ValueError(f"{line}: `input` has no tokens.")
        answer = reading.tokenize(row.output or "", False)
        blocks = drafts.ids.chain(hash_groups(as_words(prompt + answer), block))
        session = None if row.session_id in (None, "") else str(row.session_id)
        drafts.add(Draft(row.timestamp, len(prompt), len(answer), blocks, session))
    unit = choose_unit(drafts, reading, "us")
    return in_order(drafts, block, reading, unit)
