"""The claim transaction, which rechecks a worker's chosen hosts under locks and commits the plans that still fit."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import sqlalchemy as sa

from shardsched.constraints.instances.group_affinity import is_group_split
from shardsched.db.affinity import groups, label_index, related_instances
from shardsched.db.affinity.member_cache import MemberCache
from shardsched.db.claims import insert, provisional, quotas, records, resize
from shardsched.db.claims.optimistic import OptimisticClaim, StaleCopy
from shardsched.db.claims.plan_checker import PlanChecker
from shardsched.db.nodes import changelog, images, node_locks
from shardsched.db.nodes.node_locks import LockedNodes
from shardsched.db.schema import workers
from shardsched.db.services.worker_registrations import WorkerRegistration
from shardsched.db.sql.dialects import Now
from shardsched.db.sql.pipeline import Pipeline, StatementResult, pipelined
from shardsched.db.sql.prepared import PreparedStatement
from shardsched.model.hosts.fleet import GroupMembers, NodeUsage
from shardsched.model.hosts.plan import Plan
from shardsched.model.quotas import Quotas
from shardsched.model.requests.overrides import Waiver

# Updates the worker's row only if it still matches the `FencingToken` below, which explains `epoch` and `head`.
_ADVANCE_STREAM = PreparedStatement(
    workers.update()
    .where(
        workers.c.shard == sa.bindparam("in_shard"),
        workers.c.name == sa.bindparam("stream"),
        workers.c.owner == sa.bindparam("token_owner"),
        workers.c.epoch == sa.bindparam("token_epoch"),
        workers.c.seq == sa.bindparam("head"),
        Now() < sa.bindparam("deadline", type_=sa.Double),
    )
    .values(seq=workers.c.seq + 1)
)


class FencingToken(NamedTuple):
    """The token that permits a worker to commit one batch.

    The batch commits only if `deadline` has not passed, and the database still has this `epoch` and `head`. A router
    increments the epoch before it resends work. `head` is the last sequence number in the worker's changelog stream.
    """

    registration: WorkerRegistration
    epoch: int
    deadline: float
    head: int
    quotas: Quotas = {}

    @property
    def shard(self) -> str:
        return self.registration.shard

    def finish(self, pipeline: Pipeline, changed: Iterable[int]) -> None:
        """Check the token and log the changed nodes. This comes last, so that the deadline is checked at the commit."""
        shard, stream, owner = self.registration
        expected = {"token_epoch": self.epoch, "head": self.head, "deadline": self.deadline}
        advance = _ADVANCE_STREAM.bind(pipeline.dialect, in_shard=shard, stream=stream, token_owner=owner, **expected)
        pipeline.run(advance, _require_advanced)
        changelog.append(pipeline, shard, stream, self.head + 1, changelog.EntryKind.USAGE, changed)


class Committer(Protocol):
    """The party that commits a claim: either a worker (as a FencingToken) or the queue."""

    @property
    def shard(self) -> str: ...

    @property
    def deadline(self) -> float: ...

    @property
    def quotas(self) -> Quotas: ...

    def finish(self, pipeline: Pipeline, changed: Iterable[int]) -> None:
        """Run the transaction's last step, which logs the nodes that changed."""


class PlanResult(NamedTuple):
    accepted: list[bool]  # Whether each plan was committed.
    usage: dict[int, NodeUsage]  # The current usage of the nodes involved.


class StaleFencingToken(Exception):
    """Raised when the deadline has passed, the epoch has changed, or the worker's changelog position is out of date."""


