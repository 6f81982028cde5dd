"""Looking a value up on a node by its path, as extra specs and queries do."""

import json
from collections.abc import Mapping, Sequence

from shardsched.engine.table import gauges
from shardsched.model.fleet import Node, NodeUsage

_STATS = "stats"


def changes_with_use(path: Sequence[str]) -> bool:
    return gauges.is_gauge(path[1] if path[0] == _STATS and len(path) > 1 else path[0])


def fact_at(node: Node, path: Sequence[str], usage: NodeUsage | None = None) -> object:
    """A gauge, an attribute or a label, or None. A step into text opens it as JSON, which is how CPUs are described."""
    if usage and usage.gauges and changes_with_use(path):
        among_stats = path[0] == _STATS
        figure = gauges.reading(usage, path[-1]) if len(path) == 1 + among_stats else None
        if figure is None:
            return None
        # A compute's stats are all text.
        return str(int(figure)) if among_stats else int(figure)
    value = node.attributes.get(path[0], node.labels.get(path[0]))
    for step in path[1:]:
        if isinstance(value, str):
            try:
                value = json.loads(value)
            except (ValueError, RecursionError):
                return None
        value = value.get(step) if isinstance(value, Mapping) else None
    return value


def hypervisor_version(node: Node) -> int:
    version = node.attributes.get("hypervisor_version")
    return version if isinstance(version, int) else 0
