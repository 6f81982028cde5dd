"""Interprets the column headings of an inventory CSV file."""

import difflib
import re
from typing import NamedTuple

from shardsched.cli.files.formats.csv_cells import underscore_heading, unescape_formula
from shardsched.db.inventory.lint import STANDARD_CLASSES, similar_standard_class
from shardsched.model.errors import InvalidInput, quoted, suggestion
from shardsched.model.resources import Resource

FIELDS = (
    *("name", "shard", "aggregates", "enabled", "traits", "taints", "conditions", "attributes"),
    *("architecture", "bandwidth_mbps", "images"),
)
RESOURCE_FIELDS = Resource.__struct_fields__

_WORDS = re.compile(r"[\w -]+", re.ASCII)


class CsvColumn(NamedTuple):
    kind: str  # "label", "resource" or one of FIELDS.
    key: str = ""  # The label's key, or the resource class.
    field: str = ""  # For a resource, one of RESOURCE_FIELDS.


def read_heading(heading: str) -> CsvColumn:
    heading = unescape_formula(heading)
    if (normalized_heading := underscore_heading(heading.lower())) in FIELDS:
        return CsvColumn(normalized_heading)
    prefix, colon, rest = (part.strip() for part in heading.partition(":"))
    if colon and prefix.lower() == "label":
        # Label keys are case-sensitive. But `LABEL:RACK` suggests that the whole header was converted to upper case, so
        # the key keeps its case only if the prefix is in lower case.
        return CsvColumn("label", rest if prefix == "label" else rest.lower())
    if colon:
        field = underscore_heading(rest.lower())
        if field not in RESOURCE_FIELDS:
            hint = suggestion(field, RESOURCE_FIELDS) or suggestion(heading, [f"label:{rest}"])
            forms = f"write label:KEY, or CLASS:FIELD with one of {', '.join(RESOURCE_FIELDS)}"
            raise InvalidInput(f"unknown column {quoted(heading)}{hint or f'; {forms}'}")
        return CsvColumn("resource", _resource_class(prefix), field)
    resembles_field = difflib.get_close_matches(heading.lower()[:255], FIELDS, n=1, cutoff=0.8)
    if resembles_field and not heading.upper().startswith("CUSTOM_"):
        raise InvalidInput(f"unknown column {quoted(heading)}{suggestion(heading, FIELDS)}")
    return CsvColumn("resource", _resource_class(heading), "total")


def write_heading(column: CsvColumn) -> str:
    if column.kind == "resource":
        return column.key if column.field == "total" else f"{column.key}:{column.field}"
    return f"label:{column.key}" if column.kind == "label" else column.kind


def heading_warning(heading: str, column: CsvColumn) -> str | None:
    """Return a warning if a column is read as a custom resource class but was probably meant as something else."""
    if column.field != "total" or column.key in STANDARD_CLASSES or column.key.startswith("CUSTOM_"):
        return None
    # A misspelled standard class needs no warning here, because the database layer warns about it for every format.
    if heading == column.key or similar_standard_class(column.key):
        return None
    warning = f"the column {quoted(heading)} is read as the non-standard resource class {quoted(column.key)}"
    return f"{warning}; for a label write {quoted(f'label:{heading}')}"


def _resource_class(heading: str) -> str:
    return underscore_heading(heading.upper()) if _WORDS.fullmatch(heading) else heading
