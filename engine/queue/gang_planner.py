"""Finds hosts for a gang, which is a set of requests (its members). Either all of them are placed, or none is."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from shardsched.engine.columns import Mask
from shardsched.engine.framework.advice_results import AdvisorResults
from shardsched.engine.framework.colocation import UntriedDomains, count_fitting
from shardsched.engine.framework.cycle import Engine
from shardsched.engine.framework.no_fit import NoFit
from shardsched.engine.numa.demand import demand_of
from shardsched.engine.plugins.base import Filter
from shardsched.engine.plugins.extension_points import MakeRoom
from shardsched.engine.table.host_table import HostTable
from shardsched.engine.table.numa_states import fits_when_empty
from shardsched.model.hosts.fleet import Node
from shardsched.model.hosts.plan import Plan
from shardsched.model.labels.topology_counts import required_affinity
from shardsched.model.queue.proposals import RequeueOn
from shardsched.model.requests.request import Request, total_resources

# Packing is greedy, so a failed plan is retried with the members in another order, and with the first member in
# another topology domain (such as a host or a rack). These constants limit the retries.
_MAX_ORDERS = 8
_MAX_FIRST_DOMAINS = 64


class GangFailure(NamedTuple):
    requests: list[Request]  # The members that found no host.
    no_fit: NoFit  # Why the first of those members found no host.
    requeue_on: RequeueOn  # The event after which the gang is worth retrying.
    could_nominate: bool  # True if nominating (reserving) capacity might help the gang.
    first_node: Node | None  # The node chosen for the gang's first member, if that member found a host.


class HostFitsGang(Filter):
    """Passes the hosts with room for `amounts`, the total resources of the gang's instances that must share a host."""

    name = "group"

    def __init__(self, amounts: Mapping[str, int]) -> None:
        self.amounts = amounts

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return count_fitting(hosts, hosts.free, self.amounts) >= 1

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        wanted = ", ".join(f"{amount} {name}" for name, amount in self.amounts.items())
        return f"affinity needs {wanted} on one host"


