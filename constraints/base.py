"""The base classes of constraints (hard rules) and preferences, and the state that a constraint checks at commit."""

from collections.abc import Iterable, Mapping, Sequence

import msgspec

from shardsched.constraints.audit import FleetSnapshot, Violation
from shardsched.engine.columns import Vector
from shardsched.engine.plugins.base import ALL_FILTER_WAIVERS, Filter, Weigher
from shardsched.engine.table.aggregate_metadata import smallest_number
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.fleet import GroupMembers, Node, NodeUsage, PlacedInstance
from shardsched.model.hosts.plan import Plan, Selection
from shardsched.model.labels.dependencies import Dependency
from shardsched.model.labels.topology_counts import TopologyCounts
from shardsched.model.plugins import Rules
from shardsched.model.requests.overrides import Waiver
from shardsched.model.requests.request import Request
from shardsched.model.resources import Resource

# Empty settings, for the constraints that read no options.
NO_SETTINGS = Rules((), (), {})


class ProposedClaim(msgspec.Struct, frozen=True):
    """One instance of a worker's plan, with the state that the claim transaction has read under its locks.

    The transaction has checked that the node's version is unchanged, so `selection.node` is still current.
    """

    request: Request
    plan: Plan
    selection: Selection
    is_node_enabled: bool
    resources: Mapping[str, Resource]
    usage: NodeUsage
    group: GroupMembers  # The current members of the request's server group.
    counts: TopologyCounts  # The current number of related instances in each topology domain.


class Constraint:
    """A hard rule that applies regardless of a shard's enabled filters. Subclasses override only what they need."""

    # A waiver is a request's reason to skip rules, such as a forced host. Each waiver listed here skips the constraint.
    waived_by: frozenset[Waiver] = ALL_FILTER_WAIVERS

    def validate(self, request: Request) -> None:
        """Raise InvalidInput if the request's fields for this constraint are invalid."""

    def applies(self, request: Request) -> bool:
        """Return False to skip the methods below. The answer must not depend on the request's `id` or `instances`."""
        return True

    def dependencies(self, request: Request) -> Iterable[Dependency]:
        """Return the sets of other instances that the constraint counts. The claim transaction locks and reads them."""
        return ()

    def prepare(self, hosts: HostTable, request: Request) -> None:
        """Do any setup that is needed before each search for hosts. This may raise Conflict."""

    def filters(self, hosts: HostTable, request: Request, rules: Rules) -> Sequence[Filter]:
        """Return the filters that enforce the constraint. `rules` has the shard's settings.

        The filters are cached for identical requests until a host's attributes change.
        """
        return ()

    def request_filters(self, hosts: HostTable, request: Request, rules: Rules) -> Sequence[Filter]:
        """Return the filters that must be built anew for each search."""
        return ()

    def colocations(self, hosts: HostTable, request: Request) -> Mapping[str, str]:
        """Return the topology keys, such as `rack`, whose value must be the same for all of the request's instances.

        Each key maps to the filter name that a refusal shows.
        """
        return {}

    def add_to_plan(self, hosts: HostTable, plan: Plan) -> Plan:
        """Copy into the plan any data from the worker that `allows` will need at commit, and return the plan."""
        return plan

    def allows(self, claim: ProposedClaim) -> bool:
        """Check the constraint again at commit. A rule that reads only host attributes needs no such check."""
        return True

    def needs_audit(self, request: Request, node: Node) -> bool:
        """Return whether the audit must check the instance. An instance with `dependencies` is checked regardless."""
        return False

    def violations(self, placed: PlacedInstance, node: Node, fleet: FleetSnapshot) -> Iterable[Violation]:
        """Yield the ways in which a placed instance breaks the constraint now."""
        return ()

    def group_violations(self, request: Request, members_by_host: Mapping[str, int]) -> Iterable[str]:
        """Yield the ways in which the server group breaks the constraint. Each text completes "the group X ..."."""
        return ()


class SimpleConstraint(Constraint, Filter):
    """A constraint that needs only one filter, and implements that filter itself."""

    is_constraint = True

    def __init__(self, rules: Rules = NO_SETTINGS) -> None:
        Filter.__init__(self, rules)

    def filters(self, hosts: HostTable, request: Request, rules: Rules) -> Sequence[Filter]:
        return (self,)


class PreferenceWeigher(Weigher):
    """A weigher for one of a request's preferences. Such a weigher runs even if `weight_classes` omits it."""

    def multiplier(self, hosts: HostTable) -> float | Vector:
        [option] = self.options
        return smallest_number(hosts, option.name, self.settings.get(option.name, option.default))
