"""How disruption budgets stand, and which instances have been asked to go."""

from collections import Counter
from collections.abc import Collection
from typing import Final, NamedTuple

import sqlalchemy as sa

from shardsched.db.claims.records import MAIN_SLOT, ClaimState
from shardsched.db.documents import decode_shape
from shardsched.db.schema import claims, evictions
from shardsched.db.sql.database import rows_among
from shardsched.db.sql.dialects import Now
from shardsched.model.queue.disruption_budgets import DisruptionStatus
from shardsched.model.request import DisruptionBudget

# For this long after its hold ended, a victim that went counts as missing from its budget, unless it is replaced.
REMEMBERED_SECONDS: Final = 3600
# For this long, a victim that did not go is not chosen again.
SPARED_SECONDS: Final = 600

IS_STILL_PLACED: Final = sa.exists().where(
    claims.c.instance == evictions.c.instance,
    claims.c.slot == MAIN_SLOT,
    claims.c.request_id == evictions.c.request_id,
)


class NotifiedVictims(NamedTuple):
    """Instances that are still placed: those whose time to go is running, and those that let it pass."""

    leaving: frozenset[str]
    spared: frozenset[str]


def notified(connection: sa.Connection) -> NotifiedVictims:
    query = sa.select(evictions.c.instance, evictions.c.expires_at > Now())
    rows = connection.execute(query.where(evictions.c.expires_at > Now() - SPARED_SECONDS, IS_STILL_PLACED)).all()
    leaving = frozenset(instance for instance, is_running in rows if is_running)
    return NotifiedVictims(leaving, frozenset(instance for instance, _ in rows) - leaving)


def standings(connection: sa.Connection, keys: Collection[str] | None) -> dict[str, DisruptionStatus]:
    among = None if keys is None else list(keys)
    query = sa.select(claims.c.budget_key, claims.c.instance, claims.c.state, claims.c.request)
    rows = rows_among(connection, query.where(claims.c.budget_key.is_not(None)), claims.c.budget_key, among)
    if not rows:
        return {}
    leaving = notified(connection).leaving | {row.instance for row in rows if row.state == ClaimState.TARGET}
    placed = [row for row in rows if row.state in (ClaimState.PLACED, ClaimState.LEASED)]
    members = Counter(row.budget_key for row in placed)
    going = Counter(row.budget_key for row in placed if row.instance in leaving)
    stated: dict[str, set[DisruptionBudget]] = {}
    for key, text in {(row.budget_key, row.request) for row in placed}:
        if budget := decode_shape(text).disruption_budget:
            stated.setdefault(key, set()).add(budget)
    before = sa.select(evictions.c.budget_key, sa.func.max(evictions.c.members), sa.func.count(evictions.c.instance))
    before = before.where(evictions.c.expires_at > Now() - REMEMBERED_SECONDS, ~IS_STILL_PLACED)
    missing = {
        key: min(gone, max(0, most - members[key]))
        for key, most, gone in connection.execute(before.group_by(evictions.c.budget_key))
    }
    return {
        key: DisruptionStatus(frozenset(rules), members[key], going[key], missing.get(key, 0))
        for key, rules in stated.items()
    }
