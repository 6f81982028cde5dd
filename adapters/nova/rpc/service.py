"""What a router adds to its topic for Nova's sake."""

import time
from contextlib import ExitStack, closing
from typing import Any

from shardsched.adapters.nova.check.stored_specs import Stored
from shardsched.adapters.nova.jobs.databases import Databases
from shardsched.adapters.nova.jobs.host_discovery import Discovery
from shardsched.adapters.nova.jobs.periodic import Periodic
from shardsched.adapters.nova.jobs.service_record import ServiceRow
from shardsched.adapters.nova.mirror.readers.connections import CELL, Source
from shardsched.adapters.nova.mirror.service_check import Cells
from shardsched.adapters.nova.placement.claims import Claimer
from shardsched.adapters.nova.placement.client import Declined, Placement
from shardsched.adapters.nova.request_spec.translator import Translator
from shardsched.adapters.nova.rpc.endpoint import SchedulerEndpoint
from shardsched.adapters.nova.rpc.topic_check import BaseApi
from shardsched.adapters.nova.scheduling.destination_selector import DestinationSelector, Scheduling
from shardsched.adapters.nova.scheduling.ledger_backend import LedgerBackend
from shardsched.adapters.nova.scheduling.placement_backend import PlacementBackend
from shardsched.conf.settings import NovaRequestSettings, NovaSettings, Settings
from shardsched.db.ledger import Ledger
from shardsched.model.errors import Unreachable

_PASS_SECONDS = 10.0
# A shard fails alone, so one without workers keeps the others waiting only this long.
_ALL_WORKERS_SECONDS = 15.0
# Nova runs a periodic task whose interval is 0 this often.
_USUAL_INTERVAL_SECONDS = 60


def require_ready(ledger: Ledger, settings: NovaSettings) -> None:
    """Raises Unreachable unless Nova's calls could be answered now. Nova never sends one again."""
    try:
        Placement(settings.placement).check()
    except Declined as error:
        raise Unreachable(str(error)) from None
    ledger.mirror.await_pass(time.monotonic() + _PASS_SECONDS)
    shards, give_up_at = ledger.shard_names(), time.monotonic() + _ALL_WORKERS_SECONDS
    while not shards <= (served := {worker.shard for worker in ledger.leases.roster().workers}):
        if time.monotonic() > give_up_at:
            if served:
                return
            raise Unreachable("no shard has a live worker")
        time.sleep(0.1)


class NovaFront:
    def __init__(self, transport: Any, ledger: Ledger, settings: Settings, router: Scheduling) -> None:
        nova = settings.nova
        speaks_nova = nova is not None or settings.router.nova_protocol
        self.endpoints: list[object] = [BaseApi(speaks_nova=speaks_nova, serves_cloud=nova is not None)]
        self._classes = lambda: router.settings.runtime_classes
        self._parts = ExitStack()
        with self._parts:
            if speaks_nova:
                keeper = (
                    self._serve_cloud(transport, ledger, nova, settings.host)
                    if nova
                    else LedgerBackend(ledger, self._classes)
                )
                zone = (nova.requests if nova else NovaRequestSettings()).default_availability_zone
                booking = DestinationSelector(router, ledger.holds, keeper)
                self.endpoints.append(
                    SchedulerEndpoint(booking, lambda: router.settings.timeout, zone, keeper.aggregates_changed)
                )
            self._parts = self._parts.pop_all()

    def close(self) -> None:
        self._parts.close()

    def _serve_cloud(self, transport: Any, ledger: Ledger, nova: NovaSettings, host: str) -> PlacementBackend:
        keep = self._parts.enter_context
        placement, databases = Placement(nova.placement), keep(closing(Databases(nova)))
        translator = Translator(ledger, nova, placement, Stored(databases), self._classes)
        claimer, cells = keep(closing(Claimer(placement))), keep(closing(Cells(nova)))
        row = ServiceRow(keep(closing(Source("[database] connection", nova.cell0_database.url, CELL))), host)
        if nova.report_interval:
            keep(closing(Periodic("report to Nova's services table", nova.report_interval, row.report)))
        if (interval := nova.discover_hosts_in_cells_interval) >= 0:
            discovery = Discovery(databases, transport)
            keep(closing(Periodic("discover hosts", interval or _USUAL_INTERVAL_SECONDS, discovery.run)))
        return PlacementBackend(ledger, translator, claimer, cells, nova.requests.default_availability_zone)
