"""The one way in which the report and the commands print a table."""

from collections.abc import Iterable, Sequence

from tuned_kernels.settings.errors import printable


def tabulate(headings: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """Return the rows in aligned columns, followed by an empty line. Without rows, return an empty text."""
    cells = [[printable(str(cell)) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return "\n".join(lines) + "\n\n" if cells[1:] else ""
