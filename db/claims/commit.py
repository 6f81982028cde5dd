"""The claim transaction, which judges workers' plans."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import sqlalchemy as sa

from shardsched.db.affinity import counts, groups, label_index
from shardsched.db.affinity.member_cache import MemberCache
from shardsched.db.claims import insert, node_locks, provisional, quotas, resize
from shardsched.db.claims.node_locks import LockedNode
from shardsched.db.claims.optimistic import OptimisticClaim, Outdated
from shardsched.db.feed import changelog
from shardsched.db.inventory import images
from shardsched.db.schema import workers
from shardsched.db.services.worker_registrations import WorkerRegistration
from shardsched.db.sql.dialects import Now
from shardsched.db.sql.pipeline import Pipeline, Reply, pipelined
from shardsched.db.sql.prepared import PreparedStatement
from shardsched.model import constraints
from shardsched.model.fleet import GroupMembers, NodeUsage, Plan, Selection
from shardsched.model.labels.topology_counts import TopologyCounts
from shardsched.model.numa.host_state import admits
from shardsched.model.quotas import Quotas
from shardsched.model.request import Request

_ADVANCE = PreparedStatement(
    workers.update()
    .where(
        workers.c.shard == sa.bindparam("in_shard"),
        workers.c.name == sa.bindparam("stream"),
        workers.c.owner == sa.bindparam("held_by"),
        workers.c.epoch == sa.bindparam("sent_under"),
        workers.c.seq == sa.bindparam("head"),
        Now() < sa.bindparam("deadline", type_=sa.Double),
    )
    .values(seq=workers.c.seq + 1)
)


class FencingToken(NamedTuple):
    """What a worker claims under: its lease, its work's epoch and deadline, the head of its stream, and quotas."""

    lease: WorkerRegistration
    epoch: int
    deadline: float
    head: int
    quotas: Quotas = {}

    @property
    def shard(self) -> str:
        return self.lease.shard

    def sign(self, pipeline: Pipeline, changed: Iterable[int]) -> None:
        """Done last, so that the deadline is checked at the commit, and a revocation seldom has to wait."""
        held = {"in_shard": self.shard, "stream": self.lease.name, "held_by": self.lease.owner}
        advance = _ADVANCE.bind(pipeline.dialect, **held, sent_under=self.epoch, head=self.head, deadline=self.deadline)
        pipeline.run(advance, _require_advanced)
        changelog.append(pipeline, self.shard, self.lease.name, self.head + 1, changelog.EntryKind.USAGE, changed)


class Committer(Protocol):
    """Whoever answers for a claim: a worker by its Authority, or the queue."""

    @property
    def shard(self) -> str: ...

    @property
    def deadline(self) -> float: ...

    @property
    def quotas(self) -> Quotas: ...

    def sign(self, pipeline: Pipeline, changed: Iterable[int]) -> None:
        """The last step, which logs the nodes that changed."""


class PlanResult(NamedTuple):
    """Whether each plan was committed, and the use that the nodes involved now have."""

    accepted: list[bool]
    usage: dict[int, NodeUsage]


class StaleFencingToken(Exception):
    """The deadline has passed, or the lease was revoked, or the worker has missed a commit of its own."""


def commit(
    connection: sa.Connection,
    plans: Sequence[Plan],
    authority: Committer,
    rolls: MemberCache,
    presumed: OptimisticClaim | None = None,
) -> PlanResult:
    """Commit each plan that still holds, whole. Raises AlreadyAnswered or AuthorityLapsed, and then commits none.

    A lone plan that is `presumed`, and is no change, is committed, or else it raises Outdated.
    """
    keys = groups.keys_of(plan.request for plan in plans)
    groups.lock(connection, keys)
    requests, shard = [plan.request for plan in plans], authority.shard
    label_index.enter(connection, requests, shard)
    budget = quotas.lock(connection, authority.quotas, requests)
    members = counts.members(connection, requests, rolls)
    neighbours = counts.read(connection, requests, members, rolls)
    picked = (pick.node.id for plan in plans for pick in plan.picks)
    nodes = presumed.locked() if presumed else node_locks.lock(connection, [*picked, *resize.sources(plans)])
    rewrite = resize.ClaimChange.of(connection, plans, nodes)
    if rewrite and not rewrite.main:
        raise insert.AlreadyAnswered
    accepted: list[bool] = []
    rows: list[dict[str, Any]] = []
    holds: list[dict[str, Any]] = []
    for plan in plans:
        group = members.get(plan.request.group_key or "")
        accepted.append(not budget.objection([plan.request]) and _take(plan, shard, nodes, group, neighbours))
        if accepted[-1]:
            budget.spend([plan.request])
        if accepted[-1] and (terms := plan.request.terms):
            excused = terms.forced or bool(terms.own_hosts) or _is_split(plan.request, group, neighbours)
            holds += insert.hold_rows(plan, authority.deadline, excused=excused)
        elif accepted[-1]:
            rows += insert.plan_rows(plan, excused=_is_split(plan.request, group, neighbours))
    if presumed and not all(accepted):
        raise Outdated
    if rewrite:
        if rows:
            pulling = images.note_starts(connection, plans, rows)
            touched = rewrite.write(rows[0], shard, plans[0].holder)
            provisional.mark(connection, plans)
            authority.sign(Pipeline(connection), touched)
            images.announce(connection, nodes, pulling)
        return PlanResult(accepted, rewrite.usage)
    if rows or holds:
        _write(connection, list(itertools.compress(plans, accepted)), rows, holds, nodes, authority, presumed)
    return PlanResult(accepted, {node_id: node.usage for node_id, node in nodes.items()})


