"""Trying moves in a sandbox.

Each holds its destination and keeps its source, as a real one does until it is confirmed. So a list of them can be
started one after another without waiting for any to end.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from shardsched.api.validation.resize import ChangeRequest
from shardsched.model.decision import Placed
from shardsched.model.fleet import PlacedInstance
from shardsched.model.queue.disruption_budgets import DisruptionsAllowed
from shardsched.model.request import Request
from shardsched.planning.rebalance.layout import Cause, PlannedFleet
from shardsched.planning.sandbox import Sandbox
from shardsched.router import resize


class Move(msgspec.Struct, frozen=True, rename={"source": "from", "destination": "to"}):
    """`reason` is `drain`, `pack`, `shard`, or the step of a funnel that no longer holds."""

    instance: str
    source: str
    destination: str
    reason: str
    detail: str


class _Begun(NamedTuple):
    move: Move
    before: PlacedInstance
    request: Request


class Mover:
    """For `asked`, see Layout."""

    def __init__(self, sandbox: Sandbox, asked: Mapping[str, Request] | None = None) -> None:
        self._sandbox = sandbox
        self.layout = PlannedFleet(sandbox, asked)
        self.allowances = DisruptionsAllowed(sandbox.ledger.disruption_statuses())
        self._begun: list[_Begun] = []

    def __len__(self) -> int:
        return len(self._begun)

    @property
    def moves(self) -> list[Move]:
        return [begun.move for begun in self._begun]

    def start(self, instance: str, cause: Cause, avoid: Collection[str]) -> str | None:
        """Move it to the host that the scheduler picks, but for those to `avoid`. Or else say why not."""
        occupant, source = self.layout.instances[instance], self.layout.host_of(instance)
        if not occupant.is_final:
            return "it is moving or not yet confirmed, or what it asked for is not known"
        if budget := self.allowances.broken_by([occupant.request]):
            return f"the disruption budget {budget.name} allows no more for now"
        request = self._request(occupant)
        request = replace(request, exclude=(*request.exclude, *sorted(avoid)))
        [decision] = self._sandbox.schedule([request])
        if not isinstance(decision, Placed):
            return decision.message
        destination = decision.placements[0].host
        self.allowances.spend([occupant.request])
        node_id, shard = self.layout.nodes_of[destination][0].id, self.layout.shard_of[destination]
        self.layout.put(occupant._replace(node_id=node_id, host=destination, shard=shard, is_final=False))
        self._begun.append(_Begun(Move(instance, source, destination, *cause), occupant, request))
        return None

    def take_back(self, keeping: int) -> None:
        """Undo all but the first so many."""
        while len(self._begun) > keeping:
            _, before, request = self._begun.pop()
            if request.is_external:
                self._sandbox.ledger.holds.drop([request])
                self._sandbox.offers_taken.pop(before.instance, None)
            else:
                self._sandbox.ledger.confirm_or_revert("revert", self._sandbox.new_name(), [before.instance])
            self.allowances.spend([before.request], -1)
            self.layout.put(before)

    def _request(self, occupant: PlacedInstance) -> Request:
        name = self._sandbox.new_name()
        if occupant.request.is_external:
            return replace(occupant.request, id=name).with_overrides(claim="hold")
        return resize.request_for(ChangeRequest("move", occupant.instance, name), self._sandbox.ledger)
