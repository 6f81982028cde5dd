"""Ending what is provisional: a lease or a move is confirmed, a move is reverted, and either can lapse."""

from collections import Counter
from collections.abc import Sequence
from typing import Final, NamedTuple

import msgspec
import sqlalchemy as sa

from shardsched.db.claims import quotas, records, status
from shardsched.db.claims.records import MAIN_SLOT, TARGET_SLOT, Claim, ClaimState
from shardsched.db.claims.status import ClaimOnHost, InstanceStatus
from shardsched.db.documents import ChangeNote, MoveOutcome, decode_note, decode_shape, encode
from shardsched.db.reporting.history import HistoryEntry
from shardsched.db.schema import claims, nodes
from shardsched.db.sql.dialects import Now, read_clock
from shardsched.model.decision import Decision, Failed
from shardsched.model.errors import ErrorCode, quoted
from shardsched.model.resize import ConfirmOrRevert

_LAPSED_AT_ONCE: Final = 2000
_PROVISIONAL = claims.c.state.in_([ClaimState.LEASED.value, ClaimState.TARGET.value])
_DUE = sa.select(claims.c.instance).where(_PROVISIONAL, claims.c.expires_at < Now()).limit(_LAPSED_AT_ONCE)
_NO_MOVE: Final[dict[MoveOutcome | None, str]] = {
    None: "is not moving",
    "confirmed": "is not moving: its last move was confirmed",
    "reverted": "is not moving: its last move was reverted",
    "lapsed": "is not moving: its last move lapsed",
}


class Unconfirmed(NamedTuple):
    """A shard's leased instances, the moves that lead to it, and for how long the oldest of those has lasted."""

    shard: str
    leases: int
    moves: int
    oldest_move_seconds: float


class _Settled(NamedTuple):
    """`after` replaces the instance's claims, unless it is None."""

    decision: Decision
    after: Sequence[Claim] | None = None


def not_placed(instance: str) -> str:
    return f"{quoted(instance)} is not placed; it never was, or it was released, or its lease lapsed"


def settle(
    connection: sa.Connection, ending: ConfirmOrRevert, operation: str, instances: Sequence[str]
) -> list[HistoryEntry]:
    """What became of each of the instances, as the history has it."""
    locked, found = records.lock_whole(connection, instances)
    standings, now = status.of_claims(connection, found, operation), read_clock(connection)
    settled = {name: _settle(ending, operation, name, standings.get(name, InstanceStatus()), now) for name in instances}
    edited = {name: each.after for name, each in settled.items() if each.after is not None}
    before = [claim for claim in found if claim.instance in edited and claim.slot in (MAIN_SLOT, TARGET_SLOT)]
    changed = records.replace(connection, locked, before, (claim for some in edited.values() for claim in some))
    status.remember(connection, operation, ending, edited, now)
    records.announce(connection, locked, changed)
    mains = {
        claim.instance: claim for claim in (*found, *(it for some in edited.values() for it in some)) if not claim.slot
    }
    return [_entry(ending, operation, name, mains.get(name), each.decision, now) for name, each in settled.items()]


def due(connection: sa.Connection) -> Sequence[str]:
    """Some of the instances whose lease or move has run out."""
    return connection.scalars(_DUE).all()


def lapse(connection: sa.Connection, instances: Sequence[str]) -> list[HistoryEntry]:
    locked, found = records.lock_whole(connection, instances)
    now = read_clock(connection)
    before: list[Claim] = []
    after: list[Claim] = []
    entries = []
    for name, (main, target, *_) in status.of_claims(connection, found, "").items():
        if main and _is_late(main, now):
            before += [each.claim for each in (main, target) if each]
            entries.append(_entry("lapse", main.claim.request_id, name, main.claim, _too_late(main), now))
        elif main and target and _is_late(target, now):
            before += main.claim, target.claim
            after.append(_ended(main.claim, main.claim, "", "lapsed"))
            entries.append(
                _entry("lapse", decode_note(main.claim.note).move, name, target.claim, _too_late(target), now)
            )
    records.announce(connection, locked, records.replace(connection, locked, before, after))
    return entries


