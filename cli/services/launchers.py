"""What `router`, `worker` and `serve` run."""

import functools
import logging
import os
import signal
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress

from oslo_log import log

from shardsched.cli.configuration import configured_shards
from shardsched.cli.services import nova, process
from shardsched.cli.services.process import ConfigLoader, ServiceFactory, SignalQueue, retry_until_reachable
from shardsched.cli.services.supervisor import Supervisor
from shardsched.cli.wiring import database_for, open_ledger
from shardsched.conf.loading import Loaded
from shardsched.conf.opts.libraries import set_default
from shardsched.conf.settings import Settings
from shardsched.db.ledger import Ledger
from shardsched.model.errors import InvalidInput, Unreachable
from shardsched.model.inventory import Aggregate
from shardsched.router.status.http_server import check_address
from shardsched.rpc.library_patches import take_shortcuts
from shardsched.shards.plugin_check import require_usable
from shardsched.shards.service import WorkerService

LOG = logging.getLogger(__name__)

_ROUTER = "router"
_NEW_WORKERS_SECONDS = 30
# The broker sends a process no more than this before it acknowledges, so a frozen one swallows only a few calls.
_PREFETCH = 8
# How long a reply waits for its caller's queue to come back. It keeps a thread meanwhile, and holds up a stop.
_GONE_CALLER_SECONDS = 15


def run_router(load: ConfigLoader) -> int:
    loaded = _prepare(load)
    retry_until_reachable(lambda: nova.check_before_routing(loaded))
    return process.run(loaded, loaded.settings, load, nova.start_router)


def run_service(load: ConfigLoader, start: ServiceFactory) -> int:
    loaded = _prepare(load)
    return process.run(loaded, loaded.settings, load, start)


def run_workers(load: ConfigLoader, shard: str, count: int | None) -> int:
    """With a count, this process only looks after that many children."""
    loaded = _prepare(load)
    if shard not in retry_until_reachable(lambda: _known_shards(loaded.settings)):
        LOG.warning("No aggregate, route or section names the shard %s", shard)
    if count is None:
        return process.run(loaded, loaded.settings, load, functools.partial(WorkerService, shard))
    return _Family(loaded, load, count, lambda _ledger, _settings: {shard}).run({})


def serve(load: ConfigLoader, workers_per_shard: int) -> int:
    loaded = _prepare(load)
    retry_until_reachable(lambda: nova.check_before_routing(loaded))
    if loaded.settings.status_listen:
        check_address(loaded.settings.status_listen)
    at_start = retry_until_reachable(lambda: _known_shards(loaded.settings))

    def shards(ledger: Ledger, settings: Settings) -> set[str]:
        found = at_start | configured_shards(settings)
        with suppress(Unreachable):
            found |= ledger.shard_names()
        return found

    others = {**nova.companions(loaded.settings), _ROUTER: nova.start_router}
    return _Family(loaded, load, workers_per_shard, shards).run(others)


def _prepare(load: ConfigLoader) -> Loaded:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    loaded = load()
    if loaded.settings.transport_url is None:
        raise InvalidInput(
            "the services need a broker: set [DEFAULT] transport_url, such as rabbit://guest:guest@127.0.0.1:5672/. "
            "Without one, each command runs the router and the workers itself"
        )
    log.setup(loaded.oslo, "shardsched")
    take_shortcuts()
    set_default(loaded.oslo, "oslo_messaging_rabbit", "rabbit_qos_prefetch_count", _PREFETCH)
    if loaded.settings.nova is None:
        # Nova never asks again, so its replies keep the library's full minute.
        set_default(loaded.oslo, "oslo_messaging_rabbit", "kombu_missing_consumer_retry_timeout", _GONE_CALLER_SECONDS)
    for warning in loaded.warnings:
        LOG.warning("%s", warning)
    return loaded


def _known_shards(settings: Settings) -> set[str]:
    with open_ledger(settings) as ledger:
        return ledger.shard_names() | configured_shards(settings) | nova.declared_shards(settings)


class _Family:
    """A parent of workers for each shard that `shards` names as time goes on, and of some other services."""

    def __init__(
        self, loaded: Loaded, load: ConfigLoader, count: int, shards: Callable[[Ledger, Settings], set[str]]
    ) -> None:
        self._loaded, self._settings, self._load = loaded, loaded.settings, load
        self._count, self._shards = count, shards
        self._database = database_for(loaded.settings)
        self._ledger = Ledger(self._database)
        self._supervisor = Supervisor(before_fork=self._database.close)
        self._served: set[str] = set()

    def run(self, others: Mapping[str, ServiceFactory]) -> int:
        self._vet(self._settings)
        signals = SignalQueue()
        for name, start in others.items():
            self._keep(name, start)
        with closing(self._database):
            try:
                self._grow()
                while (caught := signals.next()) in (None, signal.SIGHUP):
                    if caught:
                        self._reload()
                    self._grow()
            finally:
                # The router's calls in hand need everything else.
                for names in ([_ROUTER], self._supervisor.names):
                    self._supervisor.stop(names, self._settings.router.timeout + 15)
        return 0

    def _keep(self, name: str, start: ServiceFactory) -> None:
        parent = os.getpid()
        self._supervisor.keep(name, lambda: process.run(self._loaded, self._settings, self._load, start, parent))

    def _grow(self) -> set[str]:
        new = self._shards(self._ledger, self._settings) - self._served
        self._served |= new
        for shard in sorted(new):
            for number in range(1, self._count + 1):
                self._keep(f"worker {number} of {shard}", functools.partial(WorkerService, shard))
        self._supervisor.revive()
        return new

    def _reload(self) -> None:
        if fresh := process.reloaded(self._load, self._settings, self._vet):
            self._settings = fresh
            # A new route must not lead to a shard whose workers are still starting.
            self._await_workers(self._grow())
            self._supervisor.send(signal.SIGHUP, self._supervisor.names)

    def _vet(self, settings: Settings) -> None:
        """A child that is started under settings that it refuses would only end again."""
        aggregates: tuple[Aggregate, ...] = ()
        with suppress(Unreachable):
            aggregates = self._ledger.shard_aggregates()
        require_usable(settings.rules, self._shards(self._ledger, settings), aggregates)

    def _await_workers(self, shards: Iterable[str]) -> None:
        give_up_at, awaited = time.monotonic() + _NEW_WORKERS_SECONDS, set(shards)
        while awaited and time.monotonic() < give_up_at:
            time.sleep(0.1)
            with suppress(Unreachable):
                awaited -= {worker.shard for worker in self._ledger.leases.roster().workers}
