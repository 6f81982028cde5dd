"""Infers the operation, such as a boot or an evacuation, for which Nova asks for a host.

A `select_destinations` call does not name its operation, but each operation sets different fields of the RequestSpec.
Among the moves, only a cold migration and a resize ask for alternates (alternate hosts to try if the first one fails).
"""

from shardsched.adapters.nova.mirror.service_check import ServiceChecker, UnavailableReason
from shardsched.adapters.nova.objects.request_spec import RequestSpec
from shardsched.db.ledger import Ledger
from shardsched.model.hosts import host_states
from shardsched.model.reports.history import Operation
from shardsched.model.requests.request import Request

# The name of an operation that moves a server, when the call does not show which kind of move it is.
UNKNOWN_MOVE = "move"


def infer_operation(spec: RequestSpec, *, wants_alternates: bool) -> Operation:
    """Infer the operation from the call alone. If it is UNKNOWN_MOVE, `identify_move_*` may find the kind of move."""
    destination = spec.requested_destination
    if spec.is_rebuild:
        return Operation("rebuild", next(iter(spec.force_hosts), destination.host))
    if spec.ignore_hosts:
        # Nova puts the source host first. Any later entries are destinations that a live migration has already tried.
        return Operation(UNKNOWN_MOVE, spec.ignore_hosts[0])
    # Nova's conductor names a cell, or allows a cross-cell move, only for a server that already exists.
    if not (destination.cell or destination.allow_cross_cell_move):
        return Operation("boot")
    return Operation(UNKNOWN_MOVE if wants_alternates else "unshelve")


def identify_move_without_alternates(ledger: Ledger, checker: ServiceChecker, source_host: str) -> Operation:
    """Decide whether a move is an evacuation or a live migration.

    Nova evacuates only from a host that is down, and live-migrates only from a host that is up.
    """
    # `checker` reads the service from the cell's database. shardsched's own copy is not enough, because an evacuation
    # often starts before that copy shows the host as forced down.
    nodes = ledger.holds.nodes(hosts=[source_host])
    reasons = checker.find_unavailable(nodes).get(source_host, UnavailableReason(0))
    if not nodes or reasons & (UnavailableReason.CELL_DEAD | UnavailableReason.DELETED):
        return Operation(UNKNOWN_MOVE, source_host)
    is_down = UnavailableReason.FORCED_DOWN in reasons or host_states.DOWN in ledger.holds.states_of_host(source_host)
    return Operation("evacuate" if is_down else "live-migrate", source_host)


def identify_move_with_alternates(ledger: Ledger, request: Request, source_host: str | None) -> Operation:
    """Decide whether a move is a cold migration or a resize.

    The `source_host` argument comes from Nova's call, so it is newer than `overrides.source_host` and the host in
    shardsched's database. Those two supply the source host only if the argument is None.
    """
    # The translator sets `overrides.source_host` only if a move keeps its flavor and names no destination.
    if request.overrides.source_host:
        return Operation("migrate", source_host or request.overrides.source_host)
    # Only a cold migration can name a destination (`request.host`). If none is named, assume that the flavor changes.
    instance = request.instances[0]
    if source_host := source_host or ledger.hosts_of([instance]).get(instance):
        return Operation("migrate" if request.host else "resize", source_host)
    return Operation(UNKNOWN_MOVE)
