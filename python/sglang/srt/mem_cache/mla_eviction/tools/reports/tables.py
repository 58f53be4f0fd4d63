"""Tables that read well in a terminal and paste into Markdown."""

from collections.abc import Iterable, Mapping, Sequence

# The labels of the two sides, by their names in the JSON.
SIDES = {"lru": "Stock", "stock": "Stock", "ours": "The flag"}


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * (width - 1) + ":" for width in widths])
    return "\n".join(
        f"| {' | '.join(map(str.rjust, line, widths))} |" for line in lines
    )


def format_columns(rows: Iterable[Mapping[str, str]]) -> str:
    """Formats rows given as {heading: cell}. A row may omit some columns."""
    rows = list(rows)
    fullest_first = sorted(rows, key=len, reverse=True)
    header = list(dict.fromkeys(name for row in fullest_first for name in row))
    return format_table(
        header, ([row.get(name, "") for name in header] for row in rows)
    )


def as_cell(text: str) -> str:
    """Escapes a user's text, which must not end its cell or control the terminal."""
    shown = (c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return "".join(shown).replace("|", "\\|")


def short_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
