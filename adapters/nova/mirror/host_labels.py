"""Nova's hosts have no labels or taints, so they take them from their aggregates' properties."""

from collections.abc import Iterable
from typing import Final, NamedTuple

from shardsched.model.errors import InvalidInput, quoted, suggestion
from shardsched.model.inventory import Aggregate
from shardsched.model.labels import taints
from shardsched.model.names import check_name

PREFIX: Final = "shardsched:"
_LABEL: Final = f"{PREFIX}label:"
_TAINTS: Final = f"{PREFIX}taints"


class Marks(NamedTuple):
    labels: dict[str, str]
    taints: tuple[str, ...]


def check(key: str, value: str) -> None:
    """Raises InvalidInput for a property that has our prefix and is not valid."""
    if key.startswith(_LABEL):
        check_name(key.removeprefix(_LABEL), ())
    elif key == _TAINTS:
        for taint in _listed(value):
            check_name(taint, ())
            taints.parse_taint(taint)
    elif key.lower().startswith(PREFIX):
        raise InvalidInput(f"it is not known{suggestion(key, [_TAINTS, _LABEL + key.rpartition(':')[2]])}")


def by_host(aggregates: Iterable[Aggregate], warnings: list[str]) -> dict[str, Marks]:
    """The properties must have been checked. Where two aggregates disagree on a label, the first by name wins."""
    found: dict[str, Marks] = {}
    for aggregate in sorted(aggregates, key=lambda each: each.name):
        labels = {key.removeprefix(_LABEL): it for key, it in aggregate.metadata.items() if key.startswith(_LABEL)}
        tainting = _listed(aggregate.metadata.get(_TAINTS, ""))
        for host in aggregate.hosts if labels or tainting else ():
            before = found.get(host, Marks({}, ()))
            found[host] = Marks(labels | before.labels, tuple(sorted({*before.taints, *tainting})))
            warnings += [
                f"the host {quoted(host)} keeps the label {quoted(f'{key}={before.labels[key]}')}, "
                f"although the aggregate {quoted(aggregate.name)} says {quoted(value)}"
                for key, value in labels.items()
                if before.labels.get(key, value) != value
            ]
    return found


def _listed(value: str) -> list[str]:
    return [item for part in value.split(",") if (item := part.strip())]
