"""Starts the services of the `router`, `worker`, `serve` and `nova sync` commands."""

import functools
import logging
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from shardsched.adapters.nova.out_of_tree.fork_server import fork_server_for
from shardsched.cli.configuration import configured_shards
from shardsched.cli.services import broker, guru_meditation, logs, nova, process, tracing
from shardsched.cli.services.process import ConfigLoader, ServiceFactory, SignalQueue, retry_until_reachable
from shardsched.cli.services.supervisor import Supervisor
from shardsched.cli.wiring import build_database, open_ledger
from shardsched.concurrency.retry import Backoff
from shardsched.conf.loading import InvalidConfiguration, LoadedConfig
from shardsched.conf.settings import Settings
from shardsched.db.ledger import Ledger
from shardsched.db.migrations.migrate import create_or_upgrade
from shardsched.model.errors import InvalidInput, Unreachable
from shardsched.model.hosts.inventory import Aggregate
from shardsched.router.status.http_server import check_address
from shardsched.rpc.library_patches import apply_patches
from shardsched.shards.service import WorkerService
from shardsched.shards.state.framework_cache import FrameworkCache

LOG = logging.getLogger(__name__)

_ROUTER = "router"
_WORKER_START_TIMEOUT = 30
# A child process gets `[router] timeout` plus this many seconds to stop. After that, it is killed.
_STOP_MARGIN_SECONDS = 15

# Returns the names of the shards that need workers.
_ShardLister = Callable[[Ledger, Settings], set[str]]


class ProgramNames(NamedTuple):
    name: str  # The name of the program's log file and of its Guru Meditation reports.
    title_format: str  # The title of a child process, with `{}` for the child's name.


_SHARDSCHED = ProgramNames("shardsched", "shardsched: {}")


def run_router(load_config: ConfigLoader) -> int:
    with _service_process(load_config) as loaded:
        retry_until_reachable(lambda: nova.check_before_routing(loaded))
        return process.run(loaded, loaded.settings, load_config, nova.start_router)


def run_service(load_config: ConfigLoader, start_service: ServiceFactory) -> int:
    with _service_process(load_config) as loaded:
        return process.run(loaded, loaded.settings, load_config, start_service)


def run_workers(load_config: ConfigLoader, shard: str, count: int | None) -> int:
    """Run one worker in this process or, if `count` is given, supervise that many worker processes."""
    with _service_process(load_config) as loaded:
        if shard not in retry_until_reachable(lambda: _read_shard_names(loaded.settings)):
            LOG.warning("The shard %s is not named by any aggregate, route or section", shard)
        if count is None:
            return process.run(loaded, loaded.settings, load_config, functools.partial(WorkerService, shard))
        return _ServiceGroup(loaded, load_config, count, lambda _ledger, _settings: {shard}, _SHARDSCHED).run({})


def serve(load_config: ConfigLoader, workers_per_shard: int, program: ProgramNames = _SHARDSCHED) -> int:
    """Supervise a router, the workers of every shard and, in Nova mode, the service that copies Nova's data."""
    with _service_process(load_config, program) as loaded:
        retry_until_reachable(lambda: nova.check_before_routing(loaded))
        if loaded.settings.status_listen:
            check_address(loaded.settings.status_listen)
        initial_shards = retry_until_reachable(lambda: _read_shard_names(loaded.settings))

        def list_shards(ledger: Ledger, settings: Settings) -> set[str]:
            shards = initial_shards | configured_shards(settings)
            with suppress(Unreachable):
                shards |= ledger.shard_names()
            return shards

        other_services: dict[str, ServiceFactory] = {"nova sync": nova.SyncProcess} if loaded.settings.nova else {}
        other_services[_ROUTER] = nova.start_router
        return _ServiceGroup(loaded, load_config, workers_per_shard, list_shards, program).run(other_services)


@contextmanager
def _service_process(load_config: ConfigLoader, program: ProgramNames = _SHARDSCHED) -> Iterator[LoadedConfig]:
    """Load the configuration, and prepare the log and the messaging library.

    In Nova mode, also create or upgrade the tables of the mirror, which is shardsched's copy of Nova's data.
    """
    # SIGHUP asks for a reload. Until the service installs its handler, the signal would end the process.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        loaded = load_config()
    except InvalidConfiguration as error:
        logs.log_invalid_configuration(error, program.name)
        raise
    if loaded.settings.transport_url is None:
        raise InvalidInput(
            "the services need a broker: set [DEFAULT] transport_url, such as rabbit://guest:guest@127.0.0.1:5672/. "
            "Without one, each command runs the router and the workers itself"
        )
    logs.set_up_logging(loaded, program.name)
    guru_meditation.report_on_sigusr2(loaded.settings, program.name)
    with logs.log_fatal_error():
        _set_up_messaging(loaded)
        for warning in loaded.warnings:
            LOG.warning("%s", warning)
        if loaded.settings.nova:
            retry_until_reachable(lambda: _prepare_mirror_tables(loaded.settings))
        yield loaded


