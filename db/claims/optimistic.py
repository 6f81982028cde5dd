"""Commits a single claim without reading or locking the node first. It relies on the worker's copy of the node instead.

The node's row is updated only if it still equals that copy. The transaction is rolled back if the row differs, or if
the shard has any change that the worker has not read. Skipping the read and the lock saves two round trips (see
"Optimizations" in docs/performance.md).
"""

from collections.abc import Mapping
from typing import NamedTuple

import sqlalchemy as sa

from shardsched.db.documents import decode_usage, encode
from shardsched.db.nodes import changelog
from shardsched.db.nodes.node_locks import LockedNode
from shardsched.db.schema import nodes
from shardsched.db.sql.pipeline import Pipeline, StatementResult
from shardsched.db.sql.prepared import PreparedStatement
from shardsched.model.hosts.fleet import Node, NodeUsage
from shardsched.model.hosts.plan import Plan

_COMPARED = ("id", "shard", "version", "enabled", "usage")
_COMPARE_AND_SWAP = PreparedStatement(
    nodes.update()
    .where(*(nodes.c[name] == sa.bindparam(f"old_{name}") for name in _COMPARED))
    .values(usage=sa.bindparam("new_usage"))
)


class StaleCopy(Exception):
    """The ledger differs from the worker's copy, so the transaction must be rolled back."""


class OptimisticClaim(NamedTuple):
    """The state that the worker expects to find in the database when it commits a claim on one node."""

    shard: str
    heads: Mapping[str, int]  # The number of the last entry in each stream (one per writer) of the shard's changelog.
    node: Node
    usage: str  # The node's encoded usage before the claim.

    @classmethod
    def of(cls, shard: str, heads: Mapping[str, int], plan: Plan, usage_after: NodeUsage) -> "OptimisticClaim":
        [selection] = plan.selections
        # The worker's usage already includes the claim, so subtract the claim from a copy of it.
        usage = decode_usage(encode(usage_after))
        usage.add(plan.request.resources, -1)
        usage.assign(selection.assignment, -1)
        return cls(shard, heads, selection.node, encode(usage))

    def as_locked(self) -> dict[int, LockedNode]:
        """Return the worker's copy in the form that `node_locks.lock` returns. Nothing is really locked."""
        node = self.node
        return {node.id: LockedNode(self.shard, node.enabled, node.version, node.resources, decode_usage(self.usage))}

    def write_usage_in_pipeline(self, pipeline: Pipeline, usage: Mapping[int, NodeUsage]) -> None:
        """Write the node's new usage. Raises StaleCopy, at the latest when the pipeline is flushed."""
        node = self.node
        old = zip(_COMPARED, (node.id, self.shard, node.version, node.enabled, self.usage), strict=True)
        values = {f"old_{name}": value for name, value in old} | {"new_usage": encode(usage[node.id])}
        pipeline.run(_COMPARE_AND_SWAP.bind(pipeline.dialect, **values), _require_match)
        pipeline.run(changelog.HEADS.bind(pipeline.dialect, shard=self.shard), self._require_same_heads)

    def _require_same_heads(self, reply: StatementResult) -> None:
        if dict(reply.rows) != self.heads:
            raise StaleCopy


def _require_match(reply: StatementResult) -> None:
    if not reply.rowcount:
        raise StaleCopy
