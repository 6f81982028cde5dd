"""The audit: the ledger's own recount, and each shard's rules held against what it holds."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec

from shardsched.conf.rules import resolve
from shardsched.conf.settings import RuleSettings
from shardsched.db.ledger import Ledger
from shardsched.db.reporting.audit import AuditSnapshot, Finding, ShardSnapshot, check
from shardsched.engine.filters.labels import HostSelector, Tolerated
from shardsched.engine.framework.cycle import Engine
from shardsched.engine.table.host_table import HostTable
from shardsched.engine.violations import Violation, find_violations
from shardsched.model import plugins
from shardsched.model.fleet import PlacedInstance, ShardDelta
from shardsched.model.quotas import Quotas


class AuditReport(msgspec.Struct, frozen=True):
    """`hosts` and `instances` count what was checked. Faults come before notices."""

    hosts: int
    instances: int
    findings: tuple[Finding, ...]

    @property
    def faults(self) -> int:
        return sum(finding.level == "fault" for finding in self.findings)


def audit(ledger: Ledger, settings: RuleSettings, quotas: Quotas | None = None) -> AuditReport:
    books = ledger.books()
    findings = [*check(books), *_over_quota(books.claim_counts, quotas or {}), *ledger.queue.findings()]
    for shard, state in books.shards.items():
        # A mirror does not know what its instances asked for.
        findings += () if ledger.mirrored else _broken_rules(shard, state, books.claim_counts, settings)
    findings += () if ledger.mirrored else _broken_constraints(books)
    return AuditReport(
        hosts=len({node.host for state in books.shards.values() for node in state.nodes}),
        instances=sum(
            count for claim, count in books.claim_counts if claim.charge is not None and claim.growth is None
        ),
        findings=tuple(sorted(findings, key=lambda finding: (finding.level, finding.check, finding.subject))),
    )


def _over_quota(holdings: Sequence[tuple[PlacedInstance, int]], quotas: Quotas) -> Iterator[Finding]:
    """These are notices: a quota can be lowered below what is placed, and adoption ignores it."""
    held: dict[str | None, Counter[str]] = {project: Counter() for project in quotas}
    for holding, count in holdings:
        if holding.request.project in held and not holding.request.terms:
            each = holding.request.resources if holding.growth is None else holding.growth
            amounts = {name: amount * count for name, amount in each.items()}
            held[holding.request.project].update(amounts)
    for project, limits in quotas.items():
        for name, limit in limits.items():
            if (used := held[project][name]) > limit:
                message = f"the project {project} holds {used} {name}, and its quota is {limit}"
                yield Finding("notice", "quota", project, message)


def broken_constraints(books: AuditSnapshot) -> list[Violation]:
    """Each instance that breaks a selector, a taint, an affinity, a spread or its group's rule over a label."""
    return find_violations(books.constrained_instances, {shard: state.nodes for shard, state in books.shards.items()})


def _broken_constraints(books: AuditSnapshot) -> Iterator[Finding]:
    alike: dict[tuple[str, str, bool], list[str]] = {}
    for breach in broken_constraints(books):
        alike.setdefault((breach.rule, breach.how, breach.is_fault), []).append(breach.instance)
    for (rule, how, is_fault), (first, *others) in alike.items():
        more = f" (and so for {len(others):,} more)" if others else ""
        yield Finding("fault" if is_fault else "notice", rule, first, f"{first} {how}{more}")


def _broken_rules(
    shard: str, state: ShardSnapshot, holdings: Sequence[tuple[PlacedInstance, int]], settings: RuleSettings
) -> Iterator[Finding]:
    """These are notices: hosts, aggregates and rules may all change after an instance is placed."""
    hosts = HostTable()
    hosts.apply(ShardDelta(state.nodes, state.usage))

    @functools.cache
    def engine(profile: str | None) -> Engine:
        """A profile that these files lack gives way to the shard's own."""
        known = profile if (profile or "").lower() in settings.profiles else None
        rules = resolve(settings, shard, state.aggregates, known).rules
        # Only filters are asked. Other plugins may need what only a worker's machine has, such as a key.
        classes = plugins.installed(plugins.PLUGINS).classes
        filters = tuple(name for name in rules.plugins if hasattr(classes[name], "passes"))
        return Engine(shard, hosts, dataclasses.replace(rules, plugins=filters, driver=None))

    node_of = {node.id: node for node in state.nodes}
    here = ((holding, count) for holding, count in holdings if holding.node_id in node_of)
    # Like shapes side by side, so that the engine prepares each once.
    for holding, count in sorted(here, key=lambda pair: id(pair[0].request)):
        node = node_of[holding.node_id]
        objections = engine(holding.request.profile).objections(holding.request, node)
        if broken := [step for step in objections if step not in (HostSelector.name, Tolerated.name)]:
            who = holding.instance + (f" and {count - 1} like it" if count > 1 else "")
            sizes = holding.request.resources
            steps = (f"the host's bounds on taking {sizes[step]} {step}" if step in sizes else step for step in broken)
            yield Finding(
                "notice", "rules", holding.instance, f"{who} on {node.host} would not pass {', '.join(steps)}"
            )
