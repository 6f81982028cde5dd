"""Rewrites an instance's claim for a resize, a move or a reschedule, inside the transaction that commits claims."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from shardsched.db.claim_states import MAIN_SLOT, TARGET_SLOT, ClaimState
from shardsched.db.claims import quotas, records, status
from shardsched.db.claims.records import Claim
from shardsched.db.documents import ChangeNote, decode_assignment, decode_note, encode
from shardsched.db.nodes.node_locks import LockedNodes
from shardsched.db.sql.dialects import read_clock
from shardsched.model.decision import Failed, Placed
from shardsched.model.errors import ErrorCode, quoted
from shardsched.model.hosts.fleet import NodeUsage
from shardsched.model.hosts.plan import ProvisionalToken
from shardsched.model.requests.request import Request
from shardsched.model.requests.resize import InstanceChange, growth

_decode_claims = msgspec.json.Decoder(list[Claim]).decode


class ClaimChange:
    """Applies a resize, move or reschedule to `main_claim`, the instance's current claim.

    `main_claim` is None if the claim has changed since the router read it.

    The constructor subtracts `main_claim` from the usage in the caller's `nodes`, so that the caller checks the new
    claim as if the old one were gone. Before that, it copies `nodes`. The copy still counts the old claim. `write`
    updates the copy, and the `usage` property reads it.
    """

    def __init__(self, connection: sa.Connection, request: Request, change: InstanceChange, nodes: LockedNodes) -> None:
        self._connection, self._request, self._change = connection, request, change
        self._nodes = {node_id: replace(node, usage=copy.deepcopy(node.usage)) for node_id, node in nodes.items()}
        current = (claim for claim in records.read_for_update(connection, request.instances) if claim.slot == MAIN_SLOT)
        self.main_claim = next((claim for claim in current if status.claim_digest(claim) == change.claim_digest), None)
        if self.main_claim:
            records.add_to_usage(nodes, [self.main_claim], -1)

    @property
    def usage(self) -> dict[int, NodeUsage]:
        return {node_id: node.usage for node_id, node in self._nodes.items()}

    def write(self, row: Mapping[str, Any], shard: str, provisional: ProvisionalToken | None) -> Collection[int]:
        """Apply the change, and return the ids of this shard's nodes that changed.

        `row` is the claim that a new instance would get on the chosen node. `provisional` is set if permit and bind
        plugins have yet to run. The capacity is then only reserved, and `apply_deferred` completes the change.
        """
        connection, change, old = self._connection, self._change, self.main_claim
        assert old is not None
        now = read_clock(connection)
        # Keep the id and fingerprint of the request that first placed the instance. If that request is sent again, it
        # still finds this claim, and is answered with the instance's current host.
        new = Claim(**{"slot": MAIN_SLOT, "state": old.state, **row})._replace(
            request=change.new_shape,  # The resized request, as JSON.
            request_id=old.request_id,
            fingerprint=old.fingerprint,
            group_key=old.group_key,
            group_rule=old.group_rule,
            gang_key=old.gang_key,
            holder=provisional.token if provisional else old.holder,
            expires_at=now + change.lease if change.lease else old.expires_at,
        )
        if new.node_id == old.node_id:
            new = new._replace(alternates=old.alternates, excused=old.excused, node_version=old.node_version)
        # A claim's `note` column records the instance's resizes, moves and reschedules.
        note = replace(decode_note(old.note), operation_id=self._request.id)
        if change.kind == "reschedule":
            note = replace(note, failed_hosts=(*note.failed_hosts, change.current_host))
        if change.kind == "move":
            note = replace(note, move_id=self._request.id, move_outcome=None)
            after = [old._replace(note=encode(note)), self._target_claim(old, new, now)]
        else:
            after = [new._replace(note=encode(note))]
        if provisional:
            # Defer the change, but rewrite the old claim's note now. A concurrent change then finds that the
            # claim's digest differs from the one that its router read, and fails with a conflict.
            interim_note = replace(decode_note(old.note), operation_id=provisional.token)
            target = self._target_claim(old, new._replace(expires_at=None), now, deferred=encode(after))
            after = [old._replace(note=encode(interim_note)), target]
        else:
            status.record_operation(connection, self._request.id, change.digest, [old.instance], now)
        changed = records.replace(connection, self._nodes, [old], after)
        in_other_shards = {node_id for node_id in changed if self._nodes[node_id].shard != shard}
        # The changelog has a stream for each worker and one for each shard. The caller logs this shard's nodes in the
        # worker's stream. Other shards' nodes are logged here, in their shards' streams. The source node is logged here
        # too, because it may now have room for a queued request, and the queue watches only the shards' streams.
        records.log_changes(connection, self._nodes, in_other_shards | (changed & {old.node_id}))
        return changed - in_other_shards

    def _target_claim(self, old: Claim, new: Claim, now: float, deferred: str | None = None) -> Claim:
        """Build the destination's claim, which charges the quota only for the growth over the old claim.

        If both claims are on the same node, that node is also charged only for the growth.
        """
        change, same_node = self._change, new.node_id == old.node_id
        note = ChangeNote(
            digest=change.digest, began_at=now, growth=change.growth, charge=new.charge, deferred_claims=deferred
        )
        before, after = decode_assignment(old.assignment), decode_assignment(new.assignment)
        return new._replace(
            assignment=encode(after.minus(before)) if same_node and before and after else new.assignment,
            slot=TARGET_SLOT,
            state=ClaimState.TARGET.value,
            charge=encode(growth(old.resources or {}, new.resources or {})) if same_node else new.charge,
            tally=quotas.tally(self._request.project, change.growth),
            note=encode(note),
        )


def apply_deferred(connection: sa.Connection, confirmed: Sequence[ProvisionalToken]) -> None:
    """Apply the resizes, moves and reschedules that were deferred until the permit and bind plugins succeeded."""
    tokens = {provisional.token for provisional in confirmed}
    unlocked_claims = records.read(connection, [provisional.instances[0] for provisional in confirmed])
    names = [claim.instance for claim in unlocked_claims if _is_waiting_for(claim, tokens)]
    if not names:
        return
    nodes, stored_claims = records.lock_following_moves(connection, names)
    notes = {claim.instance: decode_note(claim.note) for claim in stored_claims if _is_waiting_for(claim, tokens)}
    after: list[Claim] = []
    for instance, note in sorted(notes.items()):
        deferred_claims = _decode_claims(note.deferred_claims or "[]")
        after += deferred_claims
        operation = decode_note(deferred_claims[0].note).operation_id
        status.record_operation(connection, operation, note.digest, [instance], read_clock(connection))
    before = [claim for claim in stored_claims if claim.instance in notes and claim.slot in (MAIN_SLOT, TARGET_SLOT)]
    records.log_changes(connection, nodes, records.replace(connection, nodes, before, after))


def _is_waiting_for(claim: Claim, tokens: Collection[str]) -> bool:
    return claim.slot == TARGET_SLOT and claim.holder in tokens


def find_previous_result(connection: sa.Connection, request: Request, change: InstanceChange) -> Placed | Failed | None:
    """Return the request's answer if the instance's claim has changed since the router read it, or else None.

    If a duplicate of this request changed the claim, the answer is its placement. Otherwise the answer is a conflict.
    """
    current = status.read(connection, request.instances[0], request.id)
    main, target = current.main, current.target
    if main and status.claim_digest(main.claim) == change.claim_digest:
        return None
    if main and decode_note(main.claim.note).operation_id == request.id:
        return (target or main).as_decision
    return Failed(ErrorCode.CONFLICT, f"{quoted(request.instances[0])} was changed or released meanwhile")
