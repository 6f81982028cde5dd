"""Bringing claims into line with what a pass saw, which is also how holds end.

An instance has a mirrored claim on each node where it has an allocation or where it runs. A hold is the only thing
here that others write too, so a pass may change one only if it began after the outcome of that hold's claim.
"""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from shardsched.db.claims import records
from shardsched.db.claims.records import NO_CHARGE, Claim, ClaimState
from shardsched.db.documents import encode
from shardsched.db.mirror.state import SyncPass
from shardsched.db.schema import claims
from shardsched.model.request import Group, Request


class GroupMembership(NamedTuple):
    key: str
    group: Group


class ObservedInstance(NamedTuple):
    """What a pass saw of one instance, or of anything else that has allocations.

    `allocations` are by node id. `home` is the node that it runs on, and `resizing` that it is not yet the size
    that it is to be.
    """

    allocations: Mapping[int, Mapping[str, int]]
    home: int | None = None
    resizing: bool = False
    project: str | None = None
    membership: GroupMembership | None = None


def reconcile(
    instance: str, stored: Sequence[Claim], seen: ObservedInstance, during: SyncPass, unseen: Collection[int]
) -> set[Claim]:
    """The claims that an instance should have. Nothing is known of who runs on the nodes in `unseen`."""
    wanted: set[Claim] = set()
    mirrored = {claim.node_id: claim for claim in stored if claim.state != ClaimState.HELD}
    origins = dict(mirrored)
    kind = min((claim.kind for claim in stored if claim.kind), default=None)
    pending: set[int] = set()
    for hold in sorted((claim for claim in stored if claim.state == ClaimState.HELD), key=_age):
        if not _is_decided(hold, during):
            pending.add(hold.node_id)
            wanted.add(hold)
        elif hold.node_id not in seen.allocations:
            continue
        elif hold.node_id in unseen:
            wanted.add(hold)
        elif seen.home == hold.node_id and not seen.resizing:
            origins[hold.node_id] = hold
        else:
            wanted.add(hold._replace(charge=NO_CHARGE, expires_at=None, after_pass=hold.after_pass or 0))
    wanted.update(claim for node_id, claim in mirrored.items() if node_id in unseen)
    for node_id in {*seen.allocations, *(() if seen.home is None else (seen.home,))}:
        if node_id in unseen:
            continue
        claim = _mirrored(instance, node_id, seen, origins.get(node_id))
        if claim.state != ClaimState.LEFT:
            # Nova's tables do not say what labels an instance has, so they pass from claim to claim.
            claim = claim._replace(kind=origins[node_id].kind if node_id in origins else kind)
        known = mirrored.get(node_id)
        if node_id in pending and claim.resources and not (known and known.resources == claim.resources):
            # This is the allocation that the hold stands for, and the hold still counts. Both must not.
            claim = claim._replace(charge=NO_CHARGE)
        wanted.add(claim)
    return wanted


def differing(
    connection: sa.Connection, seen: Mapping[str, ObservedInstance], during: SyncPass, unseen: Collection[int]
) -> tuple[list[str], set[str]]:
    """The instances whose claims need changing, and those that have holds. It takes no lock."""
    stored = _by_instance(records.read(connection, list(seen)))
    stale = [
        instance
        for instance, sighting in seen.items()
        if reconcile(instance, found := stored.get(instance, []), sighting, during, unseen) != set(found)
    ]
    return stale, _holders(claim for found in stored.values() for claim in found)


def write(
    connection: sa.Connection, seen: Mapping[str, ObservedInstance], during: SyncPass, unseen: Collection[int]
) -> set[str]:
    """Change the instances' claims, and say which have holds."""
    reached = {node_id for sighting in seen.values() for node_id in (*sighting.allocations, sighting.home)}
    locked, before = records.lock(connection, list(seen), (node_id for node_id in reached if node_id is not None))
    stored = _by_instance(before)
    after = [
        claim
        for instance, sighting in seen.items()
        for claim in reconcile(instance, stored.get(instance, []), sighting, during, unseen)
        # Only a sync that has been deposed can find a node gone, and it will not commit.
        if claim.node_id in locked
    ]
    records.announce(connection, locked, records.replace(connection, locked, before, after, excusing=True))
    return _holders(before)


def holders(connection: sa.Connection) -> set[str]:
    return set(connection.scalars(sa.select(claims.c.instance).where(claims.c.state == ClaimState.HELD.value)))


def everyone(connection: sa.Connection) -> set[str]:
    return set(connection.scalars(sa.select(claims.c.instance)))


def _is_decided(hold: Claim, during: SyncPass) -> bool:
    """Whether the pass began after the claim was made, or after its maker had run out of time to make it."""
    if hold.expires_at is not None:
        return hold.expires_at < during.began_at
    return (hold.after_pass or 0) < during.number


def _age(hold: Claim) -> tuple[int, str]:
    return hold.after_pass or 0, hold.slot


def _mirrored(instance: str, node_id: int, seen: ObservedInstance, origin: Claim | None) -> Claim:
    if node_id == seen.home or (seen.home is None and len(seen.allocations) == 1):
        state = ClaimState.PLACED
    else:
        # An evacuated instance keeps its old allocation. One that is migrating has passed it to the migration.
        state = ClaimState.LEFT if seen.home in seen.allocations else ClaimState.TARGET
    resources = seen.allocations.get(node_id, {})
    membership = None if state is ClaimState.LEFT else seen.membership
    claim = Claim(
        instance,
        f"on {node_id}",
        node_id,
        state.value,
        _shape(tuple(sorted(resources.items())), seen.project, membership.group if membership else None),
        group_key=membership.key if membership else None,
        excused=True,
        charge=None if resources else NO_CHARGE,
    )
    if origin is None or node_id not in seen.allocations:
        return claim
    # Kept so that a repeat of the request that put it here is still known for one.
    return claim._replace(
        request_id=origin.request_id,
        fingerprint=origin.fingerprint,
        alternates=origin.alternates,
        alternate_ids=origin.alternate_ids,
    )


@functools.lru_cache(maxsize=4096)
def _shape(resources: tuple[tuple[str, int], ...], project: str | None, group: Group | None) -> str:
    return encode(Request((), dict(resources), project=project, group=group))


def _by_instance(found: Iterable[Claim]) -> dict[str, list[Claim]]:
    grouped: dict[str, list[Claim]] = {}
    for claim in found:
        grouped.setdefault(claim.instance, []).append(claim)
    return grouped


def _holders(found: Iterable[Claim]) -> set[str]:
    return {claim.instance for claim in found if claim.state == ClaimState.HELD}
