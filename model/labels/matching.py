"""Counts, for each topology domain, the instances that match a request's affinity, anti-affinity or spread rule.

A topology domain is the set of hosts that share one value of a label. `topology_key` names that label.
"""

from collections.abc import Callable, Collection, Mapping
from itertools import repeat

import msgspec

from shardsched.model.labels import topology_counts
from shardsched.model.labels.topology_counts import AffinityTerm, DomainCounts, LabelSet, TopologyCounts, matches_term
from shardsched.model.requests.request import Request


class MatchingInstances(msgspec.Struct, frozen=True):
    """How many instances match `term` in each domain. If `term` is None, server group members are counted."""

    topology_key: str  # The host label, such as `rack`, whose values are the domains.
    counts: DomainCounts
    # The domains in which `counts` includes the request's own instance, as it does during a move. `count` subtracts
    # that instance, which must not count against itself.
    own_domains: tuple[str, ...] = ()
    term: AffinityTerm | None = None

    def count(self, domain: str | None) -> int:
        count = 0 if domain is None else self.counts.by_domain.get(domain, 0)
        return max(0, count - self.own_domains.count(domain)) if self.own_domains else count

    def min_count(self, domains: Collection[str]) -> int:
        counts = map(self.count, domains) if self.own_domains else map(self.counts.by_domain.get, domains, repeat(0))
        return min(counts, default=0)

    @property
    def is_empty(self) -> bool:
        return not any(map(self.count, self.counts.by_domain))

    def includes(self, request: Request) -> bool:
        """Return whether the request's own instances would be counted once they are placed."""
        return self.term is None or self.term.selector.matches(request.labels)

    def would_be_first(self, request: Request) -> bool:
        """Return whether the request's instance would be the only match. Affinity must then allow every domain."""
        return self.is_empty and self.includes(request)


def group_members(
    counts: TopologyCounts, request: Request, by_host: Mapping[str, int], topology_key: str
) -> MatchingInstances:
    """Count the other members of the request's server group. `by_host` has the number of members on each host."""
    current = request.overrides.current_hosts
    own_domains = _domains(counts, [host for host in current if host in by_host], topology_key) if current else ()
    return MatchingInstances(topology_key, counts.members(request.group_key, by_host, topology_key), own_domains)


def instances_matching(counts: TopologyCounts, request: Request, term: AffinityTerm) -> MatchingInstances:
    """Count the instances that match the term, other than the request's own."""
    own_domains = (
        _own_domains(counts, request, term.over, lambda labels: matches_term(labels, term)) if counts.moving else ()
    )
    return MatchingInstances(term.over, counts.matching(term), own_domains, term)


def anti_affine_to(counts: TopologyCounts, request: Request) -> list[MatchingInstances]:
    """For each required anti-affinity term that matches the request's labels, count the instances with that term."""

    def own_domains(term: AffinityTerm) -> tuple[str, ...]:
        return _own_domains(counts, request, term.over, lambda labels: term in labels.anti_affinity)

    if (label_set := topology_counts.label_set_of(request)) is None:
        return []
    return [
        MatchingInstances(term.over, domain_counts, own_domains(term) if counts.moving else (), term)
        for term, domain_counts in counts.anti_affine_to(label_set)
    ]


def _own_domains(
    counts: TopologyCounts, request: Request, topology_key: str, is_counted: Callable[[LabelSet], bool]
) -> tuple[str, ...]:
    """Return the current domain of each of the request's instances that is moving and that the rule counts."""
    hosts = [host for name in request.instances for labels, host in counts.moving.get(name, ()) if is_counted(labels)]
    return _domains(counts, hosts, topology_key)


def _domains(counts: TopologyCounts, hosts: Collection[str], topology_key: str) -> tuple[str, ...]:
    return tuple(domain for host in hosts if (domain := counts.domain(host, topology_key)) is not None) if hosts else ()
