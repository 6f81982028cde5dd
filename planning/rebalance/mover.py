"""Tries instance moves in a sandbox, which is a scheduler running on a copy of the database.

Like a real unconfirmed move, each trial move claims resources on both its source and its destination. The resulting
moves can therefore be started one after another, without waiting for any to finish.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

import msgspec
from msgspec.structs import replace

from shardsched.api.validation.resize import ChangeRequest
from shardsched.model.decision import Placed
from shardsched.model.hosts.fleet import PlacedInstance
from shardsched.model.queue.disruption_budgets import DisruptionsAllowed
from shardsched.model.requests.request import Request
from shardsched.planning.rebalance.planned_fleet import MoveCause, PlannedFleet
from shardsched.planning.sandbox import Sandbox
from shardsched.router import resize


class Move(msgspec.Struct, frozen=True, rename={"source": "from", "destination": "to"}):
    """A planned move. `reason` is `drain`, `pack`, `level`, `shard`, or the name of a rule that the instance breaks."""

    instance: str
    source: str
    destination: str
    reason: str
    detail: str


class TrialMove(NamedTuple):
    """A move to try in the sandbox, whose scheduler may refuse it."""

    instance: str
    cause: MoveCause
    host: str | None = None  # If this is None, the scheduler chooses a host outside `avoid`.
    avoid: Collection[str] = ()


class MoveRequests(Protocol):
    """In Nova mode, the requests that Nova would send to move the instances."""

    @property
    def shared_requests(self) -> Mapping[str, Request]:
        """The request of each instance, without the instance's name and host. Equal requests are the same object."""

    def complete_request(self, instance: str, /) -> Request | str:
        """Return the instance's whole request, or the reason why it has none."""


class Mover:
    """Starts and undoes moves in a sandbox, and tracks the resulting fleet."""

    def __init__(self, sandbox: Sandbox, move_requests: MoveRequests | None = None) -> None:
        self._sandbox, self._move_requests = sandbox, move_requests
        self.fleet = PlannedFleet(sandbox, move_requests.shared_requests if move_requests else None)
        self.disruptions_allowed = DisruptionsAllowed(sandbox.ledger.disruption_statuses())
        self.moves: list[Move] = []
        # For each move, the instance as it was before the move, and the request that moved it.
        self._undo_log: list[tuple[PlacedInstance, Request]] = []

    def start_move(self, instance: str, cause: MoveCause, avoid: Collection[str]) -> str | None:
        """Move the instance to the scheduler's choice outside `avoid`. On failure, return the reason."""
        return self.start_moves([TrialMove(instance, cause, avoid=avoid)]).get(instance)

    def start_moves(self, trials: Sequence[TrialMove]) -> dict[str, str]:
        """Try the moves in one call to the scheduler. Return, by instance, the reason for each failure.

        No two of the instances may share a disruption budget, because each move is checked against its budget before
        any of the moves is counted.
        """
        requests = [self._request(trial) for trial in trials]
        decisions = iter(self._sandbox.schedule([request for request in requests if isinstance(request, Request)]))
        obstacles = {}
        for trial, request in zip(trials, requests, strict=True):
            if isinstance(request, str):
                obstacles[trial.instance] = request
            elif isinstance(decision := next(decisions), Placed):
                self._record(trial, request, decision.placements[0].host)
            else:
                obstacles[trial.instance] = decision.message
        return obstacles

    def undo_after(self, count: int) -> None:
        """Undo all moves except the first `count`."""
        while len(self.moves) > count:
            self.moves.pop()
            before, request = self._undo_log.pop()
            if request.is_from_adapter:
                self._sandbox.ledger.holds.drop([request])
            else:
                self._sandbox.ledger.confirm_or_revert("revert", self._sandbox.new_name(), [before.instance])
            self.disruptions_allowed.spend([before.request], -1)
            self.fleet.put(before)

    def _record(self, trial: TrialMove, request: Request, destination: str) -> None:
        placed, source = self.fleet.instances[trial.instance], self.fleet.host_of(trial.instance)
        self.disruptions_allowed.spend([placed.request])
        node_id, shard = self.fleet.nodes_of[destination][0].id, self.fleet.shard_of[destination]
        self.fleet.put(placed._replace(node_id=node_id, host=destination, shard=shard, is_confirmed=False))
        self.moves.append(Move(trial.instance, source, destination, *trial.cause))
        self._undo_log.append((placed, request))

    def _request(self, trial: TrialMove) -> Request | str:
        """Return the request that makes the move, or the reason why the instance cannot move."""
        placed = self.fleet.instances[trial.instance]
        if not placed.is_confirmed:
            return "it is moving or not yet confirmed, or its original request is not known"
        if budget := self.disruptions_allowed.broken_by([placed.request]):
            return f"the disruption budget {budget.name} allows no more moves for now"
        name = self._sandbox.new_name()
        request = self._move_requests.complete_request(placed.instance) if self._move_requests else placed.request
        if isinstance(request, str):
            return request
        if request.is_from_adapter:
            # A Nova request claims its destination with a hold (a temporary claim), which `undo_after` can drop.
            request = replace(request, id=name).with_overrides(claim_mode="hold")
        else:
            request = resize.request_for(ChangeRequest("move", placed.instance, name), self._sandbox.ledger)
        return replace(request, host=trial.host or request.host, exclude=(*request.exclude, *sorted(trial.avoid)))
