"""Booking in Nova mode, where the cells say which hosts are in service and Placement what they hold."""

import contextlib
import logging
import time
from collections.abc import Mapping, Sequence

from shardsched.adapters.nova.mirror.service_check import FORCED_DOWN, Cells
from shardsched.adapters.nova.placement.allocation_writer import Claimer
from shardsched.adapters.nova.placement.candidates import AllocationRequest
from shardsched.adapters.nova.placement.client import Claim, NoRoom, Shares
from shardsched.adapters.nova.request_spec.translation import Translation
from shardsched.adapters.nova.request_spec.translator import Translator
from shardsched.adapters.nova.rpc.selections import Choice
from shardsched.adapters.nova.scheduling.destination_selector import Call, Lost
from shardsched.concurrency.coalescer import Coalescer
from shardsched.db.claims.holds import Amounts, Hold
from shardsched.db.ledger import Ledger
from shardsched.db.mirror.state import StaleMirror
from shardsched.model.errors import SchedulerError
from shardsched.model.history import ids_of
from shardsched.model.inventory import ZONE_KEY
from shardsched.model.request import Request

LOG = logging.getLogger(__name__)

# How long a request waits to learn of a change to aggregates. With the mirror stale, it then goes by what is known.
_AGGREGATES_SECONDS = 10.0


class PlacementBackend:
    def __init__(
        self, ledger: Ledger, translator: Translator, claimer: Claimer, cells: Cells, default_zone: str
    ) -> None:
        self._ledger, self._translator, self._claimer, self._cells = ledger, translator, claimer, cells
        self._default_zone = default_zone
        self._confirm = Coalescer(self._confirm_all)
        self._changes_heard = self._changes_seen = 0

    def aggregates_changed(self) -> None:
        self._changes_heard += 1
        self._hurry_mirror()

    def translate(self, call: Call) -> Translation:
        if call.instances:
            self._claimer.await_turn(call.deadline)
        # A zone or an isolation that the mirror has not seen constrains nothing, so no refusal would reveal the lag.
        heard = self._changes_heard
        if heard != self._changes_seen or self._is_new_zone(call.spec.availability_zone):
            with contextlib.suppress(StaleMirror):
                self._ledger.mirror.wait_for_pass(min(call.deadline, time.monotonic() + _AGGREGATES_SECONDS))
            self._changes_seen = max(heard, self._changes_seen)
        return self._translator.translate(call.spec, call.instances, call.request_id, call.deadline)

    def catch_up(self, deadline: float) -> str:
        dead = len(self._ledger.mirror.wait_for_pass(deadline).dead_cells)
        cells = "one cell" if dead == 1 else f"{dead} cells"
        return f"The hosts of {cells} whose database does not answer were left out." if dead else ""

    def vet(self, call: Call, translation: Translation, held: Sequence[Hold]) -> Sequence[Hold]:
        if translation.terms.rebuild:
            return held
        nodes = [node for each in held for node in (each.node, *(each.alternates if call.wants_alternates else ()))]
        unusable = {
            host
            for host, why in self._cells.unusable(nodes).items()
            if why != FORCED_DOWN or not translation.terms.forced
        }
        if unusable:
            self._hurry_mirror()
        lost = [each for each in held if each.node.host in unusable and not each.confirmed]
        # An earlier copy of the request may have claimed the host, and then another host would make two.
        if lost and not (translation.terms.claim == "hold" and self._has_landed(call, lost[0])):
            raise Lost([each.node.uuid for each in lost])
        return [
            each._replace(alternates=tuple(node for node in each.alternates if node.host not in unusable))
            for each in held
        ]

    def claim(self, call: Call, translation: Translation, held: Sequence[Hold]) -> Sequence[Choice]:
        if not call.project or not call.user:
            raise SchedulerError("the request names no project or no user to own the allocation")
        is_repeat = all(each.confirmed for each in held)
        allocations = self._allocations(call, translation, held)
        claims = [
            Claim(each.instance, _shares(allocation), call.project, call.user)
            for each, allocation in zip(held, allocations, strict=True)
        ]
        # Of Nova's calls only an evacuation's comes with allocations, and it always leaves its host out.
        read_first = is_repeat or (len(claims) == 1 and bool(call.spec.ignore_hosts))
        try:
            self._claimer.claim(claims, call.deadline, call.global_id, read_first=read_first)
        except NoRoom as refusal:
            self._hurry_mirror()
            pairs = zip(held, claims, strict=True)
            named = [each.node.uuid for each, claim in pairs if refusal.provider in claim.shares]
            raise Lost(named or [each.node.uuid for each in held]) from None
        if not is_repeat:
            pairs = zip(held, claims, strict=True)
            taken = {each.instance: claim.shares[each.node.uuid] for each, claim in pairs if translation.candidates}
            self._confirm((translation.request, taken))
        return [Choice(each.node, allocation) for each, allocation in zip(held, allocations, strict=True)]

    def _allocations(self, call: Call, translation: Translation, held: Sequence[Hold]) -> list[AllocationRequest]:
        if translation.candidates and self._has_landed(call, held[0]):
            # The repeat's own claim may have used up the devices, so Placement's candidates say nothing of it.
            if call.spec.requested_resources:
                raise SchedulerError(
                    "this repeats a request that is placed, and its ports' providers are not on record"
                )
            return [_as_request(self._claimer.holdings(each.instance, call.deadline).shares) for each in held]
        offers, nodes = translation.terms.offers, [each.node.uuid for each in held]
        if offers is not None and (gone := set(nodes) - offers.keys()):
            raise Lost(list(gone))
        guests = [each.guest for each in held]
        return [allocation for allocation in translation.allocations(nodes, guests) if allocation]

    def _has_landed(self, call: Call, held: Hold) -> bool:
        return held.node.uuid in self._claimer.holdings(held.instance, call.deadline).shares

    def _confirm_all(self, claimed: Sequence[tuple[Request, Mapping[str, Amounts]]]) -> list[None]:
        """Placement has these claims whatever happens here, and a pass settles a hold that was not confirmed."""
        taken = {instance: amounts for _, some in claimed for instance, amounts in some.items()}
        requests = [request for request, _ in claimed]
        try:
            self._ledger.holds.confirm_claimed(requests, taken)
        except SchedulerError as error:
            LOG.warning("Cannot confirm the holds of requests %s: %s", ids_of(requests), error)
        return [None] * len(claimed)

    def _is_new_zone(self, zone: str | None) -> bool:
        if not zone or zone == self._default_zone:
            return False
        aggregates = self._translator.cloud.overview().aggregates
        return all(aggregate.metadata.get(ZONE_KEY, "").lower() != zone.lower() for aggregate in aggregates)

    def _hurry_mirror(self) -> None:
        with contextlib.suppress(SchedulerError):
            self._ledger.mirror.request_pass()


def _shares(allocation: AllocationRequest) -> Shares:
    return {provider: share["resources"] for provider, share in allocation["allocations"].items()}


def _as_request(shares: Shares) -> AllocationRequest:
    allocations = {provider: {"resources": amounts} for provider, amounts in shares.items()}
    return {"allocations": allocations, "mappings": {"": sorted(shares)}}
