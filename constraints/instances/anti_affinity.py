"""Enforces `anti_affinity` rules, which keep an instance out of the topology domains that have matching instances.

Both the request's rules and the rules of placed instances apply. A rule's `over` is the topology key, such as `host` or
`rack`, that defines the domains.
"""

from collections.abc import Iterator

from shardsched.constraints.audit import FleetSnapshot, Violation, is_verified, other_matches
from shardsched.constraints.instances.domain_rules import DomainAntiAffinity, describe_term
from shardsched.constraints.validation import check_each, check_labels, check_term
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.fleet import GroupMembers, Node, PlacedInstance
from shardsched.model.labels.dependencies import Dependency
from shardsched.model.labels.matching import MatchingInstances, anti_affine_to, instances_matching
from shardsched.model.labels.topology_counts import TopologyCounts, domain_of, required_anti_affinity, term_of
from shardsched.model.requests.request import HOST, Request


class InstanceAntiAffinity(DomainAntiAffinity):
    name = "anti_affinity"
    needs_label = False  # A host that lacks the label named by `over` is in no domain, and passes.

    def validate(self, request: Request) -> None:
        if request.anti_affinity:
            check_each(request.anti_affinity, lambda rule: check_term(request, rule), ("anti_affinity",))

    def applies(self, request: Request) -> bool:
        return bool(request.anti_affinity)

    def applies_to_hosts(self, hosts: HostTable, request: Request) -> bool:
        return bool(required_anti_affinity(request))

    def dependencies(self, request: Request) -> Iterator[Dependency]:
        for rule in request.anti_affinity:
            yield Dependency(
                is_required=rule.weight is None,
                spans_shards=rule.over != HOST,
                term=term_of(request, rule),
                is_broken_by_moves=False,
            )

    def find_matches(self, counts: TopologyCounts, request: Request, group: GroupMembers) -> list[MatchingInstances]:
        return [instances_matching(counts, request, term) for term in required_anti_affinity(request)]

    def violations(self, placed: PlacedInstance, node: Node, fleet: FleetSnapshot) -> Iterator[Violation]:
        for term in required_anti_affinity(placed.request):
            domain = domain_of(node.host, node.labels, term.over)
            if other_matches(fleet.all_counts, term, placed, node).count(domain):
                # The violation is the scheduler's fault only if the scheduler checked both instances. A host's labels
                # can change, so if a label defines the domain, both hosts must also be unchanged since that check.
                domain_is_host = term.over == HOST
                was_checked = not placed.rules_skipped if domain_is_host else is_verified(placed)
                checked_counts = fleet.scheduled_counts if domain_is_host else fleet.verified_counts
                is_scheduler_fault = was_checked and other_matches(checked_counts, term, placed, node).count(domain) > 0
                detail = f"shares the {term.over} {domain} with an {describe_term(term)}"
                yield Violation.of(placed, self.name, detail, is_scheduler_fault=is_scheduler_fault)


class ExistingAntiAffinity(DomainAntiAffinity):
    """Excludes the domains of placed instances whose own anti-affinity matches the request's labels."""

    name = "others' anti_affinity"
    needs_label = False

    def validate(self, request: Request) -> None:
        if request.labels:
            check_labels(request.labels, ("labels",))

    def applies(self, request: Request) -> bool:
        return bool(request.labels)

    def dependencies(self, request: Request) -> Iterator[Dependency]:
        yield Dependency(is_required=True, spans_shards=True, is_broken_by_moves=False)

    def find_matches(self, counts: TopologyCounts, request: Request, group: GroupMembers) -> list[MatchingInstances]:
        return anti_affine_to(counts, request)

    def _describe(self, hosts: HostTable, matches: MatchingInstances, verb: str, instance: str) -> str:
        return f"each {verb} an instance that must be kept apart from {instance}"
