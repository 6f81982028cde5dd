"""Inserts claims, and finds the previous result of a repeated request."""

from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, Final

import sqlalchemy as sa

from shardsched.db.affinity import label_index
from shardsched.db.claim_states import MAIN_SLOT, ClaimState
from shardsched.db.claims import quotas, resize
from shardsched.db.documents import decode_ids, decode_names, encode, encode_optional, placement_fields
from shardsched.db.schema import claims, holders, nodes, releases
from shardsched.db.sql.database import rows_among
from shardsched.db.sql.dialects import Now, read_clock
from shardsched.db.sql.pipeline import Pipeline, StatementResult
from shardsched.db.sql.prepared import PreparedStatement
from shardsched.model.decision import Failed, InProgress, Placed, Placement
from shardsched.model.errors import ErrorCode, quoted
from shardsched.model.hosts.plan import Plan
from shardsched.model.requests.overrides import Waiver
from shardsched.model.requests.request import Request, cached_per_shape

# For this long after a release, a delayed duplicate of the instance's request is refused.
LATE_COPY_SECONDS: Final = 600
# A hold (an adapter's temporary claim) outlives its deadline by this long, because a write to Placement may be slow.
HOLD_GRACE_SECONDS: Final = 30

_IS_AMONG_INSTANCES = claims.c.instance.in_(sa.bindparam("instances", expanding=True))
_EXISTING_CLAIMS = (
    sa.select(claims.c.instance, claims.c.fingerprint, claims.c.request_id, claims.c.alternates, claims.c.start)
    .add_columns(holders.c.token, (holders.c.expires_at <= Now()).label("is_expired"))
    .add_columns(claims.c.slot, claims.c.alternate_ids, claims.c.assignment, nodes.c.host, nodes.c.shard, nodes.c.uuid)
    .join_from(claims, nodes, claims.c.node_id == nodes.c.id)
    .outerjoin(holders, claims.c.holder == holders.c.token)
    .where(_IS_AMONG_INSTANCES)
)
_CONFIRMED_CLAIMS = PreparedStatement(
    sa.select(claims.c.fingerprint).where(_IS_AMONG_INSTANCES, claims.c.state != ClaimState.HELD.value)
)
_RELEASED = PreparedStatement(
    sa.select(releases.c.request_id, releases.c.instance)
    .where(releases.c.request_id.in_(sa.bindparam("ids", expanding=True)))
    .where(releases.c.released_at > Now() - LATE_COPY_SECONDS)
)


class AlreadyAnswered(Exception):
    """Raised to roll back a transaction that has a repeated or conflicting request. See `find_previous_results`."""


@cached_per_shape
def _shape_columns(request: Request) -> Mapping[str, Any]:
    """Return the claim's column values that do not depend on the request's id, its instance names or its hosts."""
    columns = {
        "request": request.shape.decode(),  # The request's JSON, without its id and instance names.
        "group_key": request.group_key,
        "group_rule": request.group.rule if request.group else None,
        "kind": label_index.key_of(request),  # A digest of all of the instance's labels.
        "priority": request.priority,
        "gang_key": request.gang_key,
        "budget_key": request.budget_key,
        # A digest of the project and the amounts, by which quota usage is counted.
        "tally": None if Waiver.QUOTA in request.waivers else quotas.tally(request.project, request.resources),
    }
    return columns | {"lease": request.lease} if request.lease else columns


def request_columns(request: Request, *, rules_skipped: bool) -> dict[str, Any]:
    """Return the column values that are the same in the claim of each of the request's instances."""
    own_columns = {"request_id": request.id, "fingerprint": request.fingerprint, "excused": rules_skipped}
    return {**_shape_columns(request), **own_columns}


def plan_rows(plan: Plan, *, rules_skipped: bool) -> list[dict[str, Any]]:
    shared = request_columns(plan.request, rules_skipped=rules_skipped)
    return [
        {
            **shared,
            "instance": instance,
            "node_id": selection.node.id,
            "node_version": selection.node.version,
            "alternates": encode(selection.alternate_hosts),
            "assignment": encode_optional(selection.assignment),
        }
        for instance, selection in zip(plan.request.instances, plan.selections, strict=True)
    ]


def hold_rows(plan: Plan, deadline: float, *, rules_skipped: bool) -> Iterator[dict[str, Any]]:
    """Yield a hold's rows.

    The primary key is (instance, slot). A hold's slot is its request's fingerprint, so only a repeat of the request
    collides.
    """
    for selection, row in zip(plan.selections, plan_rows(plan, rules_skipped=rules_skipped), strict=True):
        held = {"slot": row["fingerprint"], "state": ClaimState.HELD.value, "expires_at": deadline + HOLD_GRACE_SECONDS}
        yield row | held | {"alternate_ids": encode([node.id for node in selection.alternates])}


def insert_holds(pipeline: Pipeline, rows: list[dict[str, Any]]) -> None:
    def check(confirmed: StatementResult) -> None:
        if not {row["fingerprint"] for row in rows}.isdisjoint(fingerprint for (fingerprint,) in confirmed.rows):
            raise AlreadyAnswered

    insert(pipeline, rows)
    # Confirming a hold changes its primary key, so a repeat of a confirmed request does not collide in the insert.
    # Look for confirmed claims after the insert, because the insert waits until a concurrent confirmation commits.
    pipeline.run(_CONFIRMED_CLAIMS.bind(pipeline.dialect, instances=[row["instance"] for row in rows]), check)


