"""Handles a `select_destinations` call: picks hosts, claims them, and confirms their holds.

A hold is a temporary claim in the ledger, which is shardsched's database. The ledger's copy of Nova's state is
refreshed by sync passes. A quick pass reads only Placement, the services, the cells and the aggregates.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from shardsched.adapters.nova.objects.request_spec import RequestSpec
from shardsched.adapters.nova.refusals import Refusal, Unsupported
from shardsched.adapters.nova.request_spec.translation import Translation
from shardsched.adapters.nova.scheduling import tenant_messages
from shardsched.adapters.nova.scheduling.operations import UNKNOWN_MOVE, infer_operation
from shardsched.adapters.nova.scheduling.refresh import needs_only_quick_pass
from shardsched.adapters.nova.scheduling.selections import NodeSelection, NodeSelections, NumaLimits
from shardsched.concurrency.coalescer import Coalescer
from shardsched.concurrency.retry import Backoff
from shardsched.conf.settings import RouterSettings
from shardsched.constraints.registry import dependencies_of
from shardsched.db.claims.holds import Hold, Holds, NodeRef
from shardsched.model.decision import Decision, Failed, Placed, Refused
from shardsched.model.errors import ErrorCode, SchedulerError, Unreachable
from shardsched.model.numa.guest import Guest
from shardsched.model.reports.history import Operation
from shardsched.model.requests.request import Flavor, Request

_TRANSIENT_ERRORS = (ErrorCode.SHARD_UNAVAILABLE, ErrorCode.OVERLOADED, ErrorCode.UNREACHABLE)
_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 0.5
# After this many attempts whose nodes turned out to be unusable, the next attempt waits for a sync pass.
_UNUSABLE_ATTEMPTS_PER_SYNC = 4
_MAX_SYNCS = 3
# A request can be refused in two ways: the router returns Refused, or the translation raises Refusal.
_AnyRefusal = Refused | Refusal


@dataclass(frozen=True)
class SelectCall:
    """The arguments of one `select_destinations` call."""

    spec: RequestSpec
    instances: Sequence[str] | None  # The UUIDs to claim for. None if Nova makes the claims itself.
    request_id: str
    project: str | None
    user: str | None
    wants_alternates: bool
    deadline: float  # On the monotonic clock.
    global_id: str  # The global request id, which is passed on to Placement.


class NodesUnusable(Exception):
    """Raised when the chosen `nodes`, given by uuid, turn out to be unusable. Nothing was claimed."""

    def __init__(self, nodes: Sequence[str]) -> None:
        self.nodes = nodes


class TrackedCall(Protocol):
    """Schedules one call through the router, and records all of its attempts as one entry in the history."""

    operation: Operation

    @property
    def refusals(self) -> Sequence[Refused | Failed]: ...

    @property
    def request(self) -> Request: ...

    def schedule(self, request: Request, deadline: float) -> Decision: ...

    def fail(self, code: ErrorCode, message: str) -> None: ...

    def end(self) -> None: ...


class SchedulingRouter(Protocol):
    settings: RouterSettings

    def track(self, placeholder: Request, operation: Operation) -> TrackedCall: ...


class ClaimBackend(Protocol):
    """The system of record for claims, which is either Placement or the ledger (shardsched's database)."""

    def translate(self, call: SelectCall) -> Translation: ...

    def identify_move(self, call: SelectCall, request: Request, move: Operation) -> Operation:
        """Return the kind of move that the call is for. If the kind is unknown, return the argument `move`.

        Never raises SchedulerError.
        """

    def wait_for_sync(self, deadline: float, *, is_quick_pass: bool) -> str:
        """Wait until all earlier changes have reached the ledger. Return a note about unreachable cells, or ''."""

    def check_hosts(self, call: SelectCall, translation: Translation, holds: Sequence[Hold]) -> Sequence[Hold]:
        """Drop alternates that have gone out of service. Raise NodesUnusable if a chosen host is out of service."""

    def claim(self, call: SelectCall, translation: Translation, holds: Sequence[Hold]) -> Sequence[NodeSelection]:
        """Claim the hosts and confirm the holds. After any error other than Unreachable, nothing has been claimed."""


class NoHost(Exception):
    """Raised when no host fits the request. The exception's text is for the log, and `tenant_message` for the user.

    If the hosts of unreachable cells were left out, `note` says so. Otherwise it is empty.
    """

    def __init__(self, refusal: _AnyRefusal, tenant_message: str, note: str) -> None:
        super().__init__(refusal.message if isinstance(refusal, Refused) else str(refusal))
        self.refusal, self.tenant_message, self.note = refusal, tenant_message, note


class _RouterFailure(SchedulerError):
    """Raised when the router returns `Failed`. The TrackedCall has already recorded that failure."""


class _TransientRouterFailure(Unreachable, _RouterFailure):
    """A router failure that a retry may overcome."""


class DestinationSelector:
    def __init__(self, router: SchedulingRouter, holds: Holds, backend: ClaimBackend) -> None:
        self._router, self._holds, self._backend = router, holds, backend
        self._find_holds = Coalescer(holds.find)

    def select(self, call: SelectCall) -> NodeSelections:
        """Return the hosts of each instance, and record the outcome in the history. Raises NoHost or SchedulerError."""
        tracked = self._track(call)
        try:
            return self._select_with_retries(call, tracked)
        except NoHost as error:
            # A Refused came from the router, so `tracked` has already recorded it, with its per-filter host counts.
            if not isinstance(error.refusal, Refused):
                is_unsupported = isinstance(error.refusal, Unsupported)
                tracked.fail(ErrorCode.INVALID_REQUEST if is_unsupported else ErrorCode.NO_VALID_HOST, str(error))
            raise
        except SchedulerError as error:
            if not isinstance(error, _RouterFailure):
                tracked.fail(error.code, str(error))
            raise
        except Exception as error:
            tracked.fail(ErrorCode.INTERNAL_ERROR, f"the router failed with {type(error).__name__}; see its log")
            raise
        finally:
            tracked.end()

    def record_dropped(self, call: SelectCall, reason: str) -> None:
        """Record in the history that a call was not scheduled, because its caller has gone."""
        tracked = self._track(call)
        tracked.fail(ErrorCode.DEADLINE_EXCEEDED, reason)
        tracked.end()

    def _track(self, call: SelectCall) -> TrackedCall:
        instances = tuple(call.instances or filter(None, [call.spec.instance_uuid]))
        flavor, zone = Flavor(call.spec.flavor.name), call.spec.availability_zone or None
        placeholder = Request(instances, {}, call.request_id, flavor, project=call.project, zone=zone)
        return self._router.track(placeholder, infer_operation(call.spec, wants_alternates=call.wants_alternates))

    def _select_with_retries(self, call: SelectCall, tracked: TrackedCall) -> NodeSelections:
        """Retry after transient errors and unusable nodes. A refusal is final only if it recurs after a sync pass."""
        unusable_nodes: set[str] = set()
        unusable_attempts, sync_count, cells_note, has_had_full_pass = 0, 0, "", False
        # Nova never repeats a call, so transient errors are retried here.
        backoff = Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, deadline=call.deadline)
        while True:
            try:
                outcome = self._attempt(call, unusable_nodes, tracked)
            except NodesUnusable as unusable:
                if not backoff.pause():
                    raise SchedulerError("the chosen hosts kept filling up or going out of service") from None
                unusable_nodes.update(unusable.nodes)
                unusable_attempts += 1
                if unusable_attempts % _UNUSABLE_ATTEMPTS_PER_SYNC == 0:
                    self._backend.wait_for_sync(call.deadline, is_quick_pass=True)
                continue
            except Unreachable:
                if not backoff.pause():
                    raise
                continue
            if not isinstance(outcome, _AnyRefusal):
                self._identify_move(call, tracked)
                return outcome
            # Stale data may have caused the refusal, so sync and retry. For some refusals a quick pass is enough.
            is_quick_pass = isinstance(outcome, Refused) and needs_only_quick_pass(
                tracked.request, [outcome, *tracked.refusals]
            )
            has_had_needed_pass = sync_count > 0 and (is_quick_pass or has_had_full_pass)
            # This attempt excluded `unusable_nodes`. A node that Placement found too full for several instances
            # may still fit one, so sync and try those nodes again before refusing.
            is_refusal_final = has_had_needed_pass and (not unusable_nodes or sync_count >= _MAX_SYNCS)
            if is_refusal_final or isinstance(outcome, Unsupported):
                if isinstance(outcome, Refused):
                    self._identify_move(call, tracked)
                raise NoHost(outcome, self._describe_for_tenant(call, outcome, tracked), cells_note)
            sync_count, has_had_full_pass = sync_count + 1, has_had_full_pass or not is_quick_pass
            cells_note = self._backend.wait_for_sync(call.deadline, is_quick_pass=is_quick_pass)
            unusable_nodes.clear()

    def _identify_move(self, call: SelectCall, tracked: TrackedCall) -> None:
        if tracked.operation.name == UNKNOWN_MOVE and self._router.settings.history_size:
            tracked.operation = self._backend.identify_move(call, tracked.request, tracked.operation)

    def _attempt(self, call: SelectCall, excluded: set[str], tracked: TrackedCall) -> NodeSelections | _AnyRefusal:
        try:
            translation = self._backend.translate(call)
        except Refusal as refusal:
            return refusal
        if excluded:
            translation = translation.excluding(excluded)
        decision = tracked.schedule(translation.request, call.deadline)
        if isinstance(decision, Failed):
            raise (_TransientRouterFailure if decision.error in _TRANSIENT_ERRORS else _RouterFailure)(decision.message)
        if isinstance(decision, Refused):
            return decision
        if translation.overrides.claim_mode == "none":
            holds = self._backend.check_hosts(call, translation, self._look_up_nodes(decision))
            selections: Sequence[NodeSelection] = [_selection(translation, hold, hold.node) for hold in holds]
        else:
            if (stored_holds := self._find_holds(translation.request)) is None:
                raise NodesUnusable(())  # The holds are gone. No node is at fault, so the retry excludes none.
            try:
                holds = self._backend.check_hosts(call, translation, stored_holds)
                selections = self._backend.claim(call, translation, holds)
            except (NodesUnusable, SchedulerError) as error:
                # After Unreachable the hold is kept, so that a retry gets the same hosts. Without a retry, `nova sync`
                # confirms or drops the hold according to Placement's allocations.
                if not isinstance(error, Unreachable):
                    self._holds.drop([translation.request])
                raise
        # Nova claims an alternate without calling the scheduler, and nova-compute's late check of server groups does
        # not know shardsched's constraints. A request therefore gets no alternates if one of those constraints depends
        # on where other instances are.
        gives_alternates = call.wants_alternates and not dependencies_of(translation.request).can_exclude_hosts
        choices = [
            [selection, *(_selection(translation, hold, node) for node in hold.alternates if gives_alternates)]
            for selection, hold in zip(selections, holds, strict=True)
        ]
        guest = holds[0].guest or translation.overrides.guest  # The server's NUMA and PCI needs.
        if guest and guest.cells and guest.applies_allocation_ratios:
            return self._with_limits(choices, guest)
        return choices

    def _describe_for_tenant(self, call: SelectCall, refusal: _AnyRefusal, tracked: TrackedCall) -> str:
        if not isinstance(refusal, Refused):
            return tenant_messages.describe_error(refusal, in_detail=False)
        if not self._router.settings.detailed_faults:
            return tenant_messages.describe_refusal(refusal, tracked.request.resources)
        group, group_shards = call.spec.instance_group, set()
        # The last step of a funnel (the host count after each filter) is the one that removed the last hosts.
        if group and "affinity" in (group.policy, *group.policies) and refusal.funnel[-1].step == "group":
            group_shards = {node.shard for node in self._holds.nodes(hosts=list(group.hosts))}
        return tenant_messages.describe_refusal_in_detail(refusal, group_shards, shards_tried=len(tracked.refusals))

    def _with_limits(self, choices: NodeSelections, guest: Guest) -> NodeSelections:
        """Add to each selection the NUMA limits that its compute node must apply."""
        node_ids = {choice.node.id for instance_choices in choices for choice in instance_choices}
        reports = self._holds.numa_reports(list(node_ids))
        limits = {
            node_id: NumaLimits(report.cpu_ratio, report.ram_ratio, guest.networks)
            for node_id, report in reports.items()
            if report.cells
        }
        return [
            [choice._replace(limits=limits.get(choice.node.id)) for choice in instance_choices]
            for instance_choices in choices
        ]

    def _look_up_nodes(self, decision: Placed) -> tuple[Hold, ...]:
        """Return the chosen nodes in the form of holds, for a call that claims nothing."""
        uuids = {uuid for placement in decision.placements for uuid in placement.nodes}
        nodes = {node.uuid: node for node in self._holds.nodes(uuids=list(uuids))}
        if deleted_nodes := uuids - nodes.keys():
            raise NodesUnusable(list(deleted_nodes))
        nodes_by_instance = (
            (placement.instance, [nodes[uuid] for uuid in placement.nodes]) for placement in decision.placements
        )
        return tuple(
            Hold(instance, node, tuple(alternates), confirmed=False)
            for instance, (node, *alternates) in nodes_by_instance
        )


def _selection(translation: Translation, hold: Hold, node: NodeRef) -> NodeSelection:
    return NodeSelection(node, translation.allocation_request(node.uuid, hold.allocations))
