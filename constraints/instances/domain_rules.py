"""Base classes for constraints that require a topology domain to have, or not to have, certain instances.

A topology domain is one host, or the hosts that share one value of a label, such as `rack`. That label is the topology
key.
"""

import functools
from collections.abc import Mapping

import numpy as np

from shardsched.constraints.base import ProposedClaim, SimpleConstraint
from shardsched.constraints.hosts.host_selector import describe_missing_label
from shardsched.engine.columns import Mask
from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import quoted
from shardsched.model.hosts.fleet import GroupMembers
from shardsched.model.labels.matching import MatchingInstances
from shardsched.model.labels.topology_counts import AffinityTerm, TopologyCounts, domain_of
from shardsched.model.requests.request import HOST, Request


class _DomainRule(SimpleConstraint):
    # If this is false, a host without the topology key's label passes.
    needs_label = True

    def find_matches(self, counts: TopologyCounts, request: Request, group: GroupMembers) -> list[MatchingInstances]:
        """Return the matching instances for each of the request's rules."""
        raise NotImplementedError

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        masks = [self._mask(hosts, request, matches) for matches in self._find_in_table(hosts, request)]
        return functools.reduce(np.logical_and, masks) if masks else np.ones(len(hosts), bool)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        """Say why the hosts in `left`, which passed the earlier filters, all fail."""
        for matches in self._find_in_table(hosts, request):
            if self.needs_label and not hosts.domains.codes(matches.topology_key)[left].any():
                return describe_missing_label(hosts, matches.topology_key)
            if not (left := left & self._mask(hosts, request, matches)).any():
                break
        verb = "holds" if matches.topology_key == HOST else f"is in a {matches.topology_key} that holds"
        instance = f"an {describe_term(matches.term)}" if matches.term else "a member"
        return self._describe(hosts, matches, verb, instance)

    def allows(self, claim: ProposedClaim) -> bool:
        node = claim.selection.node
        for matches in self.find_matches(claim.counts, claim.request, claim.group):
            domain = domain_of(node.host, node.labels, matches.topology_key)
            if (domain is None and self.needs_label) or not self._allows_domain(claim.request, matches, domain):
                return False
        return True

    def _find_in_table(self, hosts: HostTable, request: Request) -> list[MatchingInstances]:
        return self.find_matches(hosts.domains.topology_counts, request, hosts.group(request))

    def _mask(self, hosts: HostTable, request: Request, matches: MatchingInstances) -> Mask:
        """Return the hosts that pass one rule."""
        raise NotImplementedError

    def _allows_domain(self, request: Request, matches: MatchingInstances, domain: str | None) -> bool:
        """Return whether one rule allows the domain. This is the check at commit."""
        raise NotImplementedError

    def _describe(self, hosts: HostTable, matches: MatchingInstances, verb: str, instance: str) -> str:
        """Return the reason for a refusal, built from phrases such as "holds" (`verb`) and "a member" (`instance`)."""
        raise NotImplementedError


class DomainAntiAffinity(_DomainRule):
    """Passes the hosts whose domain has none of the instances that `find_matches` returns."""

    def _mask(self, hosts: HostTable, request: Request, matches: MatchingInstances) -> Mask:
        unoccupied = ~hosts.domains.occupied(matches)
        return unoccupied & hosts.domains.has_label(matches.topology_key) if self.needs_label else unoccupied

    def _allows_domain(self, request: Request, matches: MatchingInstances, domain: str | None) -> bool:
        return not matches.count(domain)

    def _describe(self, hosts: HostTable, matches: MatchingInstances, verb: str, instance: str) -> str:
        return f"each {verb} {instance}"


class DomainAffinity(_DomainRule):
    """Passes the hosts whose domain has at least one of the instances that `find_matches` returns."""

    def colocations(self, hosts: HostTable, request: Request) -> Mapping[str, str]:
        """Return the topology keys whose value must be the same for all of the request's instances.

        If no instance matches a rule yet, the request's first instance may go to any domain, and the others must join
        it there. Each key maps to this constraint's name.
        """
        matches_by_rule = self._find_in_table(hosts, request)
        return {matches.topology_key: self.name for matches in matches_by_rule if matches.would_be_first(request)}

    def _mask(self, hosts: HostTable, request: Request, matches: MatchingInstances) -> Mask:
        domains = hosts.domains
        return domains.has_label(matches.topology_key) if matches.would_be_first(request) else domains.occupied(matches)

    def _allows_domain(self, request: Request, matches: MatchingInstances, domain: str | None) -> bool:
        return matches.count(domain) > 0 or matches.would_be_first(request)

    def _describe(self, hosts: HostTable, matches: MatchingInstances, verb: str, instance: str) -> str:
        if matches.is_empty:
            return f"none {verb} {instance}; the project has no such instance in any {matches.topology_key}"
        elsewhere = "" if hosts.domains.occupied(matches).any() else "; all such hosts are in other shards"
        return f"none {verb} {instance}{elsewhere}"


def describe_term(term: AffinityTerm) -> str:
    return f"instance that matches {quoted(str(term.selector))}"
