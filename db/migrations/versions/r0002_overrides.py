"""Rewrites the `terms` of stored adapter requests as `overrides`. No table changes.

The conversion is spelled out here, and not imported, so that later changes to the code cannot alter it. It is
idempotent, because MySQL may commit part of an interrupted upgrade.
"""

import json
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_PAGE_ROWS = 1000
_CLAIMS = sa.table("claims", sa.column("instance"), sa.column("slot"), sa.column("request"))
_RENAMED = {
    "other_resources": "provider_resources",
    "other_traits": "provider_traits",
    "guest": "guest",
    "group_hosts": "known_members",
    "own_hosts": "current_hosts",
    "present_host": "source_host",
}


def upgrade() -> None:
    connection, last = op.get_bind(), ""
    has_terms = _CLAIMS.c.request.contains('"terms":')
    names = sa.select(_CLAIMS.c.instance).where(has_terms).order_by(_CLAIMS.c.instance).limit(_PAGE_ROWS)
    while page := connection.scalars(names.where(_CLAIMS.c.instance > last)).all():
        last = page[-1]
        rows = connection.execute(sa.select(_CLAIMS).where(has_terms, _CLAIMS.c.instance.in_(page))).all()
        for instance, slot, text in rows:
            # The text may also have matched a label or an extra spec that is named "terms".
            if "terms" in (request := json.loads(text)):
                converted = json.dumps(_convert(request), ensure_ascii=False, separators=(",", ":"))
                row = (_CLAIMS.c.instance == instance) & (_CLAIMS.c.slot == slot)
                connection.execute(_CLAIMS.update().where(row).values(request=converted))


def _convert(request: dict[str, Any]) -> dict[str, Any]:
    terms = request.pop("terms")
    waivers = ["group_policy", "overfull", "quota", "zone"]
    waivers += [waiver for flag, waiver in (("forced", "forced_host"), ("rebuild", "rebuild")) if terms.get(flag)]
    plugin_data = terms.get("hinted_hosts", {})
    if cell := terms.get("preferred_cell"):
        plugin_data["preferred_cell"] = [cell]
    request["overrides"] = {new: terms[old] for old, new in _RENAMED.items() if old in terms} | {
        "claim": terms.get("claim", "hold"),
        "waivers": sorted(waivers),
        "node_rules": list(_node_rules(terms, request.pop("exclude", []))),
        "image": {"id": terms.get("image_id"), "size": terms.get("image_bytes", 0)},
        "plugin_data": plugin_data,
    }
    return request


def _node_rules(terms: dict[str, Any], excluded: list[str]) -> Iterator[dict[str, Any]]:
    def rule(step: str, field: str, values: list[str], reason: str, **flags: bool) -> dict[str, Any]:
        return {"step": step, "field": field, "values": values, "reason": reason, **flags}

    if names := terms.get("nodes"):
        yield rule("host", "name", names, "none is the requested node")
    if cell := terms.get("cell"):
        yield rule("cell", "cell", [cell], "none is in the instance's cell", narrows_spread=True)
    else:
        yield rule("cell", "cell_status", ["enabled"], "each is in a disabled cell", narrows_spread=True)
    dead_cell = "each is in a cell whose database does not answer, so its state is unknown"
    for step, field, values, reason in (
        ("cell database", "cell", terms.get("dead_cells"), dead_cell),
        ("exclude", "lowercase_host", [host.lower() for host in excluded], "the request excludes them all"),
        ("claim", "uuid", terms.get("lost_nodes"), "each has been tried, and could not be claimed"),
    ):
        if values:
            yield rule(step, field, values, reason, negate=True, is_temporary=True)
    for within in terms.get("within", ()):
        negate = within.get("barred", False)
        reason = (
            "each is in an aggregate that the request may not use"
            if negate
            else "none is in an aggregate that the request must use"
        )
        yield rule(within["step"], "aggregate", within["aggregates"], reason, negate=negate, narrows_spread=True)
