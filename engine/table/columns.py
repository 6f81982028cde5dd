"""The array types, and the pieces from which a table keeps its columns up to date."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Vector = NDArray[np.float64]
Rows = NDArray[np.intp]
# Anything hashable. mypy does not count a class as Hashable, and a plugin's own class makes a good key.
Key = object

# Beyond this, NumPy is quicker over all rows than Python over those that changed.
_ROWS_NOTED = 16

Value = TypeVar("Value")
Element = TypeVar("Element", bound=np.generic)


def read_only(column: NDArray[Element]) -> NDArray[Element]:
    """A view that follows the column, but through which a plugin cannot change it."""
    view = column.view()
    view.flags.writeable = False
    return view


class LruCache(Generic[Value]):
    """Remembers the values most recently asked for. Keys come from requests, so their number needs a bound."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: OrderedDict[Key, Value] = OrderedDict()

    def __len__(self) -> int:
        return len(self._values)

    def get(self, key: Key, make: Callable[[], Value]) -> Value:
        if key in self._values:
            self._values.move_to_end(key)
            return self._values[key]
        self.put(key, value := make())
        return value

    def put(self, key: Key, value: Value) -> None:
        self._values[key] = value
        if len(self._values) > self._size:
            self._values.popitem(last=False)

    def peek(self, key: Key) -> Value | None:
        """Like `get`, but it makes nothing."""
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
    """One value per node, with the function that reads it, so that a change recomputes only its own rows."""

    def __init__(self, read: Callable[[Any], Any], values: NDArray[Any]) -> None:
        self.read = read
        self.replace(values)

    def replace(self, values: NDArray[Any]) -> None:
        self.values = values
        self.view = read_only(values)


class ChangedRows:
    """The rows whose use changed lately. A reader keeps a `mark`, and asks what has come since."""

    def __init__(self) -> None:
        self.mark = 0
        self._rows: list[int] = []

    def note(self, row: int) -> None:
        self.mark += 1
        self._rows.append(row)
        if len(self._rows) == 2 * _ROWS_NOTED:
            del self._rows[:_ROWS_NOTED]

    def few_since(self, mark: int) -> list[int] | None:
        """None if there have been too many."""
        count = self.mark - mark
        return None if count > _ROWS_NOTED else self._rows[len(self._rows) - count :]


class ThresholdMask:
    """Where one of a table's columns has at least an amount."""

    def __init__(self, amount: float, journal: ChangedRows) -> None:
        self._amount, self._journal, self._mark = amount, journal, journal.mark
        self._column: Vector | None = None
        self._mask = self._view = np.zeros(0, bool)

    def of(self, column: Vector) -> Mask:
        if column is not self._column or (touched := self._journal.few_since(self._mark)) is None:
            self._column, self._mask = column, column >= self._amount
            self._view = read_only(self._mask)
        else:
            for row in touched:
                self._mask[row] = column.item(row) >= self._amount
        self._mark = self._journal.mark
        return self._view
