"""Validates names and counts, and generates ids."""

import re
import secrets
from collections.abc import Iterable
from itertools import islice

from shardsched.model import limits
from shardsched.model.errors import InvalidInput, Path, quoted

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_MAX_WARNINGS = 10


def check_count(count: int, maximum: int, counted_items: str, path: Path) -> None:
    if count > maximum:
        raise InvalidInput(f"{count:,} is over the limit of {maximum:,} {counted_items}", path)


def check_name(name: str, path: Path) -> None:
    # Nearly every name passes this quick test. The checks below decide about the rest.
    if 0 < len(name) <= limits.NAME_LENGTH and name.isprintable() and name[0] != " ":
        return
    if not name or name.isspace():
        raise InvalidInput("a name cannot be empty", path)
    check_count(len(name), limits.NAME_LENGTH, "characters in a name", path)
    if _UNPRINTABLE.search(name):
        raise InvalidInput(f"the name {quoted(name)} has a control character or is not valid Unicode", path)


def padding_warnings(names: Iterable[str | None]) -> list[str]:
    """Return warnings for names that start or end with white space. They are valid, but seldom what was meant."""
    if not (padded := [name for name in names if name and name != name.strip()]):
        return []
    shown = islice(dict.fromkeys(padded), _MAX_WARNINGS)
    return [f"the name {quoted(name)} has white space; did you mean {quoted(name.strip())}?" for name in shown]


def new_id(prefix: str) -> str:
    return f"{prefix}-{secrets.token_hex(16)}"
