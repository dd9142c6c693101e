"""Everything that the command prints. Text from files is only ever text: never markup, never a terminal escape."""

import json
import logging
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from distckpt.format.schema import plain_float
from distckpt.progress import progress_bar
from distckpt.redaction import redact
from distckpt.sizes import format_size

progress = progress_bar
size = format_size


def printable(value: object) -> str:
    text = str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _encodable(value: object) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return printable(value).encode(encoding, "backslashreplace").decode(encoding)


def say(line: object) -> None:
    print(_encodable(line))


def complain(kind: str, message: str) -> None:
    lines = filter(None, map(str.strip, redact(message).splitlines()))
    print(f"{kind}: {printable(' '.join(lines))}", file=sys.stderr)


class Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain("warning", record.getMessage())


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print the rows, if there are any. A column whose title starts with `>` is aligned to the right."""
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for title in columns:
        grid.add_column(title.lstrip(">"), justify="right" if title[0] == ">" else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(_encodable(cell)) for cell in row))
    if grid.row_count:
        # In a pipe a row stays on one line, for grep.
        Console(width=None if sys.stdout.isatty() else 100_000).print(grid, "")


def emit(document: object) -> None:
    """Print strict JSON, in which NaN and the infinities are strings."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return plain_float(value) if isinstance(value, float) else value

    print(json.dumps(plain(document), indent=2, default=str))


def age(seconds: float) -> str:
    for unit, scale in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds // scale:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def scores(metrics: Mapping[str, float]) -> str:
    return " ".join(f"{name}={value:.6g}" for name, value in metrics.items())
