"""Placed instances, as preemption and fair share see them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from shardsched.db.claims.records import MAIN_SLOT
from shardsched.db.documents import decode_assignment, decode_resources, decode_shape
from shardsched.db.schema import claims, holders, nodes
from shardsched.db.sql.database import rows_among
from shardsched.model import daemon_sets
from shardsched.model.queue.proposals import PreemptibleInstance
from shardsched.model.queue.tickets import ProjectUse
from shardsched.model.request import Request

_TENANTS = (
    sa.select(claims.c.instance, claims.c.request_id, claims.c.request, claims.c.node_id)
    .add_columns(nodes.c.host, claims.c.assignment)
    .join_from(claims, nodes, claims.c.node_id == nodes.c.id)
    .where(claims.c.slot == MAIN_SLOT)
)
# A daemon stays for as long as its host does, so it is neither preempted nor waited for.
_PASSING = _TENANTS.where(~claims.c.request_id.startswith(daemon_sets.REQUEST_PREFIX))
# A provisional claim is nobody's instance yet.
IS_FINAL = ~sa.exists().where(holders.c.token == claims.c.holder)


def below(connection: sa.Connection, shard: str, priority: int) -> list[PreemptibleInstance]:
    """The shard's instances of a lower priority."""
    return _tenants(connection.execute(_PASSING.where(nodes.c.shard == shard, claims.c.priority < priority, IS_FINAL)))


def on_node(connection: sa.Connection, node_id: int) -> list[PreemptibleInstance]:
    return _tenants(connection.execute(_PASSING.where(claims.c.node_id == node_id)))


def named(connection: sa.Connection, instances: Sequence[str]) -> list[PreemptibleInstance]:
    return _tenants(rows_among(connection, _TENANTS, claims.c.instance, instances))


def with_their_gangs(connection: sa.Connection, some: Sequence[PreemptibleInstance]) -> list[PreemptibleInstance]:
    """Adds the other members, whatever their shard and priority."""
    keys = list({key for tenant in some if (key := tenant.request.gang_key)})
    members = _tenants(rows_among(connection, _TENANTS, claims.c.gang_key, keys))
    return [tenant for tenant in some if not tenant.request.gang] + members


def project_use(connection: sa.Connection) -> ProjectUse:
    capacity: Counter[str] = Counter()
    for text, count in connection.execute(sa.select(nodes.c.resources, sa.func.count()).group_by(nodes.c.resources)):
        capacity.update({name: resource.capacity * count for name, resource in decode_resources(text).items()})
    used: dict[str | None, Counter[str]] = {}
    shapes = sa.select(claims.c.request, sa.func.count()).where(claims.c.slot == MAIN_SLOT).group_by(claims.c.request)
    for text, count in connection.execute(shapes):
        shape = decode_shape(text)
        used.setdefault(shape.project, Counter()).update({name: n * count for name, n in shape.resources.items()})
    return ProjectUse(capacity, used)


def _tenants(rows: Iterable[Any]) -> list[PreemptibleInstance]:
    shapes: dict[str, Request] = {}
    return [
        PreemptibleInstance(
            instance,
            request_id,
            shapes.get(text) or shapes.setdefault(text, decode_shape(text)),
            node_id,
            host,
            decode_assignment(assignment),
        )
        for instance, request_id, text, node_id, host, assignment in rows
    ]
