"""Which placed instances break a constraint now, for the audit and for whatever would move them."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from shardsched.engine.filters.spread import compared
from shardsched.engine.table.host_table import HostTable
from shardsched.model import constraints
from shardsched.model.errors import quoted
from shardsched.model.fleet import Node, PlacedInstance, ShardDelta
from shardsched.model.labels import domain_rules
from shardsched.model.labels.domain_rules import MatchingInstances
from shardsched.model.labels.topology_counts import (
    AffinityTerm,
    TopologyCounts,
    domain_of,
    required_affinity,
    required_anti_affinity,
)
from shardsched.model.request import HOST, Request, Spread


class Violation(NamedTuple):
    """`rule` is the step of a funnel that enforces it. `how` goes on from the instance's name, as in "is on ...".

    It `is_fault` if the scheduler's own claims did it, and not adoption, a release or a later change to a host.
    """

    instance: str
    host: str
    rule: str
    how: str
    is_fault: bool = False


def find_violations(residents: Sequence[PlacedInstance], nodes_of: Mapping[str, Sequence[Node]]) -> list[Violation]:
    """The residents must be those of every shard, and `nodes_of` has each shard's nodes.

    Each instance is judged as if it alone were taken away and asked for again, so moving one may mend several.
    """
    nodes = {node.id: node for shard_nodes in nodes_of.values() for node in shard_nodes}
    survey = _Survey(residents, nodes, nodes_of)
    return [
        Violation(resident.instance, resident.host, *found)
        for resident in residents
        for check in (_on_its_host, survey.in_its_group, survey.among_others, survey.in_its_spread)
        for found in check(resident, nodes[resident.node_id])
    ]


_Found = Iterator[tuple[str, str, bool]]


def _on_its_host(resident: PlacedInstance, node: Node) -> _Found:
    request, is_fault = resident.request, not resident.is_excused and resident.is_node_unchanged
    if request.host_selector and not constraints.selects(request, node):
        yield "host_selector", f"is on {node.host}, which its host_selector does not match", is_fault
    if node.taints and (taints := constraints.barring_taints(request, node)):
        yield "taints", f"is on {node.host}, and does not tolerate {', '.join(taints)}", is_fault


class _Survey:
    def __init__(
        self, residents: Sequence[PlacedInstance], nodes: Mapping[int, Node], nodes_of: Mapping[str, Sequence[Node]]
    ) -> None:
        self._nodes_of = nodes_of
        self._table = functools.cache(self._new_table)
        self._everyone, self._judged, self._unchanged = TopologyCounts(), TopologyCounts(), TopologyCounts()
        self._groups: dict[str | None, Counter[str]] = {}
        # By group and rule, the domains of the members that were judged on their hosts' present labels.
        self._vouched: dict[tuple[str | None, str], Counter[str | None]] = {}
        for resident in residents:
            request, node = resident.request, nodes[resident.node_id]
            censuses = (self._everyone, self._judged, self._unchanged)
            for census in censuses[
                : 1 + (not resident.is_excused) + (not resident.is_excused and resident.is_node_unchanged)
            ]:
                census.add(request, node.host, node.labels)
            if group := request.group:
                self._groups.setdefault(request.group_key, Counter())[node.host] += 1
                if group.binds_domain and not resident.is_excused and resident.is_node_unchanged:
                    vouched = self._vouched.setdefault((request.group_key, group.rule), Counter())
                    vouched[node.labels.get(group.over)] += 1

    def in_its_group(self, resident: PlacedInstance, node: Node) -> _Found:
        request = resident.request
        if not (group := request.group) or not group.binds_domain:
            return
        is_vouched, domain = not resident.is_excused and resident.is_node_unchanged, node.labels.get(group.over)
        counts = self._everyone.members(request.group_key, self._groups[request.group_key], group.over).counts
        vouched = self._vouched.get((request.group_key, group.rule), Counter())
        if domain is None:
            yield "group", _unlabelled(node, group.over), is_vouched
        elif group.policy == "anti-affinity" and counts[domain] > 1:
            how = f"shares {_place(group.over, domain)} with another member of the group {group.name}"
            yield "group", how, is_vouched and vouched[domain] > 1
        elif group.policy == "affinity" and domain != (home := max(sorted(counts), key=counts.__getitem__)):
            how = f"is in {_place(group.over, domain)}, and the group {group.name} is in {home}"
            yield "group", how, is_vouched and len(vouched) > 1

    def among_others(self, resident: PlacedInstance, node: Node) -> _Found:
        request = resident.request
        for question in required_affinity(request):
            others, domain = _others(self._everyone, question, resident, node), _domain(node, question.over)
            if domain is None:
                yield (
                    "affinity",
                    _unlabelled(node, question.over),
                    not resident.is_excused and resident.is_node_unchanged,
                )
            elif not (others.count(domain) or others.may_begin(request)):
                # No fault, since its company may have been released.
                yield "affinity", f"is in {_place(question.over, domain)} with no {_match(question)}", False
        for question in required_anti_affinity(request):
            domain = _domain(node, question.over)
            if _others(self._everyone, question, resident, node).count(domain):
                by_name = question.over == HOST
                is_vouched = not resident.is_excused and (by_name or resident.is_node_unchanged)
                vouched = self._judged if by_name else self._unchanged
                is_fault = is_vouched and _others(vouched, question, resident, node).count(domain) > 0
                yield "anti_affinity", f"shares {_place(question.over, domain)} with an {_match(question)}", is_fault

    def in_its_spread(self, resident: PlacedInstance, node: Node) -> _Found:
        request = resident.request
        for rule in request.spread:
            if not rule.soft and (domain := _domain(node, rule.over)) is None:
                yield "spread", _unlabelled(node, rule.over), not resident.is_excused and resident.is_node_unchanged
            elif not rule.soft and (how := self._unevenness(request, rule, resident.shard, domain)):
                # No fault, since a release or a new domain lowers the emptiest.
                yield "spread", how, False

    def _unevenness(self, request: Request, rule: Spread, shard: str, domain: str | None) -> str | None:
        company = domain_rules.spreading(self._everyone, request, self._groups.get(request.group_key, {}), rule)
        if (here := company.count(domain)) <= rule.max_skew:
            return None
        domains = compared(self._table(shard), request, rule.over).names
        fewest = company.fewest(domains)
        if here - company.includes(request) <= domain_rules.most_allowed(request, rule, company, fewest, len(domains)):
            return None
        counted = _match(company.question) if company.question else f"member of {request.group and request.group.name}"
        return (
            f"is in {_place(rule.over, domain)}, which holds {here} against {fewest} in the emptiest, "
            f"counting each {counted}; its max_skew is {rule.max_skew}"
        )

    def _new_table(self, shard: str) -> HostTable:
        hosts = HostTable()
        hosts.apply(ShardDelta(tuple(self._nodes_of[shard])))
        return hosts


def _others(census: TopologyCounts, question: AffinityTerm, resident: PlacedInstance, node: Node) -> MatchingInstances:
    domain = _domain(node, question.over)
    own = (domain,) if domain is not None and question.selector.matches(resident.request.labels) else ()
    return MatchingInstances(question.over, census.matching(question), own, question)


def _domain(node: Node, over: str) -> str | None:
    return domain_of(node.host, node.labels, over)


def _place(over: str, domain: str | None) -> str:
    return f"the {over} {domain}"


def _match(question: AffinityTerm) -> str:
    return f"instance that matches {quoted(str(question.selector))}"


def _unlabelled(node: Node, over: str) -> str:
    return f"is on {node.host}, which lacks the label {quoted(over)}"
