"""Turn an option's text into its value, or say what was expected."""

import math
import re
from collections.abc import Callable
from typing import Any, Final

from oslo_config import cfg, types

from shardsched.conf.parsing.problems import shown

# NumPy's widest integer. Multipliers this small also cannot add up to infinity.
_LARGEST: Final = 2**63 - 1
_URL_WITH_PASSWORD = re.compile(r"://[^/:\s]*:\S{1,1000}@")
_LIST_SEPARATOR = re.compile(r"[,\n]")


class CheckedOpt(cfg.Opt):
    """An option whose typed value also goes through `check`, which returns the value to use or raises ValueError."""

    def __init__(self, name: str, kind: types.ConfigType[Any], check: Callable[[Any], Any], **details: Any) -> None:
        super().__init__(name, kind, **details)
        self.check = check


def parse(opt: cfg.Opt, text: str) -> Any:
    """Raises ValueError with a text that is safe to show. Lists come back as tuples."""
    text = text.strip()
    if isinstance(opt.type, types.List):
        return _checked(opt, split_list(text))
    if not text and opt.default is None:
        return None
    if "\n" in text:
        raise ValueError("the value runs on into the indented line below; keep it on one line")
    try:
        value = opt.type(text)
    except (ValueError, TypeError):
        value = None
    if value is None or (isinstance(value, int | float) and not abs(value) <= _LARGEST):
        raise ValueError(_mismatch(opt, text, value))
    return _checked(opt, value)


def default(opt: cfg.Opt) -> Any:
    """Raises ValueError too: a default can name a plugin that is broken."""
    if opt.default is None:
        return None
    return _checked(opt, tuple(opt.default) if isinstance(opt.type, types.List) else opt.default)


def split_list(text: str) -> tuple[str, ...]:
    if _URL_WITH_PASSWORD.search(text):
        # Once it is split at a comma, the rest of the password could not be told from a name, and would be quoted.
        raise ValueError("expected a list, got a URL with a password; is it on the wrong line?")
    items = tuple(item for part in _LIST_SEPARATOR.split(text) if (item := part.strip()))
    for item in items:
        # Either would be taken for part of a name, which would then silently match nothing.
        if ";" in item:
            raise ValueError(f"separate the items of {shown(item)} with commas, not semicolons")
        if item[0] in "\"'\u201c\u2018" or item.startswith(('["', "['")):
            raise ValueError(f"write {shown(item)} without quotes or brackets, as in: a, b")
    return items


def _checked(opt: cfg.Opt, value: Any) -> Any:
    return opt.check(value) if isinstance(opt, CheckedOpt) else value


def _mismatch(opt: cfg.Opt, text: str, value: object) -> str:
    wanted = _wanted(opt.type)
    if not text:
        return f"the value is empty; give {wanted}, or remove it to get the default, {opt.default}"
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return f"{shown(text)} is too large; give a number of at most 18 digits"
    return f"expected {wanted}" if opt.secret else f"expected {wanted}, got {shown(text)}"


def _wanted(kind: object) -> str:
    if choices := getattr(kind, "choices", None):
        return f"one of {', '.join(str(choice) for choice in choices)}"
    if isinstance(kind, types.Boolean):
        return "true or false"
    if not isinstance(kind, types.Number):
        return f"a valid {getattr(kind, 'type_name', 'value')}"
    number = "a whole number" if isinstance(kind, types.Integer) else "a finite number"
    if kind.min is not None and kind.max is not None:
        return f"{number} from {kind.min} to {kind.max}"
    if kind.min is not None:
        return f"{number} of at least {kind.min}"
    return number if kind.max is None else f"{number} of at most {kind.max}"
