"""The `adopt` transaction, which records instances that are already running. It checks no constraint."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from shardsched.db.affinity import groups, label_index
from shardsched.db.claims import insert, records
from shardsched.db.documents import encode_optional
from shardsched.db.nodes import images, node_locks, numa
from shardsched.db.nodes.changelog import EntryKind
from shardsched.db.schema import nodes
from shardsched.db.sql.database import rows_among
from shardsched.db.sql.pipeline import Pipeline
from shardsched.model.decision import Decision, Failed, Placed, Placement
from shardsched.model.errors import ErrorCode, InvalidInput, quoted
from shardsched.model.numa.assignment import public_fields
from shardsched.model.requests.request import Request


def adopt(connection: sa.Connection, requests: Sequence[Request]) -> list[Decision]:
    """Claim the instances on their hosts. Raises AlreadyAnswered if another transaction claims an instance first."""
    groups.lock(connection, groups.keys_of(requests))
    label_index.lock_and_index(connection, requests, shard=None)
    hosts = list({request.host for request in requests})
    node_id_by_host = dict(rows_among(connection, sa.select(nodes.c.host, nodes.c.id), nodes.c.host, hosts))
    locked = node_locks.lock(connection, node_id_by_host.values())
    topologies = numa.read_topologies(connection, list(locked))
    decisions: list[Decision] = []
    rows: list[dict[str, Any]] = []
    adopted: list[tuple[int, Request]] = []  # (node id, request) pairs.
    for request, previous_result in zip(requests, insert.find_previous_results(connection, requests), strict=True):
        node_id = node_id_by_host.get(request.host, 0)  # No node has the id 0.
        if previous_result:
            decisions.append(previous_result)
        elif node := locked.get(node_id):
            try:
                assignment = numa.adopted_assignment(request, topologies.get(node_id), node.usage)
            except InvalidInput as error:
                decisions.append(Failed.of(error))
                continue
            node.usage.add(request.resources, len(request.instances))
            node.usage.assign(assignment, len(request.instances))
            # The instances may exceed the node's capacity. Record the excess, so that the audit reports no fault.
            numa.accept_numa_excess(topologies.get(node_id), node.usage)
            node.usage.accepted_excess = node.usage.used_in_overfull_classes(node.resources)
            # An adopted instance has no alternate hosts.
            location = {"node_id": node_id, "alternates": "[]", "assignment": encode_optional(assignment)}
            shared = insert.request_columns(request, rules_skipped=True) | location
            rows += [shared | {"instance": instance} for instance in request.instances]
            adopted.append((node_id, request))
            numa_fields = public_fields(assignment)
            placements = tuple(Placement(name, request.host or "", (), **numa_fields) for name in request.instances)
            decisions.append(Placed(node.shard, placements))
        else:
            decisions.append(Failed(ErrorCode.INVALID_REQUEST, f"host: no host is named {quoted(request.host)}"))
    if rows:
        changed = {row["node_id"]: locked[row["node_id"]] for row in rows}
        node_locks.write_usage(connection, {node_id: node.usage for node_id, node in changed.items()})
        insert.insert(Pipeline(connection), insert.with_expiry_times(connection, rows))
        records.log_changes(connection, locked, changed)
        records.log_changes(connection, locked, images.record_running(connection, adopted), EntryKind.IMAGES)
    return decisions
