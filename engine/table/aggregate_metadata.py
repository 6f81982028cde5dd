"""Parses lists and numbers in aggregate metadata."""

import math

from shardsched.engine.columns import Vector
from shardsched.engine.table.host_table import HostTable
from shardsched.model.fleet import Metadata


def metadata_values(metadata: Metadata, key: str) -> set[str]:
    """Return all values of the key in a host's aggregate metadata, split at commas."""
    return {item.strip() for value in metadata.get(key, ()) for item in value.split(",")}


def smallest_number(hosts: HostTable, key: str, default: float, kind: type[float] = float) -> Vector:
    """Return each node's smallest value for the key. A node with no value, or any invalid value, gets the default."""

    def read(metadata: Metadata) -> float:
        try:
            numbers = [float(kind(value)) for value in metadata.get(key, ())]
        except (ValueError, OverflowError):
            return default
        return min(numbers, default=default) if all(map(math.isfinite, numbers)) else default

    return hosts.by_metadata((smallest_number, key, default, kind), read)
