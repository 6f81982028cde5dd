"""The NumPy array types of the host table, and the classes that cache its columns and keep them up to date.

The host table has one row for each compute node. A column has one value for each row.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]  # A boolean for each node.
Vector = NDArray[np.float64]  # A number for each node.
Rows = NDArray[np.intp]  # Row numbers.

# If more rows than this have changed, it is faster to recompute all rows in NumPy than the changed rows in Python.
_MAX_CHANGED_ROWS = 16

Element = TypeVar("Element", bound=np.generic)


def read_only(column: NDArray[Element]) -> NDArray[Element]:
    """Return a view that shows changes to the column but cannot modify it."""
    view = column.view()
    view.flags.writeable = False
    return view


class Column:
    """An array with one value per node, and the function that recomputes a row when its node changes."""

    def __init__(self, read: Callable[[Any], Any], values: NDArray[Any]) -> None:
        self.read = read
        self.replace(values)

    def replace(self, values: NDArray[Any]) -> None:
        self.values = values
        self.view = read_only(values)


class ChangedRows:
    """A log of the rows whose usage changed recently. Each reader stores the last `position` that it read."""

    def __init__(self) -> None:
        self.position = 0
        self._rows: list[int] = []

    def append(self, row: int) -> None:
        self.position += 1
        self._rows.append(row)
        if len(self._rows) == 2 * _MAX_CHANGED_ROWS:
            del self._rows[:_MAX_CHANGED_ROWS]

    def since(self, position: int) -> list[int] | None:
        """Return the rows that changed after `position`, or None if there are too many."""
        count = self.position - position
        return None if count > _MAX_CHANGED_ROWS else self._rows[len(self._rows) - count :]
