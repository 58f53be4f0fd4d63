"""Splits the lines of a CSV file, as a spreadsheet may save it, into named cells."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from .lines import Line

_DELIMITERS = ",;\t|"


class Header(NamedTuple):
    line: Line
    delimiter: str
    # In lower case, with underscores between words.
    names: list[str]


def header_in(line: Line, is_header: Callable[[list[str]], bool]) -> Header | None:
    """Parses a header, if some delimiter gives names that `is_header` accepts."""
    for delimiter in _DELIMITERS:
        cells = split(line, delimiter)
        names = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]
        if is_header(names):
            return Header(line, delimiter, names)
    return None


def split(line: Line, delimiter: str) -> list[str]:
    reader = csv.reader([line.text], delimiter=delimiter, skipinitialspace=True)
    try:
        return [cell.strip() for cell in next(reader)]
    except csv.Error as error:
        raise ValueError(f"{line}: {error}.") from None


def rows(header: Header, lines: Iterable[Line]) -> Iterator[tuple[Line, list[str]]]:
    """Yields each non-empty line, with its cell for each column."""
    columns = len(header.names)
    # Some programs end only the header with a delimiter.
    named = max(index for index, name in enumerate(header.names, 1) if name)
    for line in lines:
        if not any(cells := split(line, header.delimiter)):
            continue
        if len(cells) < named or any(cells[columns:]):
            raise ValueError(
                f"{line}: it has {len(cells)} cells for {columns} columns. Below the "
                "header, remove any notes, totals and line breaks in cells."
            )
        yield line, cells[:named]
