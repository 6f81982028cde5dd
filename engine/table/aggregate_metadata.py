"""Parses lists and numbers in aggregate metadata."""

import math

from shardsched.engine.columns import Vector
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.fleet import Metadata
from shardsched.model.text.phrases import abbreviate


def metadata_values(metadata: Metadata, key: str) -> set[str]:
    """Return all values of the key in a host's aggregate metadata, split at commas."""
    return {item.strip() for value in metadata.get(key, ()) for item in value.split(",")}


def smallest_number(hosts: HostTable, key: str, default: float, kind: type[float] = float) -> Vector:
    """Return each node's smallest value for the key among its aggregates, parsed with `kind` (float or int).

    A node with no value, or with any invalid value, gets the default.
    """

    def read(metadata: Metadata) -> float:
        try:
            numbers = [float(kind(value)) for value in metadata.get(key, ())]
        except (ValueError, OverflowError):
            return default
        return min(numbers, default=default) if all(map(math.isfinite, numbers)) else default

    return hosts.by_metadata((smallest_number, key, default, kind), read)


def describe_metadata(metadata: Metadata, key: str, *, is_prefix: bool = False) -> str:
    """Return a host's `key=value` pairs for a message. With `is_prefix`, include every key that starts with `key`."""
    keys = sorted(name for name in metadata if name.startswith(key)) if is_prefix else [key]
    pairs = [f"{name}={value}" for name in keys for value in sorted(metadata.get(name, ()))]
    return abbreviate(pairs) or f"no {key}"
