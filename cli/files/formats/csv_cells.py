"""Reads and writes CSV cell values: numbers, lists, and text that a spreadsheet must not run as a formula."""

import re
from decimal import Decimal

from shardsched.model.errors import InvalidInput, quoted

# Matches text that starts like a comment or a formula, ignoring leading apostrophes. The `\u` codes are the full-width
# forms of = + - @.
_FORMULA = re.compile(r"'*[#=+\-@\uff1d\uff0b\uff0d\uff20]")
_LIST_SEPARATOR = re.compile(r"[;,|\n]")
_PLAIN_INTEGER = re.compile(r"[+-]?\d{1,30}", re.ASCII)
_AMBIGUOUS = re.compile(r"\+?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)  # 1,024 could mean 1024 or 1.024.
_DECIMAL = re.compile(r"[+-]?(\d{1,30}[.,]\d{0,30}|[.,]\d{1,30})", re.ASCII)
# A number such as 1,234,567.8. The groups are the whole part, its thousands mark, and the digits of the fraction.
_GROUPED = re.compile(r"([+-]?[1-9]\d{0,2}([.,'\u2019 _\xa0\u202f])\d{3}(?:\2\d{3}){0,8})(?:(?!\2)[.,](\d{1,30}))?")
_SCIENTIFIC = re.compile(r"\d[.,]?(\d{0,30})[eE]\+?(\d{1,2})", re.ASCII)
_TOTALS = re.compile(r"((grand |sub-?)?totals?|sum):?", re.IGNORECASE)


def is_totals_label(cell: str) -> bool:
    return _TOTALS.fullmatch(cell) is not None


def escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that would be read as a spreadsheet formula or as a comment."""
    return f"'{text}" if _FORMULA.match(text) else text


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def read_number(cell: str) -> int | float:
    """Parse a number in any common notation. Raise InvalidInput if it has two readings, as `1,024` does."""
    if _PLAIN_INTEGER.fullmatch(cell):
        return int(cell)
    if _AMBIGUOUS.fullmatch(cell):
        whole, fraction = re.split("[.,]", cell)
        as_decimal = f"{whole}.{fraction}0" if int(fraction) else whole
        advice = f"write {whole}{fraction} if the mark groups thousands, or {as_decimal} if it is a decimal mark"
        raise InvalidInput(f"{quoted(cell)} is ambiguous; {advice}")
    if _DECIMAL.fullmatch(cell):
        return _parse_decimal(cell)
    if grouped := _GROUPED.fullmatch(cell):
        whole, thousands_mark, fraction = grouped.groups()
        return _parse_decimal(f"{whole.replace(thousands_mark, '')}.{fraction or 0}")
    if scientific := _SCIENTIFIC.fullmatch(cell):
        fraction, exponent = scientific.groups()
        if len(fraction) < int(exponent):
            raise InvalidInput(f"{quoted(cell)} may have been rounded by a spreadsheet; write all of its digits")
        return _parse_decimal(cell)
    raise InvalidInput(f"expected a number with no unit, got {quoted(cell)}")


def write_number(number: float) -> str:
    text = format(Decimal(str(number)), "f")
    # 1.024 is written as 1.0240, so that the point cannot be read as a thousands mark.
    return f"{text}0" if _AMBIGUOUS.fullmatch(text) else text


def read_list(cell: str) -> list[str]:
    return list(dict.fromkeys(unescape_formula(item) for part in _LIST_SEPARATOR.split(cell) if (item := part.strip())))


def read_traits(cell: str) -> list[str]:
    """Parse a list of traits. If the cell has no list separator, split it at spaces, which no trait contains."""
    return read_list(cell if _LIST_SEPARATOR.search(cell) else ";".join(cell.split()))


def read_names(cell: str) -> list[str]:
    """Parse a list of names. A name may contain spaces, so a cell with spaces and no list separator is ambiguous."""
    if len(words := cell.split()) > 1 and not _LIST_SEPARATOR.search(cell):
        as_list, as_name = quoted(";".join(words)), quoted(f"{cell};")
        raise InvalidInput(f"{quoted(cell)} is ambiguous; write {as_list} for several names, or {as_name} for one")
    return read_list(cell)


def write_list(items: list[str] | tuple[str, ...]) -> str:
    # Each item is escaped, because a spreadsheet whose separator is `;` puts each item in its own cell.
    text = ";".join(escape_formula(item) for item in items)
    # A trailing separator shows that a single item with spaces is one name.
    return f"{text};" if len(items) == 1 and len(text.split()) > 1 else text


def _parse_decimal(text: str) -> int | float:
    number = Decimal(text.replace(",", "."))
    return int(number) if number == int(number) else float(number)


def underscore_heading(heading: str) -> str:
    return re.sub(r"[ -]+", "_", heading)
