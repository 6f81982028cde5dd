"""The request's `affinity`: a host's topology domain, such as its rack, must have an instance with matching labels.

A rule's `over` is the topology key that defines the domains. A rule with a `weight` is only a preference.
"""

from collections.abc import Iterator

import numpy as np

from shardsched.constraints.audit import FleetSnapshot, Violation, other_matches
from shardsched.constraints.base import PreferenceWeigher
from shardsched.constraints.instances.domain_rules import DomainAffinity, describe_term
from shardsched.constraints.validation import check_each, check_term
from shardsched.engine.columns import Vector
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.fleet import GroupMembers, Node, PlacedInstance
from shardsched.model.labels.dependencies import Dependency
from shardsched.model.labels.matching import MatchingInstances, instances_matching
from shardsched.model.labels.topology_counts import TopologyCounts, domain_of, required_affinity, term_of
from shardsched.model.plugins import Option
from shardsched.model.requests.request import HOST, Request


class InstanceAffinity(DomainAffinity):
    name = "affinity"

    def validate(self, request: Request) -> None:
        if request.affinity:
            check_each(request.affinity, lambda rule: check_term(request, rule), ("affinity",))

    def applies(self, request: Request) -> bool:
        return bool(request.affinity)

    def applies_to_hosts(self, hosts: HostTable, request: Request) -> bool:
        return bool(required_affinity(request))

    def dependencies(self, request: Request) -> Iterator[Dependency]:
        for rule in request.affinity:
            is_required = rule.weight is None
            # Two kinds of rule need the counts of matching instances from all shards:
            # - A required rule. If the new instance would be the only match in the whole fleet, it may use any domain.
            # - A rule whose domain is larger than a host. A rack, for example, may span shards.
            spans_shards = is_required or rule.over != HOST
            yield Dependency(is_required, spans_shards, term_of(request, rule))

    def find_matches(self, counts: TopologyCounts, request: Request, group: GroupMembers) -> list[MatchingInstances]:
        return [instances_matching(counts, request, term) for term in required_affinity(request)]

    def violations(self, placed: PlacedInstance, node: Node, fleet: FleetSnapshot) -> Iterator[Violation]:
        for term in required_affinity(placed.request):
            others = other_matches(fleet.all_counts, term, placed, node)
            if (domain := domain_of(node.host, node.labels, term.over)) is None:
                yield Violation.missing_label(placed, self.name, term.over)
            elif not (others.count(domain) or others.would_be_first(placed.request)):
                # The scheduler is not to blame, because the matching instances may have been released.
                detail = f"is in the {term.over} {domain} with no {describe_term(term)}"
                yield Violation.of(placed, self.name, detail, is_scheduler_fault=False)


class InstanceAffinityWeigher(PreferenceWeigher):
    """Adds a rule's weight to a host once for each matching instance in the host's domain. Anti-affinity subtracts."""

    multiplier_option = "instance_affinity_weight_multiplier"
    options = (Option(multiplier_option, float, 2.0, "The multiplier for preferred affinity and anti-affinity.", 0),)

    def applies(self, request: Request) -> bool:
        return any(rule.weight for rule in (*request.affinity, *request.anti_affinity))

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        domains, total = hosts.domains, np.zeros(len(hosts))
        for sign, rules in ((1, request.affinity), (-1, request.anti_affinity)):
            for rule in rules:
                if rule.weight:
                    matches = instances_matching(domains.topology_counts, request, term_of(request, rule))
                    total += (sign * rule.weight * domains.counts(matches)).take(domains.codes(rule.over))
        return total
