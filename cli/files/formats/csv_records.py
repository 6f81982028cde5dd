"""Reads the rows of a CSV file as records, whose cells are looked up by column name."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

from shardsched.cli.files.formats.csv_cells import is_totals_label, read_number, underscore_heading
from shardsched.cli.files.formats.csv_table import find_table, guess_header, starts_with_comment
from shardsched.cli.files.formats.input_file import InputFile
from shardsched.model.errors import InvalidInput, quoted, suggestion

T = TypeVar("T")

_DECIMAL_POINT = re.compile(r"\d{1,15}\.\d{1,30}", re.ASCII)
# Exactly three digits after the comma do not match, because the comma in `1,024` could separate thousands.
_DECIMAL_COMMA = re.compile(r"\d{1,15},(\d{1,2}|\d{4,30})", re.ASCII)


class CsvRecord:
    """One row. A column that is missing from the file reads as empty."""

    def __init__(self, by_column: Mapping[str, str], *, has_decimal_commas: bool) -> None:
        self._by_column, self._has_decimal_commas = by_column, has_decimal_commas

    def text(self, column: str) -> str:
        return self._by_column.get(column, "")

    def required(self, column: str) -> str:
        if not (cell := self.text(column)):
            raise InvalidInput(f"the column {quoted(column)} is empty")
        return cell

    def number(self, column: str) -> float:
        """Return the cell as a non-negative number.

        The point in `1.024` is read as a decimal mark. If the file uses decimal commas, such a cell is rejected as
        ambiguous instead, because the point could separate thousands.
        """
        cell = self.required(column)
        if _DECIMAL_POINT.fullmatch(cell) and not self._has_decimal_commas:
            return float(cell)
        return self._amount(column)

    def integer(self, column: str) -> int:
        if not isinstance(amount := self._amount(column), int):
            raise InvalidInput(f"column {quoted(column)}: expected a whole number, got {amount}")
        return amount

    def _amount(self, column: str) -> float:
        cell = self.required(column)
        try:
            amount = read_number(cell)
        except InvalidInput as error:
            raise InvalidInput(f"column {quoted(column)}: {error.cause}") from None
        if amount < 0:
            raise InvalidInput(f"column {quoted(column)}: expected 0 or more, got {amount}")
        return amount


def read_records(source: InputFile, required_columns: Collection[str], read_row: Callable[[CsvRecord], T]) -> list[T]:
    """Return the result of `read_row` for each row.

    The names in `required_columns` are in lower case. The header is the row that contains the first of these names.
    """
    table = find_table(source, next(iter(required_columns)))
    header = table.header if table else guess_header(source)
    columns = [underscore_heading(cell.lower()) for cell in header.cells]
    missing_columns = [column for column in required_columns if column not in columns]
    if missing_columns or table is None:
        hint = suggestion(missing_columns[0], columns).replace("did you mean", "is it") if missing_columns else ""
        names = ", ".join(missing_columns or required_columns)
        raise source.error_at(header.line, f"expected a header with the columns {names}{hint}")
    if repeated := next((column for column in columns if column and columns.count(column) > 1), None):
        raise source.error_at(header.line, f"the column {quoted(repeated)} appears twice; keep one")
    rows = [row for row in table.rows if row.cells != header.cells and not starts_with_comment(source, row)]
    if len(rows) > 1 and is_totals_label(name := rows[-1].cells[0]):
        cause = f"{quoted(name)} looks like a row of totals; remove it, or move it up if it is a record"
        raise source.error_at(rows[-1].line, cause)
    required_indexes = [columns.index(column) for column in required_columns]
    cells = (row.cells[index] for row in rows for index in required_indexes if index < len(row.cells))
    has_decimal_commas = any("," in cell and _DECIMAL_COMMA.fullmatch(cell) for cell in cells)
    records = []
    for row in rows:
        try:
            if len(row.cells) > len(columns):
                raise InvalidInput(f"the row has {len(row.cells)} cells, but the header has {len(columns)}")
            cells_by_column = dict(zip(columns, row.cells, strict=False))
            records.append(read_row(CsvRecord(cells_by_column, has_decimal_commas=has_decimal_commas)))
        except InvalidInput as error:
            raise source.error_at(row.line, error) from None
    return records
