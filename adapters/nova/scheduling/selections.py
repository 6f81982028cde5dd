"""Builds the reply to `select_destinations`."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from shardsched.adapters.nova.objects.primitives import to_primitive
from shardsched.adapters.nova.placement.client import MICROVERSION
from shardsched.adapters.nova.request_spec.provider_queries import AllocationRequest
from shardsched.db.claims.holds import NodeRef
from shardsched.model.numa.guest import Networks

# A Selection must name a cell. If there is no Nova cloud, the fleet has no cells, so this UUID is used instead.
_PLACEHOLDER_CELL = "00000000-0000-4000-8000-000000000001"


class NumaLimits(NamedTuple):
    """The limits that NUMATopologyFilter used, which nova-compute must also use to fit the guest's NUMA topology."""

    cpu_ratio: float
    ram_ratio: float
    networks: Networks


class NodeSelection(NamedTuple):
    node: NodeRef
    allocation: AllocationRequest | None  # None for a rebuild.
    limits: NumaLimits | None = None


# There is one list for each instance. It has the chosen node first, and then the alternates.
NodeSelections = Sequence[Sequence[NodeSelection]]


def as_objects(selections: NodeSelections, default_zone: str) -> list[list[dict[str, Any]]]:
    return [
        [_selection(selection, default_zone) for selection in instance_selections] for instance_selections in selections
    ]


def as_dicts(selections: NodeSelections) -> list[dict[str, Any]]:
    """Return the reply for a caller that predates Selection objects."""
    return [
        {"host": node.host, "nodename": node.name, "limits": {"numa_topology": _numa_limits(limits)} if limits else {}}
        for (node, _, limits), *_ in selections
    ]


def _numa_limits(limits: NumaLimits) -> dict[str, Any]:
    fields: dict[str, Any] = {"cpu_allocation_ratio": limits.cpu_ratio, "ram_allocation_ratio": limits.ram_ratio}
    if (networks := limits.networks) != Networks():
        metadata = {"physnets": list(networks.physical), "tunneled": networks.tunneled}
        fields["network_metadata"] = to_primitive("NetworkMetadata", "1.0", **metadata)
    return to_primitive("NUMATopologyLimits", "1.1", **fields)


def _selection(selection: NodeSelection, default_zone: str) -> dict[str, Any]:
    node = selection.node
    numa = _numa_limits(selection.limits) if selection.limits else None
    return to_primitive(
        "Selection",
        "1.1",
        compute_node_uuid=node.uuid,
        service_host=node.host,
        nodename=node.name,
        cell_uuid=node.cell or _PLACEHOLDER_CELL,
        limits=to_primitive("SchedulerLimits", "1.0", numa_topology=numa, vcpu=None, disk_gb=None, memory_mb=None),
        allocation_request=json.dumps(selection.allocation),
        allocation_request_version=None if selection.allocation is None else MICROVERSION,
        availability_zone=node.zone or default_zone,
    )
