"""Reads the tables of a report."""


def table_of(text):
    """The rows of the text's one table, each by its columns' names."""
    lines = (line.strip("|") for line in text.splitlines() if line.startswith("|"))
    header, _, *rows = ([cell.strip() for cell in line.split("|")] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]
