"""Prints the plans of `drain` and `rebalance`: the moves, and the "stuck" instances, which should move but cannot."""

import math
from collections.abc import Collection, Iterable

from shardsched.cli.views import messages
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import Screen, print_json
from shardsched.cli.views.planning.packing import note_packing
from shardsched.cli.views.planning.plans import draw_rebalance_plan
from shardsched.cli.views.server_names import ServerNames
from shardsched.planning.rebalance.mover import Move
from shardsched.planning.rebalance.planner import RebalancePlan, StuckInstance


def print_plan(output_format: str, plan: RebalancePlan, names: ServerNames, *, is_applied: bool) -> None:
    if output_format == "json":
        rows: list[Move | StuckInstance] = [*plan.moves, *plan.stuck]
        print_json(names.add_to_json(row, row.instance) for row in rows)
    else:
        draw_rebalance_plan(Screen(), plan, names, moves_started=is_applied)
    note_packing(plan)
    if plan.hosts_to_disable and not is_applied:
        hosts = ", ".join(plan.hosts_to_disable)
        messages.note(f"Disable {hosts} first, or a spread constraint will refuse some of these moves.")


def print_shell_script(commands: Iterable[str], plan: RebalancePlan, names: ServerNames) -> None:
    """Print the commands. Stuck servers are listed on stderr, so that no shell runs their names as commands."""
    screen = Screen()
    for command in commands:
        screen.line(command)
    for row in plan.stuck:
        messages.warn(messages.escape_unprintable(f"{names.label(row.instance)} {row.detail}, but {row.obstacle}"))


def warn_of_pause(seconds_left: float) -> None:
    messages.warn(
        f"--apply starts no move for another {math.ceil(seconds_left / 60):,} min, because the last moves failed; "
        "`shardsched history` lists them, and --cool-down 0 ignores them"
    )


def exit_status_of(plan: RebalancePlan, drained_hosts: Collection[str]) -> Exit:
    return Exit.REFUSED if any(row.host in drained_hosts for row in plan.stuck) else Exit.DONE
