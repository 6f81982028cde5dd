"""Converts parsed JSON, YAML or CSV into our types, and reports exactly which value is invalid.

msgspec does the conversion, but its errors omit map keys and spelling suggestions. When msgspec rejects an input, this
module walks the input against the target type to produce a better error.
"""

import functools
import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from shardsched.model import limits
from shardsched.model.errors import InvalidInput, Path, quoted, suggestion

T = TypeVar("T")

_NUMBER = re.compile(r"[+-]?(\d{1,30}(\.\d{0,30})?|\.\d{1,30})([eE][+-]?\d{1,2})?", re.ASCII)
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
# Only adapters and the router set these request fields. In a caller's input, they are rejected as unknown fields.
INTERNAL_FIELDS = ("overrides", "own_resources", "change")


class UnquotedText(str):
    """An unquoted scalar from a file. The target field decides its type, so the host name `007` stays a string."""

    __slots__ = ()


def coerce(raw: object, kind: type[T], *, from_yaml: bool = False) -> T:
    """Convert `raw` to the type `kind`. Set `from_yaml` if `raw` may contain `UnquotedText` (from YAML or CSV)."""
    if not from_yaml:
        try:
            return msgspec.convert(raw, kind)
        except (msgspec.ValidationError, UnicodeError):
            pass
    return msgspec.convert(_convert(raw, _type_info(kind), ()), kind)


def parse_json_value(raw: object, path: Path) -> Any:
    """Validate a free-form JSON value, and convert `UnquotedText` that looks like a number or a boolean."""
    if len(path) > limits.NESTING:
        raise InvalidInput(f"more than {limits.NESTING} levels of nesting", path[:4])
    if isinstance(raw, dict):
        return {_text(key, path): parse_json_value(value, (*path, str(key))) for key, value in raw.items()}
    if isinstance(raw, list | tuple):
        return [parse_json_value(value, (*path, index)) for index, value in enumerate(raw)]
    if isinstance(raw, UnquotedText):
        try:
            value = msgspec.json.decode(raw.lower())
        except ValueError:
            return _text(raw, path)
        # The text becomes a number only if the number prints as the same text. `1.10` is probably a version, and must
        # not become `1.1`.
        return value if isinstance(value, int | float) and str(value).lower() == raw.lower() else str(raw)
    if isinstance(raw, str):
        return _text(raw, path)
    if raw is None or isinstance(raw, int) or (isinstance(raw, float) and math.isfinite(raw)):
        return raw
    raise _mismatch("a JSON value", raw, path)


_type_info: Callable[[Any], inspect.Type] = functools.cache(inspect.type_info)


def _convert(raw: object, kind: inspect.Type, path: Path) -> object:
    match kind:
        case inspect.StrType():
            return _text(raw, path)
        case inspect.IntType():
            return _whole_number(raw, path)
        case inspect.FloatType():
            return float(_number(raw, "a number", path))
        case inspect.BoolType():
            return _boolean(raw, path)
        case inspect.LiteralType(values=values):
            return _choice(raw, [str(value) for value in values], path)
        case inspect.UnionType(types=types):
            return _convert_union(raw, types, path)
        case inspect.VarTupleType(item_type=item):
            if not isinstance(raw, list | tuple):
                raise _mismatch("a list", raw, path)
            return [_convert(value, item, (*path, index)) for index, value in enumerate(raw)]
        case inspect.DictType(value_type=item):
            if not isinstance(raw, dict):
                raise _mismatch("a map", raw, path)
            return {_text(key, path): _convert_entry(value, item, (*path, str(key))) for key, value in raw.items()}
        case inspect.StructType():
            return _convert_struct(raw, kind, path)
    return parse_json_value(raw, path)


def _convert_entry(raw: object, kind: inspect.Type, path: Path) -> object:
    """Convert a map's value. A number or boolean is accepted as text, because people write `ssd: true` in metadata."""
    if isinstance(raw, int | float) and isinstance(kind, inspect.StrType | inspect.UnionType):
        return str(raw).lower()
    return _convert(raw, kind, path)


def _convert_union(raw: object, kinds: tuple[inspect.Type, ...], path: Path) -> object:
    """Convert `raw` to the first of `kinds` that has the same form as `raw` (list, map or scalar)."""
    non_null_kinds = [kind for kind in kinds if not isinstance(kind, inspect.NoneType)]
    if raw is None and len(non_null_kinds) < len(kinds):
        return None
    is_list, is_map = isinstance(raw, list | tuple), isinstance(raw, dict)
    for kind in non_null_kinds:
        if isinstance(kind, inspect.VarTupleType) == is_list and isinstance(kind, inspect.DictType) == is_map:
            return _convert(raw, kind, path)
    return _convert(raw, non_null_kinds[0], path)


def _convert_struct(raw: object, kind: inspect.StructType, path: Path) -> object:
    fields = {field.name: field for field in kind.fields if field.name not in INTERNAL_FIELDS}
    if not isinstance(raw, dict):
        raise _mismatch(f"a map with the fields {', '.join(fields)}", raw, path)
    for key in raw:
        if key not in fields:
            hint = suggestion(str(key), fields) or f"; the fields are {', '.join(fields)}"
            raise InvalidInput(f"unknown field {_describe_value(key)}{hint}", (*path, str(key)))
    for name, field in fields.items():
        if field.required and raw.get(name) is None:
            raise InvalidInput(f"the field {name!r} is missing", path)
    non_null_values = {str(key): value for key, value in raw.items() if value is not None}
    return {name: _convert(value, fields[name].type, (*path, name)) for name, value in non_null_values.items()}


def _text(raw: object, path: Path) -> str:
    if not isinstance(raw, str):
        raise _mismatch("text", raw, path)
    try:
        raw.encode()
    except UnicodeEncodeError:
        raise InvalidInput(f"{quoted(raw)} is not valid Unicode", path) from None
    return str(raw)


def _boolean(raw: object, path: Path) -> bool:
    boolean = _BOOLEANS.get(raw.lower()) if isinstance(raw, UnquotedText) else raw
    if not isinstance(boolean, bool):
        raise _mismatch("true or false", raw, path)
    return boolean


def _choice(raw: object, choices: list[str], path: Path) -> str:
    if raw not in choices:
        hint = suggestion(raw, choices) if isinstance(raw, str) else ""
        raise InvalidInput(f"{_describe_value(raw)} is not one of {', '.join(choices)}{hint}", path)
    return str(raw)


def _whole_number(raw: object, path: Path) -> int:
    number = _number(raw, "a whole number", path)
    if number != int(number):
        raise _mismatch("a whole number", raw, path)
    return int(number)


def _number(raw: object, expected: str, path: Path) -> Decimal:
    if isinstance(raw, UnquotedText) and _NUMBER.fullmatch(raw):
        return Decimal(raw)
    if isinstance(raw, int | float) and not isinstance(raw, bool) and Decimal(raw).is_finite():
        return Decimal(raw)
    if isinstance(raw, str) and _NUMBER.fullmatch(raw):
        raise InvalidInput(f"expected {expected}, got the text {quoted(raw)}; remove the quotes", path)
    raise _mismatch(expected, raw, path)


def _mismatch(expected: str, raw: object, path: Path) -> InvalidInput:
    return InvalidInput(f"expected {expected}, got {_describe_value(raw)}", path)


def _describe_value(raw: object) -> str:
    if isinstance(raw, dict):
        return "a map"
    if isinstance(raw, list | tuple):
        return "a list"
    return "nothing" if raw is None else quoted(raw)
