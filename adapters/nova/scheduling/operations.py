"""Infers the operation for which Nova asks for a host. A call does not name it, but each one sets different fields."""

from shardsched.adapters.nova.objects.request_spec import RequestSpec
from shardsched.db.ledger import Ledger
from shardsched.model import host_states
from shardsched.model.history import Operation
from shardsched.model.request import Request

UNKNOWN_MOVE = "move"


def infer_operation(spec: RequestSpec, *, wants_alternates: bool) -> Operation:
    """Return what the call alone shows. To tell one kind of move from another, use `identify_move`."""
    destination = spec.requested_destination
    if spec.is_rebuild:
        return Operation("rebuild", next(iter(spec.force_hosts), destination.host))
    if spec.ignore_hosts:
        # A live migration appends the hosts that it has tried, so the source is always first.
        return Operation(UNKNOWN_MOVE, spec.ignore_hosts[0])
    if not (destination.cell or destination.allow_cross_cell_move):
        return Operation("boot")
    return Operation(UNKNOWN_MOVE if wants_alternates else "unshelve")


def identify_move(ledger: Ledger, request: Request, source_host: str | None, *, wants_alternates: bool) -> Operation:
    """Identify a move from its translated request, with at most one read of the ledger."""
    if not wants_alternates:
        # Nova evacuates only from a host that is down, and migrates live only from a host that is up.
        is_down = {host_states.DOWN, host_states.FORCED_DOWN} & {*ledger.holds.states_of_host(source_host or "")}
        return Operation("evacuate" if is_down else "live-migrate", source_host)
    if request.overrides.source_host:
        return Operation("migrate", request.overrides.source_host)
    # The translation omits the source if the flavor changes, or if a host is named, which a resize cannot do.
    instance = request.instances[0]
    if source_host := source_host or ledger.hosts_of([instance]).get(instance):
        return Operation("migrate" if request.host else "resize", source_host)
    return Operation(UNKNOWN_MOVE)