def _write(
    connection: sa.Connection,
    plans: Sequence[Plan],
    rows: list[dict[str, Any]],
    holds: list[dict[str, Any]],
    nodes: Mapping[int, LockedNode],
    authority: Committer,
    presumed: OptimisticClaim | None,
) -> None:
    changed = {row["node_id"] for row in rows + holds}
    pulling: set[int] = set()
    rows = insert.dated(connection, rows)
    with pipelined(connection) as pipeline:
        write_usage = presumed.write_usage if presumed else node_locks.write_usage
        write_usage(pipeline, {node_id: nodes[node_id].usage for node_id in changed})
        if any(plan.picks[0].start for plan in plans):
            pipeline.flush()
            pulling = images.note_starts(connection, plans, rows)
        if rows:
            insert.insert(pipeline, rows)
        if holds:
            insert.insert_holds(pipeline, holds)
        if any(plan.holder for plan in plans):
            pipeline.flush()
            provisional.mark(connection, plans)
        authority.sign(pipeline, changed)
    images.announce(connection, nodes, pulling)


def _take(
    plan: Plan, shard: str, nodes: Mapping[int, LockedNode], group: GroupMembers | None, neighbours: TopologyCounts
) -> bool:
    """Count the plan against the locked nodes and its group, if all of it fits."""
    request = plan.request
    if group and request.group and not request.terms and group.disagreement(request.group):
        return False

    def count(pick: Selection, times: int) -> None:
        nodes[pick.node.id].usage.add(request.resources, times)
        nodes[pick.node.id].usage.assign(pick.assignment, times)
        if group and request.group:
            group.add(request.group, pick.node.host, times)
        if group or request.labels or request.anti_affinity:
            neighbours.add(request, pick.node.host, pick.node.labels, times)

    for position, pick in enumerate(plan.picks):
        allowed = group is None or group.admit_request(request, pick.node.host)
        allowed = allowed and constraints.allow(plan, pick.node, group, neighbours)
        if not (allowed and _fits(request, pick, shard, nodes.get(pick.node.id))):
            for earlier in plan.picks[:position]:
                count(earlier, -1)
            return False
        count(pick, 1)
        nodes[pick.node.id].usage.outgrown = False
    return True


def _fits(request: Request, pick: Selection, shard: str, node: LockedNode | None) -> bool:
    # The version vouches for what the worker's filters read. Use is checked as it is, so a busy node loses no race.
    if node is None or node.shard != shard or node.version != pick.node.version:
        return False
    if request.change and request.change.shrinks:
        return pick.assignment is None or admits(pick, node.usage, request.resources)
    terms = request.terms
    if not (node.enabled or (terms and terms.forced)):
        return False
    if node.usage.instances >= pick.instance_limit or (not terms and node.usage.excess(node.resources)):
        return False
    if node.usage.held and request.wants_parts:
        return False
    for name, amount in request.resources.items():
        resource = node.resources.get(name)
        if request.change and request.change.has_enough(name):
            continue
        if amount and not (
            resource and resource.allows(amount) and node.usage.unavailable(name) + amount <= resource.capacity
        ):
            return False
    # Where a host will put a guest depends on all else that it holds, so any change to that calls for a new decision.
    if pick.foreseen and pick.foreseen != (node.usage.report, node.usage.taken.guests):
        return False
    return pick.node.topology is None or admits(pick, node.usage, request.resources)


def _is_split(request: Request, group: GroupMembers | None, neighbours: TopologyCounts) -> bool:
    if not (group and request.group and request.group.policy == "affinity"):
        return False
    return len(neighbours.members(request.group_key, group.by_host, request.group.over).counts) > 1


def _require_advanced(reply: Reply) -> None:
    if not reply.matched:
        raise StaleFencingToken
