"""Builds a worker's proposals for one message from the queue.

The builder claims nothing. It changes the host table while it works, and undoes those changes at the end.
A unit is one request or one gang. A nomination is capacity that is set aside for a unit that does not fit yet.
"""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, cached_property
from typing import NamedTuple

from msgspec.structs import replace

from shardsched.db.queue.nominations import displaced_by
from shardsched.db.queue.preemptible_cache import PreemptibleCache
from shardsched.db.queue.store import QueueStore
from shardsched.engine.columns import Vector
from shardsched.engine.framework.advice_results import AdviceNeeded, AdviceRequest, AdvisorResults
from shardsched.engine.framework.colocation import count_fitting
from shardsched.engine.framework.cycle import Engine
from shardsched.engine.framework.no_fit import NoFit
from shardsched.engine.queue.backtracking import Backtracking
from shardsched.engine.queue.eviction import Eviction, EvictionPlanner
from shardsched.engine.queue.gang_planner import GangFailure, GangPlanner
from shardsched.engine.queue.occupancy import Occupancy
from shardsched.engine.queue.preemption_dry_run import plan_for_reservation
from shardsched.model.decision import Failed, Refused
from shardsched.model.errors import Conflict, DeadlineExceeded, ErrorCode, InvalidInput, PluginFailed
from shardsched.model.hosts.plan import Plan
from shardsched.model.queue.nominees import Nominee
from shardsched.model.queue.proposals import (
    NominatedCapacity,
    Proposal,
    ProposeRequest,
    ProposeResponse,
    RequeueOn,
    SchedulingUnit,
    shapes_of,
)
from shardsched.model.quotas import QuotaShortfall
from shardsched.model.requests.request import Request
from shardsched.shards.queue.pending_bindings import PendingBindings
from shardsched.shards.state.shard_state import ShardState
from shardsched.shards.state.time_limit import TimeLimit

LOG = logging.getLogger(__name__)

# Other callers wait for the worker while it backtracks or looks for victims, so each message has a limit on this work.
# One search for an instance's host counts as 1.
_MAX_WORK = 3000
_OTHER_SHARD = "another"  # A placeholder for the name of the shard that a plan came from.
_Advice = Mapping[str, AdvisorResults]


