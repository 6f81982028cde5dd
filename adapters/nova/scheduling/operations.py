"""Infers the operation for which Nova asks for a host. A call does not name it, but each one sets different fields."""

from shardsched.adapters.nova.mirror.service_check import ServiceChecker, UnavailableReason
from shardsched.adapters.nova.objects.request_spec import RequestSpec
from shardsched.db.ledger import Ledger
from shardsched.model import host_states
from shardsched.model.history import Operation
from shardsched.model.request import Request

UNKNOWN_MOVE = "move"


def infer_operation(spec: RequestSpec, *, wants_alternates: bool) -> Operation:
    """Return what the call alone shows. The other functions tell one kind of move from another."""
    destination = spec.requested_destination
    if spec.is_rebuild:
        return Operation("rebuild", next(iter(spec.force_hosts), destination.host))
    if spec.ignore_hosts:
        # A live migration appends the hosts that it has tried, so the source is always first.
        return Operation(UNKNOWN_MOVE, spec.ignore_hosts[0])
    if not (destination.cell or destination.allow_cross_cell_move):
        return Operation("boot")
    return Operation(UNKNOWN_MOVE if wants_alternates else "unshelve")


def identify_move_without_alternates(ledger: Ledger, checker: ServiceChecker, source_host: str) -> Operation:
    """Nova evacuates only from a host that is down, and migrates live only from a host that is up."""
    # An evacuation often follows the forcing down of its host so closely that the mirror does not show that yet.
    nodes = ledger.holds.nodes(hosts=[source_host])
    reasons = checker.find_unavailable(nodes).get(source_host, UnavailableReason(0))
    if not nodes or reasons & (UnavailableReason.CELL_DEAD | UnavailableReason.DELETED):
        return Operation(UNKNOWN_MOVE, source_host)
    is_down = UnavailableReason.FORCED_DOWN in reasons or host_states.DOWN in ledger.holds.states_of_host(source_host)
    return Operation("evacuate" if is_down else "live-migrate", source_host)


def identify_move_with_alternates(ledger: Ledger, request: Request, source_host: str | None) -> Operation:
    """Tell a cold migration from a resize. `source_host` is from the call, so it is newer than the mirror's."""
    if request.overrides.source_host:
        return Operation("migrate", source_host or request.overrides.source_host)
    # The translation omits the source if the flavor changes, or if a host is named, which a resize cannot do.
    instance = request.instances[0]
    if source_host := source_host or ledger.hosts_of([instance]).get(instance):
        return Operation("migrate" if request.host else "resize", source_host)
    return Operation(UNKNOWN_MOVE)
