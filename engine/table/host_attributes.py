"""Looks up a node's attribute, label or usage figure by a path such as `cpu_info:arch`, for Nova's filters."""

import json
from collections.abc import Mapping, Sequence

from shardsched.engine.table import gauges
from shardsched.model import limits
from shardsched.model.hosts.fleet import Node, NodeUsage

_STATS = "stats"


def split_path(text: str, separator: str) -> list[str]:
    """Split a path into its keys. Splitting stops at the nesting limit, because no attribute is nested deeper."""
    return text.split(separator, limits.NESTING)


def is_gauge_path(path: Sequence[str]) -> bool:
    """Return whether the path names a figure that changes with the node's usage, such as `free_ram_mb`."""
    return gauges.is_gauge(path[1] if path[0] == _STATS and len(path) > 1 else path[0])


def value_at(node: Node, path: Sequence[str], usage: NodeUsage | None = None) -> object:
    """Return the usage figure (gauge), attribute or label at a path, or None."""
    if usage and usage.gauges and is_gauge_path(path):
        is_stat = path[0] == _STATS
        gauge = gauges.adjusted_value(usage, path[-1]) if len(path) == (2 if is_stat else 1) else None
        if gauge is None:
            return None
        # nova-compute reports all of its stats as text.
        return str(int(gauge)) if is_stat else int(gauge)
    value = node.attributes.get(path[0], node.labels.get(path[0]))
    for step in path[1:]:
        if isinstance(value, str):  # An attribute such as `cpu_info` is JSON text.
            try:
                value = json.loads(value)
            except (ValueError, RecursionError):
                return None
        value = value.get(step) if isinstance(value, Mapping) else None
    return value


def hypervisor_version(node: Node) -> int:
    version = node.attributes.get("hypervisor_version")
    return version if isinstance(version, int) else 0
