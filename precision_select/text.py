"""Plain text: names that come from files and users, tables and times."""

import sys
from collections.abc import Iterator, Sequence


def printable(text: object) -> str:
    """One line, with control characters spelled out so that no terminal acts on them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def tell(message: str) -> None:
    if sys.stderr is not None:  # or it would go to standard output
        print(f"precision-select: {printable(message)}", file=sys.stderr)


def table(rows: Sequence[Sequence[object]]) -> Iterator[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield ("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))).rstrip()


def duration(microseconds: float) -> str:
    size, unit = next(((size, unit) for size, unit in ((1e6, "s"), (1e3, "ms")) if microseconds >= size), (1, "us"))
    return f"{microseconds / size:.{1 if microseconds >= 10 * size else 2}f} {unit}"