def _prepare_mirror_tables(settings: Settings) -> None:
    with closing(build_database(settings)) as database:
        result = create_or_upgrade(database)
    if result.before != result.after:
        LOG.info("The mirror's database %s now has schema %s", result.database, result.after)


def _set_up_messaging(loaded: LoadedConfig) -> None:
    apply_patches()
    if warning := tracing.describe_missing_packages(loaded.oslo_conf):
        LOG.warning("%s", warning)
        tracing.turn_off(loaded.oslo_conf)
    broker.set_service_defaults(loaded)
    try:
        broker.check_broker(loaded)
    except Unreachable as error:
        # A service may start before its broker. oslo.messaging then waits for it.
        LOG.warning("Waiting: %s", error)


def _read_shard_names(settings: Settings) -> set[str]:
    with open_ledger(settings, warn_if_stale=False) as ledger:
        return ledger.shard_names() | configured_shards(settings) | nova.read_shard_names(settings)


class _ServiceGroup:
    """Supervises the workers of every shard, and any other services. `list_shards` is polled for new shards."""

    def __init__(
        self,
        loaded: LoadedConfig,
        load_config: ConfigLoader,
        workers_per_shard: int,
        list_shards: _ShardLister,
        program: ProgramNames,
    ) -> None:
        self._loaded, self._settings, self._load_config = loaded, loaded.settings, load_config
        self._workers_per_shard, self._list_shards = workers_per_shard, list_shards
        self._database = build_database(loaded.settings)
        self._ledger = Ledger(self._database)
        self._supervisor = Supervisor(self._database.close, program.title_format)
        self._served_shards: set[str] = set()

    def run(self, other_services: Mapping[str, ServiceFactory]) -> int:
        self._check_plugins(self._settings)
        signals = SignalQueue()
        for name, start_service in other_services.items():
            self._add_child(name, start_service)
        with closing(self._database):
            try:
                self._start_missing_children()
                while (signum := signals.next()) in (None, signal.SIGHUP):
                    if signum == signal.SIGHUP:
                        self._reload()
                    self._start_missing_children()
            finally:
                # Stop the router first, because it cannot finish its calls once the other services have stopped.
                for names in ([_ROUTER], self._supervisor.names):
                    self._supervisor.stop(names, self._settings.router.timeout + _STOP_MARGIN_SECONDS)
        return 0

    def _add_child(self, name: str, start: ServiceFactory) -> None:
        parent = os.getpid()
        self._supervisor.add(name, lambda: process.run(self._loaded, self._settings, self._load_config, start, parent))

    def _start_missing_children(self) -> set[str]:
        """Start workers for new shards and restart the children that have exited. Return the new shards."""
        new_shards = self._list_shards(self._ledger, self._settings) - self._served_shards
        self._served_shards |= new_shards
        for shard in sorted(new_shards):
            for number in range(1, self._workers_per_shard + 1):
                self._add_child(f"worker {number} of {shard}", functools.partial(WorkerService, shard))
        self._supervisor.start_missing()
        return new_shards

    def _reload(self) -> None:
        if new_settings := process.reload_settings(self._load_config, self._settings, self._check_plugins):
            self._settings = new_settings
            # Start the new shards' workers before the router reloads, so that every routed shard has a worker.
            self._wait_for_workers(self._start_missing_children())
            self._supervisor.send_signal(signal.SIGHUP, self._supervisor.names)

    def _check_plugins(self, settings: Settings) -> None:
        """Raise if a shard's plugins cannot be loaded. Without this check, its workers would restart in a loop."""
        aggregates: tuple[Aggregate, ...] = ()
        with suppress(Unreachable):
            aggregates = self._ledger.shard_aggregates()
        try:
            FrameworkCache().require_usable(settings.rules, self._list_shards(self._ledger, settings), aggregates)
        finally:
            # The check may have started a fork server, which is a process for out-of-tree filters and weighers. It is
            # no longer needed, because each worker starts its own. Clearing the cache ends the fork server.
            fork_server_for.cache_clear()

    def _wait_for_workers(self, shards: Iterable[str]) -> None:
        backoff = Backoff(0.1, deadline=time.monotonic() + _WORKER_START_TIMEOUT)
        shards_without_workers = set(shards)
        while shards_without_workers and backoff.pause():
            with suppress(Unreachable):
                shards_without_workers -= {worker.shard for worker in self._ledger.workers.list_live().workers}
