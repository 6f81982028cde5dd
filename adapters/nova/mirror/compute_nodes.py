"""Parses `compute_nodes` rows. A row that cannot be parsed disables only its own node."""

from collections.abc import Mapping
from typing import Any, Final, NamedTuple

from shardsched.adapters.nova.mirror.node_attributes import build_attributes, build_gauges
from shardsched.adapters.nova.mirror.node_numa import parse_numa_report
from shardsched.db.documents import decode_usage, encode
from shardsched.model.errors import quoted
from shardsched.model.hosts.fleet import NodeUsage
from shardsched.model.numa.guest import HostNumaReport

_JSON_COLUMNS: Final = ("supported_instances", "numa_topology", "pci_stats", "metrics", "stats")


class ComputeNode(NamedTuple):
    """What nova-compute reports about a node."""

    uuid: str
    host: str
    hypervisor_hostname: str | None
    attributes: Mapping[str, Any]
    gauges: Mapping[str, float]
    numa_report: HostNumaReport
    warning: str | None = None  # Set if the row is malformed. The row's JSON columns are then ignored.


def parse_compute_node(row: Mapping[str, Any]) -> ComputeNode:
    if node := _parse_if_valid(row):
        return node
    without_json = {**row, **dict.fromkeys(_JSON_COLUMNS)}
    bad_columns = [name for name in _JSON_COLUMNS if not _parse_if_valid(without_json | {name: row[name]})]
    subject = f"the node {quoted(row['hypervisor_hostname'] or row['uuid'])} of the host {quoted(row['host'])}"
    warning = f"{subject} is not used, because its row in compute_nodes has malformed {', '.join(bad_columns)}"
    return _parse(without_json)._replace(warning=warning)


def _parse_if_valid(row: Mapping[str, Any]) -> ComputeNode | None:
    try:
        node = _parse(row)
        # Check that the node can be stored, and that workers can decode it. A number can be too large to decode.
        encode(node.attributes)
        decode_usage(encode(NodeUsage(gauges=dict(node.gauges))))
    except Exception:
        return None
    return node


def _parse(row: Mapping[str, Any]) -> ComputeNode:
    names = row["uuid"], row["host"], row["hypervisor_hostname"]
    return ComputeNode(*names, build_attributes(row), build_gauges(row), parse_numa_report(row))
