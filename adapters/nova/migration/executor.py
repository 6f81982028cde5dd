"""Carries out a plan of migrations, for one run of `drain --apply` or `rebalance --apply`.

The executor starts the migrations as the concurrency limits allow, and waits for them. It plans again if one fails or
is no longer possible. A "move" is the record that shardsched stores for each migration that it asks Nova for.
"""

import time
from collections.abc import Callable, Collection
from typing import Final, NamedTuple, Protocol

from shardsched.adapters.nova.migration.migrator import MigrationObservation, Migrator
from shardsched.adapters.nova.migration.movable_servers import MoveExclusions
from shardsched.adapters.nova.migration.run_state import RunState
from shardsched.adapters.nova.migration.start_order import ConcurrencyLimits, PlannedMigration, choose_next
from shardsched.model.errors import Unreachable
from shardsched.model.reports.moves import MoveRecord, MoveStatus

_POLL_SECONDS: Final = 0.5
# Each read of the moves overlaps the previous read by this many seconds. Otherwise a read could miss the end of a move,
# because the end is committed slightly later than the time in `ended_at`.
_OVERLAP_SECONDS: Final = 60.0
# A run waits this long for a service that does not answer, or for a move that is past its deadline.
_MAX_WAIT_SECONDS: Final = 120.0


class ApplyOptions(NamedTuple):
    limits: ConcurrencyLimits
    timeout: float  # Seconds after which a live migration is aborted.
    max_failures: int  # No move starts after this many have failed in a row.
    max_moves: int
    drained_hosts: Collection[str] = ()


class MigrationPlanner(Protocol):
    def plan(self, exclusions: MoveExclusions, max_moves: int) -> list[PlannedMigration]:
        """Make a new plan from the cloud's current state."""

    def find_obstacle(self, planned: PlannedMigration) -> str | None:
        """Return why the migration is no longer possible, or None."""


class ProgressListener(Protocol):
    def started(self, move: MoveRecord) -> None: ...

    def ended(self, move: MoveRecord) -> None: ...

    def plan_outdated(self, planned: PlannedMigration, cause: str) -> None: ...

    def show_counts(self, completed: int, running: int, pending: int, others: int) -> None:
        """Show the run's progress.

        `others` is the number of migrations outside this run. They also count against the run's concurrency limits.
        """

    def warn(self, message: str) -> None:
        """Show a warning. The same warning may be given again on every poll."""


