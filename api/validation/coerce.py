"""Turn parsed JSON, YAML or CSV into our types, or say exactly which value does not fit.

msgspec does the conversion. Its errors name neither a map's key nor a likely spelling, so input that it
rejects is walked here, along msgspec's own description of the type.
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
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
# Adapters and the router set these. To whoever writes input they do not exist.
INTERNAL_FIELDS = ("terms", "own_resources", "change")


class UnquotedText(str):
    """Unquoted text from a file. Where it stands decides its type, so a host named `007` or `no` keeps its name."""

    __slots__ = ()


def coerce(raw: object, kind: type[T], *, bare: bool = False) -> T:
    """Build a `kind` from `raw`. Pass `bare` if `raw` may hold `Bare` text."""
    if not bare:
        try:
            return msgspec.convert(raw, kind)
        except (msgspec.ValidationError, UnicodeError):
            pass
    return msgspec.convert(_fit(raw, _describe(kind), ()), kind)


def plain_json(raw: object, path: Path) -> Any:
    """Check a free-form value, and give its `Bare` text the type that it looks like."""
    if len(path) > limits.NESTING:
        raise InvalidInput(f"more than {limits.NESTING} levels of nesting", path[:4])
    if isinstance(raw, dict):
        return {_text(key, path): plain_json(value, (*path, str(key))) for key, value in raw.items()}
    if isinstance(raw, list | tuple):
        return [plain_json(value, (*path, index)) for index, value in enumerate(raw)]
    if isinstance(raw, UnquotedText):
        try:
            value = msgspec.json.decode(raw.lower())
        except ValueError:
            return _text(raw, path)
        # `1.10` is more likely a version than a number, and must not come back as `1.1`.
        return value if isinstance(value, int | float) and str(value).lower() == raw.lower() else str(raw)
    if isinstance(raw, str):
        return _text(raw, path)
    if raw is None or isinstance(raw, int) or (isinstance(raw, float) and math.isfinite(raw)):
        return raw
    raise _mismatch("a JSON value", raw, path)


_describe: Callable[[Any], inspect.Type] = functools.cache(inspect.type_info)


def _fit(raw: object, kind: inspect.Type, path: Path) -> object:
    match kind:
        case inspect.StrType():
            return _text(raw, path)
        case inspect.IntType():
            return _whole_number(raw, path)
        case inspect.FloatType():
            return float(_number(raw, "a number", path))
        case inspect.BoolType():
            return _truth(raw, path)
        case inspect.LiteralType(values=values):
            return _choice(raw, [str(value) for value in values], path)
        case inspect.UnionType(types=types):
            return _fit_union(raw, types, path)
        case inspect.VarTupleType(item_type=item):
            if not isinstance(raw, list | tuple):
                raise _mismatch("a list", raw, path)
            return [_fit(value, item, (*path, index)) for index, value in enumerate(raw)]
        case inspect.DictType(value_type=item):
            if not isinstance(raw, dict):
                raise _mismatch("a map", raw, path)
            return {_text(key, path): _fit_entry(value, item, (*path, str(key))) for key, value in raw.items()}
        case inspect.StructType():
            return _fit_struct(raw, kind, path)
    return plain_json(raw, path)


def _fit_entry(raw: object, kind: inspect.Type, path: Path) -> object:
    """Metadata and its kin are text, but people write `ssd: true` and `ram_weight_multiplier: -1.0`."""
    if isinstance(raw, int | float) and isinstance(kind, inspect.StrType | inspect.UnionType):
        return str(raw).lower()
    return _fit(raw, kind, path)


def _fit_union(raw: object, kinds: tuple[inspect.Type, ...], path: Path) -> object:
    others = [kind for kind in kinds if not isinstance(kind, inspect.NoneType)]
    if raw is None and len(others) < len(kinds):
        return None
    form = isinstance(raw, list | tuple), isinstance(raw, dict)
    alike = (it for it in others if (isinstance(it, inspect.VarTupleType), isinstance(it, inspect.DictType)) == form)
    return _fit(raw, next(alike, others[0]), path)


def _fit_struct(raw: object, kind: inspect.StructType, path: Path) -> object:
    fields = {field.name: field for field in kind.fields if field.name not in INTERNAL_FIELDS}
    if not isinstance(raw, dict):
        raise _mismatch(f"a map with the fields {', '.join(fields)}", raw, path)
    for key in raw:
        if key not in fields:
            hint = suggestion(str(key), fields) or f"; the fields are {', '.join(fields)}"
            raise InvalidInput(f"unknown field {_name(key)}{hint}", (*path, str(key)))
    for name, field in fields.items():
        if field.required and raw.get(name) is None:
            raise InvalidInput(f"the field {name!r} is missing", path)
    return {
        str(key): _fit(value, fields[key].type, (*path, str(key))) for key, value in raw.items() if value is not None
    }


def _text(raw: object, path: Path) -> str:
    if not isinstance(raw, str):
        raise _mismatch("text", raw, path)
    try:
        raw.encode()
    except UnicodeEncodeError:
        raise InvalidInput(f"{quoted(raw)} is not valid Unicode", path) from None
    return str(raw)


def _truth(raw: object, path: Path) -> bool:
    truth = _TRUTH.get(raw.lower()) if isinstance(raw, UnquotedText) else raw
    if not isinstance(truth, bool):
        raise _mismatch("true or false", raw, path)
    return truth


def _choice(raw: object, choices: list[str], path: Path) -> str:
    if raw not in choices:
        hint = suggestion(raw, choices) if isinstance(raw, str) else ""
        raise InvalidInput(f"{_name(raw)} is not one of {', '.join(choices)}{hint}", path)
    return str(raw)


def _whole_number(raw: object, path: Path) -> int:
    number = _number(raw, "a whole number", path)
    if number != int(number):
        raise _mismatch("a whole number", raw, path)
    return int(number)


def _number(raw: object, wanted: str, path: Path) -> Decimal:
    if isinstance(raw, UnquotedText) and _NUMBER.fullmatch(raw):
        return Decimal(raw)
    if isinstance(raw, int | float) and not isinstance(raw, bool) and Decimal(raw).is_finite():
        return Decimal(raw)
    if isinstance(raw, str) and _NUMBER.fullmatch(raw):
        raise InvalidInput(f"expected {wanted}, got the text {quoted(raw)}; remove the quotes", path)
    raise _mismatch(wanted, raw, path)


def _mismatch(wanted: str, raw: object, path: Path) -> InvalidInput:
    return InvalidInput(f"expected {wanted}, got {_name(raw)}", path)


def _name(raw: object) -> str:
    if isinstance(raw, dict):
        return "a map"
    if isinstance(raw, list | tuple):
        return "a list"
    return "nothing" if raw is None else quoted(raw)
