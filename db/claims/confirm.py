"""Confirms leases (placements that expire unless confirmed), and confirms or reverts moves."""

from collections import Counter
from collections.abc import Sequence
from typing import Final, NamedTuple

import msgspec
import sqlalchemy as sa

from shardsched.db.claim_states import MAIN_SLOT, TARGET_SLOT, ClaimState
from shardsched.db.claims import quotas, records, status
from shardsched.db.claims.records import Claim
from shardsched.db.claims.status import ClaimOnHost, InstanceStatus
from shardsched.db.documents import ChangeNote, MoveOutcome, decode_claim_request, decode_note, encode
from shardsched.db.history import HistoryEntry
from shardsched.db.schema import claims, nodes
from shardsched.db.sql.dialects import Now, read_clock
from shardsched.model.decision import Decision, Failed
from shardsched.model.errors import ErrorCode, quoted
from shardsched.model.requests.resize import ConfirmOrRevert

# The end of the error message for an instance that is not moving, keyed by the outcome of its last move.
_NOT_MOVING: Final[dict[MoveOutcome | None, str]] = {
    None: "is not moving",
    "confirmed": "is not moving: its last move was confirmed",
    "reverted": "is not moving: its last move was reverted",
    "lapsed": "is not moving: its last move expired",
}


class UnconfirmedCounts(NamedTuple):
    """A shard's number of unconfirmed leases and incoming moves, and the age of the oldest such move."""

    shard: str
    leases: int
    moves: int
    oldest_move_seconds: float


class _ClaimUpdate(NamedTuple):
    decision: Decision
    # The claims that replace the instance's claims, or None if nothing changes.
    new_claims: Sequence[Claim] | None = None


def not_placed_message(instance: str) -> str:
    return f"{quoted(instance)} is not placed; it never was, or it was released, or its lease expired"


def confirm_or_revert(
    connection: sa.Connection, action: ConfirmOrRevert, operation_id: str, instances: Sequence[str]
) -> list[HistoryEntry]:
    """Confirm or revert each instance, and return a history entry with the decision for each."""
    locked, stored_claims = records.lock_following_moves(connection, instances)
    statuses = status.of_claims(connection, stored_claims, operation_id)
    now = read_clock(connection)
    not_found = InstanceStatus()
    updates = {name: _decide(action, operation_id, name, statuses.get(name, not_found), now) for name in instances}
    edited = {name: update.new_claims for name, update in updates.items() if update.new_claims is not None}
    before = [claim for claim in stored_claims if claim.instance in edited and claim.slot in (MAIN_SLOT, TARGET_SLOT)]
    after = [claim for new_claims in edited.values() for claim in new_claims]
    changed = records.replace(connection, locked, before, after)
    status.record_operation(connection, operation_id, action, edited, now)
    records.log_changes(connection, locked, changed)
    current_claims = {claim.instance: claim for claim in (*stored_claims, *after) if claim.slot == MAIN_SLOT}
    return [
        history_entry(action, operation_id, name, current_claims.get(name), update.decision, now)
        for name, update in updates.items()
    ]


def count_unconfirmed(connection: sa.Connection) -> list[UnconfirmedCounts]:
    claim_shards = sa.select(nodes.c.shard).join_from(claims, nodes, claims.c.node_id == nodes.c.id)
    leased = claim_shards.add_columns(sa.func.count()).where(claims.c.state == ClaimState.LEASED.value)
    leases: Counter[str] = Counter(dict(connection.execute(leased.group_by(nodes.c.shard)).all()))
    moving = claim_shards.where(claims.c.state == ClaimState.TARGET.value, claims.c.slot == TARGET_SLOT)
    move_ages: dict[str, list[float]] = {shard: [] for shard in leases}
    for shard, note, now in connection.execute(moving.add_columns(claims.c.note, Now())):
        move_ages.setdefault(shard, []).append(now - decode_note(note).began_at)
    return [
        UnconfirmedCounts(shard, leases[shard], len(ages), max(ages, default=0))
        for shard, ages in sorted(move_ages.items())
    ]


