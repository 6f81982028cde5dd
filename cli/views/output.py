"""Writes lines, tables and JSON to stdout."""

import functools
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from shardsched.cli.views.messages import escape_unprintable
from shardsched.model.text.phrases import abbreviate as abbreviate  # noqa: PLC0414
from shardsched.model.text.phrases import plural as plural  # noqa: PLC0414

_BAR_LENGTH = 24
# The C1 control characters, and Unicode's line and paragraph separators.
_JSON_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x80, 0xA0), 0x2028, 0x2029)}


@dataclass(frozen=True, slots=True)
class Styled:
    """Text with a style of the `rich` library, such as `bold` or `red`."""

    text: str
    style: str


class RightAligned(str):
    """The heading of a right-aligned table column."""


TableCell = str | int | Styled


def print_json(values: Iterable[object]) -> None:
    """Print one JSON object per line, in UTF-8 regardless of the locale."""
    print_bytes(map(encode_json_line, values))


def print_result(output_format: str, result: object, summary: str) -> None:
    if output_format == "json":
        print_json([result])
    else:
        Screen().line(summary)


def print_bytes(parts: Iterable[bytes]) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.writelines(parts)
    sys.stdout.buffer.flush()


def encode_json_line(value: object) -> bytes:
    line = msgspec.json.encode(value)
    if not line.isascii():
        # JSON allows these characters, but terminals interpret them and some parsers treat them as line breaks.
        line = line.decode().translate(_JSON_ESCAPES).encode()
    return line + b"\n"


class Screen:
    """Prints lines and tables to stdout, with styles only on a terminal. Text is never interpreted as markup.

    This class does its own table layout, because rich takes about a millisecond per row and truncates or wraps
    long names. Columns never become narrower, so a table that is printed in parts stays aligned.
    """

    def __init__(self) -> None:
        self._console = Console(highlight=False, soft_wrap=True)
        self._cached_escape_codes = functools.cache(self._get_escape_codes)
        self._widths: list[int] = []
        self._headings: Sequence[str] = ()
        self._indent = ""

    def line(self, *parts: TableCell) -> None:
        sys.stdout.write("".join(self._apply_style(part, _format_cell(part)) for part in parts) + "\n")
        sys.stdout.flush()

    def field(self, title: str, *parts: TableCell) -> None:
        """Print a line that starts with a bold title."""
        self.line(Styled(f"{title:8} ", "bold"), *parts)

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[TableCell]], indent: int = 0) -> None:
        self._headings, self._widths, self._indent = headings, [0] * len(headings), " " * indent
        self.append_rows([[Styled(heading, "bold") for heading in headings], *rows])

    def append_rows(self, rows: Iterable[Sequence[TableCell]]) -> None:
        """Print more rows of the most recent table."""
        measured_rows = [[(cell, text := _format_cell(cell), _display_width(text)) for cell in row] for row in rows]
        for index, column in enumerate(zip(*measured_rows, strict=True)):
            self._widths[index] = max(self._widths[index], *(width for _, _, width in column))
        if not isinstance(self._headings[-1], RightAligned):
            self._widths[-1] = 0  # A left-aligned last column needs no padding.
        for row in measured_rows:
            cells = []
            for (cell, text, width), column_width, heading in zip(row, self._widths, self._headings, strict=True):
                styled_text, padding = self._apply_style(cell, text), " " * (column_width - width)
                cells.append(padding + styled_text if isinstance(heading, RightAligned) else styled_text + padding)
            sys.stdout.write(f"{self._indent}{'  '.join(cells).rstrip(' ')}\n")
        sys.stdout.flush()

    def bar(self, fraction: float) -> str:
        """Return a bar for a bar chart. Any fraction above zero gets at least one block."""
        block = "#" if self._console.options.ascii_only else "\u2588"
        return block * max(round(fraction * _BAR_LENGTH), fraction > 0)

    def _apply_style(self, cell: TableCell, text: str) -> str:
        if not isinstance(cell, Styled) or not text:
            return text
        before, after = self._cached_escape_codes(cell.style)
        return f"{before}{text}{after}"

    def _get_escape_codes(self, style: str) -> list[str]:
        """Return the escape codes that start and end a style on this terminal."""
        with self._console.capture() as captured:
            self._console.print(Text("|", style), end="")
        return captured.get().split("|")


def _format_cell(cell: TableCell) -> str:
    if isinstance(cell, int):
        return f"{cell:,}"
    return escape_unprintable(cell.text if isinstance(cell, Styled) else cell)


def _display_width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


def format_time(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M:%S} UTC"
