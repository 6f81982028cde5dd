"""The answer to `select_destinations`."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from shardsched.adapters.nova.objects.primitives import to_primitive
from shardsched.adapters.nova.placement.candidates import AllocationRequest
from shardsched.adapters.nova.placement.client import MICROVERSION
from shardsched.db.claims.holds import NodeRef
from shardsched.model.numa.guest import Networks

# Outside Nova mode the fleet has no cells, and a Selection must name one.
_ONLY_CELL = "00000000-0000-4000-8000-000000000001"


class Limits(NamedTuple):
    """What the compute must hold a guest's cells to, as NUMATopologyFilter did."""

    cpu_ratio: float
    ram_ratio: float
    networks: Networks


class Choice(NamedTuple):
    """A rebuild has no `allocation`."""

    node: NodeRef
    allocation: AllocationRequest | None
    limits: Limits | None = None


# For each instance: its node, and then the alternates.
Choices = Sequence[Sequence[Choice]]


def as_objects(choices: Choices, default_zone: str) -> list[list[dict[str, Any]]]:
    return [[_selection(choice, default_zone) for choice in ranked] for ranked in choices]


def as_dicts(choices: Choices) -> list[dict[str, Any]]:
    """For a caller from before Selection objects."""
    return [
        {"host": node.host, "nodename": node.name, "limits": {"numa_topology": _numa_limits(limits)} if limits else {}}
        for (node, _, limits), *_ in choices
    ]


def _numa_limits(limits: Limits) -> dict[str, Any]:
    fields: dict[str, Any] = {"cpu_allocation_ratio": limits.cpu_ratio, "ram_allocation_ratio": limits.ram_ratio}
    if (networks := limits.networks) != Networks():
        wanted = {"physnets": list(networks.physical), "tunneled": networks.tunneled}
        fields["network_metadata"] = to_primitive("NetworkMetadata", "1.0", **wanted)
    return to_primitive("NUMATopologyLimits", "1.1", **fields)


def _selection(choice: Choice, default_zone: str) -> dict[str, Any]:
    node, cells = choice.node, _numa_limits(choice.limits) if choice.limits else None
    return to_primitive(
        "Selection",
        "1.1",
        compute_node_uuid=node.uuid,
        service_host=node.host,
        nodename=node.name,
        cell_uuid=node.cell or _ONLY_CELL,
        limits=to_primitive("SchedulerLimits", "1.0", numa_topology=cells, vcpu=None, disk_gb=None, memory_mb=None),
        allocation_request=json.dumps(choice.allocation),
        allocation_request_version=None if choice.allocation is None else MICROVERSION,
        availability_zone=node.zone or default_zone,
    )
