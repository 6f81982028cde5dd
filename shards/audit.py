"""Runs the audit, which recounts the stored usage and checks each instance against its constraints and filters.

A finding is a "fault" if the scheduler broke a guarantee. It is a "notice" if the problem may have an outside cause.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec

from shardsched.conf.routing.matching import routed_shards
from shardsched.conf.rules import resolve
from shardsched.conf.settings import Route, RouterSettings, RuleSettings
from shardsched.constraints.hosts.host_selector import HostSelector
from shardsched.constraints.hosts.taints import Taints
from shardsched.constraints.registry import CONSTRAINTS
from shardsched.db.ledger import Ledger
from shardsched.db.reporting.audit import AuditSnapshot, Finding, ShardSnapshot, check
from shardsched.engine.framework.cycle import Engine
from shardsched.engine.framework.profile import Framework
from shardsched.engine.table.host_table import HostTable
from shardsched.model import plugins
from shardsched.model.hosts import isolation
from shardsched.model.hosts.fleet import PlacedInstance, ShardDelta
from shardsched.model.quotas import Quotas
from shardsched.model.requests.overrides import Waiver

# Equivalent claims on one node are listed as a single pair: one of the claims, and how many there are.
_ClaimCounts = Sequence[tuple[PlacedInstance, int]]


class AuditReport(msgspec.Struct, frozen=True):
    hosts: int  # The number of hosts checked.
    instances: int  # The number of instances checked.
    findings: tuple[Finding, ...]  # Faults come before notices.

    @property
    def faults(self) -> int:
        return sum(finding.level == "fault" for finding in self.findings)


def audit(ledger: Ledger, settings: RuleSettings, router: RouterSettings | None = None) -> AuditReport:
    snapshot, router = ledger.audit_snapshot(), router or RouterSettings()
    findings = [*check(snapshot), *_check_quotas(snapshot.claim_counts, router.quotas), *ledger.queue.findings()]
    # In Nova mode the instances are copied from Nova without their requests, so their rules cannot be checked.
    if not ledger.nova_mode:
        for shard, state in snapshot.shards.items():
            findings += _check_filters(shard, state, snapshot.claim_counts, settings)
            findings += _check_isolation(shard, state, snapshot.claim_counts, router.routes)
        findings += _check_constraints(snapshot)
    hosts = {node.host for state in snapshot.shards.values() for node in state.nodes}
    # An instance can have several claims, but is counted once.
    counts = (count for claim, count in snapshot.claim_counts if claim.takes_capacity and not claim.is_move_target)
    findings.sort(key=lambda finding: (finding.level, finding.check, finding.subject))
    return AuditReport(len(hosts), sum(counts), tuple(findings))


def _check_quotas(claim_counts: _ClaimCounts, quotas: Quotas) -> Iterator[Finding]:
    """Report each project that is over its quota.

    These are notices, because the quota may have been lowered, and `adopt` records running instances despite quotas.
    """
    usage: dict[str | None, Counter[str]] = {project: Counter() for project in quotas}
    for claim, count in claim_counts:
        if claim.request.project in usage and Waiver.QUOTA not in claim.request.waivers:
            # Only the target of a move has a `growth`: the amounts that the move adds to the instance's size.
            amounts = claim.request.resources if claim.growth is None else claim.growth
            usage[claim.request.project].update({name: amount * count for name, amount in amounts.items()})
    for project, limits in quotas.items():
        for name, limit in limits.items():
            if (used := usage[project][name]) > limit:
                message = f"the project {project} holds {used} {name}, and its quota is {limit}"
                yield Finding("notice", "quota", project, message)


def _check_constraints(snapshot: AuditSnapshot) -> Iterator[Finding]:
    instances_by_violation: dict[tuple[str, str, bool], list[str]] = {}
    nodes_by_shard = {shard: state.nodes for shard, state in snapshot.shards.items()}
    for violation in CONSTRAINTS.violations(snapshot.constrained_instances, nodes_by_shard):
        key = violation.rule, violation.detail, violation.is_scheduler_fault
        instances_by_violation.setdefault(key, []).append(violation.instance)
    for (rule, detail, is_scheduler_fault), (first, *others) in instances_by_violation.items():
        more = f" (the same is true of {len(others):,} more)" if others else ""
        yield Finding("fault" if is_scheduler_fault else "notice", rule, first, f"{first} {detail}{more}")


def _check_isolation(
    shard: str, state: ShardSnapshot, claims: _ClaimCounts, routes: Sequence[Route]
) -> Iterator[Finding]:
    """Report each instance that is in an isolated shard although the instance's route does not lead there.

    An isolated shard accepts only the requests that are routed to it. These findings are notices, because the instance
    may have been adopted, or the isolation or the routes may have changed since the instance was placed.
    """
    isolated_hosts = {node.id: node.host for node in state.nodes if isolation.isolated_shard_of(node)}
    for claim, count in claims:
        if claim.node_id in isolated_hosts and shard not in routed_shards(routes, claim.request):
            subject = _describe_instances(claim, count)
            host = f"the host {isolated_hosts[claim.node_id]}, in the isolated shard {shard},"
            yield Finding("notice", "isolation", claim.instance, f"{host} holds {subject}, whose route leads elsewhere")


def _check_filters(shard: str, state: ShardSnapshot, claims: _ClaimCounts, settings: RuleSettings) -> Iterator[Finding]:
    """Report each instance that fails a filter. These are notices, because hosts and settings may have changed."""
    hosts = HostTable()
    hosts.apply(ShardDelta(state.nodes, state.usage))

    @functools.cache
    def engine(profile: str | None) -> Engine:
        """Return a profile's engine, or the shard's default engine if this configuration lacks the profile."""
        known_profile = profile if (profile or "").lower() in settings.profiles else None
        rules = resolve(settings, shard, state.aggregates, known_profile).rules
        # Only filters are built. Other plugins may need something that only a worker has, such as a TLS key.
        classes = plugins.installed(plugins.PLUGINS).classes
        filters = tuple(name for name in rules.plugins if hasattr(classes[name], "passes"))
        return Engine(shard, hosts, Framework(dataclasses.replace(rules, plugins=filters, driver=None), CONSTRAINTS))

    node_of = {node.id: node for node in state.nodes}
    shard_claims = ((claim, count) for claim, count in claims if claim.node_id in node_of)
    # Equal requests are one object, so sorting by `id()` groups them, and the engine prepares each request only once.
    for claim, count in sorted(shard_claims, key=lambda pair: id(pair[0].request)):
        node = node_of[claim.node_id]
        failed = engine(claim.request.profile).failed_filters(claim.request, node)
        # Host selectors and taints are left out here, because `_check_constraints` audits them.
        if failed := [name for name in failed if name not in (HostSelector.name, Taints.name)]:
            # The filter that checks a resource's min_unit, max_unit and step_size is named after the resource class.
            sizes = claim.request.resources
            checks = (f"the host's unit limits for {sizes[name]} {name}" if name in sizes else name for name in failed)
            message = f"{_describe_instances(claim, count)} on {node.host} would not pass {', '.join(checks)}"
            yield Finding("notice", "rules", claim.instance, message)


def _describe_instances(example: PlacedInstance, count: int) -> str:
    return example.instance + (f" and {count - 1} like it" if count > 1 else "")
