"""Results on stdout, for people or for programs, and everything else on stderr."""

import functools
import itertools
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from shardsched.cli.views.messages import escape_unprintable

_JSON_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x80, 0xA0), 0x2028, 0x2029)}


@dataclass(frozen=True, slots=True)
class Styled:
    text: str
    style: str


@dataclass(frozen=True)
class Heading:
    title: str
    align: Literal["left", "right"] = "left"


Cell = str | int | Styled


def print_json(values: Iterable[object]) -> None:
    """One object a line, in UTF-8 whatever the locale."""
    print_bytes(map(encode_json_line, values))


def print_bytes(parts: Iterable[bytes]) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.writelines(parts)
    sys.stdout.buffer.flush()


def encode_json_line(value: object) -> bytes:
    line = msgspec.json.encode(value)
    if not line.isascii():
        # JSON lets these through, but terminals obey them and some readers end a line at them.
        line = line.decode().translate(_JSON_ESCAPES).encode()
    return line + b"\n"


class Screen:
    """Lines and tables on stdout, styled only on a terminal. Text is shown as it is, never as markup or escapes.

    Tables are laid out here, since rich's own takes about a millisecond a row and cuts or folds long names.
    Columns never narrow, so a table that is printed in parts stays aligned.
    """

    def __init__(self) -> None:
        self._console = Console(highlight=False, soft_wrap=True)
        self._paint = functools.cache(self._painter)
        self._widths: list[int] = []
        self._headings: Sequence[Heading] = ()
        self._indent = ""

    def line(self, *parts: Cell) -> None:
        sys.stdout.write("".join(self._styled(part, _text(part)) for part in parts) + "\n")
        sys.stdout.flush()

    def table(self, headings: Sequence[str | Heading], rows: Iterable[Sequence[Cell]], indent: int = 0) -> None:
        self._headings = [Heading(heading) if isinstance(heading, str) else heading for heading in headings]
        self._widths = [0] * len(headings)
        self._indent = " " * indent
        self.append_rows(itertools.chain([[Styled(heading.title, "bold") for heading in self._headings]], rows))

    def append_rows(self, rows: Iterable[Sequence[Cell]]) -> None:
        """Continue the last table."""
        measured = [[(cell, text := _text(cell), _width(text)) for cell in row] for row in rows]
        for index, column in enumerate(zip(*measured, strict=True)):
            self._widths[index] = max(self._widths[index], *(width for _, _, width in column))
        if self._headings[-1].align == "left":
            self._widths[-1] = 0
        for row in measured:
            cells = []
            for (cell, text, width), room, heading in zip(row, self._widths, self._headings, strict=True):
                shown, padding = self._styled(cell, text), " " * (room - width)
                cells.append(padding + shown if heading.align == "right" else shown + padding)
            sys.stdout.write(f"{self._indent}{'  '.join(cells).rstrip(' ')}\n")
        sys.stdout.flush()

    def bar(self, fraction: float, length: int = 24) -> str:
        """A bar that is empty only for nothing at all."""
        block = "#" if self._console.options.ascii_only else "\u2588"
        return block * max(round(fraction * length), fraction > 0)

    def _styled(self, cell: Cell, text: str) -> str:
        if not isinstance(cell, Styled) or not text:
            return text
        before, after = self._paint(cell.style)
        return f"{before}{text}{after}"

    def _painter(self, style: str) -> list[str]:
        """What this terminal needs before and after text of a style."""
        with self._console.capture() as captured:
            self._console.print(Text("|", style), end="")
        return captured.get().split("|")


def _text(cell: Cell) -> str:
    if isinstance(cell, int):
        return f"{cell:,}"
    return escape_unprintable(cell.text if isinstance(cell, Styled) else cell)


def _width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def abbreviate(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
