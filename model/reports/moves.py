"""The record of a move that `drain --apply` or `rebalance --apply` started."""

from enum import StrEnum

import msgspec

from shardsched.model.decision import Decision, Failed, Placed, Placement
from shardsched.model.errors import ErrorCode
from shardsched.model.reports.history import HistoryRecord


class MoveStatus(StrEnum):
    RUNNING = "running"
    STARTED = "started"  # A move outside Nova mode. It keeps this status even after it is confirmed or reverted.
    COMPLETED = "completed"
    REFUSED = "refused"  # The compute API rejected the call, so Nova made no migration.
    FAILED = "failed"
    TIMED_OUT = "timed_out"  # The migration was aborted because it was still running at its deadline.
    CANCELLED = "cancelled"  # Nova or somebody else aborted or reverted the migration, or the server was deleted.


class MoveRecord(msgspec.Struct, frozen=True, kw_only=True, rename={"source": "from", "destination": "to"}):
    """One attempt to move a server. Times are seconds since the epoch, on the database's clock.

    `reason` is a code for why the move was planned, such as "drain", and `detail` explains that reason in words.
    `message` says why a move did not complete.
    """

    id: int
    instance: str
    source: str
    destination: str
    reason: str
    detail: str
    is_live: bool
    project: str | None = None
    flavor: str | None = None
    status: MoveStatus = MoveStatus.RUNNING
    message: str = ""
    started_at: float
    deadline: float
    ended_at: float | None = None
    # Nova's id for the call to the compute API. It is None until Nova has accepted the call.
    request_id: str | None = None
    # When Nova was last asked to abort a live migration or to confirm a cold one.
    called_at: float | None = None
    cell: str = ""
    # The id of the server's newest migration before this move, or 0. The move's own migration has a higher id.
    previous_migration: int = 0

    def as_history_record(self) -> HistoryRecord:
        """Return the move as a record for `history` to list. This is not called for a move with the status STARTED.

        The record's `operation` selects the result that `history` prints unless the move has failed: `move` is printed
        as "moving", and `planned move` as "moved".
        """
        has_failed = self.status not in (MoveStatus.RUNNING, MoveStatus.COMPLETED)
        decision: Decision = Placed("", (Placement(self.instance, self.destination, ()),))
        if has_failed:
            # ErrorCode accepts any code. It does not list the `migration_*` codes, as no scheduling call returns them.
            decision = Failed(ErrorCode(f"migration_{self.status}"), f"to {self.destination}: {self.message}")
        return HistoryRecord(
            request_id=self.request_id or "-",
            instances=(self.instance,),
            resources={},
            flavor=self.flavor,
            project=self.project,
            answered_at=self.ended_at or self.started_at,
            seconds=(self.ended_at or self.started_at) - self.started_at,
            route=None,
            route_reason="it was planned",
            shards=(),
            visits=(),
            decision=decision,
            choices=(),
            operation="move" if self.status is MoveStatus.RUNNING else "planned move",
            source_host=self.source,
            reason=f"{self.reason}: it {self.detail}",
            cause=f"migration_{self.status}" if has_failed else None,
        )
