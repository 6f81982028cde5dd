"""Reads an inventory from YAML, JSON or CSV."""

import re
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from shardsched.api.validation.inventory import parse_inventory
from shardsched.api.validation.runtime_classes import check_runtime_classes
from shardsched.cli.files.formats.csv_table import find_table
from shardsched.cli.files.formats.documents import JSON_SUFFIXES, YAML_SUFFIXES, read_documents
from shardsched.cli.files.formats.input_file import InputFile, read_input_file
from shardsched.cli.files.inventory.csv_reader import missing_header_error, parse_csv
from shardsched.conf.rules import check_conf_metadata
from shardsched.conf.settings import Settings
from shardsched.model.errors import InvalidInput
from shardsched.model.hosts.inventory import HostMembership, Inventory

_CSV_SUFFIXES = (".csv", ".tsv")
# Text is YAML or JSON if, after any comments, it starts with a bracket, a YAML marker or an inventory's top-level key.
_STARTS_AS_YAML_OR_JSON = re.compile(
    r"""(?:\s++|(?:#|//).*+)*+(?:[{\[]|---|%YAML|-\s|["']?(?:hosts|aggregates|images|daemon_sets|load)["']?\s*:)"""
)
# Text that starts with any other `key: ` may be YAML, or a title above a CSV table. It is read as YAML only if no
# table is found.
_STARTS_WITH_KEY = re.compile(r"(?:\s++|#.*+)*+[\w-]++:\s")


class InventoryFile(NamedTuple):
    inventory: Inventory
    locate_error: Callable[[InvalidInput], InvalidInput]  # Adds the file name and line number to an error found later.
    memberships: dict[str, HostMembership] | None = None  # From a CSV file's `shard` and `aggregates` columns.
    warnings: tuple[str, ...] = ()


def read_inventory(path: str) -> InventoryFile:
    return parse_inventory_file(read_input_file(path))


def parse_inventory_file(source: InputFile) -> InventoryFile:
    if not source.text or source.text.isspace():
        raise InvalidInput(f"{source.name} is empty")
    has_csv_suffix = source.suffix in _CSV_SUFFIXES
    if source.suffix in JSON_SUFFIXES + YAML_SUFFIXES or (
        not has_csv_suffix and _STARTS_AS_YAML_OR_JSON.match(source.text)
    ):
        return _from_document(source)
    if table := find_table(source, key_column="name"):
        parsed_csv = parse_csv(source, table)
        inventory = _parse({"hosts": parsed_csv.hosts}, parsed_csv.locate_error, from_yaml=False)
        return InventoryFile(inventory, parsed_csv.locate_error, parsed_csv.memberships, tuple(parsed_csv.warnings))
    if not has_csv_suffix and _STARTS_WITH_KEY.match(source.text):
        return _from_document(source)
    raise missing_header_error(source)


def _from_document(source: InputFile) -> InventoryFile:
    if not (documents := list(islice(read_documents(source), 2))):
        raise InvalidInput(f"{source.name} is empty")
    document, *later_documents = documents
    # `read_documents` yields one result for each item of a top-level list, so a second result is not always a second
    # document. It starts a new document only if its `first_index` is 0. `_parse` rejects a top-level list later.
    if later_documents and later_documents[0].first_index == 0:
        cause = "found a second document; an inventory is one map, with a list of `hosts` and a list of `aggregates`"
        raise source.error_at(later_documents[0].line_of(()), cause)

    def locate(error: InvalidInput) -> InvalidInput:
        return source.error_at(document.line_of(error.path), error)

    return InventoryFile(_parse(document.value, locate, from_yaml=document.from_yaml), locate)


def _parse(raw: object, locate: Callable[[InvalidInput], InvalidInput], *, from_yaml: bool) -> Inventory:
    try:
        return parse_inventory(raw, from_yaml=from_yaml)
    except InvalidInput as error:
        raise locate(error) from None


def read_checked_inventory(path: str, settings: Settings) -> InventoryFile:
    """Read an inventory, and check its aggregates' `conf:` options and its daemon sets' runtime class names."""
    file = read_inventory(path)
    try:
        check_conf_metadata(file.inventory, settings.rules.out_of_tree)
        check_runtime_classes(file.inventory, settings.router.runtime_classes)
    except InvalidInput as error:
        raise file.locate_error(error) from None
    return file
