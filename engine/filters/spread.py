"""Keeping instances even over domains."""

import functools
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from shardsched.engine.filters.enabled import ComputeFilter
from shardsched.engine.filters.labels import lacking_label, selected
from shardsched.engine.filters.stated import Traits, Zone
from shardsched.engine.filters.terms import InAggregates, InCell
from shardsched.engine.framework.plugins import Filter
from shardsched.engine.table.columns import Mask, Vector
from shardsched.engine.table.domains import NO_DOMAIN, Codes
from shardsched.engine.table.host_table import HostTable
from shardsched.model.labels import domain_rules, selectors
from shardsched.model.plugins import Rules
from shardsched.model.request import Request, Spread, cached_per_request, canonical

_NO_RULES = Rules((), (), {})


class Compared(NamedTuple):
    codes: Codes
    names: tuple[str, ...]


def compared(hosts: HostTable, request: Request, over: str) -> Compared:
    """The domains that have an enabled host of the kind that the request asks for, however full or tainted.

    `host` and `exclude` narrow nothing, or naming a host would waive the rule.
    """

    def find() -> Compared:
        any_of, terms = selectors.alternatives(request.host_selector), request.terms
        needed = (rule.over for rule in request.spread if not rule.soft)
        steps: list[Filter] = [kind(_NO_RULES) for kind in (ComputeFilter, InCell, Zone, Traits)]
        steps += [InAggregates(_NO_RULES, within) for within in (terms.within if terms else ())]
        masks = [step.passes(hosts, request) for step in steps if step.applies(request)]
        masks += [selected(hosts, any_of), *(hosts.domains.codes(label) != NO_DOMAIN for label in (over, *needed))]
        codes = np.unique(hosts.domains.codes(over)[np.logical_and.reduce(masks)])
        return Compared(codes, hosts.domains.names(over, codes))

    return hosts.from_facts((compared, hosts.domains.numbering(over), _narrowing(request)), find)


@cached_per_request
def _narrowing(request: Request) -> bytes:
    """All of a request that `compared` reads."""
    needed, terms = [rule.over for rule in request.spread if not rule.soft], request.terms
    return canonical(
        (needed, request.host_selector, request.zone, request.traits, terms and (terms.cell, terms.within))
    )


def compared_by(hosts: HostTable, request: Request) -> dict[str, Collection[str]]:
    return {rule.over: compared(hosts, request, rule.over).names for rule in request.spread if not rule.soft}


def excess(hosts: HostTable, request: Request, rule: Spread) -> Vector:
    """By domain, how far above the rule's skew one more instance would take it. At or below 0, the rule holds."""
    company = domain_rules.spreading(hosts.domains.census, request, hosts.group(request).by_host, rule)
    counts, codes = hosts.domains.counts(company), compared(hosts, request, rule.over).codes
    fewest = int((some := counts[codes]).item(some.argmin())) if len(codes) else 0
    return counts - domain_rules.most_allowed(request, rule, company, fewest, len(codes))


class EvenEnough(Filter):
    name = "spread"

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        masks = (self._within(hosts, request, rule) for rule in request.spread if not rule.soft)
        return functools.reduce(np.logical_and, masks)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        for rule in (rule for rule in request.spread if not rule.soft):
            if not hosts.domains.codes(rule.over)[left].any():
                return lacking_label(hosts, rule.over)
            if not (left := left & self._within(hosts, request, rule)).any():
                break
        names = compared(hosts, request, rule.over).names
        if len(names) < rule.min_domains:
            return f"with {len(names)} of the {rule.min_domains} min_domains, a {rule.over} may hold {rule.max_skew}"
        company = domain_rules.spreading(hosts.domains.census, request, hosts.group(request).by_host, rule)
        emptiest = min(names, key=company.count)
        # Another system's users may not be meant to know its hosts' names.
        which = "" if request.terms else f", {emptiest},"
        return (
            f"each would put its {rule.over} more than {rule.max_skew} ahead of the emptiest{which} "
            f"which holds {company.count(emptiest)} and cannot take it"
        )

    def _within(self, hosts: HostTable, request: Request, rule: Spread) -> Mask:
        allowed = excess(hosts, request, rule) <= 0
        allowed[NO_DOMAIN] = False
        return allowed.take(hosts.domains.codes(rule.over))
