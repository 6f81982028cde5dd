"""Resizes, moves and reschedules. Each becomes a request, which travels, is decided and is claimed as any other."""

import time
from collections.abc import Sequence

import msgspec

from shardsched.api.validation.resize import ChangeRequest
from shardsched.db.claims import status
from shardsched.db.claims.confirm import not_placed
from shardsched.db.claims.records import ClaimState
from shardsched.db.claims.status import ClaimOnHost, InstanceStatus
from shardsched.db.documents import decode_names, decode_note, decode_shape
from shardsched.db.ledger import Ledger
from shardsched.model.daemon_sets import INSTANCE_PREFIX, REQUEST_PREFIX
from shardsched.model.decision import Decision, Failed, Placed
from shardsched.model.errors import Conflict, ErrorCode, quoted
from shardsched.model.numa.resize import sizes_of_parts
from shardsched.model.request import Request
from shardsched.model.resize import Change, ConfirmOrRevert, growth
from shardsched.router.call import Call
from shardsched.router.router import Router

_PAUSE_SECONDS = 0.1


def change(router: Router, ledger: Ledger, order: ChangeRequest, call: Call) -> Decision:
    ledger.require_own(order.kind)
    decision = _see_through(router, ledger, order, call)
    router.metrics.changed(order.kind, [decision])
    return decision


def settle(
    router: Router, ledger: Ledger, ending: ConfirmOrRevert, operation: str, instances: Sequence[str], call: Call
) -> list[Decision]:
    entries = ledger.on_behalf_of(call.token).settle(ending, operation, instances)
    decisions = [entry.decision for entry in entries]
    router.metrics.changed(ending, decisions)
    router.recorder.keep(entries)
    return decisions


def request_for(order: ChangeRequest, ledger: Ledger) -> Request:
    """The request that would carry out a new order, for a planner to narrow. Raises Conflict."""
    if isinstance(outcome := _plan(order, ledger.standing(order.instance, order.id)), Placed):
        raise Conflict(f"the {order.kind} of {quoted(order.instance)} has nothing to do")
    return outcome


def _see_through(router: Router, ledger: Ledger, order: ChangeRequest, call: Call) -> Decision:
    stands = ledger.standing(order.instance, order.id)
    while time.monotonic() < call.deadline:
        if stands.is_provisional:
            time.sleep(_PAUSE_SECONDS)
            stands = ledger.standing(order.instance, order.id)
            continue
        try:
            outcome = _plan(order, stands)
        except Conflict as error:
            return Failed.of(error)
        if isinstance(outcome, Placed):
            return outcome
        [decision] = router.schedule([outcome], call.deadline, call.token, resent=call.resent)
        if isinstance(decision, Placed) or decision.error is not ErrorCode.CONFLICT:
            return decision
        # If another call came first, this one is judged by what that one left.
        before, stands = stands, ledger.standing(order.instance, order.id)
        if stands == before:
            return decision
    message = f"{quoted(order.instance)} was being changed until the deadline; repeat the call to learn its fate"
    return Failed(ErrorCode.DEADLINE_EXCEEDED, message)


def _plan(order: ChangeRequest, stands: InstanceStatus) -> Request | Placed:
    """The request that carries out the order, or its answer if nothing is left to do. Raises Conflict."""
    main, target, done, _ = stands
    name = quoted(order.instance)
    if main is None:
        raise Conflict(not_placed(order.instance))
    was = decode_shape(main.claim.request)
    if was.terms:
        raise Conflict(f"{name} was placed through Nova's methods, so only they can change it")
    if main.claim.request_id.startswith(REQUEST_PREFIX) and order.instance.startswith(INSTANCE_PREFIX):
        raise Conflict(f"{name} belongs to a daemon set; change the set instead")
    sized = order.applied_to(was)
    is_resized = (sized.resources, sized.flavor, sizes_of_parts(sized)) != (
        was.resources,
        was.flavor,
        sizes_of_parts(was),
    )
    if done:
        return _repeated(order, done, main, target, is_resized=is_resized)
    if target and decode_note(target.claim.note).digest == order.digest:
        return target.answer
    if target:
        raise Conflict(f"{name} is moving to {quoted(target.host)}; confirm or revert that first")
    if order.kind == "move" and main.claim.state == ClaimState.LEASED:
        raise Conflict(f"{name} has a lease that is not confirmed; confirm it first, or reschedule it")
    if not is_resized and (order.kind == "resize" or order.host == main.host):
        return main.answer
    if order.host == main.host and main.claim.assignment:
        raise Conflict(f"{name} has exact CPUs or devices, so it cannot hold two sizes on one host; use resize")
    return _request(order, main, was, sized, is_resized=is_resized)


def _repeated(
    order: ChangeRequest, done: str, main: ClaimOnHost, target: ClaimOnHost | None, *, is_resized: bool
) -> Placed:
    if done != order.digest:
        raise Conflict(f"the id {quoted(order.id)} is another call's")
    note = decode_note(main.claim.note)
    if order.kind == "move" and note.move == order.id and note.outcome in (None, "confirmed"):
        return (target or main).answer
    if order.kind != "move" and not is_resized:
        return main.answer
    raise Conflict(
        f"the {order.kind} {quoted(order.id)} of {quoted(order.instance)} was made, and has since been undone or "
        "overtaken; to make it again, give it a new id"
    )


def _request(order: ChangeRequest, main: ClaimOnHost, was: Request, sized: Request, *, is_resized: bool) -> Request:
    claim, stays = main.claim, order.kind == "resize" or order.host == main.host
    # A named host said where to start, or where an adopted instance ran. Only a build that asked for one is held to it.
    if not stays and (order.kind == "move" or claim.excused):
        sized = msgspec.structs.replace(sized, host=None)
    more = growth(was.resources, sized.resources)
    grows = bool(more or growth(sizes_of_parts(was), sizes_of_parts(sized)))
    is_retry = order.kind == "reschedule"
    details = Change(
        order.kind,
        order.digest,
        status.basis(claim),
        claim.node_id,
        main.host,
        dict(claim.resources or {}),
        claim.assignment,
        sized.shape.decode(),
        growth=more,
        is_resized=is_resized,
        stays=stays,
        shrinks=stays and not grows and sized.flavor == was.flavor,
        alternates=decode_names(claim.alternates) if is_retry else (),
        lease=was.lease if is_retry and claim.state == ClaimState.LEASED else order.lease,
    )
    left = () if stays else (main.host, *(decode_note(claim.note).failed_hosts if is_retry else ()))
    return msgspec.structs.replace(
        sized,
        host=main.host if stays else order.host or sized.host,
        exclude=(*sized.exclude, *left),
        group=None if details.shrinks else sized.group,
        # A size has no bearing on these, and releases may have broken them.
        affinity=() if stays else sized.affinity,
        spread=() if stays else sized.spread,
        gang=None,
        lease=None,
        change=details,
    )
