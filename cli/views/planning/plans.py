"""Prints the tables of `plan` (the hosts to add or to empty) and of `drain` and `rebalance` (the instances to move)."""

from collections.abc import Sequence
from typing import Final

from shardsched.cli.views.output import RightAligned, Screen, Styled, plural
from shardsched.cli.views.resources import format_resources
from shardsched.cli.views.server_names import ServerNames
from shardsched.planning.capacity.fleet_plan import FleetPlan
from shardsched.planning.rebalance.planner import RebalancePlan, StuckInstance

_MAX_LINES: Final = 20


def summarize_plan(plan: FleetPlan) -> str:
    if not plan.requests:
        return "No request is waiting."
    host_count = sum(addition.count for addition in plan.add)
    requests = plural(plan.requests, "request") + (f" ({plan.waiting:,} from the queue)" if plan.waiting else "")
    unplaced_note = f" {len(plan.unplaced):,} would still not be placed." if plan.unplaced else ""
    return f"Add {plural(host_count, 'host') if host_count else 'no host'} for {requests}.{unplaced_note}"


def draw_fleet_plan(screen: Screen, plan: FleetPlan, names: ServerNames) -> None:
    screen.line(summarize_plan(plan))
    if plan.add:
        # `like` names the host that the new hosts are copies of.
        additions = ((new.count, new.like, new.shard, format_resources(new.resources)) for new in plan.add)
        screen.table([RightAligned("ADD"), "LIKE", "SHARD", "RESOURCES"], additions, indent=2)
    _draw_first_lines(screen, [f"{request.instances[0]}: {request.message}" for request in plan.unplaced])
    screen.line(f"{plural(len(plan.empty), 'host') if plan.empty else 'No host'} could be emptied.")
    if plan.empty:
        rows = []
        for removable in plan.empty:
            moves = ", ".join(f"{names.label(move.instance)} to {move.destination}" for move in removable.moves)
            rows.append([removable.host, removable.shard, moves or "none"])
        screen.table(["HOST", "SHARD", "MOVES"], rows, indent=2)


def draw_rebalance_plan(screen: Screen, plan: RebalancePlan, names: ServerNames, *, moves_started: bool) -> None:
    if moves := plan.moves:
        rows = (
            [*names.table_cells(move.instance), move.source, move.destination, move.reason, f"it {move.detail}"]
            for move in moves
        )
        screen.table([*names.headings, "FROM", "TO", "REASON", "DETAIL"], rows)
        packing_note = f"; packing empties {plural(len(plan.emptied), 'host')}" if plan.emptied else ""
        limit_note = " --limit was reached, so there may be more." if plan.reached_limit else ""
        dry_run_note = "" if moves_started else " Nothing was changed."
        screen.line(f"{plural(len(moves), 'move')}{packing_note}.{limit_note}{dry_run_note}")
    else:
        screen.line("No move to propose.")
    draw_stuck(screen, plan.stuck, names)


def draw_stuck(screen: Screen, stuck: Sequence[StuckInstance], names: ServerNames) -> None:
    if stuck:
        screen.line(Styled(f"{plural(len(stuck), 'instance')} should move but cannot:", "yellow"))
        lines = [f"{names.label(item.instance)} {item.detail}, but {item.obstacle}" for item in stuck]
        _draw_first_lines(screen, lines)


def _draw_first_lines(screen: Screen, lines: Sequence[str]) -> None:
    for line in lines[:_MAX_LINES]:
        screen.line(f"  {line}")
    if len(lines) > _MAX_LINES:
        screen.line(f"  and {len(lines) - _MAX_LINES:,} more; --format json has them all")
