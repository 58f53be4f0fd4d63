"""The arguments that name traces and the caches to run them on."""

from __future__ import annotations

import argparse
from pathlib import Path

import msgspec

from ...traces.mooncake import MS_PER_UNIT, read_trace
from ...traces.trace import Trace
from .options import Add, number

MAX_POOL_TOKENS = 1 << 27
DEFAULT_PAGE_TOKENS = 64


def add_trace_arguments(add: Add) -> None:
    """The files, how to read them, `--pool-tokens` and `--page-size`."""
    add(
        "traces",
        type=Path,
        nargs="+",
        metavar="TRACE",
        help="recordings or other traces, optionally .gz; each has its own cache",
    )
    add(
        "--pool-tokens",
        type=number(int, 1, MAX_POOL_TOKENS),
        nargs="+",
        metavar="N",
        help="sizes to try for the pool of one data-parallel rank; by default as "
        "recorded",
    )
    add(
        "--page-size",
        type=number(int, 1),
        help=f"as on the server; by default as recorded, or {DEFAULT_PAGE_TOKENS}",
    )
    add(
        "--block-size",
        type=number(int, 1),
        help="tokens a hash id; by default 512, 16 for Bailian, or as the file says",
    )
    add(
        "--time-unit",
        choices=MS_PER_UNIT,
        help="of timestamps; by default that of the file's form",
    )


def read_traces(options: argparse.Namespace) -> list[Trace]:
    """One for each file, with its `name` and, if it was recorded, its `server`."""
    return [
        msgspec.structs.replace(
            read_trace(path, options.block_size, options.time_unit), name=str(path)
        )
        for path in options.traces
    ]


def pool_sizes(options: argparse.Namespace, trace: Trace) -> list[int]:
    if options.pool_tokens:
        return list(dict.fromkeys(options.pool_tokens))
    if trace.server is None:
        raise ValueError(
            f"{trace.name} does not note its server's pool. Pass --pool-tokens, with "
            "the tokens that one data-parallel rank holds."
        )
    return [trace.server.pool_tokens]


def page_size(options: argparse.Namespace, trace: Trace) -> int:
    recorded = trace.server.page_size if trace.server else DEFAULT_PAGE_TOKENS
    return options.page_size or recorded
