"""Parses and matches taints and tolerations, which are written as for `kubectl taint`."""

import functools
import re
from collections.abc import Collection
from typing import Final, NamedTuple

from shardsched.model.errors import InvalidInput, quoted, suggestion

NO_SCHEDULE: Final = "NoSchedule"
NO_EXECUTE: Final = "NoExecute"
PREFER_NO_SCHEDULE: Final = "PreferNoSchedule"
BLOCKING_EFFECTS: Final = (NO_SCHEDULE, NO_EXECUTE)
EFFECTS: Final = (NO_SCHEDULE, PREFER_NO_SCHEDULE, NO_EXECUTE)
ANY_KEY: Final = "*"

# KEY[=VALUE][:EFFECT], where KEY may be `*` if there is no value.
_FORM = re.compile(r"(\*(?!=)|[^\s=:,;|*]++)(?:=([^\s=:,;|]*+))?(?::(\w++))?")


class TaintOrToleration(NamedTuple):
    """A parsed taint or toleration. In a toleration, an omitted value or effect acts as a wildcard."""

    key: str
    value: str | None
    effect: str | None

    def tolerates(self, taint: "TaintOrToleration") -> bool:
        matches_key_and_value = self.key in (ANY_KEY, taint.key) and self.value in (None, taint.value or "")
        return matches_key_and_value and self.effect in (None, taint.effect)


@functools.lru_cache(maxsize=1024)
def parse_toleration(text: str) -> TaintOrToleration:
    """Parse a toleration. Raises InvalidInput."""
    if not (match := _FORM.fullmatch(text)):
        forms = "KEY[=VALUE][:EFFECT], such as 'dedicated=ml:NoSchedule'"
        raise InvalidInput(f"expected {forms}, got {quoted(text)}")
    key, value, effect = match.groups()
    if effect and effect not in EFFECTS:
        raise InvalidInput(f"{quoted(effect)} is not one of {', '.join(EFFECTS)}{suggestion(effect, EFFECTS)}")
    return TaintOrToleration(key, value, effect)


def parse_taint(text: str) -> TaintOrToleration:
    taint = parse_toleration(text)
    if taint.key == ANY_KEY:
        raise InvalidInput(f"only a toleration can have the key {ANY_KEY}")
    if taint.effect is None:
        raise InvalidInput(f"the taint {quoted(text)} needs an effect; write {quoted(f'{text}:{NO_SCHEDULE}')}")
    return taint


def taint_of_condition(condition: str) -> str:
    """Return the taint that a host condition, such as DiskPressure, causes. Raises InvalidInput."""
    if not re.fullmatch(r"\w[\w./-]*", condition):
        raise InvalidInput(f"expected one word, such as DiskPressure, got {quoted(condition)}")
    if condition == "Ready":
        raise InvalidInput("every condition blocks new instances, so list only problems, such as NotReady")
    return f"{condition}:{NO_SCHEDULE}"


@functools.lru_cache(maxsize=1024)
def effective_taints(taints: tuple[str, ...], conditions: tuple[str, ...]) -> tuple[str, ...]:
    return (*taints, *map(taint_of_condition, conditions))


@functools.lru_cache(maxsize=1024)
def untolerated(taints: tuple[str, ...], tolerations: tuple[str, ...], effects: Collection[str]) -> tuple[str, ...]:
    """Return the taints that have one of the effects and that no toleration matches."""
    parsed = list(map(parse_toleration, tolerations))
    with_effect = (text for text in taints if parse_taint(text).effect in effects)
    return tuple(text for text in with_effect if not any(each.tolerates(parse_taint(text)) for each in parsed))
