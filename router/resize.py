"""Turns a resize, move or reschedule into a request, which is then routed, decided and claimed like a new request."""

import time

import msgspec

from shardsched.api.validation.resize import ChangeRequest
from shardsched.concurrency.retry import Backoff
from shardsched.db.claim_states import ClaimState
from shardsched.db.claims import status
from shardsched.db.claims.confirm import not_placed_message
from shardsched.db.claims.status import ClaimOnHost, InstanceStatus
from shardsched.db.documents import decode_claim_request, decode_names, decode_note
from shardsched.db.ledger import Ledger
from shardsched.model.decision import Decision, Failed, Placed
from shardsched.model.errors import Conflict, ErrorCode, quoted
from shardsched.model.hosts.daemon_sets import INSTANCE_PREFIX, REQUEST_PREFIX
from shardsched.model.requests.request import Request
from shardsched.model.requests.resize import InstanceChange, growth
from shardsched.model.requests.resize_pools import pool_and_device_sizes
from shardsched.router.call import CallContext
from shardsched.router.router import Router

_POLL_SECONDS = 0.1


def resize_or_move(router: Router, ledger: Ledger, operation: ChangeRequest, call: CallContext) -> Decision:
    ledger.require_not_nova_mode(operation.kind)
    decision = _schedule(router, ledger, operation, call)
    router.metrics.record_changes(operation.kind, [decision])
    return decision


def request_for(operation: ChangeRequest, ledger: Ledger) -> Request:
    """Return the request for an operation without scheduling it, so that a planner can adjust it. Raises Conflict."""
    if isinstance(outcome := _prepare(operation, ledger.instance_status(operation.instance, operation.id)), Placed):
        raise Conflict(f"the {operation.kind} of {quoted(operation.instance)} has nothing to do")
    return outcome


def _schedule(router: Router, ledger: Ledger, operation: ChangeRequest, call: CallContext) -> Decision:
    current, backoff = ledger.instance_status(operation.instance, operation.id), Backoff(_POLL_SECONDS)
    while time.monotonic() < call.deadline:
        if current.is_provisional:  # Permit or bind plugins are still running for an earlier call on this instance.
            backoff.pause()
            current = ledger.instance_status(operation.instance, operation.id)
            continue
        try:
            outcome = _prepare(operation, current)
        except Conflict as error:
            return Failed.of(error)
        if isinstance(outcome, Placed):
            return outcome
        [decision] = router.schedule([outcome], call.deadline, call.token, resent=call.resent)
        if isinstance(decision, Placed) or decision.error is not ErrorCode.CONFLICT:
            return decision
        # If another call changed the instance first, try again with the instance's new state.
        previous, current = current, ledger.instance_status(operation.instance, operation.id)
        if current == previous:
            return decision
    name = quoted(operation.instance)
    message = f"{name} was still being changed when the deadline passed; repeat the call to learn the outcome"
    return Failed(ErrorCode.DEADLINE_EXCEEDED, message)


def _prepare(operation: ChangeRequest, current: InstanceStatus) -> Request | Placed:
    """Return the request that carries out the operation, or Placed if nothing is left to do. Raises Conflict."""
    # `main` is the instance's current claim, and `target` is the claim on the destination of its move.
    # If a call with this operation's id has taken effect, `prior_digest` is the digest of that call's arguments.
    main, target, prior_digest, _ = current
    name = quoted(operation.instance)
    if main is None:
        raise Conflict(not_placed_message(operation.instance))
    old = decode_claim_request(main.claim.request)
    if old.is_from_adapter:
        raise Conflict(f"{name} was placed through Nova's RPC methods, so only Nova can change it")
    if main.claim.request_id.startswith(REQUEST_PREFIX) and operation.instance.startswith(INSTANCE_PREFIX):
        raise Conflict(f"{name} belongs to a daemon set; change the set instead")
    new = operation.applied_to(old)
    pools_or_devices_differ = pool_and_device_sizes(new) != pool_and_device_sizes(old)
    is_resized = new.resources != old.resources or new.flavor != old.flavor or pools_or_devices_differ
    if prior_digest:
        return _result_of_repeat(operation, prior_digest, main, target, is_resized=is_resized)
    if target and decode_note(target.claim.note).digest == operation.digest:  # The same move is already under way.
        return target.as_decision
    if target:
        raise Conflict(f"{name} is moving to {quoted(target.host)}; confirm or revert that first")
    if operation.kind == "move" and main.claim.state == ClaimState.LEASED:
        raise Conflict(f"{name} has a lease that is not confirmed; confirm it first, or reschedule it")
    if not is_resized and (operation.kind == "resize" or operation.host == main.host):
        return main.as_decision
    if operation.host == main.host and main.claim.assignment:
        raise Conflict(f"{name} has exact CPUs or devices, so a move to its own host cannot resize it; use resize")
    return _build_request(operation, main, old, new, is_resized=is_resized)


