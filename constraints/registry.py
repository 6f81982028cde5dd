"""Lists every constraint, and runs them during validation, host selection, the claim transaction and the audit."""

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
from shardsched.model.hosts.fleet import Node, PlacedInstance, Plan
from shardsched.model.labels.dependencies import Dependencies
from shardsched.model.plugins import Rules
from shardsched.model.requests.overrides import Waiver
from shardsched.model.requests.request import Request, cached_per_request

# A shape is a request as JSON, without its id and instance names. Requests with the same shape share cached work.
_MAX_CACHED_SHAPES = 4096
_MAX_CACHED_SHAPE_BYTES = 4096


class ConstraintRegistry:
    """Runs the constraints. For speed, each method is called only on the constraints that override it."""

    def __init__(
        self, candidates: Sequence[Constraint], fit: Sequence[Constraint], weighers: Sequence[type[Weigher]]
    ) -> None:
        self.weighers = weighers
        self._candidates, self._fit = candidates, fit
        self._by_shape: dict[tuple[bytes, frozenset[Waiver]], dict[str, list[Constraint]]] = {}
        self._by_method = {
            method: [rule for rule in (*candidates, *fit) if getattr(type(rule), method) is not default]
            for method, default in vars(Constraint).items()
            if callable(default)
        }

    def validate(self, request: Request) -> None:
        for constraint in self._by_method["validate"]:
            constraint.validate(request)
        check_rule_count(request)

    def dependencies(self, request: Request) -> Dependencies:
        """Return the request's dependencies, including those of the constraints that it may skip.

        Those are included because the rules of other instances still count this instance.
        """
        constraints = self._selected(request)["dependencies"]
        return Dependencies.of([dependency for rule in constraints for dependency in rule.dependencies(request)])

    def prepare(self, hosts: HostTable, request: Request) -> None:
        for constraint in self._selected(request)["prepare"]:
            constraint.prepare(hosts, request)

    def filters(self, hosts: HostTable, request: Request, rules: Rules, optional: Sequence[Filter]) -> list[Filter]:
        """Return the constraints' filters merged with a shard's `optional` filters, in the order in which they run."""
        filters = [
            *(step for rule in _select(self._candidates, request) for step in rule.filters(hosts, request, rules)),
            *(step for step in optional if not step.reads_use),
            *(step for rule in _select(self._fit, request) for step in rule.filters(hosts, request, rules)),
            *(step for step in optional if step.reads_use),
        ]
        return [step for step in filters if step.waived_by.isdisjoint(request.waivers)]

    def request_filters(self, hosts: HostTable, request: Request, rules: Rules) -> list[Filter]:
        constraints = self._selected(request)["request_filters"]
        return [step for rule in constraints for step in rule.request_filters(hosts, request, rules)]

    def colocations(self, hosts: HostTable, request: Request) -> dict[str, str]:
        constraints = reversed(self._selected(request)["colocations"])
        return {key: step for rule in constraints for key, step in rule.colocations(hosts, request).items()}

    def add_to_plan(self, hosts: HostTable, plan: Plan) -> Plan:
        for constraint in self._selected(plan.request)["add_to_plan"]:
            plan = constraint.add_to_plan(hosts, plan)
        return plan

    def checked_at_commit(self, request: Request) -> list[Constraint]:
        return self._selected(request)["allows"]

    def needs_audit(self, request: Request, node: Node) -> bool:
        needs = (rule.applies(request) and rule.needs_audit(request, node) for rule in self._by_method["needs_audit"])
        return dependencies_of(request).has_any or any(needs)

    def violations(
        self,
        instances: Sequence[PlacedInstance],
        nodes_by_shard: Mapping[str, Sequence[Node]],
        tables: Mapping[str, HostTable] | None = None,
    ) -> list[Violation]:
        """Return the constraints that the instances of all shards break now.

        Each instance is checked as if it alone were removed and requested again, so one move may fix many violations.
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

    def _selected(self, request: Request) -> Mapping[str, list[Constraint]]:
        """Return the constraints that apply to the request, by method name. Identical requests share the result."""
        key = (request.shape, request.waivers)
        if (selected := self._by_shape.get(key)) is None:
            selected = {method: _select(constraints, request) for method, constraints in self._by_method.items()}
            selected["dependencies"] = [rule for rule in self._by_method["dependencies"] if rule.applies(request)]
            if len(self._by_shape) >= _MAX_CACHED_SHAPES:
                self._by_shape.clear()
            if len(request.shape) <= _MAX_CACHED_SHAPE_BYTES:
                self._by_shape[key] = selected
        return selected


def _select(constraints: Sequence[Constraint], request: Request) -> list[Constraint]:
    """Return the constraints that apply and that no waiver (a reason to skip rules, such as a forced host) skips."""
    return [rule for rule in constraints if rule.waived_by.isdisjoint(request.waivers) and rule.applies(request)]


# Filters run in this order. A refusal names the first filter that leaves no host.
CONSTRAINTS = ConstraintRegistry(
    # These constraints decide which hosts are eligible, whatever their usage. The shard's attribute filters run next.
    candidates=(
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
    # These constraints depend on usage. Affinity precedes capacity, so a refusal says when the required hosts are full.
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


@cached_per_request
def dependencies_of(request: Request) -> Dependencies:
    """Return the other instances that the request's placement depends on."""
    return CONSTRAINTS.dependencies(request)
