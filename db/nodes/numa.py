"""The database's NUMA code: reads nodes' topologies and CPU sets, and builds the assignments of adopted instances.

An assignment is an instance's exact CPUs, memory and devices. An adopted instance is one that was already running when
the scheduler learned of it. Sets of CPUs and of NUMA nodes are bit masks.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from shardsched.db.claim_states import ClaimState
from shardsched.db.documents import decode_assignment, decode_resources, decode_topology, decode_usage
from shardsched.db.schema import claims, nodes
from shardsched.db.sql.database import rows_among
from shardsched.engine.numa.host_state import memory_by_page_size, numa_state_of, violations
from shardsched.model.decision import DeviceShare
from shardsched.model.errors import InvalidInput, quoted
from shardsched.model.hosts.fleet import Node, NodeUsage
from shardsched.model.numa.assignment import Assignment, PoolCpus
from shardsched.model.numa.cpu_lists import format_mask, mask_of, parse_mask
from shardsched.model.numa.topology import PoolSizes
from shardsched.model.numa.topology_masks import HostTopologyMasks
from shardsched.model.reports.call_results import HostCpus
from shardsched.model.requests.request import Request

_NODES = sa.select(nodes.c.id, nodes.c.host, nodes.c.resources, nodes.c.topology)


def read_topologies(connection: sa.Connection, node_ids: Sequence[int]) -> dict[int, Node]:
    """Return those of the nodes that have a NUMA topology. Only the fields needed to check usage are filled in."""
    rows = rows_among(connection, _NODES.where(nodes.c.topology.is_not(None)), nodes.c.id, node_ids)
    return {row.id: _node(row) for row in rows}


def accept_numa_excess(node: Node | None, usage: NodeUsage) -> bool:
    """Record in `usage.numa_excess_accepted` whether usage exceeds the topology. Return whether that flag changed.

    This is called after a host is updated or instances are adopted. The scheduler did not cause such an excess, so the
    audit reports it as a notice instead of a fault.
    """
    was_accepted = usage.numa_excess_accepted
    usage.numa_excess_accepted = node is not None and bool(violations(node, usage))
    return was_accepted != usage.numa_excess_accepted


def adopted_assignment(request: Request, node: Node | None, usage: NodeUsage) -> Assignment | None:
    """Build an assignment from the CPUs and devices that a request names. Raises InvalidInput if one is unknown."""
    if not request.needs_assignment:
        return None
    if node is None or (numa_state := numa_state_of(node, usage, None)) is None:
        raise InvalidInput("the host has no `numa` topology, so it cannot provide pools, memory or devices", ("host",))
    masks = numa_state.masks
    pools = []
    for index, pool in enumerate(request.cpu_pools):
        cpus = parse_mask(pool.cpuset) if pool.cpuset else masks.reserved
        if missing := cpus & ~masks.cpus:
            raise InvalidInput(f"the host lacks the CPUs {format_mask(missing)}", ("cpu_pools", index, "cpuset"))
        allowed_cpus = masks.cpus if pool.type == "shared" else 0
        pools.append(PoolCpus(pool.name, pool.type, amount=pool.cpus, cpus=cpus, allowed_cpus=allowed_cpus))
    pinned = Assignment(tuple(pools)).pinned
    local_numa_nodes = [number for number, cpus in masks.nodes.items() if cpus & pinned]
    memory = tuple(sorted(_adopted_memory(request, numa_state.free_memory, local_numa_nodes, list(masks.nodes))))
    assignment = Assignment(tuple(pools), memory, mask_of(local_numa_nodes), tuple(_adopted_devices(request, masks)))
    return assignment.with_shared_cpus(numa_state.shared_cpus & ~pinned)


def host_cpus(connection: sa.Connection, host: str, sizes: PoolSizes | None) -> HostCpus:
    """Return a host's CPU sets. Raises InvalidInput unless the host has a topology."""
    row = connection.execute(_NODES.add_columns(nodes.c.usage).where(nodes.c.host == host)).first()
    if row is None or (numa_state := numa_state_of(_node(row), decode_usage(row.usage), sizes)) is None:
        raise InvalidInput(f"the host {quoted(host)} reports no `numa` topology")
    # The condition on `claims.state` matches every claim. It only lets the query use the (state, node) index.
    conditions = (claims.c.state.in_([each.value for each in ClaimState]), claims.c.node_id == row.id)
    query = sa.select(claims.c.instance, claims.c.state, claims.c.assignment).where(*conditions)
    # If an instance has two claims on this host, it runs on the CPUs of its PLACED claim. That claim sorts last, so it
    # overwrites the other claim's entry in `cpusets`.
    rows = sorted(connection.execute(query), key=lambda claim: (claim.instance, claim.state == ClaimState.PLACED))
    cpusets = {
        claim.instance: assignment.with_shared_cpus(numa_state.shared_cpus).public_fields()["cpusets"]
        for claim in rows
        if (assignment := decode_assignment(claim.assignment)) and assignment.pools
    }
    reserved, shared, pinned = map(
        format_mask, (numa_state.masks.reserved, numa_state.shared_cpus, numa_state.numa_usage.pinned)
    )
    return HostCpus(host, reserved, shared, pinned, cpusets)


def _node(row: Any) -> Node:
    return Node(row.id, row.host, decode_resources(row.resources), topology=decode_topology(row.topology))


def _adopted_memory(
    request: Request,
    free: Mapping[tuple[int, int], int],
    local_numa_nodes: Sequence[int],
    all_numa_nodes: Sequence[int],
) -> Iterator[tuple[tuple[int, int], int]]:
    """Yield ((NUMA node, page size), kilobytes) for an adopted instance's memory. `free` has the same keys and unit.

    The memory is counted where the kernel would allocate it: first on `local_numa_nodes`, which have the instance's
    pinned CPUs.
    """
    if not (local_numa_nodes or request.memory):
        return
    for size, total_kb in memory_by_page_size(request):
        remaining_kb = total_kb
        by_numa_node = {}
        for numa_node in dict.fromkeys((*local_numa_nodes, *all_numa_nodes)):
            by_numa_node[numa_node] = max(0, min(remaining_kb, free.get((numa_node, size), 0)))
            remaining_kb -= by_numa_node[numa_node]
        if size:  # Huge pages that fit nowhere are counted on the first NUMA node. Ordinary pages have the size 0.
            by_numa_node[(local_numa_nodes or all_numa_nodes)[0]] += remaining_kb
        yield from (((numa_node, size), kilobytes) for numa_node, kilobytes in by_numa_node.items() if kilobytes)


def _adopted_devices(request: Request, masks: HostTopologyMasks) -> Iterator[DeviceShare]:
    host_devices = {device.id: device for device in masks.devices}
    for index, device_request in enumerate(request.devices):
        for device_id in device_request.ids:
            if device_id not in host_devices or not device_request.matches(host_devices[device_id].model):
                cause = f"the host has no device {quoted(device_id)} of the model {quoted(device_request.model)}"
                raise InvalidInput(cause, ("devices", index, "ids"))
            yield DeviceShare(*host_devices[device_id], device_request.milli)
