"""Decides the next step of a move that has not ended, from its record and from Nova's state. Nothing here does I/O.

A move is shardsched's record of a migration that it asked for. `drain --apply` and `rebalance --apply` start moves. The
decision does not depend on which run started the move, so if a run is killed, a new run can continue its moves.
"""

from typing import Final, NamedTuple

from shardsched.adapters.nova.migration.migrations import ENDED_STATUSES, MOVING_TASK_STATES, Migration, ServerProgress
from shardsched.model.reports.moves import MoveRecord, MoveStatus

# If Nova has not acted on a call to its API after this long, the call was lost or never sent. This period is longer
# than the call's time-out.
START_SECONDS: Final = 90.0
_ABORTABLE_STATUSES: Final = ("queued", "preparing", "running")


class ConfirmMigration(NamedTuple):
    """The step that asks Nova to confirm a cold migration that has finished."""

    migration: Migration


class AbortMigration(NamedTuple):
    """The step that asks Nova to abort a live migration that is past its deadline."""

    migration: Migration


class EndMove(NamedTuple):
    """The step that records the move's final status in the ledger."""

    status: MoveStatus
    message: str = ""


def next_step(
    move: MoveRecord, server: ServerProgress | None, now: float
) -> ConfirmMigration | AbortMigration | EndMove | None:
    """Return the step, or None to wait. `server` is None if the server has been deleted."""
    if server is None:
        return EndMove(MoveStatus.CANCELLED, "the server was deleted")
    newer_migrations = [migration for migration in server.migrations if migration.id > move.previous_migration]
    is_being_moved = server.task_state in MOVING_TASK_STATES
    if not newer_migrations:
        # If the server's task state says that it is being moved, keep waiting. A busy conductor can create the
        # migration long after that state is set.
        is_call_lost = now > move.started_at + START_SECONDS and not is_being_moved
        return EndMove(MoveStatus.FAILED, "Nova did not start a migration") if is_call_lost else None
    migration = newer_migrations[0]
    if not _belongs_to(migration, move, server):
        return EndMove(MoveStatus.CANCELLED, "somebody else started a migration of the server")
    if migration.status in ENDED_STATUSES:
        # Nova ends the migration just before it updates the server. Wait for that update, because the next plan must
        # see the updated server.
        awaits_server_update = len(newer_migrations) == 1 and (is_being_moved or server.vm_state == "resized")
        return None if awaits_server_update and now < move.deadline else _end_step(move, migration, server)
    # The migration has not ended, so the server should look busy. A server is briefly idle just as its migration ends.
    # But if the server stays idle, somebody has reset its state.
    is_idle = not is_being_moved and server.vm_state != "resized"
    if len(newer_migrations) > 1 or (is_idle and now > move.deadline + START_SECONDS):
        return EndMove(MoveStatus.FAILED, f"Nova left the migration in the status {migration.status}")
    if migration.status == "finished" and server.vm_state == "resized" and not server.task_state:
        return ConfirmMigration(migration)
    if move.is_live and is_being_moved and now > move.deadline and migration.status in _ABORTABLE_STATUSES:
        return AbortMigration(migration)
    return None


def _belongs_to(migration: Migration, move: MoveRecord, server: ServerProgress) -> bool:
    """Return whether the move caused the migration.

    This must be inferred, because a migration's row does not have the id of the API request.
    """
    kind = "live-migration" if move.is_live else "migration"
    if (migration.kind, migration.source) != (kind, move.source):
        return False
    if migration.destination not in (None, move.destination):
        return False
    if move.request_id is None:
        # `request_id` comes from Nova's reply. No reply was stored, so the run may have been killed before it called
        # Nova. Assume that the move caused the migration only if Nova created it soon after the move started.
        return migration.created_at < move.started_at + START_SECONDS
    # The move's call can fail before Nova creates a migration, so this migration may be from a later call. Nova accepts
    # a call only when no migration is in progress, so a migration in progress belongs to the newest call. A migration
    # that has ended cannot be checked in this way, and is assumed to belong to the move.
    return migration.status in ENDED_STATUSES or server.last_request_id == move.request_id


def _end_step(move: MoveRecord, migration: Migration, server: ServerProgress) -> EndMove:
    if migration.status in ("completed", "confirmed"):
        return EndMove(MoveStatus.COMPLETED)
    # `called_at` is set once shardsched has asked Nova to abort the migration.
    if migration.status == "cancelled" and move.called_at is not None:
        return EndMove(MoveStatus.TIMED_OUT, f"it was aborted after {move.deadline - move.started_at:,.0f} s")
    if migration.status in ("cancelled", "reverted"):
        return EndMove(MoveStatus.CANCELLED, f"Nova or somebody else {migration.status} the migration")
    fault = server.last_fault
    has_fault = fault is not None and fault.created_at >= migration.created_at
    cause = fault.message.strip() if fault and has_fault else f"Nova gave no cause; see the log of {move.source}"
    return EndMove(MoveStatus.FAILED, f"the server is now in error: {cause}" if server.vm_state == "error" else cause)
