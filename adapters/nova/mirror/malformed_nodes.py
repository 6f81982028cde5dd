"""Finds the `compute_nodes` rows that cannot be parsed, so that a bad row disables only its own node."""

from collections.abc import Mapping
from typing import Any, Final

from shardsched.adapters.nova.mirror.node_attributes import build_attributes, build_gauges
from shardsched.adapters.nova.mirror.node_numa import parse_numa_report
from shardsched.db.documents import decode_usage, encode
from shardsched.model.errors import quoted
from shardsched.model.hosts.fleet import NodeUsage

_JSON_COLUMNS: Final = ("supported_instances", "numa_topology", "pci_stats", "metrics", "stats")


def describe_malformed(row: Mapping[str, Any]) -> str | None:
    """Return a warning that names the columns that cannot be parsed, or None if the row is usable."""
    if _is_usable(row):
        return None
    columns = [name for name in _JSON_COLUMNS if not _is_usable(without_json(row) | {name: row[name]})]
    node = f"the node {quoted(row['hypervisor_hostname'] or row['uuid'])} of the host {quoted(row['host'])}"
    return f"{node} is not used, because its row in compute_nodes has malformed {', '.join(columns)}"


def without_json(row: Mapping[str, Any]) -> dict[str, Any]:
    return {**row, **dict.fromkeys(_JSON_COLUMNS)}


def _is_usable(row: Mapping[str, Any]) -> bool:
    try:
        encode(build_attributes(row, member_of=()))
        # Workers must be able to decode what the sync stores, and a number can be too large for them.
        decode_usage(encode(NodeUsage(gauges=build_gauges(row, allocated={}, consumers=0))))
        parse_numa_report(row)
    except Exception:
        return False
    return True
