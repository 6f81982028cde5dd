"""Converts an option's text to a value with oslo.config's types, and describes invalid text."""

import math
import re
from collections.abc import Callable
from typing import Any, Final

from oslo_config import cfg, types

from shardsched.conf.parsing.problems import quote_masked

# This is NumPy's largest integer. The limit also keeps a sum of weigher multipliers finite.
_MAX_NUMBER: Final = 2**63 - 1
_URL_WITH_PASSWORD = re.compile(r"://[^/:\s]*:\S{1,1000}@")


class ValidatedOpt(cfg.Opt):
    """An option with an extra `validate` step, which returns the value to use or raises ValueError."""

    def __init__(
        self, name: str, validate: Callable[[Any], Any], opt_type: types.ConfigType[Any] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(name, opt_type or types.String(), **kwargs)
        self.validate = validate


def index_opts(*opts: cfg.Opt) -> dict[str, cfg.Opt]:
    return {opt.dest: opt for opt in opts}


def parse(opt: cfg.Opt, text: str) -> Any:
    """Return the option's value, with lists as tuples. Raises ValueError, whose message contains no password."""
    text = text.strip()
    if isinstance(opt.type, types.List):
        return _validate(opt, _split_list(text))
    if not text and opt.default is None:
        return None
    if "\n" in text:
        raise ValueError("the value continues on the indented line below; keep it on one line")
    try:
        value = opt.type(text)
    except (ValueError, TypeError):
        value = None
    if value is not None and (not isinstance(value, int | float) or abs(value) <= _MAX_NUMBER):
        return _validate(opt, value)
    expected = _describe_type(opt.type)
    if not text:
        raise ValueError(f"the value is empty; give {expected}, or remove it to get the default, {opt.default}")
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        raise ValueError(f"{quote_masked(text)} is too large; give a number of at most 18 digits")
    raise ValueError(f"expected {expected}" if opt.secret else f"expected {expected}, got {quote_masked(text)}")


def get_default(opt: cfg.Opt) -> Any:
    """Return the option's default. Raise ValueError if the default names a plugin that failed to load."""
    if opt.default is None:
        return None
    return _validate(opt, tuple(opt.default) if isinstance(opt.type, types.List) else opt.default)


def _split_list(text: str) -> tuple[str, ...]:
    if _URL_WITH_PASSWORD.search(text):
        # If the password has a comma, the split would turn its pieces into items, which messages would not mask.
        raise ValueError("expected a list, got a URL with a password; is it on the wrong line?")
    items = tuple(item for part in re.split(r"[,\n]", text) if (item := part.strip()))
    for item in items:
        # A semicolon or a quote would become part of a name, which would then silently match nothing.
        if ";" in item:
            raise ValueError(f"separate the items of {quote_masked(item)} with commas, not semicolons")
        if item[0] in "\"'\u201c\u2018" or item.startswith(('["', "['")):
            raise ValueError(f"write {quote_masked(item)} without quotes or brackets, as in `option = a, b`")
    return items


def _validate(opt: cfg.Opt, value: Any) -> Any:
    return opt.validate(value) if isinstance(opt, ValidatedOpt) else value


def _describe_type(opt_type: object) -> str:
    if choices := getattr(opt_type, "choices", None):
        return f"one of {', '.join(map(str, choices))}"
    if isinstance(opt_type, types.Boolean):
        return "true or false"
    if not isinstance(opt_type, types.Number):
        return f"a valid {getattr(opt_type, 'type_name', 'value')}"
    number = "a whole number" if isinstance(opt_type, types.Integer) else "a finite number"
    if opt_type.min is not None and opt_type.max is not None:
        return f"{number} from {opt_type.min} to {opt_type.max}"
    if opt_type.min is not None:
        return f"{number} of at least {opt_type.min}"
    return number if opt_type.max is None else f"{number} of at most {opt_type.max}"