class ProposalBuilder:
    """Builds one response. The caller must hold the worker's lock and have refreshed the host table.

    If `build` fills `advice_requests`, call the advisor plugins and retry with a new builder.
    """

    def __init__(
        self,
        state: ShardState,
        queue: QueueStore,
        preemptible: PreemptibleCache,
        bindings: PendingBindings,
        message: ProposeRequest,
        advice: _Advice,
    ) -> None:
        # This is not a method, because a reference cycle through the planner would keep the message in memory.
        def engine_of(profile: str | None) -> Engine:
            engine = state.engine(profile)
            engine.records_scores = message.with_details
            return engine

        self.advice_requests: list[AdviceRequest] = []
        self._state, self._queue, self._bindings, self._message = state, queue, bindings, message
        self._planner, self._preemptible = GangPlanner(state.hosts, engine_of, advice), preemptible
        usable = {number for unit in message.units for number in unit.usable_nominations}
        self._nominations = queue.read_nominations(usable) if usable else []
        self._cached_refusals: dict[object, _CachedRefusal] = {}
        # Why a search found no victims, by `_refusal_key` and quota shortfall. It is cleared when a unit gets plans.
        self._preemption_failures: dict[object, str] = {}
        # The requests whose plans in this message use quota, by project. A request is listed once per instance.
        self._charged: dict[str | None, list[Request]] = {}
        self._work = 0.0
        self._undo = ExitStack()

    def build(self, stop_at: float) -> ProposeResponse:
        """Return a proposal for each unit, or None for a unit that is postponed.

        If the monotonic clock reaches `stop_at`, the unit that is being decided fails, and later units are postponed.
        """
        units = self._message.units
        proposals: list[Proposal | None] = [None] * len(units)
        with self._undo:
            for index, unit in enumerate(units):
                proposal = proposals[index] = self._propose(unit, stop_at)
                if self._message.check_only:
                    self._undo.close()
                # A unit may stand for other queued requests, which differ from it only in labels. Those requests are
                # not in this message, and they might fit even if the unit is refused. In that case, postpone the later
                # units, because a later unit could take the capacity that those requests need.
                others_may_fit = unit.represents_others and proposal and proposal.may_depend_on_labels
                if others_may_fit or self._work >= _MAX_WORK:
                    break
            return ProposeResponse(proposals, self._most_free())

    def _propose(self, unit: SchedulingUnit, stop_at: float) -> Proposal | None:
        if cached := self._cached_refusals.get(_refusal_key(unit)):
            return cached.for_unit(unit)
        usable = [nomination for nomination in self._nominations if nomination.ticket in unit.usable_nominations]
        self._set_aside(usable, -1)
        self._count_other_shards(unit.other_shard_plans)
        try:
            with TimeLimit(self._state.hosts, stop_at):
                proposal = self._decide(unit)
        except DeadlineExceeded as error:
            self._work = math.inf
            return Proposal(refusal=Failed.of(error, self._state.shard))
        except AdviceNeeded as needed:
            self.advice_requests.append(needed.advice_request)
            return None
        except (Conflict, InvalidInput, PluginFailed) as error:
            if isinstance(error, PluginFailed):
                LOG.exception("Request %r: %s", unit.requests[0].id, error)
            requeue_on = RequeueOn.ANY_CHANGE if isinstance(error, Conflict) else RequeueOn.BACKOFF
            return Proposal(refusal=Failed.of(error, self._state.shard), requeue_on=requeue_on)
        finally:
            self._set_aside(usable, 1)
        if proposal.plans and not self._message.check_only:
            self._record_plans(unit, proposal, usable)
        return proposal

    def _record_plans(self, unit: SchedulingUnit, proposal: Proposal, usable: Sequence[NominatedCapacity]) -> None:
        """Record the plans' effects on quotas and nominations, so that the later units of the message see them."""
        self._preemption_failures.clear()
        nominees = self._state.hosts.nominees
        # If the unit preempted instances earlier, the queue already counts the unit in its project's quota usage.
        has_preempted = any(each.preempts and each.ticket in unit.tickets for each in usable)
        for request, selections in ((plan.request, plan.selections) for plan in proposal.plans):
            if not has_preempted and (proposal.victims or not proposal.refusal):
                self._charged.setdefault(request.project, []).extend([request] * len(selections))
            nominees.remove(request)
            for selection in selections if proposal.victims else ():
                nominees.add(Nominee(request, selection.node.host, selection.node.labels))
        if usable:
            node_ids = {selection.node.id for plan in proposal.plans for selection in plan.selections}
            self._displace(displaced_by(usable, unit.tickets, node_ids))

    def _decide(self, unit: SchedulingUnit) -> Proposal:
        if unit.quota_shortfall:
            proposal = self._handle_over_quota(unit, unit.quota_shortfall)
            # A gang can span shards. Even if preemption in this shard cannot free the quota, preemption in one of the
            # gang's later shards might. Only in that case, go on and look for hosts in this shard.
            if proposal.plans or not (unit.may_preempt and unit.has_later_shards):
                return proposal
        outcome = self._place(unit.requests)
        if isinstance(outcome, GangFailure):
            return self._handle_no_fit(unit, outcome)
        with ExitStack() as undo_if_refused:
            undo_if_refused.callback(self._planner.withdraw, outcome)
            proposal = Proposal(tuple(outcome))
            if not self._message.check_only:
                frameworks = [self._planner.engine(plan.request).framework for plan in outcome]
                proposal = self._bindings.reserve(proposal, frameworks, self._message)
            if proposal.plans:
                self._undo.push(undo_if_refused.pop_all())
            return proposal

    def _place(self, requests: Sequence[Request]) -> list[Plan] | GangFailure:
        outcome = self._planner.place(requests)
        has_many_instances = len(requests) > 1 or len(requests[0].instances) > 1
        if not (isinstance(outcome, GangFailure) and has_many_instances and self._planner.preemption_plugins):
            return outcome
        # The greedy planner can miss a placement, so search exhaustively. Otherwise instances could be preempted for a
        # unit that already fits, or a preemptor could still be refused after its victims have left.
        search = Backtracking(self._planner, requests)
        plans = search.place()
        self._work += search.steps
        return plans or outcome

    def _handle_over_quota(self, unit: SchedulingUnit, shortfall: QuotaShortfall) -> Proposal:
        refusal = Refused(shard=self._state.shard, error=ErrorCode.OVER_QUOTA, message=shortfall.message, funnel=())
        proposal = Proposal(
            refusal=refusal,
            requeue_on=RequeueOn.RELEASE,
            unplaced_ids=tuple(request.id for request in unit.requests),
            could_preempt=bool(self._planner.preemption_plugins),
            has_stale_nomination=self._has_stale_nomination(unit),
        )
        if not (proposal.could_preempt and unit.may_preempt):
            return proposal
        shortfall = shortfall.adjusted(added=self._charged.get(unit.requests[0].project, ())) or shortfall
        if isinstance(eviction := self._preempt(unit, shortfall.amounts), Eviction):
            return self._propose_eviction(proposal, eviction)
        return replace(proposal, refusal=replace(refusal, message=f"{refusal.message}. {eviction}"))

    def _handle_no_fit(self, unit: SchedulingUnit, failure: GangFailure) -> Proposal:
        depends_on_instances = failure.requeue_on > RequeueOn.HOST_CHANGE
        could_preempt = depends_on_instances and bool(self._planner.preemption_plugins)
        no_fit = failure.no_fit
        proposal = Proposal(
            refusal=no_fit.to_refusal(failure.requests[0]),
            # If the unit could preempt, retry it after any change. The unit may then need fewer victims, or a
            # disruption budget may allow more.
            requeue_on=max(failure.requeue_on, RequeueOn.ANY_CHANGE) if could_preempt else failure.requeue_on,
            unplaced_ids=tuple(request.id for request in failure.requests),
            applies_to_identical_requests=failure.requeue_on <= RequeueOn.FREE_CAPACITY,
            could_preempt=could_preempt,
            could_nominate=failure.could_nominate,
            has_stale_nomination=self._has_stale_nomination(unit),
        )
        if could_preempt and unit.may_preempt and len(self._occupancy):
            if isinstance(eviction := self._preempt(unit, {}), Eviction):
                return self._propose_eviction(proposal, eviction)
            no_fit = no_fit.with_remark(eviction)
            proposal = replace(proposal, refusal=no_fit.to_refusal(failure.requests[0]))
        if failure.could_nominate and unit.may_nominate:
            # Nominate the nodes that are closest to fitting, where the unit waits for instances to end on their own.
            plans = plan_for_reservation(self._planner, unit.requests, cache(self._queue.instances_on))
            if plans:
                return self._nominate(proposal, plans, ())
        if proposal.applies_to_identical_requests:
            proposal = replace(proposal, applies_to_any_labels=self._lacks_capacity(unit, could_preempt=could_preempt))
            self._cached_refusals[_refusal_key(unit)] = _CachedRefusal(unit, proposal, no_fit)
        return proposal

    def _lacks_capacity(self, unit: SchedulingUnit, *, could_preempt: bool) -> bool:
        """Return whether a request would lack capacity whatever its labels, even if all possible victims left."""
        request, *others = unit.requests
        if others or not request.labels:
            return False

        def available(name: str) -> Vector:
            free = self._state.hosts.free(name)
            may_have_victims = could_preempt and unit.may_preempt
            return free + self._occupancy.freeable(name, unit.priority, math.inf) if may_have_victims else free

        fitting = count_fitting(self._state.hosts, available, request.resources)
        # A filter from another package may read the labels, so it may allow other nodes for other labels.
        if not self._planner.engine(request).framework.has_external_filters:
            fitting = fitting[self._planner.eligible_nodes(request)]
        return bool(fitting.sum() < len(request.instances))

    def _preempt(self, unit: SchedulingUnit, quota_shortfall: Mapping[str, int]) -> Eviction | str:
        key = _refusal_key(unit), *quota_shortfall.items()
        if remark := self._preemption_failures.get(key):
            return remark
        planner = EvictionPlanner(self._planner, self._occupancy)
        outcome = planner.preempt(unit.requests, unit.priority, quota_shortfall)
        self._work += planner.work
        if isinstance(outcome, str):
            self._preemption_failures[key] = outcome
        return outcome

    def _propose_eviction(self, proposal: Proposal, eviction: Eviction) -> Proposal:
        requeue_on = max(proposal.requeue_on, RequeueOn.ANY_CHANGE)
        proposal = replace(proposal, victims=tuple(eviction.victims), requeue_on=requeue_on)
        return self._nominate(proposal, eviction.plans, eviction.whole_nodes)

    def _has_stale_nomination(self, unit: SchedulingUnit) -> bool:
        """Return whether the unit has preempted instances on a node that now rejects all of the unit's requests."""
        hosts = self._state.hosts
        nominations = (each for each in self._nominations if each.preempts and each.ticket in unit.tickets)
        rows = [hosts.row_of(node) for nomination in nominations if (node := hosts.node_by_id(nomination.node_id))]
        return any(not any(self._planner.eligible_nodes(request)[row] for request in unit.requests) for row in rows)

    @cached_property
    def _occupancy(self) -> Occupancy:
        priority = max(unit.priority for unit in self._message.units if unit.may_preempt)
        candidates = self._preemptible.candidates(priority)
        hosts = self._state.hosts
        return Occupancy(hosts, candidates.instances, *candidates.notified_victims, candidates.budget_statuses)

    def _nominate(self, proposal: Proposal, plans: Sequence[Plan], whole_nodes: Iterable[int]) -> Proposal:
        """Propose a nomination, and record it in the host table so that later units cannot use the capacity."""
        hosts = self._state.hosts
        nominated = [(selection.node, plan.request.resources) for plan in plans for selection in plan.selections]
        # If a node has a NUMA topology, nominate the whole node. Nominating only amounts would not stop other
        # instances from taking the particular CPUs, pages or devices that the unit needs.
        whole_nodes = sorted({*whole_nodes, *(node.id for node, _ in nominated if node.topology)})
        whole = filter(None, map(hosts.node_by_id, whole_nodes))
        nominated += [(node, {name: resource.capacity for name, resource in node.resources.items()}) for node in whole]
        for node, amounts in nominated:
            hosts.nominate(node, amounts)
            self._undo.callback(hosts.nominate, node, amounts, -1)
        return replace(proposal, plans=tuple(plans), whole_nodes=tuple(whole_nodes))

    def _displace(self, displaced: Sequence[NominatedCapacity]) -> None:
        self._nominations = [nomination for nomination in self._nominations if nomination not in displaced]
        self._cached_refusals.clear()
        self._set_aside(displaced, -1)
        self._undo.callback(self._set_aside, displaced, 1)

    def _set_aside(self, nominations: Iterable[NominatedCapacity], sign: int) -> None:
        """Set the nominations' capacity aside in the host table, or free it if `sign` is -1."""
        hosts = self._state.hosts
        for nomination in nominations:
            if node := hosts.node_by_id(nomination.node_id):
                hosts.nominate(node, nomination.amounts, sign)

    def _count_other_shards(self, plans: Iterable[Plan]) -> None:
        """Add other shards' plans to the server group and topology counts.

        No undo is needed, because the counts are read again for each message.
        """
        hosts = self._state.hosts
        for plan in plans:
            for selection in plan.selections:
                if plan.request.group:
                    hosts.group(plan.request).add(plan.request.group, selection.node.host)
                    hosts.group(plan.request).shard_of.setdefault(selection.node.host, _OTHER_SHARD)
                hosts.domains.topology_counts.add(plan.request, selection.node.host, selection.node.labels)

    def _most_free(self) -> dict[str, float]:
        """Return the largest free amount on any node, for each resource class in a cached refusal's requests."""
        hosts = self._state.hosts
        names = {
            name
            for cached in self._cached_refusals.values()
            for each in cached.unit.requests
            for name in each.resources
        }
        # The queue does not retry a request that needs more than these amounts. Nominated capacity does not count as
        # free, but a higher-priority request may be able to use it. So if any capacity is nominated, report no amounts.
        if not len(hosts) or hosts.has_nominations.any():
            return {}
        return {name: float(hosts.free(name).max()) for name in names}


class _CachedRefusal(NamedTuple):
    """A refused unit. Later units with identical requests get the same refusal without a search."""

    unit: SchedulingUnit
    proposal: Proposal
    no_fit: NoFit

    def for_unit(self, unit: SchedulingUnit) -> Proposal:
        counterparts = {cached.id: request for cached, request in zip(self.unit.requests, unit.requests, strict=True)}
        unplaced = [counterparts[request_id] for request_id in self.proposal.unplaced_ids]
        refusal = self.no_fit.to_refusal(unplaced[0])
        return replace(self.proposal, refusal=refusal, unplaced_ids=tuple(request.id for request in unplaced))


def _refusal_key(unit: SchedulingUnit) -> object:
    """Return a key that is equal for units that would get the same refusal."""
    permissions = unit.usable_nominations, unit.may_preempt, unit.may_nominate
    return shapes_of(unit.requests), unit.priority, unit.quota_shortfall is None, *permissions
