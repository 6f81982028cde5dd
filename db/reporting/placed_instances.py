"""Reads claims as `PlacedInstance` values, for the audit, preemption and rebalancing."""

from collections.abc import Iterator
from itertools import groupby
from typing import Final

import sqlalchemy as sa

from shardsched.db.claim_states import TARGET_SLOT, ClaimState
from shardsched.db.documents import decode_amounts, decode_assignment, decode_claim_request, decode_note
from shardsched.db.schema import claims, holders, nodes
from shardsched.model.hosts.fleet import PlacedInstance
from shardsched.model.requests.request import Request

# A claim is provisional while it waits for permit and bind plugins. During that time, the token in its `holder` column
# has a row in the table `holders`. Testing only the column is not enough, because the token stays there afterwards.
IS_PROVISIONAL: Final = sa.exists().where(holders.c.token == claims.c.holder)

_CLAIMS = (
    sa.select(claims.c.instance, claims.c.request, claims.c.node_id, nodes.c.host, nodes.c.shard, claims.c.request_id)
    .add_columns(claims.c.assignment, claims.c.group_key, claims.c.state, IS_PROVISIONAL, claims.c.excused)
    .add_columns(claims.c.node_version == nodes.c.version, claims.c.charge)
    .add_columns(sa.case((claims.c.slot == TARGET_SLOT, claims.c.note)))
    # The join is an outer one so that the audit finds claims whose node has been deleted.
    .outerjoin_from(claims, nodes, claims.c.node_id == nodes.c.id)
)


def read(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[PlacedInstance]:
    """Return one value for each claim that meets the conditions, in no particular order."""
    return list(_execute(connection, _CLAIMS.where(*conditions)))


def read_all(connection: sa.Connection) -> Iterator[list[PlacedInstance]]:
    """Yield a list of claims for each instance, current claim first. The connection must be in a transaction."""
    query = _CLAIMS.order_by(claims.c.instance, claims.c.slot).execution_options(yield_per=10_000)
    for _, instance_claims in groupby(_execute(connection, query), lambda placed: placed.instance):
        yield list(instance_claims)


def read_after_moves(connection: sa.Connection) -> Iterator[PlacedInstance]:
    """Yield one claim for each instance. If the instance is moving, yield the claim on its destination."""

    def preference(claim: PlacedInstance) -> tuple[bool, bool]:
        # During a move, the source's claim is PLACED and the destination's awaits confirmation, so the destination
        # ranks higher. A claim on a former host ranks lowest.
        return claim.state != ClaimState.ON_OLD_HOST, claim.state != ClaimState.PLACED

    for instance_claims in read_all(connection):
        if len(instance_claims) == 1:
            yield instance_claims[0]
            continue
        destination = max(instance_claims, key=preference)
        sources = [claim for claim in instance_claims if claim.state == ClaimState.PLACED and claim is not destination]
        yield destination._replace(source_node_id=sources[0].node_id) if sources else destination


def _execute(connection: sa.Connection, query: sa.Executable) -> Iterator[PlacedInstance]:
    # Equal requests share one object, so that callers can group them by identity.
    requests: dict[str, Request] = {}
    with connection.execute(query) as rows:
        for row in rows:
            instance, request_json, node_id, host, shard, request_id, assignment, group_key, state = row[:9]
            is_provisional, rules_skipped, is_node_unchanged, charge, move_note = row[9:]
            request = requests.get(request_json) or requests.setdefault(
                request_json, decode_claim_request(request_json)
            )
            yield PlacedInstance(
                instance,
                request,
                node_id,
                host or "",
                shard or "",
                request_id,
                decode_assignment(assignment),
                group_key,
                state,
                is_confirmed=state == ClaimState.PLACED and not is_provisional,
                rules_skipped=rules_skipped,
                is_node_unchanged=bool(is_node_unchanged),
                # Only a claim that the scheduler made has a `node_version`. For other claims, the comparison is NULL.
                was_scheduled=is_node_unchanged is not None,
                charge=request.resources if charge is None else decode_amounts(charge) or None,
                growth=decode_note(move_note).growth if move_note else None,
            )
