"""The claim backend for a Nova cloud. It checks the chosen hosts' services and claims capacity in Placement.

A hold is a temporary claim in the ledger, which is shardsched's database. A hold is confirmed once Placement has the
allocation. The mirror is the ledger's copy of Nova's state, and each sync pass refreshes it.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence

from shardsched.adapters.nova.mirror.service_check import ServiceChecker, UnavailableReason
from shardsched.adapters.nova.placement.allocation_writer import AllocationWriter
from shardsched.adapters.nova.placement.client import AllocationWrite, NoCapacity, amounts_of, as_allocations
from shardsched.adapters.nova.request_spec.provider_queries import AllocationRequest
from shardsched.adapters.nova.request_spec.translation import Translation
from shardsched.adapters.nova.scheduling.destination_selector import NodesUnusable, SelectCall
from shardsched.adapters.nova.scheduling.operations import (
    identify_move_with_alternates,
    identify_move_without_alternates,
)
from shardsched.adapters.nova.scheduling.selections import NodeSelection
from shardsched.adapters.nova.scheduling.translator import Translator
from shardsched.concurrency.coalescer import Coalescer
from shardsched.db.claims.holds import Hold
from shardsched.db.ledger import Ledger
from shardsched.db.mirror.state import StaleMirror
from shardsched.model.errors import SchedulerError
from shardsched.model.hosts.inventory import ZONE_KEY
from shardsched.model.hosts.isolation import isolated_shards
from shardsched.model.reports.history import Operation, ids_of
from shardsched.model.requests.overrides import Waiver
from shardsched.model.requests.request import Request

LOG = logging.getLogger(__name__)

# How long a request waits for an aggregate change to be copied from Nova, before it uses stale aggregates.
_AGGREGATE_SYNC_WAIT_SECONDS = 10.0


class PlacementBackend:
    def __init__(
        self,
        ledger: Ledger,
        translator: Translator,
        writer: AllocationWriter,
        checker: ServiceChecker,
        default_zone: str,
        wake_sync: Callable[[], None],
    ) -> None:
        self._ledger, self._translator, self._writer, self._checker = ledger, translator, writer, checker
        self._default_zone, self._wake_sync = default_zone, wake_sync
        self._confirm = Coalescer(self._confirm_all)  # Concurrent calls are confirmed together.
        # The number of aggregate changes that Nova has announced, and that number as of the last wait for a sync pass.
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
            deadline = min(call.deadline, time.monotonic() + _AGGREGATE_SYNC_WAIT_SECONDS)
            try:
                self.wait_for_sync(deadline, is_quick_pass=True)
            except StaleMirror:
                # Go on with stale aggregates only if no shard is isolated. The change may have added a host to an
                # isolated shard, and stale aggregates would let any request use that host.
                if isolated_shards(self._ledger.shard_aggregates()):
                    raise
            self._synced_aggregate_changes = max(changes, self._synced_aggregate_changes)
        return self._translator.translate(call.spec, call.instances, call.request_id)

    def identify_move(self, call: SelectCall, request: Request, move: Operation) -> Operation:
        try:
            if move.source_host and not call.wants_alternates:
                return identify_move_without_alternates(self._ledger, self._checker, move.source_host)
            return identify_move_with_alternates(self._ledger, request, move.source_host)
        except SchedulerError:
            # The kind of move is needed only for the history, so this error must not fail the call.
            return move

    def wait_for_sync(self, deadline: float, *, is_quick_pass: bool) -> str:
        """Wait for a sync pass. Return a note about the cells that could not be read, or "" if there are none."""
        status = self._ledger.mirror.wait_for_pass(deadline, is_quick_pass=is_quick_pass, wake_sync=self._wake_sync)
        dead_cell_count = len(status.dead_cells)
        cells = "one cell" if dead_cell_count == 1 else f"{dead_cell_count} cells"
        return f"The hosts of {cells} whose database does not answer were left out." if dead_cell_count else ""

    def check_hosts(self, call: SelectCall, translation: Translation, holds: Sequence[Hold]) -> Sequence[Hold]:
        if translation.is_rebuild:
            return holds
        nodes = [node for hold in holds for node in (hold.node, *(hold.alternates if call.wants_alternates else ()))]
        reasons = self._checker.find_unavailable(nodes)
        is_host_forced = Waiver.FORCED_HOST in translation.overrides.waivers
        ignored_reasons = {UnavailableReason.FORCED_DOWN} if is_host_forced else set()
        if unusable_hosts := {host for host, reason in reasons.items() if reason not in ignored_reasons}:
            self._request_sync()
        unusable_holds = [hold for hold in holds if hold.node.host in unusable_hosts and not hold.confirmed]
        # Other hosts must be chosen, unless an earlier attempt at this request has already claimed the unusable host in
        # Placement. Choosing another host would then claim twice.
        makes_claims = translation.overrides.claim_mode == "hold"
        if unusable_holds and not (makes_claims and self._is_in_placement(call, unusable_holds[0])):
            raise NodesUnusable([hold.node.uuid for hold in unusable_holds])
        return [
            hold._replace(alternates=tuple(node for node in hold.alternates if node.host not in unusable_hosts))
            for hold in holds
        ]

    def claim(self, call: SelectCall, translation: Translation, holds: Sequence[Hold]) -> Sequence[NodeSelection]:
        if not call.project or not call.user:
            raise SchedulerError("the request names no project or no user to own the allocation")
        is_repeat = all(hold.confirmed for hold in holds)
        allocations = [
            translation.allocation_request(hold.node.uuid, hold.allocations)
            or self._read_allocation_from_placement(call, hold)
            for hold in holds
        ]
        claims = [
            AllocationWrite(hold.instance, amounts_of(allocation), call.project, call.user)
            for hold, allocation in zip(holds, allocations, strict=True)
        ]
        # A write replaces an instance's existing allocations, so they must be read first and kept. They exist only for
        # a repeated call and for an evacuation. A call may be an evacuation if it has one instance and `ignore_hosts`.
        read_first = is_repeat or (len(claims) == 1 and bool(call.spec.ignore_hosts))
        pairs = list(zip(holds, claims, strict=True))
        try:
            self._writer.write(claims, call.deadline, call.global_id, read_first=read_first)
        except NoCapacity as refusal:
            self._request_sync()
            full_nodes = [hold.node.uuid for hold, claim in pairs if refusal.provider in claim.amounts_by_provider]
            raise NodesUnusable(full_nodes or [hold.node.uuid for hold in holds]) from None
        if not is_repeat:
            self._confirm(translation.request)
        return [NodeSelection(hold.node, allocation) for hold, allocation in zip(holds, allocations, strict=True)]

    def _read_allocation_from_placement(self, call: SelectCall, hold: Hold) -> AllocationRequest:
        """Read a hold's allocation from Placement.

        This is for a hold that does not record its providers, such as one that an earlier version wrote.
        """
        amounts = self._writer.get_allocations(hold.instance, call.deadline).amounts_by_provider
        if hold.node.uuid not in amounts:
            raise NodesUnusable(())
        if call.spec.requested_resources:
            raise SchedulerError("the request was already placed, and its ports' providers were not recorded")
        return {"allocations": as_allocations(amounts), "mappings": {"": sorted(amounts)}}

    def _is_in_placement(self, call: SelectCall, hold: Hold) -> bool:
        return hold.node.uuid in self._writer.get_allocations(hold.instance, call.deadline).amounts_by_provider

    def _confirm_all(self, requests: Sequence[Request]) -> list[None]:
        """Confirm the holds. A failure is only logged, because `nova sync` will find the claims in Placement."""
        try:
            self._ledger.holds.confirm_allocated(requests)
        except SchedulerError as error:
            LOG.warning("Cannot confirm the holds of requests %s: %s", ids_of(requests), error)
        return [None] * len(requests)

    def _is_new_zone(self, zone: str | None) -> bool:
        if not zone or zone == self._default_zone:
            return False
        aggregates = self._translator.cloud.overview().aggregates
        return all(metadata.get(ZONE_KEY, "").lower() != zone.lower() for _, metadata in aggregates)

    def _request_sync(self) -> None:
        with contextlib.suppress(SchedulerError):
            self._ledger.mirror.request_pass(is_quick_pass=True, wake_sync=self._wake_sync)
