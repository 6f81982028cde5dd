"""A cache for results that are the same for all requests of one shape.

A request's "shape" is its JSON without its id and instance names. Most requests repeat a recent shape.
"""

from collections.abc import Hashable
from typing import TypeVar

Value = TypeVar("Value")

_MAX_ENTRIES = 4096
_MAX_SHAPE_BYTES = 4096


class ShapeCache(dict[tuple[bytes, Hashable], Value]):
    """Each key is a shape, and whatever else the result depends on. Threads may share the cache."""

    def put(self, key: tuple[bytes, Hashable], value: Value) -> None:
        """Store a result, within limits on memory, because callers can send any number of different shapes."""
        if len(self) >= _MAX_ENTRIES:
            self.clear()
        if len(key[0]) <= _MAX_SHAPE_BYTES:
            self[key] = value
