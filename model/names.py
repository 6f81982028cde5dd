"""Validates names and counts, and generates ids."""

import re
import secrets

from shardsched.model import limits
from shardsched.model.errors import InvalidInput, Path, quoted

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def check_count(count: int, maximum: int, what: str, path: Path) -> None:
    if count > maximum:
        raise InvalidInput(f"{count:,} is over the limit of {maximum:,} {what}", path)


def check_name(name: str, path: Path) -> None:
    if 0 < len(name) <= limits.NAME_LENGTH and name.isprintable() and name[0] != " ":
        return
    if not name or name.isspace():
        raise InvalidInput("a name cannot be empty", path)
    check_count(len(name), limits.NAME_LENGTH, "characters in a name", path)
    if _UNPRINTABLE.search(name):
        raise InvalidInput(f"the name {quoted(name)} has a control character or is not valid Unicode", path)


def new_id(prefix: str) -> str:
    return f"{prefix}-{secrets.token_hex(16)}"
