"""Reads the status of disruption budgets, and the victims (instances that preemption has asked to stop)."""

from collections import Counter
from collections.abc import Collection
from typing import Final, NamedTuple

import sqlalchemy as sa

from shardsched.db.claim_states import MAIN_SLOT, ClaimState
from shardsched.db.documents import decode_claim_request
from shardsched.db.schema import claims, evictions
from shardsched.db.sql.database import rows_among
from shardsched.db.sql.dialects import Now
from shardsched.model.queue.disruption_budgets import DisruptionStatus
from shardsched.model.requests.request import DisruptionBudget

# If a victim was released and has not been replaced, its disruption budget counts it as missing for this long
# after the victim's deadline to stop.
MISSING_SECONDS: Final = 3600
# A victim that did not stop in time is not chosen again for this long.
SPARED_SECONDS: Final = 600

_IS_CLAIM_OF_VICTIM = sa.and_(
    claims.c.instance == evictions.c.instance,
    claims.c.slot == MAIN_SLOT,
    claims.c.request_id == evictions.c.request_id,
)
IS_STILL_PLACED: Final = sa.exists().where(_IS_CLAIM_OF_VICTIM)


class NotifiedVictims(NamedTuple):
    """The instances that were recently asked to stop."""

    leaving: frozenset[str]  # Victims that are still placed, and still have time to stop.
    overdue: frozenset[str]  # Victims that are still placed, although their time to stop has run out.


def notified_victims(connection: sa.Connection, among: Collection[str] | None = None) -> NotifiedVictims:
    query = sa.select(evictions.c.instance, evictions.c.expires_at > Now())
    query = query.where(evictions.c.expires_at > Now() - SPARED_SECONDS, IS_STILL_PLACED)
    rows = rows_among(connection, query, evictions.c.instance, among)
    leaving = frozenset(instance for instance, has_time in rows if has_time)
    return NotifiedVictims(leaving, frozenset(instance for instance, _ in rows) - leaving)


class LeavingVictims(NamedTuple):
    """The victims that still have time to stop: their nodes, and the tickets (queued requests) that preempted them."""

    tickets: Collection[int] = frozenset()
    node_ids: Collection[int] = frozenset()


def leaving_victims(connection: sa.Connection, now: float) -> LeavingVictims:
    query = sa.select(evictions.c.ticket, claims.c.node_id).join_from(evictions, claims, _IS_CLAIM_OF_VICTIM)
    rows = connection.execute(query.where(evictions.c.expires_at > now)).all()
    return LeavingVictims({ticket for ticket, _ in rows}, {node_id for _, node_id in rows})


def read_statuses(connection: sa.Connection, keys: Collection[str] | None) -> dict[str, DisruptionStatus]:
    """Return the status of the disruption budgets with these keys, or of all budgets if `keys` is None."""
    query = sa.select(claims.c.budget_key, claims.c.instance, claims.c.state, claims.c.request)
    rows = rows_among(connection, query.where(claims.c.budget_key.is_not(None)), claims.c.budget_key, keys)
    if not rows:
        return {}
    moving = {row.instance for row in rows if row.state == ClaimState.TARGET}
    leaving = notified_victims(connection).leaving | moving
    placed = [row for row in rows if row.state in (ClaimState.PLACED, ClaimState.LEASED)]
    member_counts = Counter(row.budget_key for row in placed)
    leaving_counts = Counter(row.budget_key for row in placed if row.instance in leaving)
    rules_by_key: dict[str, set[DisruptionBudget]] = {}
    for key, text in {(row.budget_key, row.request) for row in placed}:
        if budget := decode_claim_request(text).disruption_budget:
            rules_by_key.setdefault(key, set()).add(budget)
    history = sa.select(evictions.c.budget_key, sa.func.max(evictions.c.members), sa.func.count(evictions.c.instance))
    history = history.where(evictions.c.expires_at > Now() - MISSING_SECONDS, ~IS_STILL_PLACED)
    preempted = connection.execute(history.group_by(evictions.c.budget_key))
    # `peak_size` is the most instances that the budget covered at any of these preemptions. The released victims count
    # as replaced once the budget covers that many instances again.
    missing = {
        key: min(victim_count, max(0, peak_size - member_counts[key])) for key, peak_size, victim_count in preempted
    }
    return {
        key: DisruptionStatus(frozenset(rules), member_counts[key], leaving_counts[key], missing.get(key, 0))
        for key, rules in rules_by_key.items()
    }