def insert(pipeline: Pipeline, rows: list[dict[str, Any]]) -> None:
    """Insert claim rows that `with_expiry_times` has prepared.

    Repeated requests are rare, so a duplicate primary key detects them, instead of a query before the insert.
    """

    def check(released: StatementResult) -> None:
        if released.rows and not set(map(itemgetter("request_id", "instance"), rows)).isdisjoint(released.rows):
            raise AlreadyAnswered

    pipeline.insert(claims, sorted(rows, key=itemgetter("instance")), on_duplicate=AlreadyAnswered)
    # Look for releases after the insert. The insert waited for any release of these instances, so no release is missed.
    pipeline.run(_RELEASED.bind(pipeline.dialect, ids=list({row["request_id"] for row in rows})), check)


def with_expiry_times(connection: sa.Connection, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the rows with each lease's duration replaced by its expiry time."""
    if not any("lease" in row for row in rows):
        return rows
    now = read_clock(connection)
    return [_with_expiry(row, now) for row in rows]


def _with_expiry(row: Mapping[str, Any], now: float) -> dict[str, Any]:
    """Start the row's lease, if any, at `now`. Every row gets the same columns, because they are inserted together."""
    columns = {"state": ClaimState.PLACED.value, "expires_at": None, **row}
    seconds = columns.pop("lease", None)
    return columns | {"state": ClaimState.LEASED.value, "expires_at": now + seconds} if seconds else columns


def find_previous_results(connection: sa.Connection, requests: Sequence[Request]) -> list[Placed | Failed | None]:
    """For each request, return its previous placement, a conflict, or None if the request still needs a decision."""
    # Read all claims in one statement, because a commit between two reads could make a request look half placed.
    instances = list({instance for request in requests for instance in request.instances})
    rows = connection.execute(_EXISTING_CLAIMS, {"instances": instances}).all()
    released = set(map(tuple, _RELEASED.run(connection, ids=[request.id for request in requests])))
    main = {row.instance: row for row in rows if row.slot == MAIN_SLOT}
    # An adapter moves an instance by sending a new request, which must not conflict with the instance's current claim.
    # An adapter's request is therefore compared only with the claims that have its fingerprint.
    by_fingerprint: dict[str, dict[str, sa.Row[Any]]] = {}
    for row in rows:
        by_fingerprint.setdefault(row.fingerprint, {})[row.instance] = row
    alternate_ids = {node_id for row in rows if row.alternate_ids for node_id in decode_ids(row.alternate_ids)}
    uuids = dict(rows_among(connection, sa.select(nodes.c.id, nodes.c.uuid), nodes.c.id, alternate_ids))
    results = []
    for request in requests:
        if request.change:
            results.append(resize.find_previous_result(connection, request, request.change))
        else:
            existing = by_fingerprint.get(request.fingerprint, {}) if request.is_from_adapter else main
            results.append(_previous_result(request, existing, released, uuids))
    return results


def _previous_result(
    request: Request, existing: dict[str, sa.Row[Any]], released: set[tuple[str, str]], uuids: Mapping[int, str]
) -> Placed | Failed | None:
    for instance in request.instances:
        if (request.id, instance) in released:
            return _conflict(
                f"{quoted(instance)} was released in the last {LATE_COPY_SECONDS // 60} minutes, and this is a late "
                f"copy of its request {quoted(request.id)}; to place it again, give the request a new id"
            )
    stored_claims = [existing[instance] for instance in request.instances if instance in existing]
    if not stored_claims:
        return None
    fingerprint = request.fingerprint
    for claim in stored_claims:
        # A claim has a token while it waits for plugins. The caller should retry if that claim is this request's own.
        # The caller should also retry if the token has expired, because the claim will soon be deleted.
        if claim.token and (claim.is_expired or claim.fingerprint == fingerprint):
            message = f"{quoted(claim.instance)} is waiting for plugins; repeat the request to learn its outcome"
            return InProgress(ErrorCode.UNREACHABLE, message, claim.shard)
        if claim.fingerprint != fingerprint:
            return _conflict(
                f"{quoted(claim.instance)} is already {'reserved ' if claim.token else ''}on {quoted(claim.host)}, "
                f"under a different request, {quoted(claim.request_id)}; release it first"
            )
    if len(stored_claims) < len(request.instances):
        missing_instance = next(instance for instance in request.instances if instance not in existing)
        return _conflict(
            f"this request was placed, and {quoted(missing_instance)} has since been released; request it separately"
        )
    return Placed(stored_claims[0].shard, tuple(_placement(claim, uuids) for claim in stored_claims))


def _placement(claim: sa.Row[Any], uuids: Mapping[int, str]) -> Placement:
    hosts = decode_names(claim.alternates)
    assigned = placement_fields(claim.assignment, claim.start)
    if claim.alternate_ids is None:
        return Placement(claim.instance, claim.host, hosts, **assigned)
    alternates = zip(hosts, decode_ids(claim.alternate_ids), strict=True)
    # `uuids` lacks the nodes that have been deleted since, so those alternates are left out.
    remaining = {uuids[node_id]: host for host, node_id in alternates if node_id in uuids}
    return Placement(claim.instance, claim.host, tuple(remaining.values()), nodes=(claim.uuid, *remaining), **assigned)


def _conflict(message: str) -> Failed:
    return Failed(ErrorCode.CONFLICT, message)
