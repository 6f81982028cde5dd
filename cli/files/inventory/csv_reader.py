"""Reads an inventory from CSV, with one row for each host."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from shardsched.api.validation.coerce import UnquotedText, coerce
from shardsched.api.validation.inventory import check_shard_name
from shardsched.cli.files.formats import csv_cells
from shardsched.cli.files.formats.csv_table import Row, Table, guess_header, starts_with_comment
from shardsched.cli.files.formats.input_file import InputFile
from shardsched.cli.files.formats.json_documents import read_json
from shardsched.cli.files.inventory.csv_columns import FIELDS, CsvColumn, heading_warning, read_heading
from shardsched.model import limits
from shardsched.model.errors import InvalidInput, Path, quoted, suggestion
from shardsched.model.hosts.inventory import DEFAULT_SHARD, HostMembership
from shardsched.model.text.names import check_name


@dataclass
class ParsedCsv:
    """The parsed rows of a CSV file. The hosts are not yet validated."""

    source: InputFile
    hosts: list[dict[str, Any]] = field(default_factory=list)
    memberships: dict[str, HostMembership] = field(default_factory=dict)  # The shard and the aggregates of each host.
    lines: list[int] = field(default_factory=list)  # The line number of each host.
    warnings: list[str] = field(default_factory=list)

    def locate_error(self, error: InvalidInput) -> InvalidInput:
        """Return the error with the file's name and, if it is about a host, with that host's line and column."""
        match error.path:
            case ("hosts", int(index), *inner) if index < len(self.lines):
                return self.source.error_at(self.lines[index], f"{_column_prefix(tuple(inner))}{error.cause}")
        return InvalidInput(f"{self.source.name}: {error}")


def parse_csv(source: InputFile, table: Table) -> ParsedCsv:
    parsed_csv = ParsedCsv(source)
    columns = _read_header(parsed_csv, table.header)
    _reject_host_above_header(source, table)
    rows = list(islice(_host_rows(source, table, name_is_first=columns[0] == CsvColumn("name")), limits.HOSTS + 1))
    if len(rows) > limits.HOSTS:
        raise source.error_at(rows[-1].line, f"this row is over the limit of {limits.HOSTS:,} hosts")
    for row in rows:
        try:
            _add_row(parsed_csv, table.header, columns, row)
        except InvalidInput as error:
            raise source.error_at(row.line, error) from None
    if len(parsed_csv.hosts) > 1 and csv_cells.is_totals_label(name := parsed_csv.hosts[-1]["name"]):
        cause = f"{quoted(name)} looks like a row of totals; remove it, or move it up if it is a host"
        raise source.error_at(parsed_csv.lines[-1], cause)
    return parsed_csv


def missing_header_error(source: InputFile) -> InvalidInput:
    row = guess_header(source)
    headings_like_name = (cell for cell in row.cells if "name" in cell or cell == "host" or suggestion(cell, ["name"]))
    heading = next(headings_like_name, None)
    hint = f"; rename {quoted(heading)} to 'name'" if heading and heading != "name" else ""
    cause = f"expected a header with `name` and a column per resource class, such as VCPU{hint}"
    return source.error_at(row.line, cause)


def _host_rows(source: InputFile, table: Table, *, name_is_first: bool) -> Iterator[Row]:
    header = [cell.lower() for cell in table.header.cells]
    for row in table.rows:
        # A leading `#` starts a comment only in the name column or in a row of one cell. Elsewhere it may be a value.
        is_comment = (name_is_first or len(row.cells) == 1) and starts_with_comment(source, row)
        # Files joined with `cat` repeat their header.
        is_header = row.cells[-1].lower() == header[-1] and [cell.lower() for cell in row.cells] == header
        if not (is_comment or is_header):
            yield row


def _read_header(parsed_csv: ParsedCsv, header: Row) -> list[CsvColumn | None]:
    columns: list[CsvColumn | None] = []
    headings: dict[CsvColumn, str] = {}
    for heading in header.cells:
        try:
            column = read_heading(heading) if heading else None
        except InvalidInput as error:
            raise parsed_csv.source.error_at(header.line, error) from None
        columns.append(column)
        if column is None:
            continue
        if column in headings:
            cause = f"{quoted(headings[column])} and {quoted(heading)} are the same column; keep one"
            raise parsed_csv.source.error_at(header.line, cause)
        headings[column] = heading
        if warning := heading_warning(heading, column):
            parsed_csv.warnings.append(f"{parsed_csv.source.name}, line {header.line}: {warning}")
    return columns


def _reject_host_above_header(source: InputFile, table: Table) -> None:
    """Reject a host row that is above the header, because the row would be ignored as a title.

    Sorting a spreadsheet can move a host row there.
    """
    width = sum(map(bool, table.header.cells))
    for row in table.title:
        if len(row.cells) > width / 2 and any(cell.isdigit() for cell in row.cells):
            cause = f"this looks like a host, but the header is below it on line {table.header.line}; move or remove it"
            raise source.error_at(row.line, cause)


def _add_row(parsed_csv: ParsedCsv, header: Row, columns: list[CsvColumn | None], row: Row) -> None:
    if len(row.cells) > len(columns):
        counts = f"the row has {len(row.cells)} cells, but the header has {len(columns)}"
        raise InvalidInput(f"{counts}; quote any cell that holds the separator")
    host: dict[str, Any] = {"resources": {}, "labels": {}}
    for index, (column, cell) in enumerate(zip(columns, row.cells, strict=False)):
        if not cell:
            continue
        if column is None:
            raise InvalidInput(f"column {index + 1} holds {quoted(cell)} but has no heading; name it or remove it")
        try:
            _set_cell(host, column, cell)
        except InvalidInput as error:
            raise InvalidInput(f"column {quoted(header.cells[index])}: {error.cause}") from None
    if "name" not in host:
        raise InvalidInput("the row has no name")
    # An empty cell resets the host's images, shard or aggregates. If the file has no such column, the host keeps its
    # current value.
    if CsvColumn("images") in columns:
        host.setdefault("images", ())
    shard = host.pop("shard", DEFAULT_SHARD if CsvColumn("shard") in columns else None)
    aggregates = host.pop("aggregates", () if CsvColumn("aggregates") in columns else None)
    if shard is not None or aggregates is not None:
        parsed_csv.memberships[host["name"]] = HostMembership(shard, aggregates)
    parsed_csv.hosts.append(host)
    parsed_csv.lines.append(row.line)


def _set_cell(host: dict[str, Any], column: CsvColumn, cell: str) -> None:
    match column.kind:
        case "resource":
            host["resources"].setdefault(column.key, {})[column.field] = _read_amount(column, cell)
        case "name" | "architecture":
            host[column.kind] = csv_cells.unescape_formula(cell)
        case "bandwidth_mbps":
            host[column.kind] = csv_cells.read_number(cell)
        case "label":
            host["labels"][column.key] = csv_cells.unescape_formula(cell)
        case "traits" | "taints" | "conditions" | "images":
            host[column.kind] = csv_cells.read_traits(cell)
        case "enabled":
            host["enabled"] = coerce(UnquotedText(cell), bool, from_yaml=True)
        case "shard":
            host["shard"] = csv_cells.unescape_formula(cell)
            check_shard_name(host["shard"])
        case "aggregates":
            host["aggregates"] = tuple(csv_cells.read_names(cell))
            for name in host["aggregates"]:
                check_name(name, ())
        case "attributes":
            host["attributes"] = _read_attributes(cell)


def _read_amount(column: CsvColumn, cell: str) -> int | float:
    if cell[0].isalpha() or cell == "-":
        remedy = "; leave the cell empty if the host has none, or name the column 'label:KEY' if it holds text"
        hint = suggestion(column.key, FIELDS) or remedy
        raise InvalidInput(f"expected an amount of the resource class {column.key}, got {quoted(cell)}{hint}")
    return csv_cells.read_number(cell)


def _read_attributes(cell: str) -> Any:
    documents = list(read_json(InputFile("the cell", cell)))
    if len(documents) != 1:
        raise InvalidInput("expected one JSON object")
    return documents[0].value


def _column_prefix(path: Path) -> str:
    """Return `column 'HEADING': ` for the path of a host's field, or no text if the path names no column."""
    match path:
        case ("resources", name) | ("resources", name, "total"):
            heading = name
        case ("resources", name, part):
            heading = f"{name}:{part}"
        case ("labels", key):
            heading = f"label:{key}"
        case (name, *_) if name != "resources":
            heading = name
        case _:
            return ""
    return f"column {quoted(heading)}: "
