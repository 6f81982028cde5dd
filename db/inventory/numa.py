"""The ledger's dealings with hosts' CPUs, pages and devices, other than judging a pick."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from shardsched.db.claims.records import ClaimState
from shardsched.db.documents import decode_assignment, decode_resources, decode_topology, decode_usage
from shardsched.db.schema import claims, nodes
from shardsched.db.sql.database import rows_among
from shardsched.model.decision import DeviceShare
from shardsched.model.errors import InvalidInput, quoted
from shardsched.model.fleet import Node, NodeUsage
from shardsched.model.listings import HostCpus
from shardsched.model.numa.assignment import Assignment, PoolCpus
from shardsched.model.numa.cpu_lists import from_list, mask_of, to_list
from shardsched.model.numa.host_state import breaches, by_page_size, numa_state_of
from shardsched.model.numa.topology_masks import HostTopologyMasks
from shardsched.model.numa.topology import PoolSizes
from shardsched.model.request import Request

_NODES = sa.select(nodes.c.id, nodes.c.host, nodes.c.resources, nodes.c.topology)


def machines(connection: sa.Connection, node_ids: Sequence[int]) -> dict[int, Node]:
    """Those of the nodes that report a topology, with no more of their facts than judging their use takes."""
    rows = rows_among(connection, _NODES.where(nodes.c.topology.is_not(None)), nodes.c.id, node_ids)
    return {row.id: _node(row) for row in rows}


def excuse(node: Node | None, usage: NodeUsage) -> bool:
    """After a change that was not the scheduler's doing. Says whether the usage must be saved."""
    was, usage.outgrown = usage.outgrown, node is not None and bool(breaches(node, usage))
    return was != usage.outgrown


def adopted(request: Request, node: Node | None, usage: NodeUsage) -> Assignment | None:
    """What a running instance says that it has. Raises InvalidInput if the host has no such parts."""
    if not request.wants_parts:
        return None
    if node is None or (room := numa_state_of(node, usage, None)) is None:
        raise InvalidInput("it reports no `numa` topology, so it has no pools, memory nodes or devices", ("host",))
    machine, grants = room.machine, []
    for index, pool in enumerate(request.cpu_pools):
        cpus = from_list(pool.cpuset) if pool.cpuset else machine.reserved
        if missing := cpus & ~machine.cpus:
            raise InvalidInput(f"the host has no CPUs {to_list(missing)}", ("cpu_pools", index, "cpuset"))
        grants.append(PoolCpus(pool.name, pool.type, pool.cpus, cpus, machine.cpus if pool.type == "shared" else 0))
    pinned = Assignment(tuple(grants)).pinned
    home = [number for number, cpus in machine.nodes.items() if cpus & pinned]
    memory = tuple(sorted(_memory(request, room.memory, home, list(machine.nodes))))
    assignment = Assignment(tuple(grants), memory, mask_of(home), tuple(_devices(request, machine)))
    return assignment.sharing(room.shared & ~pinned)


def host_cpus(connection: sa.Connection, host: str, sizes: PoolSizes | None) -> HostCpus:
    """Raises InvalidInput unless the host reports a topology."""
    row = connection.execute(_NODES.add_columns(nodes.c.usage).where(nodes.c.host == host)).first()
    if row is None or (room := numa_state_of(_node(row), decode_usage(row.usage), sizes)) is None:
        raise InvalidInput(f"the host {quoted(host)} reports no `numa` topology")
    # Every state is named for the sake of the index.
    here = (claims.c.state.in_([state.value for state in ClaimState]), claims.c.node_id == row.id)
    query = sa.select(claims.c.instance, claims.c.state, claims.c.assignment).where(*here)
    # While an instance has a second claim here, it still runs by the one that is placed.
    found = sorted(connection.execute(query), key=lambda claim: (claim.instance, claim.state == ClaimState.PLACED))
    cpusets = {
        claim.instance: assignment.sharing(room.shared).public_fields()["cpusets"]
        for claim in found
        if (assignment := decode_assignment(claim.assignment)) and assignment.pools
    }
    return HostCpus(host, to_list(room.machine.reserved), to_list(room.shared), to_list(room.taken.pinned), cpusets)


def _node(row: Any) -> Node:
    return Node(row.id, row.host, decode_resources(row.resources), topology=decode_topology(row.topology))


def _memory(
    request: Request, free: Mapping[tuple[int, int], int], home: Sequence[int], every: Sequence[int]
) -> Iterator[tuple[tuple[int, int], int]]:
    """It is not said where the memory is, so it is counted where the kernel would have found it: nearest first."""
    for size, wanted in by_page_size(request) if home or request.memory else ():
        taken, left = {}, wanted
        for node in dict.fromkeys((*home, *every)):
            taken[node] = max(0, min(left, free.get((node, size), 0)))
            left -= taken[node]
        if size:
            taken[(home or every)[0]] += left
        yield from (((node, size), kilobytes) for node, kilobytes in taken.items() if kilobytes)


def _devices(request: Request, machine: HostTopologyMasks) -> Iterator[DeviceShare]:
    slots = {slot.id: slot for slot in machine.devices}
    for index, wanted in enumerate(request.devices):
        for device in wanted.ids:
            if device not in slots or not wanted.matches(slots[device].model):
                cause = f"the host has no device {quoted(device)} of the model {quoted(wanted.model)}"
                raise InvalidInput(cause, ("devices", index, "ids"))
            yield DeviceShare(*slots[device], wanted.milli)
