"""Reads TraceLab's sessions: a CSV file of lengths, with no hashes."""

from __future__ import annotations

import csv
import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Annotated

import msgspec
import numpy as np

from .arrivals import choose_unit, in_order
from .lines import Line
from .reading import MAX_REQUEST_TOKENS, Draft, Drafts, Duration, Reading, Time, Tokens
from .trace import Trace

logger = logging.getLogger(__name__)


class _Round(msgspec.Struct):
    session_id: str
    round_idx: Annotated[int, msgspec.Meta(ge=0)]
    # The prompt repeats this much of the last one and its answer, and adds `input_len`.
    prefix_len: Tokens
    input_len: Tokens
    output_len: Tokens
    tool_wait_after_ms: Duration = 0.0
    # Of its session.
    arrival_time: Time | None = None


def read(lines: Iterable[Line], name: str, reading: Reading) -> Trace:
    drafts, block = Drafts(name), reading.hashed_tokens
    sessions: dict[str, dict[int, _Round]] = {}
    for line, row in _rows(iter(lines)):
        if not 0 < row.prefix_len + row.input_len <= MAX_REQUEST_TOKENS:
            raise ValueError(
                f"{line}: a prompt has 1 to {MAX_REQUEST_TOKENS:,} tokens."
            )
        if (
            sessions.setdefault(row.session_id, {}).setdefault(row.round_idx, row)
            is not row
        ):
            raise ValueError(
                f"{line}: its session has had round {row.round_idx} before."
            )
    if late := [s for s, rounds in sessions.items() if rounds[min(rounds)].prefix_len]:
        logger.warning(
            "%s: sessions that begin with a `prefix_len`, which is taken for new "
            "tokens: %d, such as %r. Remove any row of totals.",
            *(name, len(late), late[0]),
        )
    for session, rounds in sessions.items():
        blocks = np.empty(0, np.int32)
        last: _Round | None = None
        for _, row in sorted(rounds.items()):
            prompt = row.prefix_len + row.input_len
            # A partial block is the same one only if nothing in it was dropped.
            if (
                last
                and row.prefix_len < last.prefix_len + last.input_len + last.output_len
            ):
                blocks = blocks[: row.prefix_len // block]
            missing = -(-(prompt + row.output_len) // block) - len(blocks)
            blocks = np.append(blocks, drafts.ids.fresh(missing))
            time = None if last else row.arrival_time
            delay_ms = last.tool_wait_after_ms if last else None
            drafts.add(Draft(time, prompt, row.output_len, blocks, session, delay_ms))
            last = row
    return in_order(drafts, block, reading, choose_unit(drafts, reading, "ms"))


def _rows(lines: Iterator[Line]) -> Iterator[tuple[Line, _Round]]:
    names: list[str] = []
    for line in lines:
        try:
            cells = [cell.strip() for cell in next(csv.reader([line.text]))]
            if not names:
                names = [cell.lower() for cell in cells]
                if "prefix_len" not in names:
                    raise ValueError("its columns must be separated by commas")
            elif any(cells):
                if len(cells) < len(names) or any(cells[len(names) :]):
                    raise ValueError(
                        f"it has {len(cells)} cells for {len(names)} columns"
                    )
                row = dict(itertools.compress(zip(names, cells, strict=False), cells))
                if "arrival_time_ms" in row:
                    row["arrival_time"] = row["arrival_time_ms"]
                yield line, msgspec.convert(row, _Round, strict=False)
        except (csv.Error, ValueError) as error:
            raise ValueError(f"{line}: {error}.") from None
