"""Plans moves for the servers that Nova can migrate, and turns the moves into migrations.

The plans are made on the mirror, which is shardsched's copy of Nova's state.
"""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from shardsched.adapters.nova.check.replay import Replay
from shardsched.adapters.nova.databases.nova_databases import NovaDatabases
from shardsched.adapters.nova.databases.servers import with_uuids
from shardsched.adapters.nova.migration.migrations import ENDED_STATUSES, migrations_since, migrations_with_uuids
from shardsched.adapters.nova.migration.movable_servers import MovableServerReader, MovableServers, MoveExclusions
from shardsched.adapters.nova.migration.restrictions import needs_live_migration
from shardsched.adapters.nova.migration.start_order import PlannedMigration
from shardsched.conf.settings import Settings
from shardsched.constraints.registry import dependencies_of
from shardsched.planning.rebalance.cool_down import CoolDown, PastMove, past_moves
from shardsched.planning.rebalance.mover import Move, Mover
from shardsched.planning.rebalance.planner import RebalanceOptions, RebalancePlan, StuckInstance, rebalance
from shardsched.planning.sandbox import snapshot_of


class NovaPlanner:
    """Makes the plans of one run. `latest` is the last plan, and `cell_errors` reports any unreadable cells."""

    def __init__(
        self,
        replay: Replay,
        databases: NovaDatabases,
        settings: Settings,
        options: RebalanceOptions,
        cool_down: CoolDown | None,
        refresh_mirror: Callable[[], None],
    ) -> None:
        assert settings.nova
        self._replay, self._settings, self._options, self._refresh_mirror = replay, settings, options, refresh_mirror
        self._databases, self._cool_down = databases, cool_down
        self._reader = MovableServerReader(replay, databases, settings.nova)
        self.latest = RebalancePlan([], [], [], reached_limit=False)
        self.cell_errors: list[str] = []

    def plan(self, exclusions: MoveExclusions, max_moves: int) -> list[PlannedMigration]:
        self._refresh_mirror()
        options = self._options._replace(max_moves=max_moves)
        with snapshot_of(self._replay.ledger) as snapshot, snapshot.sandbox(self._settings) as sandbox:
            servers = self._reader.read(exclusions, options.drain if options.drain_only else None)
            options = options._replace(must_stay=servers.must_stay)
            if self._cool_down:
                options = self._cool_down.restrict(options, self._read_past_moves(self._cool_down.window))
            plan = rebalance(Mover(sandbox, servers.requests), options, lambda _steps: None)
        self.latest = plan._replace(stuck=self._correct_non_servers(plan.stuck, servers))
        self.cell_errors = servers.cell_errors
        return list(_migrations(plan.moves, servers))

    def find_obstacle(self, planned: PlannedMigration) -> str | None:
        return self._reader.find_obstacle(planned)

    def pause_seconds_left(self) -> float:
        """If repeated failures have paused all moves, return the seconds until the pause ends. Otherwise return 0."""
        if not self._cool_down:
            return 0.0
        return self._cool_down.pause_seconds_left(self._read_past_moves(self._cool_down.window))

    def _read_past_moves(self, window: float) -> list[PastMove]:
        """Return shardsched's moves and Nova's migrations of the last `window` seconds.

        Nova's migrations are included so that `rebalance --level` does not undo an operator's migration.
        """
        moves = self._replay.ledger.moves
        recent = moves.since(moves.now() - window)
        migrations = (
            PastMove(each.instance, each.source, each.destination, recent.read_at - each.created_at)
            for each in migrations_since(self._databases, recent.read_at - window)
            if each.source and each.destination and each.source != each.destination
        )
        return [*past_moves(recent.records, recent.read_at, {}), *migrations]

    def _correct_non_servers(self, stuck: Sequence[StuckInstance], servers: MovableServers) -> list[StuckInstance]:
        """Correct the entries of `stuck` that are Placement consumers other than servers.

        The planner mistakes such consumers for instances.
        """
        if not (unknown := {row.instance for row in stuck}.difference(servers.states)):
            return list(stuck)
        migrations = migrations_with_uuids(self._databases, unknown)
        found_servers, cell_errors = with_uuids(self._databases, unknown)
        unknown -= {server.uuid for server in found_servers if not server.is_deleted}
        rows: dict[tuple[str, str], StuckInstance] = {}
        for row in stuck:
            # During a migration, the consumer of the allocation on the source host is the migration, not the server.
            # That allocation is removed just after the migration ends, so an ended migration is not reported.
            if (migration := migrations.get(row.instance)) and migration.status in ENDED_STATUSES:
                continue
            if migration:
                obstacle = f"its migration away from the host has the status {migration.status}"
                rows[migration.instance, row.host] = replace(row, instance=migration.instance, obstacle=obstacle)
            elif row.instance in unknown and not cell_errors:
                obstacle = "it is an allocation in Placement that belongs to no server; run `shardsched audit`"
                rows[row.instance, row.host] = replace(row, obstacle=obstacle)
            else:
                rows.setdefault((row.instance, row.host), row)
        return list(rows.values())


def _migrations(moves: Sequence[Move], servers: MovableServers) -> Iterator[PlannedMigration]:
    """Yield a migration for each move.

    If one rule, such as anti-affinity, may involve two of the servers, the later migration waits for the earlier one.
    """
    last_in_scope: dict[tuple[str, str | None], str] = {}
    for move in moves:
        state, request = servers.states[move.instance], servers.requests.shared_requests[move.instance]
        # A scope is the servers that one rule can involve: a server group, or a whole project if the rule uses labels.
        scopes: list[tuple[str, str | None]] = [("group", request.group_key)] if request.group else []
        if request.labels or dependencies_of(request).terms:
            scopes.append(("project", request.project))
        yield PlannedMigration(
            move.instance,
            move.source,
            move.destination,
            move.reason,
            move.detail,
            needs_live_migration(state),
            state.server.cell,
            request.project,
            request.flavor.name,
            waits_for=frozenset(last_in_scope[scope] for scope in scopes if scope in last_in_scope),
        )
        last_in_scope |= dict.fromkeys(scopes, move.instance)
