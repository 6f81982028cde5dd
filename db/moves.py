"""Stores the moves (migrations) that the commands `drain` and `rebalance` started.

In Nova mode a move is stored before Nova is called, and is "open" until it has ended. Any run of those commands can
therefore count the open moves against the limits on concurrent moves. If a run is killed, another run can finish the
moves that it left open.
"""

from typing import Any, Final, NamedTuple

import msgspec
import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from shardsched.db.schema import moves
from shardsched.db.sql.database import Database
from shardsched.db.sql.dialects import Now, read_clock
from shardsched.model.reports.history import HistoryRecord
from shardsched.model.reports.moves import MoveRecord, MoveStatus

RETENTION_SECONDS: Final = 90 * 86_400.0

_IS_OPEN: Final = moves.c.ended_at.is_(None)
_RECORDS: Final = sa.select(*(moves.c[name] for name in MoveRecord.__struct_fields__)).order_by(moves.c.id)


class RecentMoves(NamedTuple):
    """The moves that were open or had recently ended, as they were at one moment."""

    records: list[MoveRecord]  # Oldest first.
    next_id: int  # The id that a new move must have. See `MoveStore.add`.
    read_at: float

    @property
    def open(self) -> list[MoveRecord]:
        return [record for record in self.records if record.ended_at is None]


class MoveStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def now(self) -> float:
        return self._database.read(read_clock)

    def since(self, time: float) -> RecentMoves:
        """Return the open moves, and those that ended at `time` or later."""

        def read(connection: sa.Connection) -> RecentMoves:
            now = read_clock(connection)
            last_id = connection.scalar(sa.select(sa.func.max(moves.c.id))) or 0
            rows = connection.execute(_RECORDS.where(_IS_OPEN | (moves.c.ended_at >= time)))
            return RecentMoves(list(map(_record, rows)), last_id + 1, now)

        return self._database.snapshot(read)

    def history_records(self, name: str | None = None) -> list[HistoryRecord]:
        """Return the moves made in Nova mode as history records, oldest first.

        If `name` is given, return only the moves whose instance name or request id is `name`.
        """
        # Leave out the moves made outside Nova mode, whose status is STARTED, because the history already has them.
        query = _RECORDS.where(moves.c.status != MoveStatus.STARTED.value)
        if name is not None:
            query = query.where((moves.c.instance == name) | (moves.c.request_id == name))
        rows = self._database.read(lambda connection: connection.execute(query).all())
        return sorted((_record(row).as_history_record() for row in rows), key=lambda record: record.answered_at)

    def add(self, record: MoveRecord) -> bool:
        """Store a move, or return False if another move already has its id.

        The id must be the `next_id` that `since()` returned. If two runs read the same moves, they get the same id, so
        only one of the runs can start a move. The check relies on the primary key and not on a lock, so it also works
        on a Galera cluster.
        """

        def write(connection: sa.Connection) -> None:
            connection.execute(moves.insert(), msgspec.structs.asdict(record) | {"status": record.status.value})
            # Old moves are deleted only after an insert, so the row with the highest id remains and no id is reused.
            connection.execute(moves.delete().where(moves.c.ended_at < Now() - RETENTION_SECONDS))

        try:
            self._database.write(write)
        except IntegrityError:
            return False
        return True

    def add_started(self, instance: str, source: str, destination: str, reason: str, detail: str) -> None:
        """Store a move that was started outside Nova mode.

        It is stored as already ended, because the operator confirms or reverts it, and no run has to finish it.
        """
        is_added = False
        while not is_added:
            recent = self.since(self.now())
            record = MoveRecord(
                id=recent.next_id,
                instance=instance,
                source=source,
                destination=destination,
                reason=reason,
                detail=detail,
                is_live=False,
                status=MoveStatus.STARTED,
                started_at=recent.read_at,
                deadline=recent.read_at,
                ended_at=recent.read_at,
            )
            is_added = self.add(record)

    def set_request_id(self, move_id: int, request_id: str) -> None:
        self._database.execute(moves.update().where(moves.c.id == move_id).values(request_id=request_id))

    def try_reserve_call(self, move_id: int, interval: float) -> bool:
        """Return whether the caller may now ask Nova to confirm or abort the move.

        At most one caller gets True in each `interval`.
        """
        is_due = moves.c.called_at.is_(None) | (moves.c.called_at < Now() - interval)
        return bool(self._database.execute(moves.update().where(moves.c.id == move_id, is_due).values(called_at=Now())))

    def end(self, move_id: int, status: MoveStatus, message: str = "") -> None:
        """Store how a move ended, unless another run has already done so."""
        open_move = moves.update().where(moves.c.id == move_id, _IS_OPEN)
        self._database.execute(open_move.values(status=status.value, message=message, ended_at=Now()))


def _record(row: sa.Row[Any]) -> MoveRecord:
    fields: dict[str, Any] = row._asdict() | {"status": MoveStatus(row.status)}
    return MoveRecord(**fields)
