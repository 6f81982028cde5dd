"""Reconciles the ledger's claims with the instances and allocations that one pass of the Nova sync service read.

An instance has a mirrored claim (a copy of Nova's state) on each node where it runs or has an allocation. A pass also
ends holds, the temporary claims that reserve capacity while a router writes to Placement. A pass may change a hold
only if the pass began after the router's write had finished or timed out. An earlier pass could miss the allocation,
and would then free capacity that is in use.

After a successful write, the router confirms the hold. That clears the hold's `expires_at`, and sets its `after_pass`
to the number of the last pass that has begun.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

import sqlalchemy as sa

from shardsched.db.claim_states import ClaimState
from shardsched.db.claims import records
from shardsched.db.claims.records import NO_CHARGE, Claim
from shardsched.db.documents import decode_assignment, encode
from shardsched.db.mirror.state import SyncPass
from shardsched.db.nodes import node_locks
from shardsched.db.schema import claims, mirror
from shardsched.model.numa.assignment import Assignment
from shardsched.model.providers import ProviderAmounts
from shardsched.model.requests.request import Group, Request

_NO_ASSIGNMENT = Assignment()


class GroupMembership(NamedTuple):
    key: str
    group: Group


class ObservedInstance(NamedTuple):
    """The state of one instance, or of another Placement consumer, as a sync pass read it."""

    allocations: Mapping[int, Mapping[str, int]]  # By node id, the amounts on the node's own provider.
    current_node: int | None = None  # Where the instance runs.
    is_resizing: bool = False  # True until the instance has its new flavor.
    project: str | None = None
    membership: GroupMembership | None = None
    on_children: Mapping[int, ProviderAmounts] = {}  # By node id, the amounts on the node's child providers.


def reconcile(
    instance: str,
    stored: Sequence[Claim],
    observed: ObservedInstance,
    sync_pass: SyncPass,
    nodes_in_unreadable_cells: Set[int],
) -> set[Claim]:
    """Return the claims that an instance should have.

    The mirrored claims on `nodes_in_unreadable_cells` are kept as they are.
    """
    desired: set[Claim] = set()
    mirrored = {claim.node_id: claim for claim in stored if claim.state != ClaimState.HELD}
    origins = dict(mirrored)  # By node id, the claim whose request id and alternates the new mirrored claim gets.
    # A claim's `kind` column is the key of the instance's set of labels.
    label_set_key = min((claim.kind for claim in stored if claim.kind), default=None)
    nodes_with_recent_hold: set[int] = set()
    holds = (claim for claim in stored if claim.state == ClaimState.HELD)
    for hold in sorted(holds, key=lambda claim: (claim.after_pass or 0, claim.slot)):
        if not _pass_began_after_write(hold, sync_pass):
            nodes_with_recent_hold.add(hold.node_id)
            desired.add(hold)
        elif hold.node_id not in observed.allocations:
            continue
        elif hold.node_id in nodes_in_unreadable_cells:
            desired.add(hold)
        elif observed.current_node == hold.node_id and not (observed.is_resizing or sync_pass.is_quick_pass):
            origins[hold.node_id] = hold
        else:
            # The instance is not on the node yet, or this is a quick pass, which does not read where instances run.
            # So keep the hold, but without its capacity, because the mirrored claim now counts the allocation.
            desired.add(_without_capacity(hold)._replace(expires_at=None, after_pass=hold.after_pass or 0))
    desired.update(claim for node_id, claim in mirrored.items() if node_id in nodes_in_unreadable_cells)
    for node_id in {*observed.allocations, observed.current_node}:
        if node_id is None or node_id in nodes_in_unreadable_cells:
            continue
        claim = _build_mirrored_claim(instance, node_id, observed, origins.get(node_id))
        if label_set_key and claim.state != ClaimState.ON_OLD_HOST:
            # Nova does not store an instance's labels, so they are copied from its earlier claims.
            claim = claim._replace(kind=origins[node_id].kind if node_id in origins else label_set_key)
        existing = mirrored.get(node_id)
        if node_id in nodes_with_recent_hold and not (existing and _capacity_of(existing) == _capacity_of(claim)):
            # The hold already takes capacity for this allocation, so the mirrored claim must take none.
            claim = _without_capacity(claim)
        desired.add(claim)
    return desired


def find_outdated(
    stored_claims: Sequence[Claim],
    observed: Mapping[str, ObservedInstance],
    sync_pass: SyncPass,
    nodes_in_unreadable_cells: Set[int],
) -> dict[str, ObservedInstance]:
    """Return the instances whose claims need an update."""
    stored = _group_by_instance(stored_claims)

    def is_outdated(name: str, state: ObservedInstance) -> bool:
        # A new instance always needs claims. Skipping `reconcile` speeds up the first pass, where all are new.
        if name not in stored and state.allocations and not nodes_in_unreadable_cells:
            return True
        return reconcile(name, stored[name], state, sync_pass, nodes_in_unreadable_cells) != set(stored[name])

    return {name: state for name, state in observed.items() if is_outdated(name, state)}


def write(
    connection: sa.Connection,
    observed: Mapping[str, ObservedInstance],
    earlier_claims: Iterable[Claim],
    sync_pass: SyncPass,
    nodes_in_unreadable_cells: Set[int],
) -> set[str]:
    """Update the instances' claims, and return the instances that the next pass must check again.

    `earlier_claims` were read without a lock, and only say which nodes to lock. A claim on any other node is a hold
    that was made since then, which the next pass finds.
    """
    node_ids = {node_id for state in observed.values() for node_id in (*state.allocations, state.current_node)}
    node_ids.update(claim.node_id for claim in earlier_claims if claim.instance in observed)
    locked = node_locks.lock(connection, (node_id for node_id in node_ids if node_id is not None))
    before = [claim for claim in records.read(connection, list(observed)) if claim.node_id in locked]
    stored = _group_by_instance(before)
    after = [
        claim
        for instance, state in observed.items()
        for claim in reconcile(instance, stored[instance], state, sync_pass, nodes_in_unreadable_cells)
        # A node is missing from `locked` only if another sync process has taken over. This transaction will then not
        # commit.
        if claim.node_id in locked
    ]
    records.log_changes(connection, locked, records.replace(connection, locked, before, after, accept_excess=True))
    return instances_to_check_again(before, sync_pass)


def instances_to_check_again(rows: Iterable[Claim], sync_pass: SyncPass) -> set[str]:
    """Return the instances whose holds a later pass may change, even if nothing changes in Nova.

    The other holds change only when Nova does: when the instance reaches the node, or when its allocation ends.
    """
    holds = (claim for claim in rows if claim.state == ClaimState.HELD)
    return {hold.instance for hold in holds if sync_pass.is_quick_pass or not _pass_began_after_write(hold, sync_pass)}


def instances_with_new_holds(connection: sa.Connection) -> set[str]:
    """Return the instances with a hold that is not confirmed, or was confirmed since the last finished pass began."""
    is_new = claims.c.expires_at.is_not(None) | (claims.c.after_pass >= sa.select(mirror.c.finished).scalar_subquery())
    return set(connection.scalars(sa.select(claims.c.instance).where(claims.c.state == ClaimState.HELD.value, is_new)))


def held_on_sharing_providers(connection: sa.Connection) -> dict[str, ProviderAmounts]:
    """Return the amounts that each instance's holds still take on sharing providers."""
    holds = sa.select(claims.c.instance, claims.c.assignment).where(claims.c.state == ClaimState.HELD.value)
    held: dict[str, ProviderAmounts] = {}
    for instance, text in connection.execute(holds):
        held[instance] = held.get(instance, ()) + (decode_assignment(text) or _NO_ASSIGNMENT).on_sharing
    return held


