"""Uses the configuration to build a command's scheduler client and its ledger (the database access object)."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from shardsched.api.client import Client
from shardsched.cli.configuration import configured_shards
from shardsched.cli.views import messages
from shardsched.conf.loading import LoadedConfig
from shardsched.conf.settings import Settings
from shardsched.db.ledger import Ledger
from shardsched.db.migrations.migrate import require_current
from shardsched.db.mirror.state import MirrorStatus
from shardsched.db.sql.database import Database
from shardsched.model.errors import SchedulerError
from shardsched.rpc.protocol import READ_ONLY_METHODS

if TYPE_CHECKING:
    from shardsched.router.router import Router


def build_database(settings: Settings) -> Database:
    return Database(
        settings.database.url,
        pool_size=settings.database.max_pool_size,
        max_overflow=settings.database.max_overflow,
        recycle_seconds=settings.database.connection_recycle_time,
    )


@contextmanager
def open_ledger(settings: Settings, *, warn_if_stale: bool = True) -> Iterator[Ledger]:
    """Open the ledger.

    In Nova mode the ledger is a mirror of Nova's databases, and a warning is printed if the mirror is stale. A caller
    that refreshes the mirror can turn that warning off.
    """
    with closing(build_database(settings)) as database:
        require_current(database)
        ledger = Ledger(database, nova_mode=settings.nova is not None)
        if settings.transport_url is None:
            # Without a broker, no workers are running. So each command must itself end whatever has expired: claims,
            # reservations for queued requests, and incomplete gangs.
            ledger.expire(record_history=settings.router.history_size > 0)
        if warn_if_stale:
            _warn_of_stale_mirror(ledger)
        yield ledger


def warn_of_dead_cells(mirror: MirrorStatus) -> None:
    """Warn of each Nova cell whose database cannot be read."""
    for cell_and_cause in mirror.dead_cells.values():
        messages.warn(f"the mirror is stale for the hosts and servers of {cell_and_cause}")


def _warn_of_stale_mirror(ledger: Ledger) -> None:
    mirror = ledger.mirror.status()
    # The ledger may be a mirror even if `nova_mode` is false, because this command may have been run without nova.conf.
    if ledger.nova_mode or mirror.last_started_pass:
        if mirror.is_stale:
            messages.warn(mirror.stale_message)
        warn_of_dead_cells(mirror)


@contextmanager
def open_ledger_for_update(settings: Settings) -> Iterator[Ledger]:
    """Open the ledger to change the inventory.

    Without a broker, no service reacts to the change, so this function does the services' work after the `with` block.
    It places the missing instances of daemon sets, and then the queued requests.
    """
    with open_ledger(settings, warn_if_stale=False) as ledger:
        yield ledger
        # If routers are running, let them do the placing. This command's configuration may name only the database,
        # so placing here could ignore the routers' routes and quotas.
        if settings.transport_url is not None or ledger.queue.has_routers():
            return
        if ledger.daemon_sets.read_sets():
            from shardsched.shards.local import LocalWorkers

            with closing(LocalWorkers(ledger, settings)) as workers:
                workers.catch_up(ledger.shard_names())
        if ledger.queue.has_open_tickets():
            with _open_local_router(settings, ledger) as router:
                _run_queue(settings, ledger, router)


def open_scheduler(loaded: LoadedConfig) -> AbstractContextManager[Client]:
    """Open a scheduler client. Without a broker, the router and the workers run in this process."""
    return _open_local_client(loaded.settings) if loaded.settings.transport_url is None else _open_rpc_client(loaded)


@contextmanager
def _open_rpc_client(loaded: LoadedConfig) -> Iterator[Client]:
    from shardsched.rpc.transport import open_transport

    if loaded.settings.nova:
        # The workers answer from the mirror, so warn if it is stale. A database error is ignored, because the call
        # itself needs only the broker.
        with suppress(SchedulerError), closing(build_database(loaded.settings)) as database:
            _warn_of_stale_mirror(Ledger(database, nova_mode=True))
    router = loaded.settings.router
    transport = open_transport(loaded.oslo_conf)
    try:
        client = Client(transport, topic=router.topic, timeout=router.timeout + 10)
        # The broker accepts a call even if no router is running, and the call then waits until it times out. Ping
        # first, because a ping has a much shorter timeout.
        client.ping()
        yield client
    finally:
        transport.cleanup()


@contextmanager
def _open_local_client(settings: Settings) -> Iterator[Client]:
    from shardsched.router.endpoint import Endpoint

    with open_ledger(settings) as ledger, _open_local_router(settings, ledger) as router:
        endpoint = Endpoint(router, ledger, lambda: settings.rules)
        channel = _DirectChannel(endpoint, lambda: _run_queue(settings, ledger, router))
        yield Client._from_channel(channel)
        channel.run_queue_if_needed()


@contextmanager
def _open_local_router(settings: Settings, ledger: Ledger) -> Iterator["Router"]:
    from shardsched.router.router import Router
    from shardsched.shards.local import LocalWorkers
    from shardsched.shards.state.framework_cache import FrameworkCache

    FrameworkCache().require_usable(settings.rules, configured_shards(settings), ledger.shard_aggregates())
    workers = LocalWorkers(ledger, settings)
    with closing(workers), closing(Router(settings.router, ledger, workers)) as router:
        yield router


def _run_queue(settings: Settings, ledger: Ledger, router: "Router") -> None:
    """Try to place the queued requests. An error is printed as a warning, because the command's own work is done."""
    try:
        if ledger.queue.has_open_tickets():
            from shardsched.router.queue.runner import QueueRunner

            ledger.queue.expire()
            runner = QueueRunner(router, ledger, settings.rules)
            runner.run_until_idle()
            if runner.placed_count:
                noun = "request" if runner.placed_count == 1 else "requests"
                messages.note(f"The queue ran, and placed {runner.placed_count:,} {noun}.")
        ledger.queue.discard_notifications()
        ledger.queue.delete_old(settings.router.queue.keep_outcomes)
    except SchedulerError as error:
        messages.warn(f"the queue could not be run: {error}")


class _DirectChannel:
    """Calls the RPC endpoint directly, in this process.

    Queued requests are scheduled once, after all of a command's calls, so that priorities apply across all the
    requests in an input file.
    """

    def __init__(self, endpoint: object, run_queue: Callable[[], None]) -> None:
        self._endpoint, self._run_queue = endpoint, run_queue
        self._has_written = False

    def call(self, method: str, arguments: Mapping[str, Any], timeout: float | None = None) -> Any:
        if method in ("outcome", "pending"):
            self.run_queue_if_needed()
        self._has_written |= method not in READ_ONLY_METHODS
        return getattr(self._endpoint, method)({}, **arguments)  # The first argument is an empty RPC context.

    def run_queue_if_needed(self) -> None:
        if self._has_written:
            self._has_written = False
            self._run_queue()

    def close(self) -> None:
        """Do nothing, because `_open_local_client` owns the endpoint's resources."""
