"""Lists every constraint, and runs them during validation, host selection, the claim transaction and the audit.

A "waiver" exempts a request from some constraints. For example, a request that forces a host has a waiver.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence

from shardsched.constraints.audit import FleetSnapshot, Violation
from shardsched.constraints.base import Constraint
from shardsched.constraints.capacity.numa import NumaFit
from shardsched.constraints.capacity.overfull import NotOverfull
from shardsched.constraints.capacity.providers import ProviderCapacity
from shardsched.constraints.capacity.resources import ResourceFit
from shardsched.constraints.hosts.architecture import Architecture
from shardsched.constraints.hosts.enabled import ComputeFilter
from shardsched.constraints.hosts.exclude import ExcludedHosts
from shardsched.constraints.hosts.host_selector import HostPreferenceWeigher, HostSelector
from shardsched.constraints.hosts.isolation import RoutedToIsolatedShard, UnambiguousShard
from shardsched.constraints.hosts.node_rules import NodeRules
from shardsched.constraints.hosts.report_age import ReportAge
from shardsched.constraints.hosts.requested_host import RequestedHost
from shardsched.constraints.hosts.taints import Taints, TaintTolerationWeigher
from shardsched.constraints.hosts.traits import RequiredTraits
from shardsched.constraints.hosts.zone import Zone
from shardsched.constraints.instances.affinity import InstanceAffinity, InstanceAffinityWeigher
from shardsched.constraints.instances.anti_affinity import ExistingAntiAffinity, InstanceAntiAffinity
from shardsched.constraints.instances.group_affinity import GroupDomainAffinity, ServerGroupAffinityFilter
from shardsched.constraints.instances.group_anti_affinity import GroupDomainAntiAffinity, ServerGroupAntiAffinityFilter
from shardsched.constraints.instances.group_policy import GroupPolicy
from shardsched.constraints.instances.nominees import NomineeRules
from shardsched.constraints.instances.spread import SpreadWeigher, TopologySpread
from shardsched.constraints.validation import check_rule_count
from shardsched.engine.plugins.base import Filter, Weigher
from shardsched.engine.table.host_table import HostTable
from shardsched.engine.weighers.numa import TopologyPreferenceWeigher
from shardsched.model.hosts.fleet import Node, PlacedInstance
from shardsched.model.hosts.plan import Plan
from shardsched.model.labels.dependencies import Dependencies
from shardsched.model.plugins import Rules
from shardsched.model.requests.overrides import Waiver
from shardsched.model.requests.request import Request, cached_per_shape

_ByMethod = Mapping[str, list[Constraint]]


class ConstraintRegistry:
    """Runs the constraints. For speed, each method is called only on the constraints that override it.

    The `eligibility` constraints do not depend on a host's usage, and the `fit` constraints do.
    """

    def __init__(
        self, eligibility: Sequence[Constraint], fit: Sequence[Constraint], weighers: Sequence[type[Weigher]]
    ) -> None:
        self.weighers = weighers
        self._all, self._eligibility = (*eligibility, *fit), frozenset(eligibility)
        self._applicable_by_method = cached_per_shape(self._find_applicable)
        # Requests that differ only in their amounts or labels have different shapes but the same constraints. This
        # cache is keyed by the constraints and waivers, so those requests share one result.
        self._cached_group_by_method = functools.lru_cache(maxsize=4096)(self._group_by_method)
        self._by_method = {
            method: [constraint for constraint in self._all if getattr(type(constraint), method) is not default]
            for method, default in vars(Constraint).items()
            if callable(default)
        }

    def validate(self, request: Request) -> None:
        for constraint in self._by_method["validate"]:
            constraint.validate(request)
        check_rule_count(request)

    def dependencies(self, request: Request) -> Dependencies:
        """Return the other instances that the request's placement depends on.

        Waivers are ignored here. Even if the request skips its own checks, its claims must take the same locks, because
        they can affect the constraints of concurrent requests.
        """
        constraints = [constraint for constraint in self._by_method["dependencies"] if constraint.applies(request)]
        return Dependencies.of([each for constraint in constraints for each in constraint.dependencies(request)])

    def prepare(self, hosts: HostTable, request: Request) -> None:
        for constraint in self._applicable_by_method(request)["prepare"]:
            constraint.prepare(hosts, request)

    def filters(self, hosts: HostTable, request: Request, rules: Rules, optional: Sequence[Filter]) -> list[Filter]:
        """Return the constraints' filters merged with a shard's `optional` filters, in the order in which they run."""
        filters: list[Filter] = []
        selected = self._applicable_by_method(request)
        for constraint in selected["eligibility"]:
            filters += constraint.filters(hosts, request, rules)
        filters += [host_filter for host_filter in optional if not host_filter.reads_use]
        for constraint in selected["fit"]:
            filters += constraint.filters(hosts, request, rules)
        filters += [host_filter for host_filter in optional if host_filter.reads_use]
        waivers = request.waivers
        return [host_filter for host_filter in filters if host_filter.waived_by.isdisjoint(waivers)]

    def request_filters(self, hosts: HostTable, request: Request, rules: Rules) -> list[Filter]:
        filters: list[Filter] = []
        for constraint in self._applicable_by_method(request)["request_filters"]:
            filters += constraint.request_filters(hosts, request, rules)
        return filters

    def colocations(self, hosts: HostTable, request: Request) -> dict[str, str]:
        """Return the topology keys, such as `rack`, whose value must be the same for all of the request's instances.

        Each key maps to the filter name that a refusal shows.
        """
        # If two constraints name one key, the earlier constraint's filter name is kept.
        constraints = reversed(self._applicable_by_method(request)["colocations"])
        return {
            key: filter_name
            for constraint in constraints
            for key, filter_name in constraint.colocations(hosts, request).items()
        }

    def add_to_plan(self, hosts: HostTable, plan: Plan) -> Plan:
        for constraint in self._applicable_by_method(plan.request)["add_to_plan"]:
            plan = constraint.add_to_plan(hosts, plan)
        return plan

    def checked_at_commit(self, request: Request) -> list[Constraint]:
        return self._applicable_by_method(request)["allows"]

    def needs_audit(self, request: Request, node: Node) -> bool:
        return dependencies_of(request).depends_on_other_instances or any(
            constraint.applies(request) and constraint.needs_audit(request, node)
            for constraint in self._by_method["needs_audit"]
        )

    def violations(
        self,
        instances: Sequence[PlacedInstance],
        nodes_by_shard: Mapping[str, Sequence[Node]],
        tables: Mapping[str, HostTable] | None = None,
    ) -> list[Violation]:
        """Return the current constraint violations in all shards.

        Each instance is checked as if it alone were removed and requested again. One conflict can therefore be reported
        for several instances, and one move may fix all of those violations.
        """
        fleet = FleetSnapshot(instances, nodes_by_shard, tables or {})
        return [
            violation
            for placed in instances
            for constraint in self._by_method["violations"]
            if constraint.applies(placed.request)
            for violation in constraint.violations(placed, fleet.nodes[placed.node_id], fleet)
        ]

    def group_violations(self, request: Request, members_by_host: Mapping[str, int]) -> Iterator[str]:
        for constraint in self._by_method["group_violations"]:
            if constraint.applies(request):
                yield from constraint.group_violations(request, members_by_host)

    def _find_applicable(self, request: Request) -> _ByMethod:
        """Return the constraints that apply to the request, by method name."""
        applying = tuple([each for each in self._all if each.applies(request)])
        return self._cached_group_by_method(applying, request.waivers)

    def _group_by_method(self, applying: Sequence[Constraint], waivers: frozenset[Waiver]) -> _ByMethod:
        """Index the constraints by each method that they override, and by "eligibility" or "fit". Omit waived ones."""
        kept = [each for each in applying if each.waived_by.isdisjoint(waivers)]
        selected = {method: [each for each in kept if each in listed] for method, listed in self._by_method.items()}
        selected["eligibility"] = [each for each in kept if each in self._eligibility]
        selected["fit"] = [each for each in kept if each not in self._eligibility]
        return selected


# Filters run in this order. A refusal names the first filter that leaves no host.
CONSTRAINTS = ConstraintRegistry(
    # These constraints decide which hosts are eligible, whatever their usage. The shard's optional filters that read
    # no usage (`reads_use` is false) run next.
    eligibility=(
        RequestedHost(),
        UnambiguousShard(),
        RoutedToIsolatedShard(),
        NodeRules("name", "cell", "cell_status"),
        ComputeFilter(),
        ReportAge(),
        ExcludedHosts(),
        Zone(),
        NodeRules("hypervisor", "lowercase_host", "uuid", "aggregate"),
        RequiredTraits(),
        Architecture(),
        HostSelector(),
        Taints(),
    ),
    # These constraints depend on usage. Affinity comes before capacity. If affinity allows only hosts that are full,
    # the refusal can then say that those hosts are full.
    fit=(
        GroupPolicy(),
        ServerGroupAffinityFilter(),
        GroupDomainAffinity(),
        InstanceAffinity(),
        NumaFit(),
        ResourceFit(),
        ProviderCapacity(),
        NotOverfull(),
        ServerGroupAntiAffinityFilter(),
        GroupDomainAntiAffinity(),
        InstanceAntiAffinity(),
        ExistingAntiAffinity(),
        TopologySpread(),
        NomineeRules(),
    ),
    weighers=(
        TaintTolerationWeigher,
        HostPreferenceWeigher,
        InstanceAffinityWeigher,
        SpreadWeigher,
        TopologyPreferenceWeigher,
    ),
)


@cached_per_shape
def dependencies_of(request: Request) -> Dependencies:
    """Return the other instances that the request's placement depends on."""
    return CONSTRAINTS.dependencies(request)
