"""The server group policy `affinity`: all members must be on one host, or in one topology domain such as a rack."""

from collections.abc import Iterator, Mapping

import numpy as np

from shardsched.constraints.audit import FleetSnapshot, Violation, is_verified
from shardsched.constraints.base import ProposedClaim, SimpleConstraint
from shardsched.constraints.instances.domain_rules import DomainAffinity
from shardsched.constraints.instances.group_policy import group_of
from shardsched.engine.columns import Mask
from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import quoted
from shardsched.model.hosts.fleet import GroupMembers, Node, PlacedInstance
from shardsched.model.labels.matching import MatchingInstances, group_members
from shardsched.model.labels.topology_counts import TopologyCounts
from shardsched.model.requests.request import HOST, Request
from shardsched.model.text.phrases import abbreviate

_GROUP_IS_MOVING = "the group is moving, and accepts no new member until that move is confirmed or reverted"


class ServerGroupAffinityFilter(SimpleConstraint):
    """Passes the host that has the group's members, or every host if the group has no members yet."""

    name = "group"
    requires_specific_hosts = True  # A refusal then also says why the group's host fails the other filters.

    def applies(self, request: Request) -> bool:
        return request.group is not None and request.group.requires_one_host

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        if hosts.group(request).is_split_by_move:
            return np.zeros(len(hosts), bool)
        return hosts.members(request) > 0 if hosts.group(request).by_host else np.ones(len(hosts), bool)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        members = hosts.group(request)
        if members.is_split_by_move:
            return _GROUP_IS_MOVING
        reason = f"the affinity group {quoted(group_of(request).name)} is on {abbreviate(sorted(members.by_host))}"
        if hosts.members(request).any():
            return reason
        return f"the group is elsewhere, in shard {', '.join(sorted(set(members.shard_of.values())))}; {reason}"

    def colocations(self, hosts: HostTable, request: Request) -> Mapping[str, str]:
        return {HOST: self.name}

    def allows(self, claim: ProposedClaim) -> bool:
        host, group = claim.selection.node.host, claim.group
        is_on_group_host = not group.by_host or host in group.by_host or host in claim.request.overrides.known_members
        return is_on_group_host and not group.is_split_by_move

    def group_violations(self, request: Request, members_by_host: Mapping[str, int]) -> Iterator[str]:
        if len(members_by_host) > 1:
            yield f"has affinity, but is on {len(members_by_host)} hosts"


class GroupDomainAffinity(DomainAffinity):
    """Passes the hosts in the topology domain that has the group's members."""

    name = "group"

    def applies(self, request: Request) -> bool:
        return request.group is not None and request.group.policy == "affinity" and request.group.over != HOST

    def find_matches(self, counts: TopologyCounts, request: Request, group: GroupMembers) -> list[MatchingInstances]:
        return [group_members(counts, request, group.by_host, group_of(request).over)]

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        if _is_split_by_move(hosts.domains.topology_counts, request, hosts.group(request)):
            return np.zeros(len(hosts), bool)
        return super().passes(hosts, request)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        if _is_split_by_move(hosts.domains.topology_counts, request, hosts.group(request)):
            return _GROUP_IS_MOVING
        return super().reason(hosts, request, left)

    def allows(self, claim: ProposedClaim) -> bool:
        return not _is_split_by_move(claim.counts, claim.request, claim.group) and super().allows(claim)

    def violations(self, placed: PlacedInstance, node: Node, fleet: FleetSnapshot) -> Iterator[Violation]:
        group = group_of(placed.request)
        counts = fleet.server_group_counts(placed, group.over)
        if (domain := node.labels.get(group.over)) is None:
            yield Violation.missing_label(placed, self.name, group.over)
        # The group's main domain is the one with the most members. A member in any other domain breaks the rule.
        elif domain != (main_domain := max(sorted(counts), key=counts.__getitem__)):
            # A member is verified if its rules were checked at placement and its host's attributes have not changed.
            # The scheduler is at fault only if the verified members are themselves in several domains.
            is_scheduler_fault = (
                is_verified(placed) and len(fleet.verified_members[placed.request.group_key, group.rule]) > 1
            )
            detail = f"is in the {group.over} {domain}, and the group {group.name} is in {main_domain}"
            yield Violation.of(placed, self.name, detail, is_scheduler_fault=is_scheduler_fault)


def is_group_split(counts: TopologyCounts, request: Request, members: GroupMembers) -> bool:
    """Return whether the request has an affinity group whose members are in more than one domain."""
    if not (request.group and request.group.policy == "affinity"):
        return False
    return len(counts.members(request.group_key, members.by_host, request.group.over).by_domain) > 1


def _is_split_by_move(counts: TopologyCounts, request: Request, members: GroupMembers) -> bool:
    """Return whether a pending move puts the group in two domains, so that either may become the group's domain."""
    return members.is_moving and is_group_split(counts, request, members)