def commit(
    connection: sa.Connection,
    plans: Sequence[Plan],
    committer: Committer,
    cache: MemberCache,
    optimistic: OptimisticClaim | None = None,
) -> PlanResult:
    """Commit each plan whose instances all still fit. If this function raises, no plan is committed.

    With `optimistic`, there is one plan for one node, and the worker's copy of that node is used instead of reading it.
    Raises StaleCopy if that copy is outdated.
    """
    requests, shard = [plan.request for plan in plans], committer.shard
    groups.lock(connection, groups.keys_of(requests))
    label_index.lock_and_index(connection, requests, shard)
    quota_usage = quotas.lock_and_read(connection, committer.quotas, requests)
    members, counts = related_instances.read(connection, requests, cache)
    selected = [selection.node.id for plan in plans for selection in plan.selections]
    # A resize, move or reschedule is always alone in its batch, and also locks the instance's current node.
    wanted_change = requests[0].change if requests else None
    node_ids = [*selected, wanted_change.node_id] if wanted_change else selected
    nodes = optimistic.as_locked() if optimistic else node_locks.lock(connection, node_ids)
    change = resize.ClaimChange(connection, requests[0], wanted_change, nodes) if wanted_change else None
    if change and not change.main_claim:
        raise insert.AlreadyAnswered  # The instance's claim has changed since the router read it.
    checker = PlanChecker(shard, nodes, counts)
    accepted: list[bool] = []
    rows: list[dict[str, Any]] = []
    holds: list[dict[str, Any]] = []  # The rows of temporary claims, which are made for Nova's requests.
    for plan in plans:
        request = plan.request
        group = members.get(request.group_key or "") or GroupMembers()
        accepted.append(not quota_usage.find_excess([request]) and checker.try_add(plan, group))
        if not accepted[-1]:
            continue
        quota_usage.spend([request])
        rules_skipped = is_group_split(counts, request, group) or Waiver.AUDIT in request.waivers
        if request.overrides.claim_mode == "hold":  # A temporary claim, which an adapter confirms later.
            holds += insert.hold_rows(plan, committer.deadline, rules_skipped=rules_skipped)
        else:
            rows += insert.plan_rows(plan, rules_skipped=rules_skipped)
    if optimistic and not all(accepted):
        raise StaleCopy
    if change:
        if rows:
            pulling_nodes = images.record_pulls(connection, plans, rows)
            # A plan has a provisional token if its claims must wait for the permit and bind plugins.
            changed = change.write(rows[0], shard, plans[0].provisional_token)
            provisional.mark(connection, plans)
            committer.finish(Pipeline(connection), changed)
            records.log_changes(connection, nodes, pulling_nodes, changelog.EntryKind.IMAGES)
        return PlanResult(accepted, change.usage)
    if rows or holds:
        _write(connection, list(itertools.compress(plans, accepted)), rows, holds, nodes, committer, optimistic)
    return PlanResult(accepted, {node_id: node.usage for node_id, node in nodes.items()})


def _write(
    connection: sa.Connection,
    plans: Sequence[Plan],
    rows: list[dict[str, Any]],
    holds: list[dict[str, Any]],
    nodes: LockedNodes,
    committer: Committer,
    optimistic: OptimisticClaim | None,
) -> None:
    changed = {row["node_id"] for row in rows + holds}
    pulling_nodes: set[int] = set()
    rows = insert.with_expiry_times(connection, rows)
    with pipelined(connection) as pipeline:
        write = optimistic.write_usage_in_pipeline if optimistic else node_locks.write_usage_in_pipeline
        write(pipeline, {node_id: nodes[node_id].usage for node_id in changed})
        # `startup` is an estimate of the instance's start-up time, with the images that its node must pull.
        if any(plan.selections[0].startup for plan in plans):
            pipeline.flush()
            pulling_nodes = images.record_pulls(connection, plans, rows)
        if rows:
            insert.insert(pipeline, rows)
        if holds:
            insert.insert_holds(pipeline, holds)
        if any(plan.provisional_token for plan in plans):
            pipeline.flush()
            provisional.mark(connection, plans)
        committer.finish(pipeline, changed)
    records.log_changes(connection, nodes, pulling_nodes, changelog.EntryKind.IMAGES)


def _require_advanced(reply: StatementResult) -> None:
    if not reply.rowcount:
        raise StaleFencingToken
