"""Tracks each plan (choice of hosts) that a worker proposes to the queue, and runs its reserve and bind plugins.

A plan is pending until the worker's plugins are told whether it was placed.
"""

import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from shardsched.concurrency.threads import start_daemon_thread
from shardsched.engine.framework.profile import Framework
from shardsched.model.decision import Failed, Placed, Refused
from shardsched.model.errors import ErrorCode
from shardsched.model.hosts.plan import Plan
from shardsched.model.queue.proposals import BindRequest, Proposal, ProposeRequest
from shardsched.shards.binding.binding_cycle import BindingCycle, BindingInterrupted
from shardsched.shards.binding.claim_renewer import ClaimRenewer
from shardsched.shards.binding.observers import ObserverRunner

# If the router has not reported a plan's outcome this long after the plan's deadline, the worker reads the outcome from
# the ledger. The outcome can no longer change, because nothing is claimed after the deadline.
_GRACE_SECONDS = 2.0


class PendingBinding(NamedTuple):
    cycle: BindingCycle
    framework: Framework
    deadline: float  # On the monotonic clock.


class PendingBindings:
    def __init__(self, shard: str, renewer: ClaimRenewer, observers: ObserverRunner) -> None:
        self._shard, self._renewer, self._observers = shard, renewer, observers
        self._pending: dict[str, PendingBinding] = {}

    def reserve(self, proposal: Proposal, frameworks: Sequence[Framework], message: ProposeRequest) -> Proposal:
        """Run the reserve plugins, and return the proposal with binding tokens, or a refusal.

        Call this under the worker's lock. The router passes the tokens to `bind` and `finish` to identify the plans.
        """
        reserved: dict[str, PendingBinding] = {}
        try:
            for plan, framework in zip(proposal.plans, frameworks, strict=True):
                if framework.has_binding_cycle or framework.observers:
                    cycle = BindingCycle(self._shard, framework, plan)
                    deadline = time.monotonic() + message.seconds
                    reserved[secrets.token_hex(16)] = PendingBinding(cycle, framework, deadline)
                    if refusal := cycle.reserve():
                        return Proposal(refusal=refusal, unplaced_ids=(plan.request.id,))
            self._pending |= reserved
        finally:
            # If a plugin refused or raised, none of these plans became pending, so all of them are unreserved.
            for token in reserved.keys() - self._pending.keys():
                reserved[token].cycle.unreserve()
        must_bind = any(pending.cycle.may_block for pending in reserved.values())
        return replace(proposal, binding_tokens=tuple(reserved), must_bind=must_bind) if reserved else proposal

    def bind(self, message: BindRequest) -> dict[str, Refused | Failed]:
        """Permit and bind all the plans concurrently, outside the worker's lock. Return the failures by token."""
        timed_out = Failed(ErrorCode.DEADLINE_EXCEEDED, "its claim expired before it was bound", self._shard)
        outcomes: dict[str, Refused | Failed | None] = dict.fromkeys(message.binding_tokens, timed_out)

        def bind_one(token: str, pending: PendingBinding) -> None:
            with suppress(BindingInterrupted):
                outcomes[token] = pending.cycle.permit_and_bind(pending.deadline)

        bindings = {token: pending for token in outcomes if (pending := self._pending.get(token))}
        cycles = {pending.cycle.plan.request.instances: pending.cycle for pending in bindings.values()}
        with self._renewer.keep_renewed({claim: cycles.get(claim.instances) for claim in message.claims}):
            threads = [start_daemon_thread(bind_one, token, pending) for token, pending in bindings.items()]
            for thread, pending in zip(threads, bindings.values(), strict=True):
                thread.join(max(0, pending.deadline - time.monotonic()))
        return {token: outcome for token, outcome in outcomes.items() if outcome}

    def finish(self, is_placed_by_token: Mapping[str, bool]) -> None:
        """Report placed plans to the observers, and unreserve the other plans. Call this under the worker's lock."""
        for token, is_placed in is_placed_by_token.items():
            if pending := self._pending.pop(token, None):
                plan = pending.cycle.plan
                if is_placed:
                    decision = Placed(self._shard, plan.placements)
                    self._observers.notify(pending.framework.observers, plan.request, decision)
                else:
                    pending.cycle.claims_lost.set()
                    pending.cycle.unreserve()

    def overdue_plans(self) -> dict[str, Plan]:
        """Return the plans still pending after their deadline. Their router died or could not reach this worker."""
        cutoff = time.monotonic() - _GRACE_SECONDS
        return {token: each.cycle.plan for token, each in self._pending.copy().items() if each.deadline < cutoff}