def _result_of_repeat(
    operation: ChangeRequest, prior_digest: str, main: ClaimOnHost, target: ClaimOnHost | None, *, is_resized: bool
) -> Placed:
    """Return the result of an operation whose id has already taken effect. Raises Conflict."""
    if prior_digest != operation.digest:
        raise Conflict(f"the id {quoted(operation.id)} belongs to another call")
    note = decode_note(main.claim.note)
    if operation.kind == "move" and note.move_id == operation.id and note.move_outcome in (None, "confirmed"):
        return (target or main).as_decision
    if operation.kind != "move" and not is_resized:
        return main.as_decision
    raise Conflict(
        f"the {operation.kind} {quoted(operation.id)} of {quoted(operation.instance)} was made, and has since been "
        "undone or superseded; to make it again, give it a new id"
    )


def _build_request(
    operation: ChangeRequest, main: ClaimOnHost, old: Request, new: Request, *, is_resized: bool
) -> Request:
    """Build the request to schedule. `old` is the instance's stored request, and `new` has the operation applied."""
    claim, in_place = main.claim, operation.kind == "resize" or operation.host == main.host
    # A move drops the stored request's `host`, which applied only to the first placement. A reschedule keeps `host`,
    # unless the instance was adopted. For an adopted instance, `host` only records where it was already running.
    was_adopted = claim.node_version is None  # A claim has a node version only if the scheduler chose the node.
    if not in_place and (operation.kind == "move" or was_adopted):
        new = msgspec.structs.replace(new, host=None)
    extra_resources = growth(old.resources, new.resources)
    grows = bool(extra_resources or growth(pool_and_device_sizes(old), pool_and_device_sizes(new)))
    is_reschedule = operation.kind == "reschedule"
    change = InstanceChange(
        kind=operation.kind,
        digest=operation.digest,
        claim_digest=status.claim_digest(claim),
        node_id=claim.node_id,
        current_host=main.host,
        current_resources=dict(claim.resources or {}),
        assignment=claim.assignment,
        new_shape=new.shape.decode(),
        growth=extra_resources,
        is_resized=is_resized,
        is_in_place=in_place,
        only_shrinks=in_place and not grows and new.flavor == old.flavor,
        alternates=decode_names(claim.alternates) if is_reschedule else (),
        lease=old.lease if is_reschedule and claim.state == ClaimState.LEASED else operation.lease,
    )
    failed_hosts = decode_note(claim.note).failed_hosts if is_reschedule else ()
    excluded = () if in_place else (main.host, *failed_hosts)
    return msgspec.structs.replace(
        new,
        host=main.host if in_place else operation.host or new.host,
        exclude=(*new.exclude, *excluded),
        group=None if change.only_shrinks else new.group,
        # Skip affinity and spread if the instance stays on its host. The instance's size does not affect these
        # constraints. They may also be unmet by now, if other instances were released after this one was placed.
        affinity=() if in_place else new.affinity,
        spread=() if in_place else new.spread,
        gang=None,
        lease=None,
        change=change,
    )
