"""Enforces a server group's `anti-affinity` policy and its `max_per_host` limit.

The policy applies either to each host or to each topology domain, such as a rack.
"""

from collections.abc import Iterator, Mapping

from shardsched.constraints.audit import FleetSnapshot, Violation, is_verified
from shardsched.constraints.base import ProposedClaim, SimpleConstraint
from shardsched.constraints.instances.domain_rules import DomainAntiAffinity
from shardsched.constraints.instances.group_policy import group_of
from shardsched.engine.columns import Mask
from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import quoted
from shardsched.model.hosts.fleet import GroupMembers, Node, PlacedInstance
from shardsched.model.labels.matching import MatchingInstances, group_members
from shardsched.model.labels.topology_counts import TopologyCounts
from shardsched.model.requests.request import HOST, Request
from shardsched.model.text.phrases import plural


class ServerGroupAntiAffinityFilter(SimpleConstraint):
    """Passes the hosts that have fewer members than `max_per_host`, which is 1 by default under anti-affinity."""

    name = "group"

    def applies(self, request: Request) -> bool:
        return request.group is not None and request.group.host_limit is not None

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        is_below_limit = hosts.members(request) < _host_limit(request)
        # An instance that Nova is moving or resizing may stay on the hosts that it is on now.
        current_hosts = request.overrides.current_hosts
        return is_below_limit | hosts.named(current_hosts) if current_hosts else is_below_limit

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        members, name = plural(_host_limit(request), "member"), quoted(group_of(request).name)
        return f"each already holds {members} of the group {name}, which is the most that one host may hold"

    def reason_for_host(self, hosts: HostTable, request: Request, row: int) -> str:
        members, name = plural(int(hosts.members(request)[row]), "member"), quoted(group_of(request).name)
        return f"it holds {members} of the group {name}, which allows {_host_limit(request)} on a host"

    def allows(self, claim: ProposedClaim) -> bool:
        host = claim.selection.node.host
        return (
            claim.group.by_host.get(host, 0) < _host_limit(claim.request)
            or host in claim.request.overrides.current_hosts
        )

    def group_violations(self, request: Request, members_by_host: Mapping[str, int]) -> Iterator[str]:
        for host, count in sorted(members_by_host.items()):
            if count > _host_limit(request):
                yield f"allows {_host_limit(request)} on a host, but has {count} on {host}"


class GroupDomainAntiAffinity(DomainAntiAffinity):
    """Passes the hosts whose topology domain has no member of the group."""

    name = "group"

    def applies(self, request: Request) -> bool:
        return request.group is not None and request.group.policy == "anti-affinity" and request.group.over != HOST

    def find_matches(self, counts: TopologyCounts, request: Request, group: GroupMembers) -> list[MatchingInstances]:
        return [group_members(counts, request, group.by_host, group_of(request).over)]

    def violations(self, placed: PlacedInstance, node: Node, fleet: FleetSnapshot) -> Iterator[Violation]:
        group = group_of(placed.request)
        if (domain := node.labels.get(group.over)) is None:
            yield Violation.missing_label(placed, self.name, group.over)
        elif fleet.server_group_counts(placed, group.over)[domain] > 1:
            # The scheduler is at fault only if it checked the rule for this member and for another in the same domain.
            is_scheduler_fault = (
                is_verified(placed) and fleet.verified_members[placed.request.group_key, group.rule][domain] > 1
            )
            detail = f"shares the {group.over} {domain} with another member of the group {group.name}"
            yield Violation.of(placed, self.name, detail, is_scheduler_fault=is_scheduler_fault)


def _host_limit(request: Request) -> int:
    return group_of(request).host_limit or 0