def all_instances(connection: sa.Connection) -> set[str]:
    return set(connection.scalars(sa.select(claims.c.instance)))


def _pass_began_after_write(hold: Claim, sync_pass: SyncPass) -> bool:
    """Return whether the pass began after the hold was written to Placement, or after the time for that ran out."""
    if hold.expires_at is not None:
        return hold.expires_at < sync_pass.began_at
    return (hold.after_pass or 0) < sync_pass.number


def _capacity_of(claim: Claim) -> object:
    return claim.resources, (decode_assignment(claim.assignment) or _NO_ASSIGNMENT).on_children


def _without_capacity(claim: Claim) -> Claim:
    """Return a copy of the claim that takes no capacity, because its amounts are counted elsewhere.

    Once a pass has seen a hold's allocation, the amounts on the node are counted in the mirrored claim, and the amounts
    on sharing providers are counted in `SyncFindings`.
    """
    assignment = decode_assignment(claim.assignment) or _NO_ASSIGNMENT
    return claim._replace(charge=NO_CHARGE, assignment=_encode(assignment.without_provider_amounts()))


def _encode(assignment: Assignment) -> str | None:
    return None if assignment == _NO_ASSIGNMENT else encode(assignment)


def _build_mirrored_claim(instance: str, node_id: int, observed: ObservedInstance, origin: Claim | None) -> Claim:
    if node_id == observed.current_node or (observed.current_node is None and len(observed.allocations) == 1):
        state = ClaimState.PLACED
    else:
        # The instance has an allocation on `node_id`, but does not run there. If it also has an allocation where it
        # runs, it was evacuated from `node_id`, because an evacuated instance keeps both allocations. Otherwise it is
        # migrating to `node_id`, and Nova has transferred the source allocation to the migration record.
        state = ClaimState.ON_OLD_HOST if observed.current_node in observed.allocations else ClaimState.TARGET
    resources, on_children = observed.allocations.get(node_id, {}), observed.on_children.get(node_id, ())
    membership = None if state is ClaimState.ON_OLD_HOST else observed.membership
    claim = Claim(
        instance,
        f"on {node_id}",
        node_id,
        state.value,
        _encode_request(tuple(sorted(resources.items())), observed.project, membership.group if membership else None),
        group_key=membership.key if membership else None,
        excused=True,
        charge=None if resources else NO_CHARGE,
        assignment=encode(Assignment(on_children=on_children)) if on_children else None,
    )
    if origin is None or node_id not in observed.allocations:
        return claim
    # These fields let a repeat of the original request be recognized and answered.
    allocations = (decode_assignment(origin.assignment) or _NO_ASSIGNMENT).allocations
    return claim._replace(
        assignment=_encode(Assignment(on_children=on_children, allocations=allocations)),
        request_id=origin.request_id,
        fingerprint=origin.fingerprint,
        alternates=origin.alternates,
        alternate_ids=origin.alternate_ids,
    )


@functools.lru_cache(maxsize=4096)
def _encode_request(resources: tuple[tuple[str, int], ...], project: str | None, group: Group | None) -> str:
    return encode(Request((), dict(resources), project=project, group=group))


def _group_by_instance(rows: Iterable[Claim]) -> defaultdict[str, list[Claim]]:
    grouped = defaultdict(list)
    for claim in rows:
        grouped[claim.instance].append(claim)
    return grouped
