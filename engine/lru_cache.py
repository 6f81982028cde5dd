"""A least-recently-used cache, for results whose keys come from requests and so could be unlimited in number."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

# Any hashable value. The type is not `Hashable` because mypy rejects a class there, and a plugin's class is a good key.
Key = object
Value = TypeVar("Value")


class LruCache(Generic[Value]):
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
