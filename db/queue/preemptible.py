"""Reads the placed instances that preemption may choose from, and each project's usage for the FairShare plugin."""

import math
from collections import Counter
from collections.abc import Collection, Sequence

import sqlalchemy as sa

from shardsched.db.claim_states import MAIN_SLOT, ClaimState
from shardsched.db.claims import quotas
from shardsched.db.documents import decode_claim_request, decode_names, decode_resources
from shardsched.db.reporting import placed_instances
from shardsched.db.reporting.placed_instances import IS_PROVISIONAL
from shardsched.db.schema import claims, holders, nodes
from shardsched.db.sql.database import chunks, rows_among
from shardsched.model.hosts import daemon_sets
from shardsched.model.hosts.fleet import PlacedInstance
from shardsched.model.queue.tickets import ProjectUse

# An instance of a daemon set stays as long as its host does, so the queue neither preempts it nor waits for it to end.
_IS_NOT_DAEMON = ~claims.c.request_id.startswith(daemon_sets.REQUEST_PREFIX)
# This is always true. It lets a search by node use the index of claims, whose first column is the state.
_IN_ANY_STATE = claims.c.state.in_([state.value for state in ClaimState])


def find_below_priority(
    connection: sa.Connection, shard: str, priority: float, node_ids: Collection[int] | None
) -> list[PlacedInstance]:
    """Return the shard's instances whose priority is below `priority`. `node_ids` is None to search all nodes."""
    conditions = _IS_NOT_DAEMON, nodes.c.shard == shard, claims.c.priority < priority
    if node_ids is None:
        return _read(connection, *conditions)
    on_nodes = (claims.c.node_id.in_(chunk) for chunk in chunks(sorted(node_ids)))
    return [placed for is_on_node in on_nodes for placed in _read(connection, *conditions, _IN_ANY_STATE, is_on_node)]


def provisional_instances(connection: sa.Connection) -> set[str]:
    """Return the newly placed instances whose permit and bind plugins are still running."""
    # The table `holders` has a row for each request whose plugins are still running.
    names = {name for listed in connection.scalars(sa.select(holders.c.instances)) for name in decode_names(listed)}
    query = sa.select(claims.c.instance).where(claims.c.slot == MAIN_SLOT, IS_PROVISIONAL)
    return {name for (name,) in rows_among(connection, query, claims.c.instance, names)}


def lowest_priority(connection: sa.Connection, project: str | None) -> float:
    """Return the lowest priority among the project's instances, or infinity if it has none."""
    lowest = connection.scalar(sa.select(sa.func.min(claims.c.priority)).where(quotas.is_charged_to(project or "")))
    return math.inf if lowest is None else lowest


def find_on_node(connection: sa.Connection, node_id: int) -> list[PlacedInstance]:
    return _read(connection, _IS_NOT_DAEMON, _IN_ANY_STATE, claims.c.node_id == node_id)


def find_by_name(connection: sa.Connection, instances: Sequence[str]) -> list[PlacedInstance]:
    return [placed for names in chunks(instances) for placed in _read(connection, claims.c.instance.in_(names))]


def add_gang_members(connection: sa.Connection, instances: Sequence[PlacedInstance]) -> list[PlacedInstance]:
    """Return the instances and the other members of their gangs, whatever the members' shard and priority."""
    gang_keys = list({placed.request.gang_key for placed in instances if placed.request.gang})
    members = [member for keys in chunks(gang_keys) for member in _read(connection, claims.c.gang_key.in_(keys))]
    return [placed for placed in instances if not placed.request.gang] + members


def read_project_usage(connection: sa.Connection) -> ProjectUse:
    capacity: Counter[str] = Counter()
    for text, count in connection.execute(sa.select(nodes.c.resources, sa.func.count()).group_by(nodes.c.resources)):
        capacity.update({name: resource.capacity * count for name, resource in decode_resources(text).items()})
    used: dict[str | None, Counter[str]] = {}
    query = sa.select(claims.c.request, sa.func.count()).where(claims.c.slot == MAIN_SLOT).group_by(claims.c.request)
    for text, count in connection.execute(query):
        request = decode_claim_request(text)
        amounts = {name: amount * count for name, amount in request.resources.items()}
        used.setdefault(request.project, Counter()).update(amounts)
    return ProjectUse(capacity, used)


def _read(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[PlacedInstance]:
    return placed_instances.read(connection, claims.c.slot == MAIN_SLOT, nodes.c.id.is_not(None), *conditions)
