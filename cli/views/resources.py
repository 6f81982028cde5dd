"""Formats resource amounts and usage for tables."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from shardsched.cli.views.output import RightAligned, Styled, TableCell

_STANDARD_CLASS_ORDER = {"VCPU": 0, "MEMORY_MB": 1, "DISK_GB": 2}
_MAX_COLUMNS = 6
_NEARLY_FULL = 0.9


def sort_resource_classes(classes: Iterable[str]) -> list[str]:
    return sorted(classes, key=lambda name: (_STANDARD_CLASS_ORDER.get(name, len(_STANDARD_CLASS_ORDER)), name))


def format_resources(resources: Mapping[str, int]) -> str:
    return " ".join(f"{name}={resources[name]}" for name in sort_resource_classes(resources))


class UsageColumns:
    """Table columns that show usage and capacity for the common resource classes. Rare classes share one column."""

    def __init__(self, capacities: Iterable[Mapping[str, int]]) -> None:
        class_counts = Counter(name for capacity in capacities for name in capacity)
        self._classes = sort_resource_classes(name for name, _ in class_counts.most_common(_MAX_COLUMNS))
        self._has_other_classes = len(class_counts) > _MAX_COLUMNS
        self.headings = [*map(RightAligned, self._classes), *(["OTHER"] if self._has_other_classes else [])]

    def cells(self, used: Mapping[str, int], capacity: Mapping[str, int]) -> Sequence[TableCell]:
        cells = [_format_usage(used.get(name, 0), capacity.get(name)) for name in self._classes]
        if self._has_other_classes:
            other_classes = sorted(capacity.keys() - self._classes)
            cells.append(" ".join(f"{name}={used.get(name, 0)}/{capacity[name]}" for name in other_classes))
        return cells


def _format_usage(used: int, capacity: int | None) -> TableCell:
    if not capacity:
        return Styled(f"{used:,}/0", "red") if used else "-"
    # The percentage is rounded down, so that 100% always means full.
    text = f"{used:,}/{capacity:,} {used * 100 // capacity:>3}%"
    if used < capacity * _NEARLY_FULL:
        return text
    return Styled(text, "red" if used > capacity else "yellow")
