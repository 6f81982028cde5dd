"""Required affinity and anti-affinity, to instances by their labels or to a group's members, over any host label."""

import numpy as np

from shardsched.engine.filters.groups import IN_TRANSIT
from shardsched.engine.filters.labels import lacking_label
from shardsched.engine.filters.spread import EvenEnough
from shardsched.engine.framework.plugins import Filter
from shardsched.engine.table.columns import Mask
from shardsched.engine.table.domains import NO_DOMAIN
from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import quoted
from shardsched.model.labels import domain_rules
from shardsched.model.labels.domain_rules import MatchingInstances
from shardsched.model.labels.topology_counts import required_affinity, required_anti_affinity
from shardsched.model.plugins import Rules
from shardsched.model.request import HOST, Request


def neighbour_steps(request: Request, rules: Rules) -> tuple[list[Filter], list[Filter]]:
    """Those that draw, to go before the fit so that a refusal says when the company's hosts are full, and the rest."""
    policy = request.group.policy if request.group and request.group.binds_domain else None
    drawing: list[Filter] = [WithGroup(rules)] if policy == "affinity" else []
    barring: list[Filter] = [ApartFromGroup(rules)] if policy == "anti-affinity" else []
    if any(rule.weight is None for rule in request.affinity):
        drawing.append(WithMatching(rules))
    if any(rule.weight is None for rule in request.anti_affinity):
        barring.append(ApartFromMatching(rules))
    if request.labels:
        barring.append(NotShunned(rules))
    if any(not rule.soft for rule in request.spread):
        barring.append(EvenEnough(rules))
    return drawing, barring


def fellows(hosts: HostTable, request: Request) -> list[MatchingInstances]:
    over = request.group.over if request.group else HOST
    return [domain_rules.fellows(hosts.domains.census, request, hosts.group(request).by_host, over)]


def companions(hosts: HostTable, request: Request) -> list[MatchingInstances]:
    return [domain_rules.matching(hosts.domains.census, request, each) for each in required_affinity(request)]


def _labelled(hosts: HostTable, company: MatchingInstances) -> Mask:
    labelled: Mask = hosts.domains.codes(company.over) != NO_DOMAIN
    return labelled


class _CompanyFilter(Filter):
    needs_label = True

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        left = None
        for company in self._companies(hosts, request):
            suiting = self._suiting(hosts, request, company)
            left = suiting if left is None else left & suiting
        return np.ones(len(hosts), bool) if left is None else left

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        for company in self._companies(hosts, request):
            if self.needs_label and not hosts.domains.codes(company.over)[left].any():
                return lacking_label(hosts, company.over)
            if not (left := left & self._suiting(hosts, request, company)).any():
                break
        who = f"an instance that matches {quoted(str(company.question.selector))}" if company.question else "a member"
        return self._objection(hosts, company, who, "" if company.over == HOST else f"is in a {company.over} that ")

    def _suiting(self, hosts: HostTable, request: Request, company: MatchingInstances) -> Mask:
        apart = ~hosts.domains.beside(company)
        return apart & _labelled(hosts, company) if self.needs_label else apart

    def _companies(self, hosts: HostTable, request: Request) -> list[MatchingInstances]:
        raise NotImplementedError

    def _objection(self, hosts: HostTable, company: MatchingInstances, who: str, within: str) -> str:
        return f"each {within}holds {who}"


class _Joining(_CompanyFilter):
    def _suiting(self, hosts: HostTable, request: Request, company: MatchingInstances) -> Mask:
        return _labelled(hosts, company) if company.may_begin(request) else hosts.domains.beside(company)

    def _objection(self, hosts: HostTable, company: MatchingInstances, who: str, within: str) -> str:
        if company.is_empty:
            return f"none {within}holds {who}; the project has no such instance in any {company.over}"
        elsewhere = "" if hosts.domains.beside(company).any() else "; those that do are in other shards"
        return f"none {within}holds {who}{elsewhere}"


class WithGroup(_Joining):
    name = "group"

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        if domain_rules.is_in_transit(hosts.domains.census, request, hosts.group(request)):
            return np.zeros(len(hosts), bool)
        return super().passes(hosts, request)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        if domain_rules.is_in_transit(hosts.domains.census, request, hosts.group(request)):
            return IN_TRANSIT
        return super().reason(hosts, request, left)

    def _companies(self, hosts: HostTable, request: Request) -> list[MatchingInstances]:
        return fellows(hosts, request)


class WithMatching(_Joining):
    name = "affinity"

    def _companies(self, hosts: HostTable, request: Request) -> list[MatchingInstances]:
        return companions(hosts, request)


class ApartFromGroup(_CompanyFilter):
    name = "group"

    def _companies(self, hosts: HostTable, request: Request) -> list[MatchingInstances]:
        return fellows(hosts, request)


class ApartFromMatching(_CompanyFilter):
    name = "anti_affinity"
    needs_label = False

    def _companies(self, hosts: HostTable, request: Request) -> list[MatchingInstances]:
        questions = required_anti_affinity(request)
        return [domain_rules.matching(hosts.domains.census, request, question) for question in questions]


class NotShunned(_CompanyFilter):
    """A placed instance's anti-affinity bars later instances too."""

    name = "others' anti_affinity"
    needs_label = False

    def _companies(self, hosts: HostTable, request: Request) -> list[MatchingInstances]:
        return domain_rules.shunning(hosts.domains.census, request)

    def _objection(self, hosts: HostTable, company: MatchingInstances, who: str, within: str) -> str:
        return f"each {within}holds an instance that must be kept apart from {who}"
