"""A request's hard rules about other instances, as the engine and the claim both read them from a census."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from shardsched.api.census import Census, Question, Tally, answers, kind_of, required
from shardsched.api.request import Request


class Company(NamedTuple):
    """Some instances, by domain. `own` has the domains in which the tally counts the very instance that is moving."""

    over: str
    tally: Tally
    own: tuple[str, ...] = ()
    question: Question | None = None

    def count(self, domain: str | None) -> int:
        return 0 if domain is None else max(0, self.tally.counts.get(domain, 0) - self.own.count(domain))

    @property
    def is_empty(self) -> bool:
        return not any(map(self.count, self.tally.counts))


def is_waived(request: Request) -> bool:
    return request.terms is not None and (request.terms.forced or request.terms.rebuild)


def fellows(census: Census, request: Request, by_host: Mapping[str, int], over: str) -> Company:
    """The other members of the request's group, which is on `by_host`."""
    own = [host for host in request.terms.own_hosts if host in by_host] if request.terms else ()
    return Company(over, census.members(request.group_key, by_host, over), _domains(census, own, over))


def matching(census: Census, request: Request, question: Question) -> Company:
    own = [host for kind, host in census.present.get(request.instances[0], ()) if answers(kind, question)]
    return Company(question.over, census.matching(question), _domains(census, own, question.over), question)


def shunning(census: Census, request: Request) -> list[Company]:
    """The instances whose required anti-affinity the request's labels match."""
    kind, present = kind_of(request), census.present.get(request.instances[0], ())
    found = []
    for question, tally in census.shunning(kind) if kind else ():
        own = [host for was, host in present if question in was.shuns]
        found.append(Company(question.over, tally, _domains(census, own, question.over), question))
    return found


def may_begin(request: Request, company: Company) -> bool:
    """The first of a set that keeps together may go to any domain, or there could never be one."""
    return company.is_empty and (company.question is None or company.question.selector.matches(request.labels))


def admits(
    census: Census, request: Request, host: str, by_host: Mapping[str, int], domains: Mapping[str, Collection[str]]
) -> bool:
    """Whether one more instance may go on a host that the census has the labels of.

    `by_host` is where the request's group is, and `domains` are those that each hard spread compares.
    """
    if is_waived(request):
        return True

    def joins(company: Company) -> bool:
        domain = census.domain(host, company.over)
        return domain is not None and (company.count(domain) > 0 or may_begin(request, company))

    def avoids(company: Company) -> bool:
        return not company.count(census.domain(host, company.over))

    def keeps_even(company: Company, max_skew: int) -> bool:
        if (domain := census.domain(host, company.over)) is None:
            return False
        least_needed = company.count(domain) + 1 - max_skew
        if least_needed <= 0:
            return True
        # A driver that names no domains is held to those that have members.
        return all(company.count(each) >= least_needed for each in domains.get(company.over) or company.tally.counts)

    if (group := request.group) and group.binds_domain:
        members = fellows(census, request, by_host, group.over)
        if census.domain(host, group.over) is None or not (joins if group.policy == "affinity" else avoids)(members):
            return False
    return (
        all(joins(matching(census, request, question)) for question in required(request, request.affinity))
        and all(avoids(matching(census, request, question)) for question in required(request, request.anti_affinity))
        and all(map(avoids, shunning(census, request)))
        and all(
            rule.soft or keeps_even(fellows(census, request, by_host, rule.over), rule.max_skew)
            for rule in request.spread
        )
    )


def _domains(census: Census, hosts: Iterable[str], over: str) -> tuple[str, ...]:
    return tuple(domain for host in hosts if (domain := census.domain(host, over)) is not None) if hosts else ()
