"""Prints the progress and the result of the Nova migrations that `drain --apply` and `rebalance --apply` run."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Final

from shardsched.adapters.nova.migration.run_state import RunState
from shardsched.adapters.nova.migration.start_order import PlannedMigration
from shardsched.cli.views import messages
from shardsched.cli.views.output import Screen, Styled, plural, print_json
from shardsched.cli.views.planning.plans import draw_stuck
from shardsched.cli.views.progress import Progress
from shardsched.cli.views.server_names import ServerNames
from shardsched.model.reports.moves import MoveRecord, MoveStatus
from shardsched.planning.rebalance.planner import RebalancePlan

# These fields of a MoveRecord are left out of the JSON output.
_INTERNAL_FIELDS: Final = ("cell", "previous_migration", "called_at", "deadline")


class RunDisplay:
    """Prints a line when a move starts and when it ends. With --format json, prints one object when a move ends."""

    def __init__(self, output_format: str, progress: Progress, read_name: Callable[[str], ServerNames]) -> None:
        self._is_json, self._progress, self._screen = output_format == "json", progress, Screen()
        self._read_name = functools.cache(read_name)
        self._warnings: set[str] = set()

    def started(self, move: MoveRecord) -> None:
        if not self._is_json:
            self._line(Styled("started  ", "dim"), move, f", as a {'live' if move.is_live else 'cold'} migration")

    def ended(self, move: MoveRecord) -> None:
        if self._is_json:
            with self._progress.paused():
                print_json([self._as_json(move)])
        elif move.status is MoveStatus.COMPLETED:
            self._line(Styled("completed", "green"), move, f", in {(move.ended_at or 0) - move.started_at:,.0f} s")
        else:
            self._line(Styled(f"{move.status.replace('_', ' '):9}", "yellow"), move, f": {move.message}")

    def plan_outdated(self, planned: PlannedMigration, cause: str) -> None:
        server = self._read_name(planned.instance).label(planned.instance)
        with self._progress.paused():
            text = f"Planning again, because {server} can no longer move to {planned.destination}: {cause}"
            messages.note(messages.escape_unprintable(text))

    def show_counts(self, completed: int, running: int, pending: int, others: int) -> None:
        """Update the progress bar. `others` counts the cloud's migrations that are not part of this run."""
        description = f"{plural(running, 'move')} running"
        if others:
            description += f", and {plural(others, 'other migration')}"
        self._progress.update(description, completed, completed + running + pending)

    def warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            with self._progress.paused():
                messages.warn(message)

    def summarize(
        self,
        state: RunState,
        running: Sequence[MoveRecord],
        plan: RebalancePlan,
        names: ServerNames,
        drained_hosts: Collection[str],
    ) -> None:
        """Print the run's result.

        `running` has the moves that timed out and have not ended. After a drain, `plan` was made after the last move,
        so it lists what is left on the hosts.
        """
        for move in running:
            server = self._read_name(move.instance).label(move.instance)
            text = f"the move of {server} is past its time-out and still running; the next run will finish it"
            messages.warn(messages.escape_unprintable(text))
        if self._is_json:
            print_json([*map(self._as_json, running), *(names.add_to_json(row, row.instance) for row in plan.stuck)])
            return
        completed = len(state.completed)
        self._screen.line(f"{plural(completed, 'move')} completed, and {len(state.ended) - completed:,} did not.")
        if drained_hosts:
            occupied_hosts = {move.source for move in plan.moves} | {row.host for row in plan.stuck}
            empty_count = sum(host not in occupied_hosts for host in drained_hosts)
            self._screen.line(f"Hosts that are now empty: {empty_count:,} of {len(drained_hosts):,}.")
        if state.ended:
            draw_stuck(self._screen, plan.stuck, names)

    def _line(self, status: Styled, move: MoveRecord, detail: str) -> None:
        server = self._read_name(move.instance).label(move.instance)
        with self._progress.paused():
            self._screen.line(status, f"  {server} from {move.source} to {move.destination}{detail}")

    def _as_json(self, move: MoveRecord) -> dict[str, object]:
        fields = self._read_name(move.instance).add_to_json(move, move.instance)
        return {name: value for name, value in fields.items() if name not in _INTERNAL_FIELDS}
