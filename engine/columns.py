"""The NumPy array types of the host table, and the classes that cache its columns and keep them up to date.

The host table has one row for each compute node. A column has one value for each row.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]  # A boolean for each node.
Vector = NDArray[np.float64]  # A number for each node.
Rows = NDArray[np.intp]  # Row numbers.
# Any hashable value. The type is not `Hashable` because mypy rejects a class there, and a plugin's class is a good key.
Key = object

# If more rows than this have changed, it is faster to recompute all rows in NumPy than the changed rows in Python.
_MAX_CHANGED_ROWS = 16

Value = TypeVar("Value")
Element = TypeVar("Element", bound=np.generic)


def read_only(column: NDArray[Element]) -> NDArray[Element]:
    """Return a view that shows changes to the column but cannot modify it."""
    view = column.view()
    view.flags.writeable = False
    return view


class LruCache(Generic[Value]):
    """A least-recently-used cache. Its size is limited because its keys come from requests."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._values: OrderedDict[Key, Value] = OrderedDict()

    def __len__(self) -> int:
        return len(self._values)

    def get(self, key: Key, make: Callable[[], Value]) -> Value:
        if key in self._values:
            self._values.move_to_end(key)
            return self._values[key]
        value = make()
        self.put(key, value)
        return value

    def put(self, key: Key, value: Value) -> None:
        self._values[key] = value
        if len(self._values) > self._max_size:
            self._values.popitem(last=False)

    def peek(self, key: Key) -> Value | None:
        """Return the cached value, or None, without making one. The entry counts as recently used."""
        if (value := self._values.get(key)) is not None:
            self._values.move_to_end(key)
        return value

    def items(self) -> Iterable[tuple[Key, Value]]:
        return tuple(self._values.items())

    def values(self) -> Iterable[Value]:
        return self._values.values()

    def forget(self, key: Key) -> None:
        self._values.pop(key, None)

    def clear(self) -> None:
        self._values.clear()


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
