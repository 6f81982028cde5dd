"""Tracks the results of one run of `--apply`, and decides what its next plan may contain. Nothing here does I/O."""

from collections import Counter
from collections.abc import Collection
from typing import Final

from shardsched.adapters.nova.migration.movable_servers import MoveExclusions
from shardsched.adapters.nova.migration.start_order import PlannedMigration
from shardsched.model.reports.moves import MoveRecord, MoveStatus

_MAX_ATTEMPTS: Final = 2


class RunState:
    """The results of one run of `drain --apply` or `rebalance --apply`.

    When shardsched asks Nova for a migration, it records a "move". A run tracks (waits for and reports) its own moves,
    the moves that were in progress when the run began, and any move away from a host that the run is draining.
    """

    def __init__(self, began_at: float, drained_hosts: Collection[str], exclusions: MoveExclusions) -> None:
        self._began_at, self._drained_hosts = began_at, drained_hosts
        self.exclusions = exclusions
        self.own_ids: set[int] = set()  # The ids of the moves that this run started.
        self.ended: dict[int, MoveRecord] = {}
        self.failures_in_a_row = 0
        self._failures_by_server: Counter[str] = Counter()
        self._outdated_counts: Counter[tuple[str, str]] = Counter()

    def tracks_move(self, move: MoveRecord) -> bool:
        if move.ended_at is not None and move.ended_at < self._began_at:
            return False
        return move.id in self.own_ids or move.started_at < self._began_at or move.source in self._drained_hosts

    @property
    def moves_made(self) -> int:
        """The number of the run's own moves that are running or completed."""
        return sum(
            move_id not in self.ended or self.ended[move_id].status is MoveStatus.COMPLETED for move_id in self.own_ids
        )

    @property
    def completed(self) -> list[MoveRecord]:
        return [move for move in self.ended.values() if move.status is MoveStatus.COMPLETED]

    @property
    def not_moved(self) -> list[MoveRecord]:
        """The latest move of each server, if that move did not complete."""
        last = {move.instance: move for _, move in sorted(self.ended.items())}
        return [move for move in last.values() if move.status is not MoveStatus.COMPLETED]

    def note_ended(self, move: MoveRecord) -> None:
        self.ended[move.id] = move
        if move.status is MoveStatus.COMPLETED:
            self.failures_in_a_row = 0
            if move.id in self.own_ids:
                self.exclusions.must_stay[move.instance] = "this run has already moved it"
            return
        self.failures_in_a_row += 1
        self._failures_by_server[move.instance] += 1
        self.exclusions.excluded_destinations.setdefault(move.instance, set()).add(move.destination)
        # A move that timed out or was cancelled is not retried. A live migration times out because its guest writes
        # memory too fast, which another destination would not change. A cancellation is deliberate.
        must_not_retry = move.status in (MoveStatus.TIMED_OUT, MoveStatus.CANCELLED)
        if must_not_retry or self._failures_by_server[move.instance] >= _MAX_ATTEMPTS:
            self.exclusions.must_stay[move.instance] = (
                f"its move to {move.destination} did not complete: {move.message}"
            )

    def note_outdated(self, planned: PlannedMigration) -> None:
        """Record that a planned move was no longer possible.

        After this happens twice, the move is not planned again.
        """
        self._outdated_counts[planned.instance, planned.destination] += 1
        if self._outdated_counts[planned.instance, planned.destination] >= _MAX_ATTEMPTS:
            self.exclusions.excluded_destinations.setdefault(planned.instance, set()).add(planned.destination)