class MigrationExecutor:
    """One run of `drain --apply` or `rebalance --apply` on a Nova cloud."""

    def __init__(
        self,
        migrator: Migrator,
        planner: MigrationPlanner,
        options: ApplyOptions,
        exclusions: MoveExclusions,
        began_at: float,
    ) -> None:
        """`began_at` is the database's time before the first plan was made. `exclusions` apply to every plan."""
        self._migrator, self._planner, self._options = migrator, planner, options
        self.state = RunState(began_at, options.drained_hosts, exclusions)
        self.running: list[MoveRecord] = []  # The unfinished moves that this run tracks.
        self.stop_reason: str | None = None
        self._pending: list[PlannedMigration] = []
        self._began_at = self._read_at = self._last_progress_at = began_at
        self._moving_servers: Collection[str] = ()
        self._must_plan = self._has_move_ended_since_plan = False

    def plan(self) -> None:
        """Replace the pending migrations with a new plan."""
        self._pending = self._planner.plan(self.state.exclusions, self._options.max_moves - self.state.moves_made)
        self._must_plan = self._has_move_ended_since_plan = False

    def run(self, listener: ProgressListener, is_interrupted: Callable[[], bool]) -> None:
        """Carry out the plan until nothing is left to start or to wait for. Call `plan` first."""
        last_success_at = time.monotonic()
        while True:
            try:
                if not self._step(listener, is_interrupted):
                    return
                last_success_at = time.monotonic()
            except Unreachable as error:
                if is_interrupted() or time.monotonic() > last_success_at + _MAX_WAIT_SECONDS:
                    raise
                listener.warn(f"{error}; trying again")
                time.sleep(_POLL_SECONDS)

    def _step(self, listener: ProgressListener, is_interrupted: Callable[[], bool]) -> bool:
        """Read the state, and take one action, such as starting a move or waiting. Return False if the run is over."""
        observation = self._observe(listener)
        if self._migrator.advance(observation, listener.warn):
            return True  # A move has ended, so the observation is out of date.
        if self.stop_reason is None and (reason := self._find_stop_reason(is_interrupted)):
            self.stop_reason, self._pending = reason, []
            waiting = "; waiting for the running moves, unless you press Ctrl-C" if self.running else ""
            listener.warn(f"no more moves will start, because {reason}{waiting}")
        moved_by_others = observation.hosts_by_moving_server.keys() - {move.instance for move in self.running}
        listener.show_counts(len(self.state.completed), len(self.running), len(self._pending), len(moved_by_others))
        if self._must_plan and not self.stop_reason:
            self.plan()
        elif planned := choose_next(self._pending, observation.hosts_by_moving_server, self._options.limits):
            self._start(planned, observation, listener, is_interrupted)
        elif self._pending or any(map(self._is_awaited, self.running)):
            time.sleep(_POLL_SECONDS)
        elif self._options.drained_hosts and self._has_move_ended_since_plan:
            # A drain is finished only when a new plan has no move. A run that has been stopped also plans again, but
            # only to show what is left on the hosts.
            self.plan()
            self._pending = [] if self.stop_reason else self._pending
        else:
            return False
        return True

    def _observe(self, listener: ProgressListener) -> MigrationObservation:
        observation = self._migrator.observe(self._read_at - _OVERLAP_SECONDS)
        self._read_at = observation.moves.read_at
        for error in observation.nova.cell_errors.values():
            listener.warn(f"the migrations of one cell are not counted: {error}")
        if observation.hosts_by_moving_server.keys() != self._moving_servers:
            self._moving_servers, self._last_progress_at = observation.hosts_by_moving_server.keys(), self._read_at
        tracked = [move for move in observation.moves.records if self.state.tracks_move(move)]
        self.running = [move for move in tracked if move.ended_at is None]
        for move in tracked:
            if move.ended_at is not None and move.id not in self.state.ended:
                self.state.note_ended(move)
                self._has_move_ended_since_plan, self._last_progress_at = True, self._read_at
                self._must_plan |= move.status is not MoveStatus.COMPLETED
                listener.ended(move)
        return observation

    def _find_stop_reason(self, is_interrupted: Callable[[], bool]) -> str | None:
        if is_interrupted():
            return "the command was interrupted"
        if (count := self.state.failures_in_a_row) >= self._options.max_failures:
            return f"{count} moves in a row did not complete" if count > 1 else "a move did not complete"
        seconds_without_progress = self._read_at - self._last_progress_at
        is_blocked = self._pending and not any(map(self._is_awaited, self.running))
        if is_blocked and seconds_without_progress > self._options.timeout + _MAX_WAIT_SECONDS:
            servers = ", ".join(sorted(self._moving_servers))
            duration = f"{seconds_without_progress:,.0f} s"
            return f"the migrations of {servers} have used up the concurrency limits for {duration}"
        return None

    def _is_awaited(self, move: MoveRecord) -> bool:
        """Return whether to keep waiting for the move.

        The wait is limited, because Nova cannot abort a cold migration, or a migration whose host has died.
        """
        return self._read_at < max(move.deadline, self._began_at) + _MAX_WAIT_SECONDS

    def _start(
        self,
        planned: PlannedMigration,
        observation: MigrationObservation,
        listener: ProgressListener,
        is_interrupted: Callable[[], bool],
    ) -> None:
        if cause := self._planner.find_obstacle(planned):
            self.state.note_outdated(planned)
            self._must_plan = True
            listener.plan_outdated(planned, cause)
        elif not is_interrupted() and (move := self._migrator.record(planned, observation, self._options.timeout)):
            self._pending.remove(planned)
            self.state.own_ids.add(move.id)
            self._migrator.start(move)
            listener.started(move)
