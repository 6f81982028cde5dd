"""Reading the instances that a constraint bears on, for `engine.breaches`."""

from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from shardsched.db.claims.records import ClaimState
from shardsched.db.documents import decode_shape
from shardsched.db.schema import claims
from shardsched.model.fleet import Node, PlacedInstance
from shardsched.model.request import Request

_CLAIMS = (
    sa.select(claims.c.instance, claims.c.node_id, claims.c.request, claims.c.excused, claims.c.node_version)
    .where(claims.c.state.in_([ClaimState.PLACED.value, ClaimState.HELD.value]))
    .order_by(claims.c.instance, claims.c.slot)
)


def read(connection: sa.Connection, nodes_of: Mapping[str, Sequence[Node]]) -> list[PlacedInstance]:
    """An instance that is moving counts where it is now. `nodes_of` has each shard's nodes."""
    located = {node.id: (node, shard) for shard, nodes in nodes_of.items() for node in nodes}
    shapes: dict[str, Request] = {}
    found: list[PlacedInstance] = []
    last = None
    with connection.execute(_CLAIMS.execution_options(yield_per=10_000)) as rows:
        for instance, node_id, text, excused, version in rows:
            if instance != last and node_id in located:
                request = shapes.get(text) or shapes.setdefault(text, decode_shape(text))
                node, shard = located[node_id]
                if node.taints or request.host_selector or request.group or request.has_neighbours:
                    found.append(PlacedInstance(instance, request, node, shard, not excused, version == node.version))
            last = instance
    return found
