"""Amounts of resources, as cells."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from shardsched.cli.views.output import Cell, Heading, Styled

_USUAL = {"VCPU": 0, "MEMORY_MB": 1, "DISK_GB": 2}
_MOST_COLUMNS = 6
_NEARLY_FULL = 0.9


def in_usual_order(classes: Iterable[str]) -> list[str]:
    return sorted(classes, key=lambda name: (_USUAL.get(name, len(_USUAL)), name))


def format_resources(resources: Mapping[str, int]) -> str:
    return " ".join(f"{name}={resources[name]}" for name in in_usual_order(resources))


class UsageColumns:
    """A column of used over capacity for each common class. Rare classes share the last, to keep rows short."""

    def __init__(self, capacities: Iterable[Mapping[str, int]]) -> None:
        seen = Counter(name for capacity in capacities for name in capacity)
        self._classes = in_usual_order(name for name, _ in seen.most_common(_MOST_COLUMNS))
        self._has_others = len(seen) > _MOST_COLUMNS

    @property
    def headings(self) -> list[Heading]:
        return [Heading(name, "right") for name in self._classes] + [Heading("OTHER")] * self._has_others

    def cells(self, used: Mapping[str, int], capacity: Mapping[str, int]) -> Sequence[Cell]:
        cells = [_usage(used.get(name, 0), capacity.get(name)) for name in self._classes]
        if self._has_others:
            others = sorted(capacity.keys() - self._classes)
            cells.append(" ".join(f"{name}={used.get(name, 0)}/{capacity[name]}" for name in others))
        return cells


def _usage(used: int, capacity: int | None) -> Cell:
    if not capacity:
        return Styled(f"{used:,}/0", "red") if used else "-"
    # Rounded down, so that 100% always means full.
    text = f"{used:,}/{capacity:,} {used * 100 // capacity:>3}%"
    if used < capacity * _NEARLY_FULL:
        return text
    return Styled(text, "red" if used > capacity else "yellow")
