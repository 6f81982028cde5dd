"""Starts, confirms and aborts migrations in Nova, and records how each one ends.

A "move" is the record that shardsched stores for each migration that it asks Nova for. An "open" move has not ended
yet. All state is in the ledger (shardsched's database) and in Nova, and none is kept here.
"""

from collections.abc import Callable
from typing import Final, NamedTuple

from shardsched.adapters.nova.databases.nova_databases import NovaDatabases
from shardsched.adapters.nova.migration.compute_api import CallRejected, ComputeApi
from shardsched.adapters.nova.migration.migrations import MigrationState, read_migration_state
from shardsched.adapters.nova.migration.next_step import AbortMigration, ConfirmMigration, EndMove, next_step
from shardsched.adapters.nova.migration.start_order import PlannedMigration, hosts_by_moving_server
from shardsched.db.moves import MoveStore, RecentMoves
from shardsched.model.errors import InvalidInput
from shardsched.model.reports.moves import MoveRecord, MoveStatus

# Nova replies to a confirmation or an abort before it acts on it, so neither call is repeated sooner than this.
_REPEAT_SECONDS: Final = 15.0


class MigrationObservation(NamedTuple):
    """The recent moves in the ledger and the migrations in Nova, as one poll read them."""

    moves: RecentMoves
    nova: MigrationState

    @property
    def hosts_by_moving_server(self) -> dict[str, set[str]]:
        """The source and destination hosts of each server that is being moved."""
        return hosts_by_moving_server(self.nova.in_progress, self.moves.open)


class Migrator:
    def __init__(self, moves: MoveStore, databases: NovaDatabases, api: ComputeApi) -> None:
        self._moves, self._databases, self._api = moves, databases, api

    def observe(self, ended_since: float) -> MigrationObservation:
        # The ledger is read first. If another command starts a move after this read, that move takes the id
        # `moves.next_id`. `self.record` gives its move the same id, and ids are unique, so the ledger rejects a move
        # that was planned from this outdated observation.
        moves = self._moves.since(ended_since)
        return MigrationObservation(
            moves, read_migration_state(self._databases, [move.instance for move in moves.open])
        )

    def advance(self, observation: MigrationObservation, warn: Callable[[str], None]) -> bool:
        """Take the next step of every open move, whichever command started it. Return whether any move ended."""
        has_ended = False
        for move in observation.moves.open:
            if move.cell in observation.nova.cell_errors:
                continue
            step = next_step(move, observation.nova.servers.get(move.instance), observation.moves.read_at)
            if isinstance(step, EndMove):
                self._moves.end(move.id, *step)
                has_ended = True
            elif step is not None and self._moves.try_reserve_call(move.id, _REPEAT_SECONDS):
                self._confirm_or_abort(step, warn)
        return has_ended

    def record(self, planned: PlannedMigration, observation: MigrationObservation, timeout: float) -> MoveRecord | None:
        """Store a move that is about to start.

        Return None if the server's state has changed, or if another command has started a move since `observation`.
        """
        server = read_migration_state(self._databases, [planned.instance]).servers.get(planned.instance)
        # Check the state again, because the owner may have just started a stopped server. Nova would still accept the
        # cold migration, and would shut the server down.
        if server is None or server.task_state or server.vm_state != ("active" if planned.is_live else "stopped"):
            return None
        now = self._moves.now()
        move = MoveRecord(
            **{name: value for name, value in planned._asdict().items() if name != "waits_for"},
            id=observation.moves.next_id,
            started_at=now,
            deadline=now + timeout,
            previous_migration=max((migration.id for migration in server.migrations), default=0),
        )
        return move if self._moves.add(move) else None

    def start(self, move: MoveRecord) -> None:
        """Ask Nova to start the migration.

        If this raises Unreachable, the move stays open, because Nova may have started the migration.
        """
        try:
            request_id = self._api.migrate(move.instance, move.destination, live=move.is_live)
        except (CallRejected, InvalidInput) as error:
            self._moves.end(move.id, MoveStatus.REFUSED, str(error))
            if isinstance(error, InvalidInput):
                raise
        else:
            self._moves.set_request_id(move.id, request_id)

    def _confirm_or_abort(self, step: ConfirmMigration | AbortMigration, warn: Callable[[str], None]) -> None:
        server = step.migration.instance
        try:
            if isinstance(step, ConfirmMigration):
                self._api.confirm(server)
            else:
                self._api.abort(server, step.migration.id)
        except CallRejected as error:
            # The migration has changed since it was read, or its source is down. The move stays open in either case.
            action = "confirm" if isinstance(step, ConfirmMigration) else "abort"
            warn(f"Nova did not {action} the move of {server}: {error}")
