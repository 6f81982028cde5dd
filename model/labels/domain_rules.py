"""A request's rules about other instances, as the engine and the claim both read them from a census."""

from collections.abc import Callable, Collection, Mapping
from itertools import repeat
from typing import NamedTuple

from shardsched.model.fleet import GroupMembers, Node
from shardsched.model.labels.topology_counts import (
    AffinityTerm,
    DomainCounts,
    LabelSet,
    TopologyCounts,
    domain_of,
    label_set_of,
    matches_term,
    required_affinity,
    required_anti_affinity,
    term_of,
)
from shardsched.model.request import Request, Spread


class MatchingInstances(NamedTuple):
    """Some instances, by domain. `own` has the domains in which the tally counts the very instance that is moving."""

    over: str
    tally: DomainCounts
    own: tuple[str, ...] = ()
    question: AffinityTerm | None = None

    def count(self, domain: str | None) -> int:
        count = 0 if domain is None else self.tally.counts.get(domain, 0)
        return max(0, count - self.own.count(domain)) if self.own else count

    def fewest(self, domains: Collection[str]) -> int:
        counts = map(self.count, domains) if self.own else map(self.tally.counts.get, domains, repeat(0))
        return min(counts, default=0)

    @property
    def is_empty(self) -> bool:
        return not any(map(self.count, self.tally.counts))

    def includes(self, request: Request) -> bool:
        """Whether the request's instances would count in it."""
        return self.question is None or self.question.selector.matches(request.labels)

    def may_begin(self, request: Request) -> bool:
        """The first of a set that keeps together may go to any domain, or there could never be one."""
        return self.is_empty and self.includes(request)


def has_hard_rules(request: Request) -> bool:
    """Whether other instances' places may bar a host, beyond a group's rules over hosts. Any label may be shunned."""
    return bool(
        request.labels
        or any(rule.weight is None for rule in (*request.affinity, *request.anti_affinity))
        or any(not rule.soft for rule in request.spread)
        or (request.group and request.group.binds_domain)
    )


def fellows(census: TopologyCounts, request: Request, by_host: Mapping[str, int], over: str) -> MatchingInstances:
    """The other members of the request's group, which is on `by_host`."""
    own = [host for host in request.terms.own_hosts if host in by_host] if request.terms else ()
    return MatchingInstances(over, census.members(request.group_key, by_host, over), _domains(census, own, over))


def is_in_transit(census: TopologyCounts, request: Request, members: GroupMembers) -> bool:
    """Whether a move holds room for the request's affinity group in a second domain. Either may be the wrong one."""
    if not (members.is_moving and request.group and request.group.policy == "affinity"):
        return False
    return len(census.members(request.group_key, members.by_host, request.group.over).counts) > 1


def matching(census: TopologyCounts, request: Request, question: AffinityTerm) -> MatchingInstances:
    own = _own(census, request, question.over, lambda was: matches_term(was, question)) if census.present else ()
    return MatchingInstances(question.over, census.matching(question), own, question)


def shunning(census: TopologyCounts, request: Request) -> list[MatchingInstances]:
    """The instances whose required anti-affinity the request's labels match."""
    if (kind := label_set_of(request)) is None:
        return []
    return [_stating(census, request, question, tally) for question, tally in census.shunning(kind)]


def spreading(census: TopologyCounts, request: Request, by_host: Mapping[str, int], rule: Spread) -> MatchingInstances:
    if rule.selector is None:
        return fellows(census, request, by_host, rule.over)
    return matching(census, request, term_of(request, rule))


def most_allowed(request: Request, rule: Spread, company: MatchingInstances, fewest: int, domains: int) -> int:
    """The most that a domain may hold and still take an instance, given the fewest in any of the `domains`."""
    return (fewest if domains >= rule.min_domains else 0) + rule.max_skew - company.includes(request)


def admits(
    census: TopologyCounts,
    request: Request,
    node: Node,
    by_host: Mapping[str, int],
    compared: Mapping[str, Collection[str]],
) -> bool:
    """Whether one more instance may go on the node.

    `by_host` is where the request's group is, and `compared` has, by label, the domains that a hard spread evens out.
    """

    def joins(company: MatchingInstances) -> bool:
        domain = domain_of(node.host, node.labels, company.over)
        return domain is not None and (company.count(domain) > 0 or company.may_begin(request))

    def avoids(company: MatchingInstances) -> bool:
        return not company.count(domain_of(node.host, node.labels, company.over))

    def keeps_even(rule: Spread) -> bool:
        if (domain := domain_of(node.host, node.labels, rule.over)) is None:
            return False
        company = spreading(census, request, by_host, rule)
        if (here := company.count(domain)) < rule.max_skew:
            return True
        domains = compared.get(rule.over, ())
        return here <= most_allowed(request, rule, company, company.fewest(domains), len(domains))

    if (group := request.group) and group.binds_domain:
        suits = joins if group.policy == "affinity" else avoids
        is_labelled = group.over in node.labels
        if not (is_labelled and suits(fellows(census, request, by_host, group.over))):
            return False
    if request.affinity and not all(
        joins(matching(census, request, question)) for question in required_affinity(request)
    ):
        return False
    if request.anti_affinity and not all(
        avoids(matching(census, request, each)) for each in required_anti_affinity(request)
    ):
        return False
    if request.labels and not all(map(avoids, shunning(census, request))):
        return False
    return not request.spread or all(rule.soft or keeps_even(rule) for rule in request.spread)


def _stating(
    census: TopologyCounts, request: Request, question: AffinityTerm, tally: DomainCounts
) -> MatchingInstances:
    own = _own(census, request, question.over, lambda was: question in was.shuns) if census.present else ()
    return MatchingInstances(question.over, tally, own, question)


def _own(census: TopologyCounts, request: Request, over: str, counts: Callable[[LabelSet], bool]) -> tuple[str, ...]:
    """The domains in which the request's own instances, which are moving, are counted."""
    hosts = [host for name in request.instances for was, host in census.present.get(name, ()) if counts(was)]
    return _domains(census, hosts, over)


def _domains(census: TopologyCounts, hosts: Collection[str], over: str) -> tuple[str, ...]:
    return tuple(domain for host in hosts if (domain := census.domain(host, over)) is not None) if hosts else ()
