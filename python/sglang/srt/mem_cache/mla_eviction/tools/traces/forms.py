"""Detects the format of a trace file or folder, and calls that format's reader."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

from . import (
    kv_cache_tester,
    lmcache,
    mooncake,
    sglang_log,
    tracelab_csv,
    tracelab_jsonl,
)
from .lines import Line, decode_lines, read_lines
from .reading import NoRequests, ReadOptions, unknown_form
from .trace import Trace

_JSON = re.compile(r"\.json(\.gz)?$", re.IGNORECASE)
# SGLang adds a date to the name of each hour's log.
_LINES = re.compile(r"\.(jsonl|log(\.[\d_-]+)?)(\.gz)?$", re.IGNORECASE)
_CONVERSATION = re.compile(r'"requests"\s*:\s*\[')
_HEAD_LINES = 100
# Longer than a table's title or header, and shorter than `csv`'s limit on a cell.
_HEAD_LINE_CHARS = 100_000

_Reader = Callable[[Iterable[Line], str, ReadOptions], Trace]


def read_trace(path: Path, options: ReadOptions | None = None) -> Trace:
    """Reads a file or folder. For bad input, raises ValueError with the location."""
    try:
        return _read(path, options or ReadOptions())
    except MemoryError:
        raise ValueError(f"{path} does not fit in memory. Pass a part of it.") from None


def _read(path: Path, options: ReadOptions) -> Trace:
    files = _files_in(path) if path.is_dir() else [path]
    if _JSON.search(files[0].name) and any(map(_is_conversation, files)):
        return kv_cache_tester.read(files, str(path), options)
    lines = read_lines(files)
    if (first := next(lines, None)) is None:
        raise NoRequests(f"{path} holds no requests.")
    if not first.text.lstrip().startswith("{"):
        return _read_text(itertools.chain([first], lines), str(path), options)
    fields = _fields(first)
    if _CONVERSATION.search(first.text) and _has_conversation(fields):
        return kv_cache_tester.read_by_line(files, str(path), options)
    read = _reader(first, fields)
    if read is mooncake.read and len(files) > 1:
        raise ValueError(
            f"The hash ids of the files in {path} may mean different things. To give "
            f"each its own cache, pass them all, as in {path / '*.jsonl'}."
        )
    return read(itertools.chain([first], lines), str(path), options)


def _files_in(folder: Path) -> list[Path]:
    files = sorted(p for p in folder.iterdir() if not p.name.startswith("."))
    whole, by_line = (
        [path for path in files if kind.search(path.name)] for kind in (_JSON, _LINES)
    )
    if whole and by_line:
        raise unknown_form(
            folder,
            f"it has both {whole[0].name} and {by_line[0].name}, and a folder must "
            "hold traces of one form",
        )
    if not (whole or by_line):
        raise unknown_form(folder, "it has no .json, .jsonl or .log files")
    return whole or by_line


def _is_conversation(path: Path) -> bool:
    lines = read_lines([path], kv_cache_tester.MAX_FILE_CHARS)
    head = itertools.islice(lines, _HEAD_LINES)
    return any(_CONVERSATION.search(line.text) for line in head)


def _read_text(lines: Iterator[Line], name: str, options: ReadOptions) -> Trace:
    """Reads a table if a header is near the top, and otherwise a server's output."""
    head = []
    read: _Reader = sglang_log.read
    for line in itertools.islice(lines, _HEAD_LINES):
        head.append(line)
        if len(line.text) > _HEAD_LINE_CHARS:
            break
        if tracelab_csv.header_in(line):
            read = tracelab_csv.read
            break
    return read(itertools.chain(head, lines), name, options)


def _fields(first: Line) -> dict[str, msgspec.Raw]:
    try:
        decoded = next(decode_lines([first], dict[str, msgspec.Raw]), None)
    except ValueError as error:
        cause = str(error).removeprefix(f"{first}: ").removesuffix(".")
        raise unknown_form(first, f"this is not one JSON object ({cause})") from None
    if decoded is None:
        raise NoRequests(f"{first.path} holds no requests.")
    return decoded[1]


def _has_conversation(fields: dict[str, msgspec.Raw]) -> bool:
    return "requests" in fields and "input_length" not in fields


def _reader(first: Line, fields: dict[str, msgspec.Raw]) -> _Reader:
    if "input_length" in fields:
        return mooncake.read
    if "newly_append_tokens" in fields:
        return tracelab_jsonl.read
    if "event" in fields:
        return sglang_log.read
    # Agents' own logs also have an `input`, but either it is an object or the row has
    # no `output`.
    if "output" in fields and bytes(fields.get("input", b"")).startswith(b'"'):
        return lmcache.read
    raise unknown_form(
        first,
        "a row needs `input_length` (Mooncake's form), `newly_append_tokens` "
        "(TraceLab's), `input` and `output` as text (LMCache's) or `event` (SGLang's)",
    )
