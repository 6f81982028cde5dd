"""Writes an inventory as CSV, and raises InvalidInput if any host would load back differently."""

import csv
import io
import json
import re
from collections import defaultdict

import msgspec

from shardsched.cli.files.formats import csv_cells
from shardsched.cli.files.formats.input_file import InputFile
from shardsched.cli.files.inventory.csv_columns import FIELDS, RESOURCE_FIELDS, CsvColumn, read_heading, write_heading
from shardsched.cli.files.inventory.reader import parse_inventory_file
from shardsched.cli.views.output import abbreviate
from shardsched.model.errors import InvalidInput, quoted
from shardsched.model.hosts.inventory import DEFAULT_SHARD, SHARD_KEY, Aggregate, Host, Inventory

# This matches a formula that follows a semicolon, tab or newline inside a cell. If a spreadsheet treats that character
# as a separator, it splits the cell and runs the formula.
_INNER_FORMULA = re.compile(r"""[;\t\n][\s"]*[=+\-@]""")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_EMPTY_FLEET_COLUMNS = {CsvColumn("name"), CsvColumn("shard")}
_MAX_NAMES_SHOWN = 5


def to_csv(inventory: Inventory) -> tuple[str, list[str]]:
    """Return the CSV text, and warnings about the data that CSV cannot represent."""
    aggregates_of_host: dict[str, list[Aggregate]] = defaultdict(list)
    for aggregate in inventory.aggregates:
        for name in aggregate.hosts:
            aggregates_of_host[name].append(aggregate)
    rows = [_row(host, aggregates_of_host[host.name]) for host in inventory.hosts]
    columns = sorted({column for row in rows for column in row} or _EMPTY_FLEET_COLUMNS, key=_column_sort_key)
    for column in columns:
        _check_heading(column)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(csv_cells.escape_formula(write_heading(column)) for column in columns)
    writer.writerows([row.get(column, "") for column in columns] for row in rows)
    _check_loads_back(text.getvalue(), inventory)
    return text.getvalue(), _omission_warnings(inventory)


def _row(host: Host, aggregates: list[Aggregate]) -> dict[CsvColumn, str]:
    shards = sorted({aggregate.metadata[SHARD_KEY] for aggregate in aggregates if SHARD_KEY in aggregate.metadata})
    if len(shards) > 1:
        raise _unsupported(f"the host {quoted(host.name)}, which is in the shards {' and '.join(shards)}")
    names = [aggregate.name for aggregate in aggregates]
    row = {
        CsvColumn("name"): csv_cells.escape_formula(host.name),
        CsvColumn("shard"): csv_cells.escape_formula(shards[0] if shards else DEFAULT_SHARD),
        CsvColumn("aggregates"): csv_cells.write_list(names),
        CsvColumn("enabled"): "" if host.enabled is None else str(host.enabled).lower(),
        CsvColumn("traits"): csv_cells.write_list(host.traits),
    }
    if csv_cells.read_names(row[CsvColumn("aggregates")]) != names:
        raise _unsupported(f"the names of the aggregates {quoted(names)}")
    for name, resource in host.resources.items():
        for field, amount in msgspec.to_builtins(resource).items():
            row[CsvColumn("resource", name, field)] = csv_cells.write_number(amount)
    row |= {CsvColumn("label", key): csv_cells.escape_formula(value) for key, value in host.labels.items()}
    for kind, items in (("taints", host.taints), ("conditions", host.conditions), ("images", host.images)):
        if items:
            row[CsvColumn(kind)] = csv_cells.write_list(items)
    if host.architecture:
        row[CsvColumn("architecture")] = csv_cells.escape_formula(host.architecture)
    if host.bandwidth_mbps:
        row[CsvColumn("bandwidth_mbps")] = csv_cells.write_number(host.bandwidth_mbps)
    if host.attributes:
        # A semicolon is written as a JSON escape, so that no spreadsheet splits the cell there.
        row[CsvColumn("attributes")] = json.dumps(host.attributes).replace(";", "\\u003b")
    for column, cell in row.items():
        if _INNER_FORMULA.search(cell) or _CONTROL.search(cell):
            raise _unsupported(f"the unsafe text {quoted(cell)} in {write_heading(column)} of {quoted(host.name)}")
    return row


def _column_sort_key(column: CsvColumn) -> tuple[int, str, int]:
    # The resources come after the first two fields, which are the name and the shard.
    order = (*FIELDS[:2], "resource", *FIELDS[2:], "label")
    return order.index(column.kind), column.key, RESOURCE_FIELDS.index(column.field) if column.field else 0


def _check_heading(column: CsvColumn) -> None:
    heading = csv_cells.escape_formula(write_heading(column))
    try:
        parses_to_same_column = read_heading(heading.strip()) == column
    except InvalidInput:
        parses_to_same_column = False
    if not parses_to_same_column or _INNER_FORMULA.search(heading):
        raise _unsupported(f"the {'label' if column.kind == 'label' else 'resource class'} {quoted(column.key)}")


def _check_loads_back(text: str, inventory: Inventory) -> None:
    try:
        hosts = parse_inventory_file(InputFile("dump.csv", text)).inventory.hosts
    except InvalidInput as error:
        raise _unsupported(f"this fleet ({error})") from None
    for host, parsed_host in zip(inventory.hosts, hosts, strict=True):
        # An empty `images` cell loads as an empty list, whereas a dumped host without images has None.
        loaded_host = msgspec.structs.replace(parsed_host, images=parsed_host.images or None)
        if host != loaded_host:
            field = next(name for name in host.__struct_fields__ if getattr(host, name) != getattr(loaded_host, name))
            raise _unsupported(f"the {field} of the host {quoted(host.name)} ({quoted(getattr(host, field))})")


def _omission_warnings(inventory: Inventory) -> list[str]:
    """Return warnings about the data that the CSV omits, because it has rows only for hosts."""
    with_metadata = [agg.name for agg in inventory.aggregates if agg.metadata not in ({}, {SHARD_KEY: agg.name})]
    omitted_names = {
        "the metadata of these aggregates": with_metadata,
        "these aggregates, which have no hosts": [agg.name for agg in inventory.aggregates if not agg.hosts],
        "the sizes of these images": [image.name for image in inventory.images],
        "these daemon sets": [daemon_set.name for daemon_set in inventory.daemon_sets],
    }
    warnings = []
    for subject, names in omitted_names.items():
        if names:
            listing = abbreviate(list(map(quoted, names)), _MAX_NAMES_SHOWN)
            warnings.append(f"CSV cannot hold {subject}: {listing}; for a full copy use --format yaml")
    return warnings


def _unsupported(subject: str) -> InvalidInput:
    return InvalidInput(f"CSV cannot hold {subject}; use --format yaml")
