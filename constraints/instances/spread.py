"""Enforces a request's `spread` rules, which distribute instances evenly over topology domains, such as racks.

This works as Kubernetes' topologySpreadConstraints do. A rule's `over` is its topology key.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from shardsched.constraints.audit import FleetSnapshot, Violation
from shardsched.constraints.base import PreferenceWeigher, ProposedClaim, SimpleConstraint
from shardsched.constraints.hosts.enabled import ComputeFilter
from shardsched.constraints.hosts.host_selector import HostSelector, describe_missing_label
from shardsched.constraints.hosts.node_rules import NodeRuleFilter, spread_domain_rules
from shardsched.constraints.hosts.taints import Taints
from shardsched.constraints.hosts.traits import RequiredTraits
from shardsched.constraints.hosts.zone import Zone
from shardsched.constraints.instances.domain_rules import describe_term
from shardsched.constraints.instances.group_policy import group_of
from shardsched.constraints.validation import check_each, check_positive, check_term
from shardsched.engine.columns import Mask, Vector
from shardsched.engine.plugins.base import Filter
from shardsched.engine.table.domains import NO_DOMAIN, Codes
from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import InvalidInput
from shardsched.model.hosts.fleet import Node, PlacedInstance
from shardsched.model.hosts.plan import Plan
from shardsched.model.labels.dependencies import Dependency
from shardsched.model.labels.matching import MatchingInstances, group_members, instances_matching
from shardsched.model.labels.topology_counts import TopologyCounts, domain_of, term_of
from shardsched.model.plugins import Option
from shardsched.model.requests.overrides import Waiver
from shardsched.model.requests.request import HOST, Request, Spread, cached_per_shape, canonical_json


class TopologySpread(SimpleConstraint):
    name = "spread"

    def validate(self, request: Request) -> None:
        def check(rule: Spread) -> None:
            if rule.selector is None and request.group is None:
                cause = "it counts the members of the request's `group`, which is not set; set it, or add a `selector`"
                raise InvalidInput(cause)
            check_term(request, rule)
            check_positive(rule.max_skew, ("max_skew",))
            check_positive(rule.min_domains, ("min_domains",))

        if request.spread:
            check_each(request.spread, check, ("spread",))

    def applies(self, request: Request) -> bool:
        return bool(request.spread)

    def applies_to_hosts(self, hosts: HostTable, request: Request) -> bool:
        return bool(_hard_rules(request))

    def dependencies(self, request: Request) -> Iterator[Dependency]:
        for rule in request.spread:
            term = term_of(request, rule) if rule.selector else None
            is_required = not rule.soft
            spans_shards = is_required or rule.over != HOST
            yield Dependency(is_required, spans_shards, term, is_group=term is None)

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return functools.reduce(np.logical_and, (_within_skew(hosts, request, rule) for rule in _hard_rules(request)))

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        """Say why the hosts in `left`, which passed the earlier filters, all fail."""
        for rule in _hard_rules(request):
            if not hosts.domains.codes(rule.over)[left].any():
                return describe_missing_label(hosts, rule.over)
            left_before, left = left, left & _within_skew(hosts, request, rule)
            if not left.any():
                break
        domains = eligible_domains(hosts, request, rule).names
        if len(domains) < rule.min_domains:
            too_few = f"the number of eligible domains is {len(domains)}, below the min_domains of {rule.min_domains}"
            return f"{too_few}, so each {rule.over} may hold at most {rule.max_skew}"
        matches = _counted_by(hosts.domains.topology_counts, request, hosts.group(request).by_host, rule)
        emptiest = min(domains, key=matches.count)
        ahead = f"each would put its {rule.over} more than {rule.max_skew} ahead of the emptiest {rule.over}"
        reason = f"{ahead} ({emptiest}), which holds {matches.count(emptiest)} and cannot take the instance"
        if (left_before & _within_skew(hosts, request, replace(rule, honor_taints=True))).any():
            return f'{reason}; to leave out the domains whose taints are not tolerated, set "honor_taints": true'
        return reason

    def add_to_plan(self, hosts: HostTable, plan: Plan) -> Plan:
        request = plan.request
        domains = {_plan_key(rule): eligible_domains(hosts, request, rule).names for rule in _hard_rules(request)}
        return replace(plan, spread_domains=domains)

    def allows(self, claim: ProposedClaim) -> bool:
        request, node = claim.request, claim.selection.node
        for rule in _hard_rules(request):
            if (domain := domain_of(node.host, node.labels, rule.over)) is None:
                return False
            matches = _counted_by(claim.counts, request, claim.group.by_host, rule)
            # Find the lowest count only if the domain has reached `max_skew`. Below that, one more always fits.
            if (count := matches.count(domain)) >= rule.max_skew:
                domains = claim.plan.spread_domains.get(_plan_key(rule), ())
                if count > _max_count(request, rule, matches, matches.min_count(domains), len(domains)):
                    return False
        return True

    def violations(self, placed: PlacedInstance, node: Node, fleet: FleetSnapshot) -> Iterator[Violation]:
        request = placed.request
        for rule in _hard_rules(request):
            if (domain := domain_of(node.host, node.labels, rule.over)) is None:
                yield Violation.missing_label(placed, self.name, rule.over)
                continue
            matches = _counted_by(fleet.all_counts, request, fleet.members_by_host.get(request.group_key, {}), rule)
            if (count := matches.count(domain)) <= rule.max_skew:
                continue
            domains = eligible_domains(fleet.host_table(placed.shard), request, rule).names
            fewest = fleet.min_count(matches, domains)
            count_without_instance = count - matches.includes(request)
            if count_without_instance > _max_count(request, rule, matches, fewest, len(domains)):
                counted = describe_term(matches.term) if matches.term else f"member of {group_of(request).name}"
                detail = f"is in the {rule.over} {domain}, which holds {count} while the emptiest holds {fewest}, "
                detail += f"counting each {counted}; its max_skew is {rule.max_skew}"
                # This is not a scheduler fault, because a released instance or a new domain can lower `fewest`.
                yield Violation.of(placed, self.name, detail, is_scheduler_fault=False)


class SpreadWeigher(PreferenceWeigher):
    """Penalizes a host by how far its domain would exceed a soft rule's `max_skew`. A host in no domain comes last."""

    multiplier_option = "spread_weight_multiplier"
    options = (Option(multiplier_option, float, 2.0, "How much a soft spread counts.", 0),)

    def applies(self, request: Request) -> bool:
        return any(rule.soft for rule in request.spread)

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        total = np.zeros(len(hosts))
        for rule in request.spread:
            if rule.soft:
                codes = hosts.domains.codes(rule.over)
                excess = np.maximum(_excess_skew(hosts, request, rule), 0)
                excess[NO_DOMAIN] = excess.max() + 1
                total -= excess.take(codes)
        return total


