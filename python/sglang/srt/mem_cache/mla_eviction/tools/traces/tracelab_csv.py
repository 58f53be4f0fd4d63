"""Reads the CSV file that TraceLab's exporter writes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Annotated

import msgspec

from . import table
from .arrivals import build_trace, choose_unit
from .lines import Line
from .reading import Duration, ReadOptions, Time, Tokens
from .trace import Trace
from .tracelab import Round, check_prompt, raw_trace_of

_COUNTS = ("round_idx", "prefix_len", "input_len", "output_len")
# Each field's possible column names. The first name that a file has is used.
_COLUMNS = {
    "session": ("session_id", "id"),
    "arrival_time": ("arrival_time_ms", "arrival_time"),
    **{name: (name,) for name in (*_COUNTS, "tool_wait_after_ms")},
}
_TOTAL = re.compile(r"(.* )?((sub)?totals?|sum|average):?", re.IGNORECASE)
# 2.000 is two thousand in much of Europe.
_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")


class _CsvRow(msgspec.Struct):
    session: str
    round_idx: Annotated[int, msgspec.Meta(ge=0)]
    # The prompt repeats this many tokens of the previous prompt and its answer, and
    # adds `input_len`.
    prefix_len: Tokens
    input_len: Tokens
    output_len: Tokens
    tool_wait_after_ms: Duration = 0.0
    # When the session begins.
    arrival_time: Time | None = None


_FIELDS = msgspec.structs.fields(_CsvRow)


def header_in(line: Line) -> table.Header | None:
    return table.header_in(line, _is_header)


def _is_header(names: list[str]) -> bool:
    """Requires three of the names in `_COUNTS`, since unrelated tables also have
    `input_len` and `output_len` columns."""
    return len(set(names) & set(_COUNTS)) >= 3


def read(lines: Iterable[Line], name: str, options: ReadOptions) -> Trace:
    rest = iter(lines)
    header = _skip_to_header(rest)
    rows = list(_rows(header, rest))
    if "session_id" not in header.names:
        _refuse_labels(rows)
    _refuse_sums(rows)
    by_session: dict[str, dict[int, Round]] = {}
    for line, row in rows:
        check_prompt(line, prompt := row.prefix_len + row.input_len)
        if row.round_idx in (rounds := by_session.setdefault(row.session, {})):
            raise ValueError(
                f"{line}: its session has had round {row.round_idx} before."
            )
        times = row.tool_wait_after_ms, row.arrival_time
        rounds[row.round_idx] = Round(prompt, row.prefix_len, row.output_len, *times)
    sessions = {s: [own[i] for i in sorted(own)] for s, own in by_session.items()}
    raw, block = raw_trace_of(sessions, name, options)
    return build_trace(raw, block, options, choose_unit(raw, options, "ms"))


def _rows(
    header: table.Header, lines: Iterable[Line]
) -> Iterator[tuple[Line, _CsvRow]]:
    columns = _columns(header)
    for line, cells in table.rows(header, lines):
        given = {field: cells[at] for field, at in columns.items() if cells[at]}
        if any(map(_TOTAL.fullmatch, given.values())):
            raise ValueError(f"{line}: this is a row of totals. Remove it.")
        if "." in line.text:
            _refuse_thousands(line, given)
        try:
            row = msgspec.convert(given, _CsvRow, strict=False)
        except msgspec.ValidationError:
            names = {field: header.names[at] for field, at in columns.items()}
            raise ValueError(f"{line}: {_fault(line, given, names)}") from None
        yield line, row


def _skip_to_header(lines: Iterator[Line]) -> table.Header:
    """Skips titles and a `sep=` line. Refuses a row of numbers above the header."""
    above = []
    while not (header := header_in(line := next(lines))):
        above.append(line)
    for line in above:
        if sum(map(str.isdigit, table.split(line, header.delimiter))) >= len(_COUNTS):
            raise ValueError(
                f"{line}: a row of numbers is above the header. Move it below, or "
                "remove it if it holds totals."
            )
    return header


def _columns(header: table.Header) -> dict[str, int]:
    """Returns the index of each field's column."""
    columns = {}
    for field in _FIELDS:
        if found := [name for name in _COLUMNS[field.name] if name in header.names]:
            if header.names.count(found[0]) > 1:
                raise ValueError(f"{header.line}: two columns are named `{found[0]}`.")
            columns[field.name] = header.names.index(found[0])
        elif field.required:
            wanted = "` or `".join(_COLUMNS[field.name])
            raise ValueError(
                f"{header.line}: TraceLab's CSV needs a column `{wanted}`."
            )
    return columns


def _refuse_thousands(line: Line, given: dict[str, str]) -> None:
    for name in _COUNTS:
        if _THOUSANDS.fullmatch(given.get(name, "")):
            raise ValueError(
                f"{line}: `{name}` is {given[name]}, where the point may mark "
                "thousands or decimals. Write it with digits only."
            )


def _fault(line: Line, given: dict[str, str], names: dict[str, str]) -> str:
    """Says why the cells are not a round."""
    if header_in(line):
        return "the header is repeated. Pass each export as a file of its own."
    for field in _FIELDS:
        cell = given.get(field.name)
        if cell is None and field.required:
            return f"`{names[field.name]}` is empty. Remove any row of totals or notes."
        try:
            msgspec.convert(cell or "0", field.type, strict=False)
        except msgspec.ValidationError as error:
            return (
                f"`{names[field.name]}` is {cell!r:.40} ({error}). Write plain "
                "numbers, with a point for decimals and nothing between thousands."
            )
    return "it is not a round."


def _refuse_labels(rows: list[tuple[Line, _CsvRow]]) -> None:
    """Refuses a word among the exporter's numeric ids, since it marks a summary row."""
    labels = [(line, row.session) for line, row in rows if not row.session.isdigit()]
    if 0 < len(labels) <= len(rows) / 2:
        line, label = labels[0]
        raise ValueError(
            f"{line}: `id` is {label!r:.40}, and the others are numbers. Remove this "
            "row of totals or, if it is a round, rename the column `session_id`."
        )


def _refuse_sums(rows: list[tuple[Line, _CsvRow]]) -> None:
    """Refuses a row of totals with no known label, by adding up the other rows."""
    # With only two rows, two equal rounds would look like a round and its total.
    if len(rows) < 3:
        return
    sums = {name: sum(getattr(row, name) for _, row in rows) for name in _COUNTS}
    for line, row in (rows[0], rows[-1]):
        summed = {name for name in _COUNTS if 2 * getattr(row, name) == sums[name]}
        is_alone = sum(other.session == row.session for _, other in rows) == 1
        # A sum of ids may equal a real session's id. Then `round_idx` and `prefix_len`
        # must be sums too.
        if summed >= set(("input_len", "output_len") if is_alone else _COUNTS):
            raise ValueError(
                f"{line}: its lengths are the sums of all other rows. Remove this row "
                "of totals or, if it is a round, move it between two others."
            )
