"""The answer to `select_destinations`."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from shardsched.adapters.nova.candidates import AllocationRequest
from shardsched.adapters.nova.placement import MICROVERSION
from shardsched.adapters.nova.wire import primitive
from shardsched.db.holds import NodeRef

# Only NUMATopologyFilter sets a limit, and only for a request with a NUMA topology.
_NO_LIMITS = primitive("SchedulerLimits", "1.0", numa_topology=None, vcpu=None, disk_gb=None, memory_mb=None)
# Outside Nova mode the fleet has no cells, and a Selection must name one.
_ONLY_CELL = "00000000-0000-4000-8000-000000000001"


class Choice(NamedTuple):
    """A rebuild has no `allocation`."""

    node: NodeRef
    allocation: AllocationRequest | None


# For each instance: its node, and then the alternates.
Choices = Sequence[Sequence[Choice]]


def as_objects(choices: Choices, default_zone: str) -> list[list[dict[str, Any]]]:
    return [[_selection(choice, default_zone) for choice in ranked] for ranked in choices]


def as_dicts(choices: Choices) -> list[dict[str, Any]]:
    """For a caller from before Selection objects."""
    return [{"host": chosen.node.host, "nodename": chosen.node.name, "limits": {}} for chosen, *_ in choices]


def _selection(choice: Choice, default_zone: str) -> dict[str, Any]:
    node = choice.node
    return primitive(
        "Selection",
        "1.1",
        compute_node_uuid=node.uuid,
        service_host=node.host,
        nodename=node.name,
        cell_uuid=node.cell or _ONLY_CELL,
        limits=_NO_LIMITS,
        allocation_request=json.dumps(choice.allocation),
        allocation_request_version=None if choice.allocation is None else MICROVERSION,
        availability_zone=node.zone or default_zone,
    )
