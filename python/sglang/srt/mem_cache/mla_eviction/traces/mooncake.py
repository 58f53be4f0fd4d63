"""Reads request traces in the Mooncake and Bailian formats."""

from __future__ import annotations

import gzip
import itertools
import logging
import math
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from .recording import RECORDING_VERSION
from .trace import Request, Trace

logger = logging.getLogger(__name__)

MAX_LINE_CHARS = 4 << 20
MAX_REQUEST_TOKENS = 1 << 24
MOONCAKE_BLOCK_TOKENS, BAILIAN_BLOCK_TOKENS = 512, 16
MS_PER_UNIT = {"s": 1e3, "ms": 1.0, "us": 1e-3, "ns": 1e-6}

_Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_REQUEST_TOKENS)]


class Row(msgspec.Struct):
    """One line of a trace."""

    timestamp: float
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: list[int]
    # Marks a Bailian trace.
    chat_id: int | str | None = None
    # In our own recordings.
    block_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_REQUEST_TOKENS)] | None = None
    version: Annotated[int, msgspec.Meta(le=RECORDING_VERSION)] = RECORDING_VERSION


def read_trace(
    path: Path, block_size: int | None = None, time_unit: str | None = None
) -> Trace:
    """Raises ValueError, with the line's number, on anything it cannot be sure of."""
    rows: list[Row] = []
    for number, row in _parse_lines(path):
        if not rows:
            bailian = row.chat_id is not None
            usual = BAILIAN_BLOCK_TOKENS if bailian else MOONCAKE_BLOCK_TOKENS
            block = block_size or row.block_size or usual
            unit = time_unit or ("s" if bailian else "ms")
        if problem := _contradiction(row, block):
            raise ValueError(f"{path}, line {number}: {problem}")
        rows.append(row)
    if not rows:
        raise ValueError(f"{path} holds no requests.")
    return trace_of(rows, block, MS_PER_UNIT[unit])


def trace_of(rows: Iterable[Row], block_size: int, ms_per_unit: float = 1.0) -> Trace:
    # Rows with equal timestamps are ordered by content, so file order never matters.
    ordered = sorted(
        rows, key=lambda r: (r.timestamp, r.hash_ids, r.input_length, r.output_length)
    )
    # Bailian's ids name a block's content alone, so all ids are chained here.
    chained: dict[tuple[int, int], int] = {}
    requests = []
    for row in ordered:
        blocks = itertools.accumulate(
            row.hash_ids,
            lambda prefix, block: chained.setdefault((prefix, block), len(chained)),
            initial=-1,
        )
        requests.append(
            Request(
                (row.timestamp - ordered[0].timestamp) * ms_per_unit,
                row.input_length,
                row.output_length,
                np.fromiter(blocks, np.int64)[1:],
            )
        )
    return Trace(block_size, requests)


def _parse_lines(path: Path) -> Iterator[tuple[int, Row]]:
    decoder = msgspec.json.Decoder(Row, strict=False)
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            lines = iter(lambda: file.readline(MAX_LINE_CHARS + 1), "")
            for number, line in enumerate(lines, start=1):
                where = f"{path}, line {number}"
                if len(line) > MAX_LINE_CHARS:
                    raise ValueError(f"{where}: longer than the limit of 4 MiB.")
                if not line.strip():
                    continue
                try:
                    yield number, decoder.decode(line)
                except msgspec.DecodeError as error:
                    cut = "truncated" in str(error) and not line.endswith("\n")
                    if not cut:
                        raise ValueError(f"{where}: {error}.") from None
                    logger.warning("%s: the last line is cut short; skipped.", where)
    except UnicodeDecodeError:
        raise ValueError(
            f"{path} is not UTF-8 text. Save it as UTF-8 or, if it is gzipped, end "
            "its name in .gz."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"Cannot read {path}: {error}") from None


def _contradiction(row: Row, block: int) -> str | None:
    if not math.isfinite(row.timestamp):
        return f"timestamp is {row.timestamp}."
    if row.input_length == 0:
        return "input_length is 0."
    if row.block_size not in (None, block):
        return f"block_size is {row.block_size}, and the trace's is {block}."
    # Ids may leave out the prompt's last partial block, or run on over the answer.
    most = math.ceil((row.input_length + row.output_length) / block)
    if not row.input_length // block <= len(row.hash_ids) <= most:
        return (
            f"{len(row.hash_ids)} hash_ids of {block} tokens do not fit an "
            f"input_length of {row.input_length}. Set the trace's --block-size."
        )
    return None
