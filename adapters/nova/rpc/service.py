"""Adds nova-scheduler's RPC endpoints and periodic tasks to a router."""

import time
from contextlib import ExitStack, closing
from typing import Any

from shardsched.adapters.nova.databases.connections import open_cell0
from shardsched.adapters.nova.databases.nova_databases import NovaDatabases
from shardsched.adapters.nova.jobs.host_discovery import HostDiscovery
from shardsched.adapters.nova.jobs.service_record import ServiceRecord
from shardsched.adapters.nova.mirror.service_check import ServiceChecker
from shardsched.adapters.nova.mirror.stored_specs import StoredSpecs
from shardsched.adapters.nova.placement.allocation_writer import AllocationWriter
from shardsched.adapters.nova.placement.client import PlacementClient, PlacementRejected
from shardsched.adapters.nova.rpc.endpoint import SchedulerEndpoint
from shardsched.adapters.nova.rpc.topic_check import BaseApi
from shardsched.adapters.nova.scheduling.destination_selector import DestinationSelector, SchedulingRouter
from shardsched.adapters.nova.scheduling.ledger_backend import LedgerBackend
from shardsched.adapters.nova.scheduling.placement_backend import PlacementBackend
from shardsched.adapters.nova.scheduling.translator import Translator
from shardsched.concurrency.periodic import PeriodicTasks
from shardsched.concurrency.retry import Backoff
from shardsched.conf.settings import NovaRequestSettings, NovaSettings, Settings
from shardsched.db.ledger import Ledger
from shardsched.model.errors import Unreachable

_MIRROR_TIMEOUT_SECONDS = 10.0
# One shard must not block the other shards, so start-up waits only this long for every shard to have a worker.
_WORKERS_TIMEOUT_SECONDS = 15.0
# Nova uses this interval for a periodic task whose configured interval is 0.
_DEFAULT_INTERVAL_SECONDS = 60
_STOP_TIMEOUT_SECONDS = 2.0


def require_ready(ledger: Ledger, settings: NovaSettings) -> None:
    """Raise Unreachable unless Placement, `nova sync` and the workers are ready. Nova never retries a failed call."""
    try:
        PlacementClient(settings.placement).check()
    except PlacementRejected as error:
        raise Unreachable(str(error)) from None
    ledger.mirror.wait_for_pass(time.monotonic() + _MIRROR_TIMEOUT_SECONDS)
    shards = ledger.shard_names()
    backoff = Backoff(0.1, deadline=time.monotonic() + _WORKERS_TIMEOUT_SECONDS)
    while not shards <= (live_shards := {worker.shard for worker in ledger.workers.list_live().workers}):
        if not backoff.pause():
            if live_shards:
                return
            raise Unreachable("no shard has a live worker")


class NovaFrontend:
    """The Nova endpoints that a router serves on its topic, and the connections and threads that they need."""

    def __init__(self, transport: Any, ledger: Ledger, settings: Settings, router: SchedulingRouter) -> None:
        nova = settings.nova
        nova_protocol = nova is not None or settings.router.nova_protocol
        self.endpoints: list[object] = [BaseApi(nova_protocol=nova_protocol, nova_mode=nova is not None)]
        self._runtime_classes = lambda: router.settings.runtime_classes
        self._resources = ExitStack()
        if not nova_protocol:
            return
        with self._resources:
            placement_backend = self._start_nova_mode(transport, ledger, nova, settings.host) if nova else None
            backend = placement_backend or LedgerBackend(ledger, self._runtime_classes)
            zone = (nova.requests if nova else NovaRequestSettings()).default_availability_zone
            selector = DestinationSelector(router, ledger.holds, backend)
            endpoint = SchedulerEndpoint(selector, lambda: router.settings.timeout, zone, backend.aggregates_changed)
            self.endpoints.append(endpoint)
            self._resources = self._resources.pop_all()

    def close(self) -> None:
        self._resources.close()

    def _start_nova_mode(self, transport: Any, ledger: Ledger, nova: NovaSettings, host: str) -> PlacementBackend:
        enter = self._resources.enter_context
        placement, databases = PlacementClient(nova.placement), enter(closing(NovaDatabases(nova)))
        translator = Translator(ledger, nova, placement, StoredSpecs(databases), self._runtime_classes)
        writer = AllocationWriter(placement)
        self._resources.callback(writer.batcher.close)
        checker = enter(closing(ServiceChecker(nova)))
        record = ServiceRecord(enter(closing(open_cell0(nova))), host)
        tasks = PeriodicTasks()
        self._resources.callback(tasks.stop, _STOP_TIMEOUT_SECONDS)
        if nova.report_interval:
            tasks.start("report to Nova's services table", nova.report_interval, record.report, run_at_once=True)
        if (interval := nova.discover_hosts_in_cells_interval) >= 0:
            discovery = HostDiscovery(databases, transport)
            tasks.start("discover hosts", interval or _DEFAULT_INTERVAL_SECONDS, discovery.run, run_at_once=True)
        return PlacementBackend(ledger, translator, writer, checker, nova.requests.default_availability_zone)
