"""The claim backend for Nova mode. It checks the chosen hosts' services and claims capacity in Placement.

A hold is a temporary claim in shardsched's database. It is confirmed once Placement has the allocation.
"""

import contextlib
import logging
import time
from collections.abc import Mapping, Sequence

from shardsched.adapters.nova.mirror.service_check import ServiceChecker, Unavailable
from shardsched.adapters.nova.placement.allocation_writer import AllocationWriter
from shardsched.adapters.nova.placement.candidates import AllocationRequest
from shardsched.adapters.nova.placement.client import AllocationWrite, NoCapacity, amounts_of, as_allocations
from shardsched.adapters.nova.request_spec.translation import Translation
from shardsched.adapters.nova.scheduling.destination_selector import NodesUnusable, SelectCall
from shardsched.adapters.nova.scheduling.selections import NodeSelection
from shardsched.adapters.nova.scheduling.translator import Translator
from shardsched.concurrency.coalescer import Coalescer
from shardsched.db.claims.holds import Amounts, Hold
from shardsched.db.ledger import Ledger
from shardsched.db.mirror.state import StaleMirror
from shardsched.model.errors import SchedulerError
from shardsched.model.history import ids_of
from shardsched.model.inventory import ZONE_KEY
from shardsched.model.overrides import Waiver
from shardsched.model.request import Request

LOG = logging.getLogger(__name__)

# How long a request waits for an aggregate change to be copied from Nova, before it uses stale aggregates.
_AGGREGATES_SECONDS = 10.0


