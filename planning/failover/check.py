"""Simulates the loss of one failure domain at a time, and reports the instances that would then find no host."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Final, NamedTuple

import msgspec

from shardsched.constraints.hosts.enabled import ComputeFilter
from shardsched.constraints.registry import dependencies_of
from shardsched.db.affinity.related_instances import RelatedInstances
from shardsched.engine.framework.no_fit import NoFit
from shardsched.model.hosts.daemon_sets import INSTANCE_PREFIX
from shardsched.model.hosts.fleet import GroupMembers
from shardsched.model.hosts.plan import Plan
from shardsched.model.labels.host_labels import HostLabels
from shardsched.model.labels.topology_counts import TopologyCounts
from shardsched.model.requests.request import Request
from shardsched.planning.dry_run import DryRunScheduler
from shardsched.planning.failover.fitting_nodes import FittingNodeCounter
from shardsched.planning.failover.instances import RunningInstance

# The values of `limited_by` when no enabled host is left, and when no request could be built for the instance.
_NO_HOST_LEFT: Final = "hosts"
_NO_REQUEST: Final = "request"


class StrandedInstance(msgspec.Struct, frozen=True):
    """An instance that would find no new host."""

    instance: str
    name: str | None  # The name of a Nova server.
    host: str
    limited_by: str  # The resource or rule that removed the last hosts.
    reason: str


class Failover(msgspec.Struct, frozen=True):
    """What would happen if one failure domain were lost. An instance is stranded if it would find no new host."""

    domain: str
    hosts: int  # The number of hosts in the domain.
    instances: int  # The number of instances that would need a new host.
    stranded: int
    limited_by: str | None  # The resource or rule that strands the most instances.
    ran_out: dict[str, int]  # How many instances each resource or rule strands.
    stranded_instances: tuple[StrandedInstance, ...]


class _StrandingCause(NamedTuple):
    limited_by: str
    reason: str


class FailoverCheck:
    """Simulates the loss of a domain by placing all of its instances on the other hosts, largest first."""

    def __init__(self, scheduler: DryRunScheduler, instances: Iterable[RunningInstance]) -> None:
        self._scheduler = scheduler
        self._instances_on: dict[str, list[RunningInstance]] = {host: [] for host in scheduler.nodes_of}
        for running in instances:
            if running.host in self._instances_on:
                self._instances_on[running.host].append(running)
        scheduler.set_related_instances(self._count_related_instances())
        self._node_counter = FittingNodeCounter(scheduler)

    def count_instances(self, domains: Iterable[Sequence[str]]) -> int:
        return sum(len(self._instances_on[host]) for hosts in domains for host in hosts)

    def simulate_loss(self, domain: str, hosts: Sequence[str], report_progress: Callable[[int], None]) -> Failover:
        """Simulate the loss of these hosts.

        `report_progress` is called with the number of instances checked since its last call. In total, it is told of
        every instance on these hosts, as `count_instances` counts them.
        """
        all_instances = [running for host in hosts for running in self._instances_on[host]]
        # An instance of a daemon set belongs to its host, so it needs no new host.
        displaced = [running for running in all_instances if not running.instance.startswith(INSTANCE_PREFIX)]
        displaced.sort(key=_largest_first)
        # In a full fleet, most instances fit on no other host even before the loss, so they can be reported as stranded
        # without a trial placement. This shortcut is used only if the domain is a single host. For a larger domain, a
        # trial explains the refusal better.
        prechecked = displaced if len(hosts) == 1 else []
        refusals_of = {running.instance: self._node_counter.fitting_nodes(running).refusals for running in prechecked}
        causes = {instance: _cause_of(refusals) for instance, refusals in refusals_of.items() if refusals}
        to_place = [running for running in displaced if running.instance not in causes]
        # An instance cannot use the failed hosts, and each earlier placement can rule out at most one more host. If the
        # instance fits on more hosts than the failed and ruled-out hosts together, it is sure to be placed. Such an
        # instance needs no trial if it is last in the list, because it then takes no room from the others.
        while to_place and self._is_sure_to_fit(to_place[-1], len(hosts) + len(to_place) - 1):
            to_place.pop()
        report_progress(len(all_instances) - len(to_place))
        if to_place:
            causes |= self._run_trial(hosts, all_instances, to_place, report_progress)
        stranded = [
            StrandedInstance(running.instance, running.name, running.host, *causes[running.instance])
            for running in displaced
            if running.instance in causes
        ]
        ran_out = dict(Counter(stranded_instance.limited_by for stranded_instance in stranded).most_common())
        limited_by = next(iter(ran_out), None)
        return Failover(domain, len(hosts), len(displaced), len(stranded), limited_by, ran_out, tuple(stranded))

    def _is_sure_to_fit(self, running: RunningInstance, unusable_host_count: int) -> bool:
        counter = self._node_counter
        return counter.fitting_nodes(running).at_least > unusable_host_count * counter.max_nodes_per_host

    def _run_trial(
        self,
        hosts: Sequence[str],
        all_instances: Sequence[RunningInstance],
        to_place: Sequence[RunningInstance],
        report_progress: Callable[[int], None],
    ) -> dict[str, _StrandingCause]:
        """Disable the hosts and place the instances in order. Return the cause of each refusal, by instance."""
        causes: dict[str, _StrandingCause] = {}
        cause_by_request: dict[tuple[int, str], _StrandingCause] = {}
        with self._scheduler.trial():
            self._scheduler.disable(hosts)
            for running in all_instances:
                if isinstance(running.request, Request) and not _is_bound_to_host(running.request):
                    self._scheduler.stop_counting(running.request, running.host)
            for running in to_place:
                # Instances with equal requests share one request object, so its `id` identifies them.
                key = id(running.request), self._scheduler.shard_of[running.host]
                if cause := cause_by_request.get(key) or self._place(running):
                    causes[running.instance] = cause
                    # The fleet only gets fuller, so an equal request would be refused too. The exception is a request
                    # with a rule about other instances, such as affinity. A later placement may satisfy that rule.
                    if not _depends_on_others(running):
                        cause_by_request[key] = cause
                report_progress(1)
        return causes

    def _place(self, running: RunningInstance) -> _StrandingCause | None:
        if isinstance(running.request, str):  # The text says why no request could be built.
            return _StrandingCause(_NO_REQUEST, running.request)
        outcome = self._scheduler.place(running.evacuation_request())
        return None if isinstance(outcome, Plan) else _cause_of(outcome)

    def _count_related_instances(self) -> RelatedInstances:
        labels = {host: nodes[0].labels for host, nodes in self._scheduler.nodes_of.items()}
        groups: dict[str, GroupMembers] = {}
        counts = TopologyCounts(HostLabels().with_labels(labels))
        for host, instances in self._instances_on.items():
            for request in (running.request for running in instances if isinstance(running.request, Request)):
                counts.add(request, host, labels[host])
                if request.group:
                    groups.setdefault(request.group_key or "", GroupMembers()).add(request.group, host)
        return RelatedInstances(groups, counts)


def _largest_first(running: RunningInstance) -> tuple[int, str]:
    resources = running.request.resources if isinstance(running.request, Request) else {}
    return -sum(resources.values()), running.instance


def _is_bound_to_host(request: Request) -> bool:
    """Return whether the instance is a Nova server whose server group requires all members to be on one host.

    Until a server has moved, Nova still counts it on the failed host. The affinity policy therefore restricts the
    server group's other members to the failed host.
    """
    return request.is_from_adapter and request.group is not None and request.group.requires_one_host


def _depends_on_others(running: RunningInstance) -> bool:
    return isinstance(running.request, Request) and dependencies_of(running.request).depends_on_other_instances


def _cause_of(refusals: Sequence[NoFit]) -> _StrandingCause:
    """Return why the shards refused.

    `limited_by` comes from the first shard that has enabled hosts. It names the filter that removed the last host.
    """
    no_host_steps = ("shard", ComputeFilter.name)  # A shard with no enabled host refuses at one of these.
    # The last step of a funnel (the host count after each filter) is the one that removed the last hosts.
    if refusals_with_hosts := [no_fit for no_fit in refusals if no_fit.funnel[-1].step not in no_host_steps]:
        reasons = (f"in the shard {refusal.shard}, {refusal.reason}" for refusal in refusals_with_hosts)
        return _StrandingCause(refusals_with_hosts[0].funnel[-1].step, "; ".join(reasons))
    shards = " or ".join(refusal.shard for refusal in refusals)
    return _StrandingCause(_NO_HOST_LEFT, f"no enabled host that it may use is left in the shard {shards}")
