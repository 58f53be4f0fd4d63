"""Reads and decodes lines, within limits that keep a bad file from filling memory."""

from __future__ import annotations

import gzip
import io
import itertools
import logging
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from ..progress import progress_bar
from .reading import unknown_form

logger = logging.getLogger(__name__)

MAX_LINE_CHARS = 32 << 20
MAX_BLANK_LINES_IN_A_ROW = 100_000
# Only a very repetitive file compresses by this ratio. A small file is harmless, so the
# first _FREE_CHARS are exempt.
MAX_EXPANSION, _FREE_CHARS = 200, 16 << 20

Decoded = TypeVar("Decoded")


class Line(NamedTuple):
    path: Path
    number: int
    text: str

    def __str__(self) -> str:
        return f"{self.path}, line {self.number}"


def read_lines(
    paths: Sequence[Path], max_chars: int = MAX_LINE_CHARS
) -> Iterator[Line]:
    """Yields the lines that are not blank, from one file after another."""
    path = paths[0]
    try:
        with progress_bar("Reading", sum(p.stat().st_size for p in paths)) as bar:
            for path in paths:
                for line, read_bytes in _lines_of(path, max_chars):
                    bar.update(read_bytes)
                    yield line
    except UnicodeDecodeError:
        raise unknown_form(path, "this is not UTF-8 text") from None
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"Cannot read {path}: {error}") from None


def _lines_of(path: Path, max_chars: int) -> Iterator[tuple[Line, int]]:
    packed = path.suffix.lower() == ".gz"
    with (
        path.open("rb") as raw,
        io.TextIOWrapper(gzip.open(raw) if packed else raw, "utf-8-sig") as file,
    ):
        chars = position = blank = 0
        for number in itertools.count(1):
            try:
                line = Line(path, number, file.readline(max_chars + 1))
            except UnicodeDecodeError as error:
                if error.reason != "unexpected end of data":
                    raise
                _skip_cut(Line(path, number, ""))
                return
            if not line.text:
                return
            if len(line.text) > max_chars:
                raise ValueError(
                    f"{line}: longer than the limit of {max_chars >> 20} MiB."
                )
            chars += len(line.text)
            before, position = position, raw.tell() if packed else chars
            if chars > _FREE_CHARS + MAX_EXPANSION * position:
                raise ValueError(
                    f"{path} unpacks to more than the limit of {MAX_EXPANSION} times "
                    "its size. If it is a real trace, unpack it first."
                )
            blank = blank + 1 if line.text.isspace() else 0
            if not blank:
                yield line, position - before
            elif blank > MAX_BLANK_LINES_IN_A_ROW:
                raise ValueError(
                    f"{line}: more than the limit of {MAX_BLANK_LINES_IN_A_ROW:,} "
                    "blank lines in a row."
                )


def decode(
    text: str | bytearray | msgspec.Raw, kind: type[Decoded], where: object
) -> Decoded:
    """Decodes JSON, in which numbers may be strings. Errors begin with `where`."""
    try:
        return msgspec.json.decode(text, type=kind, strict=False)
    except msgspec.DecodeError as error:
        raise ValueError(f"{where}: {error}.") from None
    except RecursionError:
        raise ValueError(f"{where}: nested past the limit of 900 levels.") from None


def decode_lines(
    lines: Iterable[Line], kind: type[Decoded]
) -> Iterator[tuple[Line, Decoded]]:
    """Decodes each line. Skips a file's last line if a crash or a copy truncated it."""
    for line in lines:
        try:
            yield line, decode(line.text, kind, line)
        except ValueError:
            if not _is_cut(line.text):
                raise
            _skip_cut(line)


def _is_cut(text: str) -> bool:
    if text.endswith("\n") or not text.lstrip().startswith("{"):
        return False
    # A digit completes whichever number or escape the cut may have split.
    for ending in ("", "0"):
        try:
            decode(text + ending, msgspec.Raw, "")
        except ValueError as error:
            if "truncated" in str(error):
                return True
    return False


def _skip_cut(line: Line) -> None:
    logger.warning("%s: the last line is cut short; skipped.", line)