class PlacementBackend:
    def __init__(
        self, ledger: Ledger, translator: Translator, writer: AllocationWriter, checker: ServiceChecker, zone: str
    ) -> None:
        self._ledger, self._translator, self._writer, self._checker = ledger, translator, writer, checker
        self._default_zone = zone
        self._confirm = Coalescer(self._confirm_all)
        self._aggregate_changes = self._synced_aggregate_changes = 0

    def aggregates_changed(self) -> None:
        self._aggregate_changes += 1
        self._request_sync()

    def translate(self, call: SelectCall) -> Translation:
        if call.instances:
            self._writer.batcher.pause_if_backlogged(call.deadline)
        # A zone or isolated aggregate restricts nothing until it is copied from Nova, so wait for the copy.
        changes = self._aggregate_changes
        if changes != self._synced_aggregate_changes or self._is_new_zone(call.spec.availability_zone):
            with contextlib.suppress(StaleMirror):
                self._ledger.mirror.wait_for_pass(min(call.deadline, time.monotonic() + _AGGREGATES_SECONDS))
            self._synced_aggregate_changes = max(changes, self._synced_aggregate_changes)
        return self._translator.translate(call.spec, call.instances, call.request_id, call.deadline)

    def wait_for_sync(self, deadline: float) -> str:
        dead = len(self._ledger.mirror.wait_for_pass(deadline).dead_cells)
        count = "one cell" if dead == 1 else f"{dead} cells"
        return f"The hosts of {count} whose database does not answer were left out." if dead else ""

    def check_hosts(self, call: SelectCall, translation: Translation, holds: Sequence[Hold]) -> Sequence[Hold]:
        if translation.is_rebuild:
            return holds
        nodes = [node for hold in holds for node in (hold.node, *(hold.alternates if call.wants_alternates else ()))]
        reasons = self._checker.find_unavailable(nodes)
        waived = {Unavailable.FORCED_DOWN} if Waiver.FORCED_HOST in translation.overrides.waivers else set()
        if unusable_hosts := {host for host, reason in reasons.items() if reason not in waived}:
            self._request_sync()
        bad_holds = [hold for hold in holds if hold.node.host in unusable_hosts and not hold.confirmed]
        # An earlier attempt at this request may have claimed the host. Choosing another host would then claim twice.
        if bad_holds and not (translation.overrides.claim_mode == "hold" and self._is_in_placement(call, bad_holds[0])):
            raise NodesUnusable([hold.node.uuid for hold in bad_holds])
        return [
            hold._replace(alternates=tuple(node for node in hold.alternates if node.host not in unusable_hosts))
            for hold in holds
        ]

    def claim(self, call: SelectCall, translation: Translation, holds: Sequence[Hold]) -> Sequence[NodeSelection]:
        if not call.project or not call.user:
            raise SchedulerError("the request names no project or no user to own the allocation")
        is_repeat = all(hold.confirmed for hold in holds)
        allocations = self._allocations(call, translation, holds)
        claims = [
            AllocationWrite(hold.instance, amounts_of(allocation), call.project, call.user)
            for hold, allocation in zip(holds, allocations, strict=True)
        ]
        # Apart from a repeat, only an evacuation already has allocations, and an evacuation always sets `ignore_hosts`.
        read_first = is_repeat or (len(claims) == 1 and bool(call.spec.ignore_hosts))
        pairs = list(zip(holds, claims, strict=True))
        try:
            self._writer.write(claims, call.deadline, call.global_id, read_first=read_first)
        except NoCapacity as refusal:
            self._request_sync()
            full_nodes = [hold.node.uuid for hold, claim in pairs if refusal.provider in claim.amounts_by_provider]
            raise NodesUnusable(full_nodes or [hold.node.uuid for hold in holds]) from None
        if not is_repeat:
            from_candidates = pairs if translation.candidates else []
            amounts = {hold.instance: claim.amounts_by_provider[hold.node.uuid] for hold, claim in from_candidates}
            self._confirm((translation.request, amounts))
        return [NodeSelection(hold.node, allocation) for hold, allocation in zip(holds, allocations, strict=True)]

    def _allocations(
        self, call: SelectCall, translation: Translation, holds: Sequence[Hold]
    ) -> list[AllocationRequest]:
        if translation.candidates and self._is_in_placement(call, holds[0]):
            # An earlier attempt's claim may have used up the devices, so read it back instead of using the candidates.
            if call.spec.requested_resources:
                raise SchedulerError("the request was already placed, and its ports' providers were not recorded")
            written = (self._writer.get_allocations(hold.instance, call.deadline).amounts_by_provider for hold in holds)
            return [{"allocations": as_allocations(amounts), "mappings": {"": sorted(amounts)}} for amounts in written]
        offers, nodes = translation.overrides.provider_slots, [hold.node.uuid for hold in holds]
        if offers is not None and (missing_nodes := set(nodes) - offers.keys()):
            raise NodesUnusable(list(missing_nodes))
        guests = [hold.guest for hold in holds]
        return [allocation for allocation in translation.allocations(nodes, guests) if allocation]

    def _is_in_placement(self, call: SelectCall, hold: Hold) -> bool:
        return hold.node.uuid in self._writer.get_allocations(hold.instance, call.deadline).amounts_by_provider

    def _confirm_all(self, batch: Sequence[tuple[Request, Mapping[str, Amounts]]]) -> list[None]:
        """Confirm the holds. A failure is only logged, because `nova sync` will find the claims in Placement."""
        all_amounts = {instance: amounts for _, by_instance in batch for instance, amounts in by_instance.items()}
        requests = [request for request, _ in batch]
        try:
            self._ledger.holds.confirm_allocated(requests, all_amounts)
        except SchedulerError as error:
            LOG.warning("Cannot confirm the holds of requests %s: %s", ids_of(requests), error)
        return [None] * len(batch)

    def _is_new_zone(self, zone: str | None) -> bool:
        if not zone or zone == self._default_zone:
            return False
        aggregates = self._translator.cloud.overview().aggregates
        return all(metadata.get(ZONE_KEY, "").lower() != zone.lower() for _, metadata in aggregates)

    def _request_sync(self) -> None:
        with contextlib.suppress(SchedulerError):
            self._ledger.mirror.request_pass()
