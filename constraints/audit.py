"""Defines `Violation` and `FleetSnapshot`, which the audit uses to check placed instances against the constraints."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import quoted
from shardsched.model.hosts.fleet import Node, PlacedInstance, ShardDelta
from shardsched.model.labels.matching import MatchingInstances
from shardsched.model.labels.topology_counts import AffinityTerm, DomainCounts, TopologyCounts, domain_of


class Violation(NamedTuple):
    """A constraint that a placed instance breaks."""

    instance: str
    host: str
    rule: str
    detail: str  # The text that follows the instance's name in a message, as in "is on ...".
    # True if the scheduler caused the violation. False if it came from adopting an existing instance, releasing another
    # instance or changing a host.
    is_scheduler_fault: bool = False

    @classmethod
    def of(cls, placed: PlacedInstance, rule: str, detail: str, *, is_scheduler_fault: bool) -> "Violation":
        return cls(placed.instance, placed.host, rule, detail, is_scheduler_fault)

    @classmethod
    def missing_label(cls, placed: PlacedInstance, rule: str, label: str) -> "Violation":
        detail = f"is on {placed.host}, which lacks the label {quoted(label)}"
        return cls.of(placed, rule, detail, is_scheduler_fault=is_verified(placed))


def is_verified(placed: PlacedInstance) -> bool:
    """Return True if the instance's rules were checked at placement, and its host's attributes are still the same."""
    return not placed.rules_skipped and placed.is_node_unchanged


class FleetSnapshot:
    """The instances of all shards, counted by topology domain (such as a host or a rack).

    `tables` has the host tables that the caller has already built, by shard. `host_table` builds the missing ones.
    """

    def __init__(
        self,
        instances: Sequence[PlacedInstance],
        nodes_by_shard: Mapping[str, Sequence[Node]],
        tables: Mapping[str, HostTable],
    ) -> None:
        self.nodes = {node.id: node for nodes in nodes_by_shard.values() for node in nodes}
        self.all_counts = TopologyCounts()
        self.scheduled_counts = TopologyCounts()  # Omits the instances that were placed without checking the rules.
        self.verified_counts = TopologyCounts()  # Counts only the instances that pass `is_verified`.
        self.members_by_host: dict[str | None, Counter[str]] = {}  # By server group key, and then by host.
        # Maps a server group's key and policy to the number of verified members in each domain.
        self.verified_members: dict[tuple[str | None, str], Counter[str | None]] = {}
        self._nodes_by_shard = nodes_by_shard
        self._tables = dict(tables)
        self._min_counts: dict[tuple[DomainCounts, tuple[str, ...], int], tuple[int, Collection[str]]] = {}
        for placed in instances:
            request, node = placed.request, self.nodes[placed.node_id]
            self.all_counts.add(request, node.host, node.labels)
            if not placed.rules_skipped:
                self.scheduled_counts.add(request, node.host, node.labels)
            if is_verified(placed):
                self.verified_counts.add(request, node.host, node.labels)
            if group := request.group:
                self.members_by_host.setdefault(request.group_key, Counter())[node.host] += 1
                if is_verified(placed):
                    by_domain = self.verified_members.setdefault((request.group_key, group.rule), Counter())
                    by_domain[node.labels.get(group.over)] += 1

    def host_table(self, shard: str) -> HostTable:
        if shard not in self._tables:
            self._tables[shard] = HostTable()
            self._tables[shard].apply(ShardDelta(tuple(self._nodes_by_shard[shard])))
        return self._tables[shard]

    def min_count(self, matches: MatchingInstances, domains: Collection[str]) -> int:
        """Return the lowest number of matching instances in any of the domains.

        The result is cached, so that it is not computed again for every instance that has the same rule.
        """
        if (key := (matches.counts, matches.own_domains, id(domains))) not in self._min_counts:
            # The key contains `id(domains)`. Store `domains` too, so that Python cannot reuse that id.
            self._min_counts[key] = matches.min_count(domains), domains
        return self._min_counts[key][0]

    def server_group_counts(self, placed: PlacedInstance, topology_key: str) -> Mapping[str, int]:
        """Count the members of the instance's server group in each domain of `topology_key`."""
        key = placed.request.group_key
        return self.all_counts.members(key, self.members_by_host[key], topology_key).by_domain


def other_matches(counts: TopologyCounts, term: AffinityTerm, placed: PlacedInstance, node: Node) -> MatchingInstances:
    """Count the instances that match the term, leaving out `placed` itself."""
    domain = domain_of(node.host, node.labels, term.over)
    own_domains = (domain,) if domain is not None and term.selector.matches(placed.request.labels) else ()
    return MatchingInstances(term.over, counts.matching(term), own_domains, term)
