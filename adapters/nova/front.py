"""What a router adds to its topic for Nova's sake."""

import time
from contextlib import ExitStack, closing
from typing import Any

from shardsched.adapters.nova.booking import Booking, Scheduling
from shardsched.adapters.nova.claiming import Claimer
from shardsched.adapters.nova.cloud_keeper import CloudKeeper
from shardsched.adapters.nova.databases import Databases
from shardsched.adapters.nova.discovery import Discovery
from shardsched.adapters.nova.endpoint import SchedulerEndpoint
from shardsched.adapters.nova.ledger_keeper import LedgerKeeper
from shardsched.adapters.nova.mirror.cells import Cells
from shardsched.adapters.nova.mirror.sources import CELL, Source
from shardsched.adapters.nova.neighbours import BaseApi
from shardsched.adapters.nova.periodic import Periodic
from shardsched.adapters.nova.placement import Declined, Placement
from shardsched.adapters.nova.service_row import ServiceRow
from shardsched.adapters.nova.stored import Stored
from shardsched.adapters.nova.translator import Translator
from shardsched.api.errors import Unreachable
from shardsched.conf.settings import NovaRequestSettings, NovaSettings, Settings
from shardsched.db.ledger import Ledger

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
                    else LedgerKeeper(ledger, self._classes)
                )
                zone = (nova.requests if nova else NovaRequestSettings()).default_availability_zone
                booking = Booking(router, ledger.holds, keeper)
                self.endpoints.append(
                    SchedulerEndpoint(booking, lambda: router.settings.timeout, zone, keeper.aggregates_changed)
                )
            self._parts = self._parts.pop_all()

    def close(self) -> None:
        self._parts.close()

    def _serve_cloud(self, transport: Any, ledger: Ledger, nova: NovaSettings, host: str) -> CloudKeeper:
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
        return CloudKeeper(ledger, translator, claimer, cells, nova.requests.default_availability_zone)
