"""Claiming on what a worker already knows, which saves a lone request two round trips.

The claim is judged on the worker's copy of its node. Its write then takes the row only if that is as presumed, and is
undone if the shard has a change that the worker has not read.
"""

from collections.abc import Mapping
from typing import NamedTuple

import sqlalchemy as sa

from shardsched.db.claims.node_locks import LockedNode
from shardsched.db.documents import decode_usage, encode
from shardsched.db.feed import changelog
from shardsched.db.schema import nodes
from shardsched.db.sql.pipeline import Pipeline, Reply
from shardsched.db.sql.prepared import PreparedStatement
from shardsched.model.fleet import Node, NodeUsage, Plan

_SWAP = PreparedStatement(
    nodes.update()
    .where(
        nodes.c.id == sa.bindparam("node"),
        nodes.c.shard == sa.bindparam("in_shard"),
        nodes.c.version == sa.bindparam("at_version"),
        nodes.c.enabled == sa.bindparam("is_enabled"),
        nodes.c.usage == sa.bindparam("before"),
    )
    .values(usage=sa.bindparam("after"))
)


class Outdated(Exception):
    """The ledger is not as presumed, so the transaction must be undone."""


class OptimisticClaim(NamedTuple):
    """A shard's heads as the worker last knew them, and one node with its stored use before the claim."""

    shard: str
    heads: Mapping[str, int]
    node: Node
    usage: str

    def locked(self) -> dict[int, LockedNode]:
        node = self.node
        return {node.id: LockedNode(self.shard, node.enabled, node.version, node.resources, decode_usage(self.usage))}

    def write_usage(self, pipeline: Pipeline, usage: Mapping[int, NodeUsage]) -> None:
        """Raises Outdated, at the latest when the pipeline is flushed."""
        node = self.node
        facts = {"node": node.id, "in_shard": self.shard, "at_version": node.version, "is_enabled": node.enabled}
        pipeline.run(_SWAP.bind(pipeline.dialect, **facts, before=self.usage, after=encode(usage[node.id])), _swapped)
        pipeline.run(changelog.reading_heads(pipeline.dialect, self.shard), self._check_heads)

    def _check_heads(self, reply: Reply) -> None:
        if dict(reply.rows) != self.heads:
            raise Outdated


def presume(shard: str, heads: Mapping[str, int], plan: Plan, counted: NodeUsage) -> OptimisticClaim:
    """For a plan of one instance, whose node's use is `counted` with it."""
    [pick], before = plan.picks, decode_usage(encode(counted))
    before.add(plan.request.resources, -1)
    before.assign(pick.assignment, -1)
    return OptimisticClaim(shard, heads, pick.node, encode(before))


def _swapped(reply: Reply) -> None:
    if not reply.matched:
        raise Outdated
