"""Tells which form a file or folder has, and hands it to that form's reader."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from . import kv_cache_tester, lmcache, mooncake, sglang_log, tracelab
from .lines import Line, decode_lines, read_lines
from .reading import NoRequests, Reading
from .trace import Trace

_JSON = re.compile(r"\.json(\.gz)?$", re.IGNORECASE)
# SGLang adds a date to the name of each hour's log.
_LINES = re.compile(r"\.(jsonl|log(\.[\d_-]+)?)(\.gz)?$", re.IGNORECASE)
_CONVERSATION = re.compile(r'"requests"\s*:\s*\[')
_HEAD_LINES = 100


def read_trace(path: Path, reading: Reading | None = None) -> Trace:
    """Raises ValueError, with the place, on anything that it cannot be sure of."""
    try:
        return _read(path, reading or Reading())
    except MemoryError:
        raise ValueError(f"{path} does not fit in memory. Pass a part of it.") from None


def _read(path: Path, reading: Reading) -> Trace:
    files = _files_in(path) if path.is_dir() else [path]
    if _JSON.search(files[0].name) and (path.is_dir() or _is_conversation(path)):
        return kv_cache_tester.read(files, str(path), reading)
    lines = read_lines(files)
    if (first := next(lines, None)) is None:
        raise NoRequests(f"{path} holds no requests.")
    if first.text.lstrip().startswith("{") and _has_conversations(first):
        return kv_cache_tester.read_by_line(files, str(path), reading)
    read = _reader(first)
    if read is mooncake.read and len(files) > 1:
        raise ValueError(
            f"The hash ids of the files in {path} may mean different things. To give "
            f"each its own cache, pass them all, as in {path / '*.jsonl'}."
        )
    return read(itertools.chain([first], lines), str(path), reading)


def _files_in(folder: Path) -> list[Path]:
    files = sorted(p for p in folder.iterdir() if not p.name.startswith("."))
    whole, by_line = (
        [path for path in files if kind.search(path.name)] for kind in (_JSON, _LINES)
    )
    if whole and by_line:
        raise ValueError(
            f"{folder} has both {whole[0].name} and {by_line[0].name}. A folder must "
            "hold traces of one form."
        )
    if not (whole or by_line):
        raise ValueError(f"{folder} has no .json, .jsonl or .log files.")
    return whole or by_line


def _is_conversation(path: Path) -> bool:
    lines = read_lines([path], kv_cache_tester.MAX_FILE_CHARS)
    head = itertools.islice(lines, _HEAD_LINES)
    return any(_CONVERSATION.search(line.text) for line in head)


def _has_conversations(first: Line) -> bool:
    if not _CONVERSATION.search(first.text):
        return False
    fields = decode_lines([first], dict[str, msgspec.Raw])
    return any("requests" in each and "input_length" not in each for _, each in fields)


def _reader(first: Line) -> Callable[[Iterable[Line], str, Reading], Trace]:
    if not first.text.lstrip().startswith("{"):
        is_table = "prefix_len" in first.text.lower() and "[" not in first.text
        return tracelab.read if is_table else sglang_log.read
    for _, fields in decode_lines([first], dict[str, msgspec.Raw]):
        if "input_length" in fields:
            return mooncake.read
        if "event" in fields:
            return sglang_log.read
        if "input" in fields:
            return lmcache.read
        raise ValueError(
            f"{first}: no form that we read has these fields. A row needs "
            "`input_length` (Mooncake's form), `input` (LMCache's) or `event` (that "
            "of SGLang's log)."
        )
    raise NoRequests(f"{first.path} holds no requests.")
