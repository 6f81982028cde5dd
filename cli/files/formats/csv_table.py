"""Finds the table in a CSV file: its separator, its header and its rows."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from shardsched.cli.files.formats.csv_cells import underscore_heading
from shardsched.cli.files.formats.input_file import InputFile
from shardsched.model.errors import InvalidInput, quoted

SEPARATORS = (",", ";", "\t", "|")

_MAX_LINES_BEFORE_HEADER = 50
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_NON_BLANK_LINE = re.compile(r"[^\s,;|][^\n]*")
# Excel lets a file name its separator in a first line such as `sep=;`.
_DECLARED_SEPARATOR = re.compile(r'\s*"?sep=([^\w\n"])', re.IGNORECASE)
_PADDING_AFTER_QUOTE = re.compile(r"(?<=\")[ \xa0]++(?=[,;\t|\n]|\Z)")
_INVISIBLE = "\u200b\ufeff"
# A spreadsheet writes a value such as #N/A, #REF! or #NAME? for a formula that has failed.
_FORMULA_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")


class Row(NamedTuple):
    line: int
    cells: list[str]  # Whitespace is stripped, and trailing empty cells are removed.


class Table(NamedTuple):
    title: list[Row]  # The rows above the header.
    header: Row
    rows: Iterator[Row]  # The non-blank rows below the header.


def find_table(source: InputFile, key_column: str) -> Table | None:
    """Return the table whose header has `key_column` and another column, or None if no such header is near the top."""
    declaration = _DECLARED_SEPARATOR.match(source.text)
    separators = (declaration[1],) if declaration else SEPARATORS
    for non_blank in islice(_NON_BLANK_LINE.finditer(source.text), _MAX_LINES_BEFORE_HEADER):
        start = source.text.rfind("\n", 0, non_blank.start()) + 1
        text = source.text[start : non_blank.end()]
        if key_column not in underscore_heading(text.lower()):
            continue
        splits = {separator: list(map(underscore_heading, _split(text, separator))) for separator in separators}
        candidates = [separator for separator, cells in splits.items() if len(cells) > 1 and key_column in cells]
        if candidates:
            separator = max(candidates, key=lambda separator: len(splits[separator]))
            rows = _rows(source, start, separator)
            return Table(list(_title_rows(source.text[:start], separator)), next(rows), rows)
    return None


def guess_header(source: InputFile) -> Row:
    """Of the rows near the top, return the one with the most cells, for the error message about a missing header."""
    top_lines = list(islice(_NON_BLANK_LINE.finditer(source.text), _MAX_LINES_BEFORE_HEADER))
    splits = (
        (_split(non_blank[0], separator), non_blank.start()) for non_blank in top_lines for separator in SEPARATORS
    )
    cells, offset = max(splits, key=lambda split: len(split[0]), default=([], 0))
    return Row(source.line_at(offset), cells)


def starts_with_comment(source: InputFile, row: Row) -> bool:
    """Return whether the row starts with `#`.

    Raises InvalidInput if the first cell is a spreadsheet's error such as #N/A, because skipping that row as a comment
    would lose data.
    """
    if _FORMULA_ERROR.fullmatch(row.cells[0]):
        raise source.error_at(row.line, f"{quoted(row.cells[0])} is a spreadsheet's error; write the cell's value")
    return row.cells[0].startswith("#")


def _split(line: str, separator: str) -> list[str]:
    """Return the line's non-empty cells in lower case, or no cells if the line is not valid CSV."""
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [text.lower() for cell in cells if (text := _strip(cell))]


def _title_rows(text: str, separator: str) -> Iterator[Row]:
    for non_blank in _NON_BLANK_LINE.finditer(text):
        yield Row(text.count("\n", 0, non_blank.start()) + 1, _split(non_blank[0], separator))


def _rows(source: InputFile, start: int, separator: str) -> Iterator[Row]:
    first_line = line = source.line_at(start)
    lines = (_unpad_quotes(match[0]) for match in _LINE.finditer(source.text, start))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            cells = [_strip(cell) for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(line, cells)
            line = first_line + reader.line_num
    except csv.Error as error:
        raise _quoting_error(source, line, str(error)) from None


def _unpad_quotes(line: str) -> str:
    """Remove the spaces in `"a" ,b`, which a strict reader rejects. Spaces inside quotes are kept."""
    if '"' not in line:
        return line
    quote_count = counted_until = 0

    def remove_unless_quoted(padding: re.Match[str]) -> str:
        nonlocal quote_count, counted_until
        quote_count += line.count('"', counted_until, padding.start())
        counted_until = padding.start()
        is_inside_quotes = quote_count % 2 == 1
        return padding[0] if is_inside_quotes else ""

    return _PADDING_AFTER_QUOTE.sub(remove_unless_quoted, line)


def _strip(cell: str) -> str:
    return cell.strip().strip(_INVISIBLE).strip()


def _quoting_error(source: InputFile, line: int, problem: str) -> InvalidInput:
    if "field limit" in problem:
        cause = f"a cell is over the limit of {csv.field_size_limit():,} characters; is a quote left open?"
    elif "end of data" in problem:
        cause = "a quote is opened in this row and never closed"
    else:
        cause = 'a quoted cell continues after its closing quote; inside quotes, write a quote as ""'
    return source.error_at(line, cause)