class GangPlanner:
    """Plans gangs on one shard.

    `engine_of` maps a profile name to its engine. `advice` has the answers of the advisor plugins, by request id.
    """

    def __init__(
        self, hosts: HostTable, engine_of: Callable[[str | None], Engine], advice: Mapping[str, AdvisorResults]
    ) -> None:
        self.hosts, self._engine_of, self._advice = hosts, engine_of, advice

    def engine(self, request: Request) -> Engine:
        return self._engine_of(request.profile)

    def depends_on_other_instances(self, request: Request) -> bool:
        return self.engine(request).framework.constraints.dependencies(request).depends_on_other_instances

    @property
    def preemption_plugins(self) -> Sequence[MakeRoom]:
        """Always the default profile's plugins, so that a request cannot choose how it preempts by naming a profile."""
        return self._engine_of(None).framework.preemption_plugins

    def eligible_nodes(self, request: Request) -> Mask:
        """Return the nodes whose attributes and NUMA topology could take the request."""
        engine, demand = self.engine(request), demand_of(request)
        eligible = engine.eligible_nodes(request)
        return eligible & fits_when_empty(self.hosts, demand, engine.rules.pool_sizes) if demand else eligible

    def search(self, request: Request, filters: Sequence[Filter] = ()) -> Plan | NoFit:
        return self.engine(request).search(request, 0, self._advice.get(request.id), filters)

    def withdraw(self, plans: Iterable[Plan]) -> None:
        """Remove the plans' usage from the host table."""
        for plan in plans:
            self.engine(plan.request).withdraw(plan)

    def same_host_filters(self, requests: Sequence[Request], index: int) -> list[HostFitsGang]:
        """Return a filter that requires room for a server group's total resources, or an empty list.

        There is a filter only if `requests[index]` is the first member of a server group that must share one host.
        """
        request = requests[index]
        if not (request.group and request.group.requires_one_host) or self.hosts.group(request).by_host:
            return []
        members = [other for other in requests[index:] if other.group_key == request.group_key]
        return [HostFitsGang(total_resources(members))] if len(members) > 1 else []

    def place(self, requests: Sequence[Request]) -> list[Plan] | GangFailure:
        """Return a plan for every request. If all attempts fail, return the failure of the first attempt.

        The plans are in the order in which they were made. Their usage has already been added to the host table.
        """
        first_outcome = outcome = self._try_domains(requests)
        order = list(requests)
        for _ in range(min(len(order), _MAX_ORDERS) - 1):
            if not isinstance(outcome, GangFailure):
                break
            unplaced = {request.id for request in outcome.requests}
            # A member that found no host moves to the front, or to the back if it has affinity to another member.
            others = [request for request in order if request.id not in unplaced]
            ranks = {member.id: 1 if needs_other_member(member, others) else -1 for member in outcome.requests}
            reordered = sorted(order, key=lambda member: ranks.get(member.id, 0))
            if reordered == order:
                break
            order = reordered
            outcome = self._try_domains(order)
        return first_outcome if isinstance(outcome, GangFailure) else outcome

    def _try_domains(self, requests: Sequence[Request]) -> list[Plan] | GangFailure:
        """Plan the requests in this order.

        Under affinity, the first member decides the host or rack (the topology domain) of the others. A failure is then
        retried with the first member in another domain.
        """
        first_outcome = outcome = self._try_order(requests, [])
        if isinstance(first_outcome, GangFailure) and first_outcome.first_node:
            topology_keys = self.engine(requests[0]).colocations(requests[0])
            tried: list[Node] = []
            for _ in range(_MAX_FIRST_DOMAINS):
                if not (topology_keys and isinstance(outcome, GangFailure) and outcome.first_node):
                    break
                tried.append(outcome.first_node)
                outcome = self._try_order(requests, [UntriedDomains(topology_keys, tried)])
        return first_outcome if isinstance(outcome, GangFailure) else outcome

    def _try_order(self, requests: Sequence[Request], first_filters: Sequence[Filter]) -> list[Plan] | GangFailure:
        plans: list[Plan] = []
        failure: GangFailure | None = None
        try:
            for index, request in enumerate(requests):
                filters = [*(first_filters if index == 0 else ()), *self.same_host_filters(requests, index)]
                outcome = self.search(request, filters)
                if isinstance(outcome, Plan):
                    plans.append(outcome)
                elif failure:
                    failure.requests.append(request)
                else:
                    first_node = plans[0].selections[0].node if plans else None
                    failure = GangFailure([request], outcome, *self._classify_failure(request), first_node)
        except BaseException:
            self.withdraw(plans)
            raise
        if failure:
            self.withdraw(plans)
        return failure or plans

    def _classify_failure(self, request: Request) -> tuple[RequeueOn, bool]:
        """Return the event that a refused request should wait for, and whether reserving capacity might help it."""
        hosts = self.hosts
        instance_count = len(request.instances)
        eligible = self.eligible_nodes(request)
        if count_fitting(hosts, hosts.capacity_of, request.resources)[eligible].sum() < instance_count:
            return RequeueOn.HOST_CHANGE, False
        fitting_counts = count_fitting(hosts, hosts.free, request.resources)[eligible]
        if fitting_counts.sum() < instance_count:
            return RequeueOn.FREE_CAPACITY, True
        # Enough capacity is free, so another rule refused the request. A retry after the next claim or release
        # (ANY_CHANGE) is usually enough. But even without a claim or release, a plugin may change its answer, or a
        # host whose reports are overdue may report again. In those cases only a timed retry (BACKOFF) helps.
        framework = self.engine(request).framework
        asks_plugins = framework.pre_filters or framework.advisors or framework.driver
        has_external_cause = asks_plugins or not hosts.recently_reported().all()
        has_affinity = bool(request.group and request.group.policy == "affinity")
        # Reserving capacity may help if affinity limits the hosts, if some eligible host is full, or if a host's
        # NUMA layout may have caused the refusal.
        could_nominate = has_affinity or not fitting_counts.all() or bool(has_numa_topology(hosts)[eligible].any())
        requeue_on = RequeueOn.BACKOFF if has_external_cause else RequeueOn.ANY_CHANGE
        return requeue_on, could_nominate


def needs_other_member(request: Request, others: Sequence[Request]) -> bool:
    """Return whether the request has a required affinity term that matches one of `others`.

    A term is ignored if it also matches the request's own labels.
    """
    unmet = (term.selector for term in required_affinity(request) if not term.selector.matches(request.labels))
    return any(selector.matches(member.labels) for selector in unmet for member in others)


def has_numa_topology(hosts: HostTable) -> Mask:
    """Return the nodes with a NUMA topology, where free amounts alone do not determine whether an instance fits."""
    return hosts.where(has_numa_topology, lambda node: node.topology is not None)