class EligibleDomains(NamedTuple):
    codes: Codes  # The integers by which the host table identifies the domains.
    names: tuple[str, ...]


@cached_per_shape
def _hard_rules(request: Request) -> list[Spread]:
    return [rule for rule in request.spread if not rule.soft]


def _plan_key(rule: Spread) -> str:
    """Return the rule's key in `Plan.spread_domains`.

    No label contains a newline, so a key with the suffix for `honor_taints` never equals a key without it.
    """
    return f"{rule.over}\nhonor_taints" if rule.honor_taints else rule.over


def _counted_by(
    counts: TopologyCounts, request: Request, members_by_host: Mapping[str, int], rule: Spread
) -> MatchingInstances:
    """Return the instances that the rule counts: those that match its selector, or else the members of the group."""
    if rule.selector is None:
        return group_members(counts, request, members_by_host, rule.over)
    return instances_matching(counts, request, term_of(request, rule))


def _max_count(request: Request, rule: Spread, matches: MatchingInstances, fewest: int, domain_count: int) -> int:
    """Return the largest count at which a domain can take another instance. `fewest` is the lowest domain count."""
    return (fewest if domain_count >= rule.min_domains else 0) + rule.max_skew - matches.includes(request)


def _excess_skew(hosts: HostTable, request: Request, rule: Spread) -> Vector:
    """Return how far one more instance would exceed the skew in each domain. A value of 0 or less meets the rule."""
    matches = _counted_by(hosts.domains.topology_counts, request, hosts.group(request).by_host, rule)
    counts, codes = hosts.domains.counts(matches), eligible_domains(hosts, request, rule).codes
    eligible_counts = counts[codes]
    fewest = int(eligible_counts.item(eligible_counts.argmin())) if len(codes) else 0
    return counts - _max_count(request, rule, matches, fewest, len(codes))


def _within_skew(hosts: HostTable, request: Request, rule: Spread) -> Mask:
    allowed = _excess_skew(hosts, request, rule) <= 0
    allowed[NO_DOMAIN] = False
    return allowed.take(hosts.domains.codes(rule.over))


def eligible_domains(hosts: HostTable, request: Request, rule: Spread) -> EligibleDomains:
    """Return the domains that a rule compares.

    A domain is eligible if one of its enabled hosts matches the request, even if that host is full.
    The request's `host` and `exclude` are ignored, because naming a host would otherwise bypass the rule.
    """
    topology_key = rule.over

    def find() -> EligibleDomains:
        filters: list[Filter] = [ComputeFilter(), RequiredTraits(), HostSelector()]
        if rule.honor_taints:
            filters.append(Taints())
        if Waiver.ZONE not in request.waivers:
            filters.append(Zone())
        filters += map(NodeRuleFilter, spread_domain_rules(request))
        masks = [host_filter.passes(hosts, request) for host_filter in filters if host_filter.applies(request)]
        masks += [
            hosts.domains.has_label(label)
            for label in (topology_key, *(hard_rule.over for hard_rule in _hard_rules(request)))
        ]
        codes = np.unique(hosts.domains.codes(topology_key)[np.logical_and.reduce(masks)])
        return EligibleDomains(codes, hosts.domains.names(topology_key, codes))

    tolerations = request.tolerations if rule.honor_taints else None
    return hosts.cached(
        (eligible_domains, hosts.domains.numbering(topology_key), tolerations, _eligibility_key(request)), find
    )


@cached_per_shape
def _eligibility_key(request: Request) -> bytes:
    """Return every part of a request that `eligible_domains` reads, other than its tolerations."""
    labels = [rule.over for rule in _hard_rules(request)]
    node_rules = spread_domain_rules(request)
    return canonical_json((labels, request.host_selector, request.zone, request.traits, node_rules, request.waivers))
