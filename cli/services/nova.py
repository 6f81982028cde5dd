"""Builds the Nova-specific parts of the services and commands.

In Nova mode, shardsched's database (the ledger) is a mirror of Nova's databases, which the sync service keeps current.
"""

import functools
import os
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from shardsched.adapters.nova.check.replay import Replay
from shardsched.adapters.nova.databases.nova_databases import NovaDatabases
from shardsched.adapters.nova.mirror.service import SyncService
from shardsched.adapters.nova.mirror.stored_specs import StoredSpecs
from shardsched.adapters.nova.placement.client import PlacementClient
from shardsched.adapters.nova.rpc.service import NovaFrontend
from shardsched.adapters.nova.rpc.sync_wakeup import SyncWakeupServer
from shardsched.adapters.nova.rpc.topic_check import require_no_nova_on_topic
from shardsched.adapters.nova.scheduling.translator import Translator
from shardsched.cli.wiring import open_ledger, warn_of_dead_cells
from shardsched.concurrency.retry import Backoff
from shardsched.conf.loading import LoadedConfig
from shardsched.conf.settings import NovaSettings, Settings
from shardsched.db.ledger import Ledger
from shardsched.db.mirror.state import StaleMirror
from shardsched.model.decision import Failed
from shardsched.model.errors import InvalidInput, SchedulerError
from shardsched.model.requests.request import Request
from shardsched.router.router import Router
from shardsched.router.routing.routes import RouteTable
from shardsched.router.service import RouterService
from shardsched.rpc.transport import open_transport
from shardsched.shards.local import LocalWorkers

_SYNC_TIMEOUT = 600


def require_nova_mode(settings: Settings, command: str) -> NovaSettings:
    if settings.nova is None:
        raise InvalidInput(f"{command} needs Nova mode: pass nova.conf, which sets [api_database] connection")
    return settings.nova


def check_before_routing(loaded: LoadedConfig) -> None:
    """Raise if a router must not start. No connection is left open, so the process can fork afterwards.

    In Nova mode, the [placement] options and Nova's schemas must be usable. Outside Nova mode, no nova-scheduler may be
    listening on the router's topic.
    """
    if nova := loaded.settings.nova:
        PlacementClient(nova.placement)  # The constructor validates the [placement] options.
        with closing(NovaDatabases(nova)) as databases:
            databases.check_schemas()
        return
    transport = open_transport(loaded.oslo_conf)
    try:
        require_no_nova_on_topic(transport, loaded.settings.router.topic)
    finally:
        transport.cleanup()


def start_router(transport: Any, ledger: Ledger, settings: Settings) -> RouterService:
    return RouterService(transport, ledger, settings, functools.partial(NovaFrontend, transport, ledger))


class SyncProcess:
    """Runs the service that mirrors Nova's databases. A fatal error stops the process and is raised by `stop`."""

    def __init__(self, transport: Any, ledger: Ledger, settings: Settings) -> None:
        self._service = SyncService(ledger, settings, lambda: os.kill(os.getpid(), signal.SIGTERM))
        self._wakeups = SyncWakeupServer(transport, settings.router.topic, settings.host, self._service.wake)

    def reconfigure(self, settings: Settings) -> None:
        self._service.reconfigure(settings)

    def stop(self) -> None:
        self._service.stop()
        self._wakeups.stop()
        if self._service.failure:
            raise self._service.failure


def read_shard_names(settings: Settings) -> set[str]:
    """Read the shard names from Nova's aggregates. Our database lacks the names until Nova has been mirrored."""
    if settings.nova is None:
        return set()
    with closing(NovaDatabases(settings.nova)) as databases:
        return databases.shard_names()


@contextmanager
def open_replay(settings: Settings, nova: NovaSettings, explained_host: str | None = None) -> Iterator[Replay]:
    """Refresh the mirror, and yield a Replay, which schedules Nova's requests in this process as dry runs.

    With `explained_host`, each explanation also lists the rules that this host fails.
    """
    with ExitStack() as stack:
        ledger = stack.enter_context(open_ledger(settings, warn_if_stale=False))
        stored_specs = StoredSpecs(stack.enter_context(closing(NovaDatabases(nova))))
        placement = PlacementClient(nova.placement)
        translator = Translator(ledger, nova, placement, stored_specs, lambda: settings.router.runtime_classes)
        refresh_mirror(ledger, settings)
        workers = stack.enter_context(closing(LocalWorkers(ledger, settings)))
        router = stack.enter_context(closing(Router(settings.router, ledger, workers)))
        route = functools.partial(_route_request, RouteTable(settings.router.routes, ledger))
        yield Replay(ledger, stored_specs, translator, route, functools.partial(router.explain, host=explained_host))


def refresh_mirror(ledger: Ledger, settings: Settings) -> None:
    """Wait until a new pass over Nova's databases has updated the mirror.

    The SyncService that is started here makes that pass, unless another process is already running the sync.
    """
    backoff = Backoff(0.1, deadline=time.monotonic() + _SYNC_TIMEOUT)
    pass_number = ledger.mirror.request_pass()
    sync = SyncService(ledger, settings)
    try:
        while not (status := ledger.mirror.cached_status(max_age=0)).has_finished(pass_number):
            if sync.failure:
                raise sync.failure
            # `status.error` may be left over from an earlier pass. But if a later pass has started while the requested
            # pass is unfinished, the requested pass has failed, so the error is current.
            if (status.error and status.last_started_pass > pass_number) or not backoff.pause():
                raise StaleMirror(status.stale_message)
    finally:
        sync.stop()
    warn_of_dead_cells(status)


def _route_request(routing: RouteTable, request: Request) -> tuple[str, ...]:
    [order] = routing.choose_shards([request])
    if isinstance(order, Failed):
        raise SchedulerError(order.message)
    return order.shards
