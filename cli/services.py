"""Running routers and workers as long-lived processes."""

import functools
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.synchronize import Event
from typing import Any, Protocol

import cotyledon
from oslo_log import log

from shardsched.api.channel import open_transport
from shardsched.api.errors import InvalidInput
from shardsched.cli import nova_wiring
from shardsched.cli.configuration import configured_shards
from shardsched.cli.wiring import open_ledger
from shardsched.conf.loading import Loaded
from shardsched.conf.settings import Settings
from shardsched.db.ledger import Ledger
from shardsched.shards.service import WorkerService

LOG = logging.getLogger(__name__)


class Service(Protocol):
    def stop(self) -> None: ...


Start = Callable[[Any, Ledger, Settings], Service]
Load = Callable[[], Loaded]


def run_router(load: Load) -> int:
    loaded = _prepare(load)
    nova_wiring.check_before_routing(loaded)
    return _run_here(loaded, nova_wiring.start_router)


def run_service(load: Load, start: Start) -> int:
    return _run_here(_prepare(load), start)


def run_workers(load: Load, shard: str, count: int | None) -> int:
    """With a count, this process only looks after that many children."""
    loaded, start = _prepare(load), functools.partial(WorkerService, shard)
    if shard not in _shards(loaded.settings):
        LOG.warning("No aggregate, route or section names the shard %s", shard)
    if count is None:
        return _run_here(loaded, start)
    manager = _manager(loaded)
    manager.add(_Child, count, (shard, loaded, start))
    manager.run()
    return 0


def serve(load: Load, workers_per_shard: int) -> int:
    loaded = _prepare(load)
    nova_wiring.check_before_routing(loaded)
    shards = _shards(loaded.settings)
    manager = _manager(loaded)
    # The router's calls in hand need the workers, so those stop after it.
    router_stopped = multiprocessing.get_context("fork").Event()
    for shard in sorted(shards):
        start = functools.partial(WorkerService, shard)
        manager.add(_Child, workers_per_shard, (shard, loaded, start), {"stop_after": router_stopped})
    for name, companion in nova_wiring.companions(loaded.settings).items():
        manager.add(_Child, 1, (name, loaded, companion), {"stop_after": router_stopped})
    manager.add(_Child, 1, ("router", loaded, nova_wiring.start_router), {"stopped": router_stopped})
    manager.run()
    return 0


def _prepare(load: Load) -> Loaded:
    loaded = load()
    if loaded.settings.transport_url is None:
        raise InvalidInput(
            "the services need a broker: set [DEFAULT] transport_url, such as rabbit://guest:guest@127.0.0.1:5672/. "
            "Without one, each command runs the router and the workers itself"
        )
    log.setup(loaded.oslo, "shardsched")
    for warning in loaded.warnings:
        LOG.warning("%s", warning)
    return loaded


def _shards(settings: Settings) -> set[str]:
    with open_ledger(settings) as ledger:
        return ledger.shard_names() | configured_shards(settings) | nova_wiring.declared_shards(settings)


@contextmanager
def _running(loaded: Loaded, start: Start) -> Iterator[None]:
    with open_ledger(loaded.settings) as ledger:
        transport = open_transport(loaded.oslo)
        service = start(transport, ledger, loaded.settings)
        yield
        service.stop()
        transport.cleanup()


def _run_here(loaded: Loaded, start: Start) -> int:
    stopping = threading.Event()
    with _running(loaded, start):
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: stopping.set())
        stopping.wait()
    return 0


def _manager(loaded: Loaded) -> cotyledon.ServiceManager:
    manager = cotyledon.ServiceManager(
        graceful_shutdown_timeout=int(loaded.settings.router.timeout) + 10,
        mp_context=multiprocessing.get_context("fork"),
    )
    # cotyledon takes Ctrl-C as an order to die at once.
    signal.signal(signal.SIGINT, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    return manager


class _Child(cotyledon.Service):
    """Connections do not survive a fork, so each child opens its own."""

    def __init__(
        self,
        worker_id: Any,
        name: str,
        loaded: Loaded,
        start: Start,
        stop_after: Event | None = None,
        stopped: Event | None = None,
    ) -> None:
        super().__init__(worker_id)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        self.name = name
        self._loaded, self._start, self._stop_after, self._stopped = loaded, start, stop_after, stopped
        self._serving, self._stopping, self._done = threading.Event(), threading.Event(), threading.Event()

    def run(self) -> None:
        try:
            with _running(self._loaded, self._start):
                self._serving.set()
                self._stopping.wait()
        finally:
            self._done.set()

    def terminate(self) -> None:
        if self._serving.is_set():
            if self._stop_after:
                self._stop_after.wait(self._loaded.settings.router.timeout)
            self._stopping.set()
            self._done.wait()
        if self._stopped:
            self._stopped.set()
