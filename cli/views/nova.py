"""Shows the Nova part of `status`: the age of the mirror (our copy of Nova's data), Placement's state and the cells."""

from collections.abc import Sequence
from typing import Any

from shardsched.cli.views.output import Screen, Styled
from shardsched.db.mirror.state import MirrorStatus
from shardsched.db.services.processes import ProcessInfo
from shardsched.model.reports.readiness import PLACEMENT


def nova_status(mirror: MirrorStatus, routers: Sequence[ProcessInfo]) -> dict[str, Any]:
    """Return the status as JSON. Only routers check Placement, so `placement_up` is None without a router."""
    cells = [
        {"uuid": uuid, "name": name, "up": uuid not in mirror.dead_cells, "error": mirror.dead_cells.get(uuid)}
        for uuid, name in mirror.findings.cells.items()
    ]
    placement_up = not any(map(_sees_placement_down, routers)) if routers else None
    return {"mirror_age": mirror.age, "mirror_stale": mirror.is_stale, "cells": cells, "placement_up": placement_up}


def draw_nova_status(screen: Screen, mirror: MirrorStatus, routers: Sequence[ProcessInfo]) -> None:
    age = "never filled" if mirror.age is None else f"{mirror.age:,.0f} s old"
    screen.field("Mirror", Styled(age, "red" if mirror.is_stale else "green"))
    if router_names := [router.name for router in routers if _sees_placement_down(router)]:
        screen.field("API", "Placement: ", Styled(f"down, as seen from {', '.join(router_names)}", "red"))
    else:
        screen.field("API", "Placement: ", Styled("up", "green") if routers else "not checked, as no router is running")
    for uuid, name in mirror.findings.cells.items():
        screen.field("Cell", f"{name}: ", Styled("down", "red") if uuid in mirror.dead_cells else Styled("up", "green"))


def _sees_placement_down(router: ProcessInfo) -> bool:
    return router.readiness.has_problem(PLACEMENT)
