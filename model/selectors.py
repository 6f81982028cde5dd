"""Parses and matches label selectors, which are written as for `kubectl -l` or as a map of labels."""

import functools
import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from shardsched.model.errors import InvalidInput, quoted

RawSelector = str | dict[str, str]
Operator = Literal["in", "notin", "exists", "absent", ">", "<"]

_WORD = r"[^\s,()=!<>]+"
# One requirement in any of the `_FORMS` below, with the comma that follows it.
_REQUIREMENT = re.compile(
    rf"\s*+(?:!\s*+(?P<absent>{_WORD}+)|(?P<key>{_WORD}+)"
    rf"(?:\s++(?P<set>in|notin)\s*+\((?P<values>[^()]*+)\)|\s*+(?P<sign>==|=|!=|>|<)\s*+(?P<value>(?:{_WORD}+)?))?)"
    r"\s*+(?:,(?!\s*+\Z)|\Z)"
)
_WHOLE_NUMBER = re.compile(r"[+-]?[0-9]{1,18}")
_SIGNS: dict[str, Operator] = {"=": "in", "==": "in", "!=": "notin", ">": ">", "<": "<"}
_FORMS = "'key=value', 'key!=value', 'key in (a,b)', 'key notin (a,b)', 'key', '!key', 'key>N' or 'key<N'"


class _ValueSet(tuple[str, ...]):
    """The values of `in` or `notin` in their written order. A membership test takes constant time, as in a set."""

    @functools.cached_property
    def _members(self) -> frozenset[str]:
        return frozenset(self)

    def __contains__(self, value: object) -> bool:
        return value in self._members


class Requirement(NamedTuple):
    key: str
    operator: Operator
    values: tuple[str, ...] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        if self.operator in ("in", "notin"):
            return (value in self.values) == (self.operator == "in")
        if self.operator in ("exists", "absent"):
            return (value is not None) == (self.operator == "exists")
        if value is None or not _WHOLE_NUMBER.fullmatch(value):
            return False
        return int(value) > int(self.values[0]) if self.operator == ">" else int(value) < int(self.values[0])

    def __str__(self) -> str:
        if self.operator in ("exists", "absent"):
            return self.key if self.operator == "exists" else f"!{self.key}"
        if len(self.values) > 1:
            return f"{self.key} {self.operator} ({','.join(self.values)})"
        return self.key + {"in": "=", "notin": "!="}.get(self.operator, self.operator) + self.values[0]


class Selector(NamedTuple):
    requirements: tuple[Requirement, ...]

    def matches(self, labels: Mapping[str, str]) -> bool:
        return all(requirement.matches(labels) for requirement in self.requirements)

    def __str__(self) -> str:
        return ",".join(map(str, self.requirements))


def parse(raw: RawSelector) -> Selector:
    """Parse one selector. Raises InvalidInput."""
    if isinstance(raw, str):
        return _parse_text(raw)
    return Selector(tuple(Requirement(key, "in", (value,)) for key, value in sorted(raw.items())))


def alternatives(raw: RawSelector | tuple[RawSelector, ...] | None) -> tuple[Selector, ...]:
    """Parse a `host_selector`, which is one selector or a list of alternatives."""
    if raw is None:
        return ()
    return tuple(map(parse, raw)) if isinstance(raw, tuple) else (parse(raw),)


def any_matches(selectors: tuple[Selector, ...], labels: Mapping[str, str]) -> bool:
    """Return whether any of the selectors matches the labels. With no selectors, all labels match."""
    return not selectors or any(selector.matches(labels) for selector in selectors)


@functools.lru_cache(maxsize=4096)
def _parse_text(text: str) -> Selector:
    requirements: list[Requirement] = []
    position = 0
    while position < len(text) or not requirements:
        if not (parsed := _REQUIREMENT.match(text, position)):
            rest = quoted(text[position:].strip())
            raise InvalidInput(f"{rest} is not a selector; write {_FORMS}, with commas between them")
        requirements.append(_requirement(parsed))
        position = parsed.end()
    return Selector(tuple(requirements))


def _requirement(parsed: re.Match[str]) -> Requirement:
    if parsed["absent"]:
        return Requirement(parsed["absent"], "absent")
    if parsed["set"]:
        values = _ValueSet(dict.fromkeys(value.strip() for value in parsed["values"].split(",")))
        if not all(re.fullmatch(_WORD, value) for value in values):
            raise InvalidInput(f"expected values with commas between them, got {quoted(parsed['values'])}")
        return Requirement(parsed["key"], "in" if parsed["set"] == "in" else "notin", values)
    if not parsed["sign"]:
        return Requirement(parsed["key"], "exists")
    if parsed["sign"] in ("<", ">") and not _WHOLE_NUMBER.fullmatch(parsed["value"]):
        raise InvalidInput(f"{parsed['sign']!r} compares with a whole number, got {quoted(parsed['value'])}")
    return Requirement(parsed["key"], _SIGNS[parsed["sign"]], (parsed["value"],))
