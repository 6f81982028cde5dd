"""Starts migrations and takes each through its steps. The state is in the ledger and in Nova, and none is kept here."""

from contextlib import suppress
from typing import Final, NamedTuple

from shardsched.adapters.nova.databases.nova_databases import NovaDatabases
from shardsched.adapters.nova.migration.compute_api import CallRejected, ComputeApi
from shardsched.adapters.nova.migration.migrations import MigrationState, read_migration_state
from shardsched.adapters.nova.migration.next_step import Abort, Confirm, End, next_step
from shardsched.adapters.nova.migration.start_order import PlannedMigration, busy_hosts
from shardsched.db.moves import Moves, RecentMoves
from shardsched.model.errors import InvalidInput
from shardsched.model.moves import MoveRecord, MoveStatus

# Nova acts on a confirmation or an abort after it has replied, so neither is repeated sooner than this.
_REPEAT_SECONDS: Final = 15.0


class Observation(NamedTuple):
    moves: RecentMoves
    nova: MigrationState

    @property
    def moving(self) -> dict[str, set[str]]:
        return busy_hosts(self.nova.in_progress, self.moves.open)


class Migrator:
    def __init__(self, moves: Moves, databases: NovaDatabases, api: ComputeApi) -> None:
        self._moves, self._databases, self._api = moves, databases, api

    def observe(self, ended_since: float) -> Observation:
        # The ledger is read first. If another run starts a move after that, `start` fails for this observation.
        moves = self._moves.since(ended_since)
        return Observation(moves, read_migration_state(self._databases, [move.instance for move in moves.open]))

    def advance(self, seen: Observation) -> bool:
        """Take the next step of every open move, whichever run started it. Return whether any move ended."""
        has_ended = False
        for move in seen.moves.open:
            if move.cell in seen.nova.cell_errors:
                continue
            step = next_step(move, seen.nova.servers.get(move.instance), seen.moves.read_at)
            if isinstance(step, End):
                self._moves.end(move.id, *step)
                has_ended = True
            elif step is not None and self._moves.claim_call(move.id, _REPEAT_SECONDS):
                # Nova rejects the call if the migration has changed since it was read. The next read shows how.
                with suppress(CallRejected):
                    self._call(step)
        return has_ended

    def record(self, planned: PlannedMigration, seen: Observation, timeout: float) -> MoveRecord | None:
        """Store a move that is about to start. Return None if another run has started a move since `seen`."""
        server = read_migration_state(self._databases, [planned.instance]).servers.get(planned.instance)
        if server is None:
            return None
        now = self._moves.now()
        move = MoveRecord(
            **{name: value for name, value in planned._asdict().items() if name != "waits_for"},
            id=seen.moves.next_id,
            started_at=now,
            deadline=now + timeout,
            previous_migration=max((migration.id for migration in server.migrations), default=0),
        )
        return move if self._moves.add(move) else None

    def start(self, move: MoveRecord) -> None:
        """Call Nova. If this raises Unreachable the move stays open, because Nova may have started the migration."""
        try:
            request_id = self._api.migrate(move.instance, move.destination, live=move.is_live)
        except (CallRejected, InvalidInput) as error:
            self._moves.end(move.id, MoveStatus.REFUSED, str(error))
            if isinstance(error, InvalidInput):
                raise
        else:
            self._moves.set_request_id(move.id, request_id)

    def _call(self, step: Confirm | Abort) -> None:
        if isinstance(step, Confirm):
            self._api.confirm(step.migration.instance)
        else:
            self._api.abort(step.migration.instance, step.migration.id)
