"""Audits the scheduler's database: recounts each node's usage and each server group from the instances' claims."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Final, Literal, NamedTuple

import msgspec
import sqlalchemy as sa

from shardsched.constraints.registry import CONSTRAINTS
from shardsched.db.claim_states import MAIN_SLOT, TARGET_SLOT, ClaimState
from shardsched.db.documents import decode_note
from shardsched.db.inventory import aggregates
from shardsched.db.inventory.shard_view import read_shard
from shardsched.db.reporting import placed_instances
from shardsched.db.schema import claims, nodes
from shardsched.db.sql.dialects import read_clock
from shardsched.engine.numa.host_state import describe_usage, violations
from shardsched.model.hosts.fleet import Node, NodeUsage, PlacedInstance
from shardsched.model.hosts.inventory import Aggregate
from shardsched.model.numa.assignment import NO_NUMA_USAGE
from shardsched.model.providers import totals_by_class
from shardsched.model.requests.overrides import Waiver

_LONG_MOVE_SECONDS: Final = 3600


class Finding(msgspec.Struct, frozen=True):
    """One result of the audit. A fault is a broken guarantee. A notice is a problem that shardsched did not cause."""

    level: Literal["fault", "notice"]
    check: str  # The name of the check, such as "capacity".
    subject: str  # The host, instance or server group that the finding is about.
    message: str
    commands: tuple[str, ...] = ()  # The shell commands that fix the problem, if any are known.
    name: str | None = None  # The server's name in Nova, if the subject is a server.


class ShardSnapshot(NamedTuple):
    nodes: tuple[Node, ...]
    usage: dict[int, NodeUsage]
    aggregates: tuple[Aggregate, ...]


class AuditSnapshot(NamedTuple):
    """Everything that the audit needs from the database, read at one moment."""

    shards: dict[str, ShardSnapshot]
    # The findings about shards and moves, which need queries of their own.
    findings: list[Finding]
    # To save memory, equivalent claims on one node are listed as one example and a count.
    claim_counts: list[tuple[PlacedInstance, int]]
    # Each instance that a constraint applies to. An instance that is moving is listed at its source.
    constrained_instances: list[PlacedInstance]
    # The usage of each node, recounted from its claims.
    recounted_usage: dict[int, NodeUsage]


def read_snapshot(connection: sa.Connection) -> AuditSnapshot:
    names = connection.scalars(sa.select(nodes.c.shard).distinct().order_by(nodes.c.shard)).all()
    shards = {
        name: ShardSnapshot(*read_shard(connection, name), aggregates.of_shard(connection, name)) for name in names
    }
    findings = [*_check_shard_membership(connection), *_check_moves(connection)]
    nodes_by_id = {node.id: node for shard in shards.values() for node in shard.nodes}
    usage = {node_id: NodeUsage() for node_id in nodes_by_id}
    examples: dict[object, PlacedInstance] = {}
    counts: Counter[object] = Counter()
    constrained = []
    for instance_claims in placed_instances.read_all(connection):
        for claim in _count_once_in_group(instance_claims):
            # `charge` is what the claim takes from its node. `growth` is what a move adds to the instance's size.
            amounts = _freeze(claim.charge), _freeze(claim.growth)
            # `read_all` returns the same object for equal requests, so `id` compares them cheaply.
            key = claim.node_id, id(claim.request), claim.rules_skipped, claim.group_key, amounts
            examples.setdefault(key, claim)
            counts[key] += 1
            if claim.assignment and claim.node_id in usage:
                usage[claim.node_id].assign(claim.assignment)
        other_host_states = ClaimState.TARGET, ClaimState.ON_OLD_HOST
        current = next((claim for claim in instance_claims if claim.state not in other_host_states), None)
        if current and (node := nodes_by_id.get(current.node_id)) and CONSTRAINTS.needs_audit(current.request, node):
            constrained.append(current)
    claim_counts = [(examples[key], count) for key, count in counts.items()]
    for claim, count in claim_counts:
        if claim.charge is not None and claim.node_id in usage:
            usage[claim.node_id].add(claim.charge, count)
    return AuditSnapshot(shards, findings, claim_counts, constrained, usage)


def check(snapshot: AuditSnapshot) -> Iterator[Finding]:
    yield from snapshot.findings
    groups: dict[str, list[tuple[PlacedInstance, int]]] = {}
    for claim, count in snapshot.claim_counts:
        if claim.node_id not in snapshot.recounted_usage:
            yield Finding("fault", "orphan", claim.instance, f"{claim.instance} is on a host that no longer exists")
        elif claim.group_key:
            groups.setdefault(claim.group_key, []).append((claim, count))
    for shard in snapshot.shards.values():
        for node in shard.nodes:
            yield from _check_node(node, shard.usage[node.id], snapshot.recounted_usage[node.id])
    for members in groups.values():
        yield from _check_group(members)


def _count_once_in_group(instance_claims: list[PlacedInstance]) -> Iterator[PlacedInstance]:
    """Yield one instance's claims, changed so that a server group counts the instance only once on each node.

    If two claims are on the same node, only the first keeps its `group_key`.
    """
    node_ids = set()
    for claim in instance_claims:
        yield claim._replace(group_key=None) if claim.node_id in node_ids else claim
        if claim.group_key:
            node_ids.add(claim.node_id)


def _freeze(amounts: Mapping[str, int] | None) -> tuple[tuple[str, int], ...] | None:
    return None if amounts is None else tuple(amounts.items())


def _check_shard_membership(connection: sa.Connection) -> Iterator[Finding]:
    for host, warning in aggregates.multi_shard_warnings(connection).items():
        yield Finding("notice", "shard", host, warning)
    computed_shard = aggregates.shard_of(nodes.c.host)
    mismatches = sa.select(nodes.c.host, nodes.c.shard, computed_shard).where(nodes.c.shard != computed_shard)
    for host, stored, actual in connection.execute(mismatches).all():
        message = f"the host {host} is served by the shard {stored}, but its aggregates put it in {actual}"
        yield Finding("fault", "shard", host, message)


def _check_moves(connection: sa.Connection) -> Iterator[Finding]:
    main, now = claims.alias(), read_clock(connection)
    source_exists = sa.exists().where(main.c.instance == claims.c.instance, main.c.slot == MAIN_SLOT)
    targets = sa.select(claims.c.instance, claims.c.note, source_exists).where(claims.c.slot == TARGET_SLOT)
    for instance, note, has_source in connection.execute(targets).all():
        if not has_source:
            yield Finding("fault", "move", instance, f"{instance} has a move's destination claim, but no source claim")
        elif (seconds := now - decode_note(note).began_at) > _LONG_MOVE_SECONDS:
            message = f"{instance} has been moving for {seconds / 60:,.0f} minutes; confirm or revert it"
            yield Finding("notice", "move", instance, message)


def _check_node(node: Node, stored: NodeUsage, actual: NodeUsage) -> Iterator[Finding]:
    def report(level: Literal["fault", "notice"], check_name: str, problem: str) -> Finding:
        return Finding(level, check_name, node.host, f"the host {node.host} {problem}")

    if (stored.used, stored.instances) != (actual.used, actual.instances):
        yield report("fault", "usage", f"is recorded as holding {_format(stored)}, but holds {_format(actual)}")
    for name, used in actual.used_in_overfull_classes(node.resources).items():
        capacity = node.resources[name].capacity if name in node.resources else 0
        problem = f"holds {used} {name}, and its capacity is {capacity}"
        if used <= stored.accepted_excess.get(name, 0):
            yield report("notice", "capacity", f"{problem}; its capacity was reduced, or instances were adopted")
        else:
            yield report("fault", "capacity", problem)
    if (stored.on_children, stored.on_sharing) != (actual.on_children, actual.on_sharing):
        recorded, claimed = (totals_by_class(it.on_children + it.on_sharing) for it in (stored, actual))
        yield report("fault", "usage", f"is recorded as taking {recorded} from other providers, but takes {claimed}")
    if stored.numa != actual.numa:
        problem = f"is recorded as having allocated {describe_usage(stored.numa)}"
        yield report("fault", "usage", f"{problem}, but its claims have {describe_usage(actual.numa)}")
    for problem in violations(node, actual):
        if stored.numa_excess_accepted:
            yield report("notice", "topology", f"{problem}; its topology changed, or instances were adopted")
        else:
            yield report("fault", "topology", problem)
    if node.topology is None and actual.numa != NO_NUMA_USAGE:
        allocated = describe_usage(actual.numa)
        # Only a node from Nova has `guests`. It is normal for such a node to have no `topology`, because its servers
        # are checked against nova-compute's own NUMA report instead.
        if actual.numa.guests:
            problem = f"has {allocated} reserved until its nova-compute reports the server; no action is needed"
        else:
            problem = f"no longer reports a topology, but has allocated {allocated}"
        yield report("notice", "topology", problem)


def _format(usage: NodeUsage) -> str:
    amounts = [("instances", usage.instances), *sorted(usage.used.items())]
    return ", ".join(f"{amount} {name}" for name, amount in amounts)


def _check_group(members: list[tuple[PlacedInstance, int]]) -> Iterator[Finding]:
    """Check one server group. `members` has an example claim and a count for each set of equivalent claims."""
    example, _ = members[0]
    request = example.request
    name = "/".join(filter(None, (request.project, request.group.name if request.group else None)))
    # First check only the members whose rules the scheduler enforced. Only a violation among those is a fault.
    if faults := _group_violations([(member, count) for member, count in members if not member.rules_skipped]):
        yield from (Finding("fault", "group", name, f"the group {name} {violation}") for violation in faults)
    else:
        for violation in _group_violations(members):
            yield Finding("notice", "group", name, f"the group {name} {violation}, which the scheduler did not cause")


def _group_violations(members: list[tuple[PlacedInstance, int]]) -> list[str]:
    by_host: Counter[str] = Counter()
    for member, count in members:
        by_host[member.host] += count
    policies_and_requests = [(group.rule, member.request) for member, _ in members if (group := member.request.group)]
    # All members must have the same policy, unless their requests have the GROUP_POLICY waiver. Nova's requests have
    # that waiver, because each member's flavor can set a different topology key for the policy.
    policies = {policy for policy, request in policies_and_requests if Waiver.GROUP_POLICY not in request.waivers}
    problems = [f"has members with different policies: {' and '.join(sorted(policies))}"] if len(policies) > 1 else []
    # A group with one member violates nothing, even while a move gives that member claims on two hosts.
    has_one_member = len({member.instance for member, _ in members}) == 1 and all(count == 1 for _, count in members)
    if not has_one_member:
        for request in dict(policies_and_requests).values():  # One request for each distinct policy.
            problems += CONSTRAINTS.group_violations(request, by_host)
    return problems