def _decide(
    action: ConfirmOrRevert, operation_id: str, instance: str, current: InstanceStatus, now: float
) -> _ClaimUpdate:
    # `main` is the instance's current claim, and `target` is the claim on the destination of its move.
    # `prior_digest` is set if an earlier call with this `operation_id` has taken effect. If that call was a confirm or
    # a revert, the value is not a hash, but the word "confirm" or "revert".
    # `is_provisional` is true while plugins are still running for the instance's placement, resize or move.
    main, target, prior_digest, is_provisional = current
    if main is None:
        return _conflict(not_placed_message(instance))
    if prior_digest == action:  # This call repeats one that has already taken effect.
        return _ClaimUpdate(main.as_decision)
    if prior_digest:
        return _conflict(f"the id {quoted(operation_id)} belongs to another call")
    if is_provisional:
        return _conflict(f"plugins are still deciding on {quoted(instance)}; try again when they have finished")
    if action == "confirm" and (target or main).claim.is_expired(now):
        return _conflict(expiry_failure(target or main).message)
    if target and action == "confirm":
        moved = with_move_outcome(main.claim, _as_main_claim(target.claim), operation_id, "confirmed")
        return _ClaimUpdate(target.as_decision, [moved])
    if target:
        return _ClaimUpdate(main.as_decision, [with_move_outcome(main.claim, main.claim, operation_id, "reverted")])
    if main.claim.state == ClaimState.LEASED and action == "confirm":
        return _ClaimUpdate(main.as_decision, [main.claim._replace(state=ClaimState.PLACED.value, expires_at=None)])
    # There is nothing to confirm or revert. That is a success only if the instance is already in the requested state.
    outcome = decode_note(main.claim.note).move_outcome
    matching_outcomes = (None, "confirmed") if action == "confirm" else ("reverted", "lapsed")
    if outcome in matching_outcomes:
        return _ClaimUpdate(main.as_decision)
    return _conflict(f"{quoted(instance)} is on {quoted(main.host)}, and {_NOT_MOVING[outcome]}")


def _as_main_claim(target: Claim) -> Claim:
    # `charge` is the amounts that the claim takes from its node, or None if they are the request's resources.
    request, charge = decode_claim_request(target.request), decode_note(target.note).charge
    tally = quotas.tally(request.project, request.resources)
    return target._replace(slot=MAIN_SLOT, state=ClaimState.PLACED.value, expires_at=None, charge=charge, tally=tally)


def with_move_outcome(main: Claim, survivor: Claim, operation_id: str, outcome: MoveOutcome) -> Claim:
    """Return `survivor`, the claim that remains after a move, with `operation_id` and `outcome` in its note.

    A claim's note records its resizes and moves. The rest of the note is copied from `main`, the claim before the move.
    """
    note: ChangeNote = msgspec.structs.replace(decode_note(main.note), operation_id=operation_id, move_outcome=outcome)
    return survivor._replace(note=encode(note))


def expiry_failure(expired: ClaimOnHost) -> Failed:
    instance, host = quoted(expired.claim.instance), quoted(expired.host)
    is_move = expired.claim.slot != MAIN_SLOT
    subject = f"the move of {instance} to {host}" if is_move else f"the lease of {instance} on {host}"
    return Failed(ErrorCode.DEADLINE_EXCEEDED, f"{subject} was not confirmed in time, and has expired", expired.shard)


def _conflict(message: str) -> _ClaimUpdate:
    return _ClaimUpdate(Failed(ErrorCode.CONFLICT, message))


def history_entry(
    action: str, request_id: str, instance: str, claim: Claim | None, decision: Decision, now: float
) -> HistoryEntry:
    """Build the history entry for a confirmation, revert or expiry. These need no shard, so the entry has no route."""
    request = decode_claim_request(claim.request) if claim else None
    return HistoryEntry(
        request_id=request_id,
        instances=(instance,),
        resources=request.resources if request else {},
        flavor=request.flavor.name if request else None,
        project=request.project if request else None,
        answered_at=now,
        seconds=0.0,
        route=(None, "it needs no shard", ()),
        visits=[],
        decision=decision,
        operation=action,
        zone=request.zone if request else None,
    )
