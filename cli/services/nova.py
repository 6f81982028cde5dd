"""What Nova's protocol and Nova mode add to the services and commands."""

import functools
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from shardsched.adapters.nova.check.replay import Replay
from shardsched.adapters.nova.check.stored_specs import Stored
from shardsched.adapters.nova.jobs.databases import Databases
from shardsched.adapters.nova.mirror.service import SyncService
from shardsched.adapters.nova.placement.client import Placement
from shardsched.adapters.nova.request_spec.translator import Translator
from shardsched.adapters.nova.rpc.service import NovaFront, require_ready
from shardsched.adapters.nova.rpc.topic_check import refuse_a_clouds_topic
from shardsched.cli.wiring import open_ledger
from shardsched.conf.loading import Loaded
from shardsched.conf.settings import NovaSettings, Settings
from shardsched.db.ledger import Ledger
from shardsched.db.mirror.state import StaleMirror
from shardsched.model.decision import Failed
from shardsched.model.errors import InvalidInput, SchedulerError
from shardsched.model.request import Request
from shardsched.router.router import Router
from shardsched.router.routing.routes import RouteTable
from shardsched.router.service import RouterService
from shardsched.rpc.transport import open_transport
from shardsched.shards.local import LocalWorkers

_FIRST_PASS_SECONDS = 600


def require_nova_mode(settings: Settings, command: str) -> NovaSettings:
    if settings.nova is None:
        raise InvalidInput(f"{command} needs Nova mode: pass nova.conf, which sets [api_database] connection")
    return settings.nova


def check_before_routing(loaded: Loaded) -> None:
    """Raises if no router may start. It leaves no connection open, so the process can fork afterwards."""
    if nova := loaded.settings.nova:
        Placement(nova.placement)
        with closing(Databases(nova)) as databases:
            databases.check_schemas()
        return
    transport = open_transport(loaded.oslo)
    try:
        refuse_a_clouds_topic(transport, loaded.settings.router.topic)
    finally:
        transport.cleanup()


def start_router(transport: Any, ledger: Ledger, settings: Settings) -> RouterService:
    """In Nova mode it raises Unreachable, having taken nothing from the queue, until it could answer."""
    if settings.nova:
        require_ready(ledger, settings.nova)
    return RouterService(transport, ledger, settings, functools.partial(NovaFront, transport, ledger, settings))


class SyncProcess:
    """A sync that ends its process, with its message, when it must not read on."""

    def __init__(self, _transport: Any, ledger: Ledger, settings: Settings) -> None:
        self._service = SyncService(ledger, settings, lambda: os.kill(os.getpid(), signal.SIGTERM))

    def reconfigure(self, settings: Settings) -> None:
        self._service.reconfigure(settings)

    def stop(self) -> None:
        self._service.stop()
        if self._service.failure:
            raise self._service.failure


def companions(settings: Settings) -> dict[str, Callable[[Any, Ledger, Settings], Any]]:
    """The further services that `serve` runs, by name. The router needs them until it has stopped."""
    return {"nova sync": SyncProcess} if settings.nova else {}


def declared_shards(settings: Settings) -> set[str]:
    """The shards that Nova's aggregates name, which the ledger knows only after the mirror's first pass."""
    if settings.nova is None:
        return set()
    with closing(Databases(settings.nova)) as databases:
        return databases.shard_names()


@contextmanager
def open_replay(settings: Settings, nova: NovaSettings) -> Iterator[Replay]:
    """A router and workers in this process, on a fresh mirror. The broker is never touched."""
    with ExitStack() as parts:
        ledger = parts.enter_context(open_ledger(settings))
        stored = Stored(parts.enter_context(closing(Databases(nova))))
        translator = Translator(
            ledger, nova, Placement(nova.placement), stored, lambda: settings.router.runtime_classes
        )
        _refresh_mirror(ledger, settings)
        workers = parts.enter_context(closing(LocalWorkers(ledger, settings)))
        router = parts.enter_context(closing(Router(settings.router, ledger, workers)))
        route = functools.partial(_shards_of, RouteTable(settings.router.routes, ledger))
        yield Replay(ledger, stored, translator, route, router.explain)


def _refresh_mirror(ledger: Ledger, settings: Settings) -> None:
    """This sync only stands by if a service's is active."""
    began, number = time.monotonic(), ledger.mirror.ask()
    sync = SyncService(ledger, settings)
    try:
        while (status := ledger.mirror.recent(0)).finished < number:
            if sync.failure:
                raise sync.failure
            # Once a second pass has begun, the trouble on record is this run's and not an older one's.
            if (status.trouble and status.begun > number) or time.monotonic() - began > _FIRST_PASS_SECONDS:
                raise StaleMirror(status.staleness)
            time.sleep(0.1)
    finally:
        sync.stop()


def _shards_of(routing: RouteTable, request: Request) -> tuple[str, ...]:
    [order] = routing.choose_shards([request])
    if isinstance(order, Failed):
        raise SchedulerError(order.message)
    return order.shards
