"""The arguments that name traces and the caches to run them on."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import logging
from pathlib import Path

from ..traces.arrivals import MS_PER_UNIT
from ..traces.forms import read_trace
from ..traces.reading import (
    MAX_POOL_TOKENS,
    MAX_REQUEST_TOKENS,
    MS_PER_TOKEN,
    NoRequests,
    ReadOptions,
)
from ..traces.tokenizer import tokenize
from ..traces.trace import Trace
from .options import Add, number

logger = logging.getLogger(__name__)

DEFAULT_PAGE_TOKENS = 64


def add_trace_arguments(add: Add) -> None:
    """Adds the positional trace files, and the options of `add_trace_options`."""
    add(
        "traces",
        type=Path,
        nargs="+",
        metavar="TRACE",
        help="recordings, SGLang request logs or other traces, as files (optionally "
        ".gz) or folders; each trace gets its own cache",
    )
    add_trace_options(add, pool_default="as recorded")


def add_trace_options(add: Add, pool_default: str) -> None:
    """Adds the options for reading traces, `--pool-tokens` and `--page-size`."""
    add(
        "--pool-tokens",
        type=number(int, 1, MAX_POOL_TOKENS),
        nargs="+",
        metavar="N",
        help="sizes to try for the pool of one data-parallel rank; by default "
        + pool_default,
    )
    add(
        "--page-size",
        type=number(int, 1, MAX_REQUEST_TOKENS),
        help="tokens per KV page, as on the server; by default as recorded, or "
        f"{DEFAULT_PAGE_TOKENS}",
    )
    add(
        "--block-size",
        type=number(int, 1, MAX_REQUEST_TOKENS),
        help="tokens per hash id; by default 512, 16 for Bailian, or as the file says",
    )
    add(
        "--time-unit",
        choices=MS_PER_UNIT,
        help="the unit of the timestamps; by default the usual unit of the trace's "
        "format",
    )
    add(
        "--turns",
        choices=("whole", "new"),
        help="whether a session's rows hold whole prompts or only new tokens; by "
        "default detected from their hash ids",
    )
    add(
        "--tokenizer-path",
        help="the tokenizer for traces that have text; by default the model's",
    )


def read_traces(
    options: argparse.Namespace,
    clients: int | None = None,
    ms_per_token: float = MS_PER_TOKEN,
) -> list[Trace]:
    """Reads the traces, and skips empty files. `clients` and `ms_per_token` are used to
    estimate arrival times where a file has none."""
    tokenizer_path = options.tokenizer_path or options.model_path
    reading = ReadOptions(
        block_size=options.block_size,
        time_unit=options.time_unit,
        turns=options.turns,
        page_size=options.page_size or DEFAULT_PAGE_TOKENS,
        tokenize=functools.partial(tokenize, tokenizer_path),
        clients=clients,
        ms_per_token=ms_per_token,
    )
    traces, empty = [], []
    for path in dict.fromkeys(options.traces):
        try:
            traces.append(read_trace(path, reading))
        # An idle rank leaves an empty recording.
        except NoRequests as error:
            empty.append(error)
    if not traces:
        raise empty[0]
    for reason in empty:
        logger.warning("%s It is left out.", reason)
    return traces


def pool_sizes(options: argparse.Namespace, trace: Trace) -> list[int]:
    if options.pool_tokens:
        return list(dict.fromkeys(options.pool_tokens))
    if trace.server is None:
        raise ValueError(
            f"{trace.name} does not record its server's pool size. Pass "
            "--pool-tokens, with the tokens that one data-parallel rank holds."
        )
    if trace.server.pool_tokens >= MAX_POOL_TOKENS:
        raise ValueError(
            f"The pool of {trace.name} is past the limit of {MAX_POOL_TOKENS:,} "
            "tokens. Pass --pool-tokens."
        )
    return [trace.server.pool_tokens]


def page_size(options: argparse.Namespace, trace: Trace) -> int:
    recorded = trace.server.page_size if trace.server else DEFAULT_PAGE_TOKENS
    return options.page_size or recorded


def kv_dtype(options: argparse.Namespace, trace: Trace) -> str:
    return options.kv_dtype or (trace.server and trace.server.kv_dtype) or "bf16"


def check_plot(options: argparse.Namespace) -> None:
    if options.plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib. Run: pip install matplotlib")
    if options.plot and not options.plot.parent.is_dir():
        raise ValueError(f"--plot: there is no folder {options.plot.parent}.")
