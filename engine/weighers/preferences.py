"""What a request prefers. These count whatever `weight_classes` lists, and only for the requests that they concern."""

from typing import Final

import numpy as np

from shardsched.engine.filters.labels import has_taints, selected
from shardsched.engine.filters.spread import excess
from shardsched.engine.framework.plugins import Weigher
from shardsched.engine.table.aggregate_metadata import smallest_number
from shardsched.engine.table.columns import Vector
from shardsched.engine.table.domains import NO_DOMAIN
from shardsched.engine.table.host_table import HostTable
from shardsched.model.labels import domain_rules, selectors, taints
from shardsched.model.labels.topology_counts import term_of
from shardsched.model.plugins import Option
from shardsched.model.request import Request

_SOFT = (taints.PREFER_NO_SCHEDULE,)


class _StatedWeigher(Weigher):
    def multiplier(self, hosts: HostTable) -> float | Vector:
        [option] = self.options
        return smallest_number(hosts, option.name, self.settings.get(option.name, option.default))


class TaintTolerationWeigher(_StatedWeigher):
    """Prefers the hosts with the fewest PreferNoSchedule taints that the request does not tolerate."""

    multiplier_option = "taint_toleration_weight_multiplier"
    options = (Option(multiplier_option, float, 3.0, "How strongly PreferNoSchedule taints keep instances away.", 0),)

    def multiplier(self, hosts: HostTable) -> float | Vector:
        return super().multiplier(hosts) if has_taints(hosts, _SOFT) else 0.0

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        tolerations = request.tolerations
        return hosts.column(
            (TaintTolerationWeigher, tolerations),
            lambda node: -len(taints.untolerated(node.taints, tolerations, _SOFT)),
        )


class HostPreferenceWeigher(_StatedWeigher):
    """The sum of the weights of the `host_preferences` that the host matches."""

    multiplier_option = "host_preference_weight_multiplier"
    options = (Option(multiplier_option, float, 2.0, "How much a request's host_preferences count.", 0),)
    floor = 0.0

    def applies(self, request: Request) -> bool:
        return bool(request.host_preferences)

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        total = np.zeros(len(hosts))
        for preference in request.host_preferences:
            total += preference.weight * selected(hosts, (selectors.parse(preference.selector),))
        return total


class InstanceAffinityWeigher(_StatedWeigher):
    """Each matching instance in the host's domain adds a preferred affinity's weight, or takes an anti-affinity's."""

    multiplier_option = "instance_affinity_weight_multiplier"
    options = (Option(multiplier_option, float, 2.0, "How much preferred affinity and anti-affinity count.", 0),)

    def applies(self, request: Request) -> bool:
        return any(rule.weight for rule in (*request.affinity, *request.anti_affinity))

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        topology, total = hosts.domains, np.zeros(len(hosts))
        for sign, rules in ((1, request.affinity), (-1, request.anti_affinity)):
            for rule in rules:
                if rule.weight:
                    company = domain_rules.matching(topology.census, request, term_of(request, rule))
                    total += (sign * rule.weight * topology.counts(company)).take(topology.codes(rule.over))
        return total


class SpreadWeigher(_StatedWeigher):
    """Prefers the hosts that break a soft spread by least. One without the label comes last."""

    multiplier_option = "spread_weight_multiplier"
    options = (Option(multiplier_option, float, 2.0, "How much a soft spread counts.", 0),)

    def applies(self, request: Request) -> bool:
        return any(rule.soft for rule in request.spread)

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        total = np.zeros(len(hosts))
        for rule in request.spread:
            if rule.soft:
                codes, beyond = hosts.domains.codes(rule.over), np.maximum(excess(hosts, request, rule), 0)
                beyond[NO_DOMAIN] = beyond.max() + 1
                total -= beyond.take(codes)
        return total


STATED: Final = (TaintTolerationWeigher, HostPreferenceWeigher, InstanceAffinityWeigher, SpreadWeigher)