def unconfirmed(connection: sa.Connection) -> list[Unconfirmed]:
    """A row for each shard that has any."""
    located = sa.select(nodes.c.shard).join_from(claims, nodes, claims.c.node_id == nodes.c.id)
    leased = (
        located.add_columns(sa.func.count()).where(claims.c.state == ClaimState.LEASED.value).group_by(nodes.c.shard)
    )
    leases = Counter({shard: count for shard, count in connection.execute(leased)})  # noqa: C416
    moving = located.add_columns(claims.c.note).where(
        claims.c.state == ClaimState.TARGET.value, claims.c.slot == TARGET_SLOT
    )
    ages: dict[str, list[float]] = {shard: [] for shard in leases}
    for shard, note, now in connection.execute(moving.add_columns(Now())):
        ages.setdefault(shard, []).append(now - decode_note(note).began_at)
    return [Unconfirmed(shard, leases[shard], len(ages[shard]), max(ages[shard], default=0)) for shard in sorted(ages)]


def _settle(ending: ConfirmOrRevert, operation: str, instance: str, stands: InstanceStatus, now: float) -> _Settled:
    main, target, done, is_provisional = stands
    if main is None:
        return _conflict(not_placed(instance))
    if done:
        return _Settled(main.answer) if done == ending else _conflict(f"the id {quoted(operation)} is another call's")
    if is_provisional:
        return _conflict(f"plugins are still deciding on {quoted(instance)}; wait for that answer")
    if ending == "confirm" and _is_late(target or main, now):
        return _conflict(_too_late(target or main).message)
    if target and ending == "confirm":
        return _Settled(target.answer, [_ended(main.claim, _arrived(target.claim), operation, "confirmed")])
    if target:
        return _Settled(main.answer, [_ended(main.claim, main.claim, operation, "reverted")])
    if main.claim.state == ClaimState.LEASED and ending == "confirm":
        return _Settled(main.answer, [main.claim._replace(state=ClaimState.PLACED.value, expires_at=None)])
    # Nothing is left to do. That is success only if things are as the caller wants them.
    outcome = decode_note(main.claim.note).outcome
    if outcome in ((None, "confirmed") if ending == "confirm" else ("reverted", "lapsed")):
        return _Settled(main.answer)
    return _conflict(f"{quoted(instance)} is on {quoted(main.host)}, and {_NO_MOVE[outcome]}")


def _arrived(target: Claim) -> Claim:
    request = decode_shape(target.request)
    return target._replace(
        slot=MAIN_SLOT,
        state=ClaimState.PLACED.value,
        expires_at=None,
        charge=decode_note(target.note).charge,
        tally=quotas.tally(request.project, request.resources),
    )


def _ended(main: Claim, kept: Claim, operation: str, outcome: MoveOutcome) -> Claim:
    note: ChangeNote = msgspec.structs.replace(decode_note(main.note), operation=operation, outcome=outcome)
    return kept._replace(note=encode(note))


def _is_late(located: ClaimOnHost, now: float) -> bool:
    return located.claim.expires_at is not None and located.claim.expires_at < now


def _too_late(located: ClaimOnHost) -> Failed:
    instance, host = quoted(located.claim.instance), quoted(located.host)
    what = f"the move of {instance} to {host}" if located.claim.slot else f"the lease of {instance} on {host}"
    return Failed(ErrorCode.DEADLINE_EXCEEDED, f"{what} was not confirmed in time, and has lapsed", located.shard)


def _conflict(message: str) -> _Settled:
    return _Settled(Failed(ErrorCode.CONFLICT, message))


def _entry(
    operation: str, name: str, instance: str, claim: Claim | None, decision: Decision, now: float
) -> HistoryEntry:
    shape = claim and decode_shape(claim.request)
    asked = (shape.resources, shape.flavor.name, shape.project) if shape else ({}, None, None)
    return HistoryEntry(name, (instance,), *asked, now, 0.0, (None, "it needs no shard", ()), [], decision, operation)
