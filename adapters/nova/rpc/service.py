"""Adds nova-scheduler's RPC endpoints and periodic tasks to a router."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any

from oslo_messaging.rpc.dispatcher import PingEndpoint

from shardsched.adapters.nova.databases.connections import open_cell0
from shardsched.adapters.nova.databases.name_lookup import ServerNameLookup
from shardsched.adapters.nova.databases.nova_databases import NovaDatabases
from shardsched.adapters.nova.jobs.host_discovery import HostDiscovery
from shardsched.adapters.nova.jobs.service_record import ServiceRecord
from shardsched.adapters.nova.mirror.service_check import ServiceChecker
from shardsched.adapters.nova.mirror.stored_specs import StoredSpecs
from shardsched.adapters.nova.notifications.notifier import SchedulerNotifier, has_driver
from shardsched.adapters.nova.placement.allocation_writer import AllocationWriter
from shardsched.adapters.nova.placement.client import PlacementClient
from shardsched.adapters.nova.rpc.abandoned_calls import AbandonedCalls
from shardsched.adapters.nova.rpc.endpoint import SchedulerEndpoint
from shardsched.adapters.nova.rpc.readiness import NovaReadiness
from shardsched.adapters.nova.rpc.sync_wakeup import SyncWakeupClient
from shardsched.adapters.nova.rpc.topic_check import BaseApi
from shardsched.adapters.nova.scheduling.destination_selector import DestinationSelector, SchedulingRouter
from shardsched.adapters.nova.scheduling.ledger_backend import LedgerBackend
from shardsched.adapters.nova.scheduling.placement_backend import PlacementBackend
from shardsched.adapters.nova.scheduling.translator import Translator
from shardsched.api.validation.runtime_classes import RuntimeClasses
from shardsched.concurrency.periodic import PeriodicTasks
from shardsched.conf.settings import NovaRequestSettings, NovaSettings, Settings
from shardsched.db.ledger import Ledger
from shardsched.model.errors import InvalidInput
from shardsched.model.reports.readiness import ReadinessCheck

LOG = logging.getLogger(__name__)

# Nova uses this interval for a periodic task whose configured interval is 0.
_DEFAULT_INTERVAL_SECONDS = 60
_STOP_TIMEOUT_SECONDS = 2.0


class NovaFrontend:
    """The Nova endpoints that a router serves on its topic, and the connections and threads that they need.

    In Nova mode the router serves a real cloud, and writes allocations to Placement. If only `[router] nova_protocol`
    is set, the router answers Nova's RPC API from shardsched's own database.
    """

    def __init__(
        self, transport: Any, ledger: Ledger, router: SchedulingRouter, settings: Callable[[], Settings]
    ) -> None:
        self._transport, self._ledger, self._router, self._settings = transport, ledger, router, settings
        nova = settings().nova
        nova_protocol = nova is not None or router.settings.nova_protocol
        self.endpoints: list[object] = [BaseApi(nova_protocol=nova_protocol, nova_mode=nova is not None)]
        # oslo.messaging would add this endpoint itself, but it reads the option only from the global configuration,
        # which shardsched does not use.
        if getattr(transport.conf, "rpc_ping_enabled", False):
            self.endpoints.append(PingEndpoint())
        self.name_lookup: ServerNameLookup | None = None
        self._readiness: NovaReadiness | None = None
        self._abandoned_calls: AbandonedCalls | None = None
        with ExitStack() as resources:
            if nova:
                self.endpoints.append(self._start_nova_mode(nova, resources))
            elif nova_protocol:
                backend = LedgerBackend(ledger, self._runtime_classes)
                self.endpoints.append(self._build_endpoint(backend, NovaRequestSettings(), None))
            self._resources = resources.pop_all()

    @property
    def checks(self) -> Sequence[ReadinessCheck]:
        return self._readiness.checks if self._readiness else ()

    def may_step_back(self) -> bool:
        """Return whether nova-scheduler may safely take the calls while this router cannot answer them."""
        return not (self._readiness and self._readiness.nova_scheduler_would_break_isolation)

    def prepare_to_stop(self) -> None:
        if self._abandoned_calls:
            self._abandoned_calls.stop_waiting()

    def close(self) -> None:
        self._resources.close()

    def _runtime_classes(self) -> RuntimeClasses:
        return self._router.settings.runtime_classes

    def _start_nova_mode(self, nova: NovaSettings, resources: ExitStack) -> SchedulerEndpoint:
        enter, ledger, host = resources.enter_context, self._ledger, self._settings().host
        placement, databases = PlacementClient(nova.placement), enter(closing(NovaDatabases(nova)))
        translator = Translator(ledger, nova, placement, StoredSpecs(databases), self._runtime_classes)
        writer = AllocationWriter(placement)
        resources.callback(writer.batcher.close)
        checker = enter(closing(ServiceChecker(nova)))
        service_record = ServiceRecord(enter(closing(open_cell0(nova))), host)
        tasks = PeriodicTasks()
        resources.callback(tasks.stop, _STOP_TIMEOUT_SECONDS)
        if nova.report_interval:
            tasks.start(
                "report to Nova's services table", nova.report_interval, service_record.report, run_at_once=True
            )
        if (interval := nova.discover_hosts_in_cells_interval) >= 0:
            discovery = HostDiscovery(databases, self._transport)
            tasks.start("discover hosts", interval or _DEFAULT_INTERVAL_SECONDS, discovery.run, run_at_once=True)
        self._readiness = NovaReadiness(ledger, placement, self._settings)
        self._abandoned_calls = AbandonedCalls(databases)
        self.name_lookup = ServerNameLookup(databases)
        notifier = self._start_notifier(nova, host, resources)
        wakeup = SyncWakeupClient(self._transport, self._router.settings.topic)
        default_zone = nova.requests.default_availability_zone
        backend = PlacementBackend(ledger, translator, writer, checker, default_zone, wakeup.wake_syncs)
        return self._build_endpoint(backend, nova.requests, notifier)

    def _start_notifier(self, nova: NovaSettings, host: str, resources: ExitStack) -> SchedulerNotifier | None:
        if not has_driver(conf := self._transport.conf):
            return None
        try:
            return resources.enter_context(closing(SchedulerNotifier(conf, nova, host)))
        except InvalidInput as error:
            LOG.error("Running without notifications: %s", error)
            return None

    def _build_endpoint(
        self,
        backend: LedgerBackend | PlacementBackend,
        requests: NovaRequestSettings,
        notifier: SchedulerNotifier | None,
    ) -> SchedulerEndpoint:
        return SchedulerEndpoint(
            DestinationSelector(self._router, self._ledger.holds, backend),
            lambda: self._router.settings,
            requests.default_availability_zone,
            backend.aggregates_changed,
            self._abandoned_calls,
            notifier,
        )
