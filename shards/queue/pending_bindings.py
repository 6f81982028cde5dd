"""Plans that were offered to the queue, and of which this worker's plugins must hear the end."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from shardsched.engine.framework.extension_points import Observer
from shardsched.engine.framework.profile import Framework
from shardsched.model.decision import Failed, Placed, Refused
from shardsched.model.errors import ErrorCode, PluginFailed
from shardsched.model.queue.proposals import Proposal, ProposeRequest
from shardsched.model.request import Request
from shardsched.shards.binding.binding_cycle import BindingCycle, Interrupted

LOG = logging.getLogger(__name__)

# After the ask's deadline nothing more is claimed, so the ledger can say what became of a pledge that is left over.
_GRACE_SECONDS = 2.0


class PendingBinding(NamedTuple):
    """`deadline` is on the monotonic clock."""

    reservation: BindingCycle
    lineup: Framework
    deadline: float


class PendingBindings:
    def __init__(self, shard: str, tell: Callable[[Sequence[Observer], Request, Placed], None]) -> None:
        self._shard, self._tell = shard, tell
        self._open: dict[str, PendingBinding] = {}

    def make(self, offer: Proposal, lineups: Sequence[Framework], ask: ProposeRequest) -> Proposal:
        """Run the reserve step, in the worker's turn. The offer gets its pledges, or becomes a refusal."""
        made: dict[str, PendingBinding] = {}
        try:
            for plan, lineup in zip(offer.plans, lineups, strict=True):
                if lineup.follows_picks or lineup.observers:
                    reservation = BindingCycle(self._shard, lineup, plan)
                    made[secrets.token_hex(16)] = PendingBinding(reservation, lineup, time.monotonic() + ask.seconds)
                    if refusal := reservation.reserve():
                        return Proposal(refusal=refusal, stuck=(plan.request.id,))
            self._open |= made
        finally:
            for token in made.keys() - self._open.keys():
                made[token].reservation.undo()
        must_bind = any(pledge.reservation.is_slow for pledge in made.values())
        return replace(offer, pledges=tuple(made), must_bind=must_bind) if made else offer

    def bind(self, tokens: Sequence[str]) -> dict[str, Refused | Failed]:
        """Run the permits and binds side by side, outside the worker's turn, and say which did not succeed."""
        lost = Failed(ErrorCode.DEADLINE_EXCEEDED, "its permits and binds did not finish in time", self._shard)
        endings: dict[str, Refused | Failed | None] = dict.fromkeys(tokens, lost)

        def bind_one(token: str, pledge: PendingBinding) -> None:
            try:
                endings[token] = pledge.reservation.permit_and_bind(pledge.deadline)
            except Interrupted:
                pass
            except PluginFailed as error:
                LOG.exception("Request %r: %s", pledge.reservation.plan.request.id, error)
                endings[token] = Failed.of(error, self._shard)

        known = [(token, pledge) for token in tokens if (pledge := self._open.get(token))]
        # A plugin that never returns must not keep the process from ending.
        threads = [threading.Thread(target=bind_one, args=each, daemon=True) for each in known]
        for thread in threads:
            thread.start()
        for thread, (_, pledge) in zip(threads, known, strict=True):
            thread.join(max(0, pledge.deadline - time.monotonic()))
        return {token: ending for token, ending in endings.items() if ending}

    def conclude(self, placed: Mapping[str, bool]) -> None:
        """In the worker's turn."""
        for token, is_placed in placed.items():
            if pledge := self._open.pop(token, None):
                plan = pledge.reservation.plan
                if is_placed:
                    self._tell(pledge.lineup.observers, plan.request, Placed(self._shard, plan.placements))
                else:
                    pledge.reservation.lost.set()
                    pledge.reservation.undo()

    def overdue(self) -> dict[str, BindingCycle]:
        """Those whose router has died, or could not reach this worker."""
        before = time.monotonic() - _GRACE_SECONDS
        return {token: pledge.reservation for token, pledge in self._open.copy().items() if pledge.deadline < before}
