"""Putting the parts together for a command."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

from shardsched.api.client import Client
from shardsched.cli.configuration import configured_shards
from shardsched.cli.views import messages
from shardsched.conf.loading import Loaded
from shardsched.conf.settings import Settings
from shardsched.db.ledger import Ledger
from shardsched.db.migrate import require_current
from shardsched.db.sql.database import Database
from shardsched.model.errors import SchedulerError
from shardsched.rpc.protocol import READING_METHODS

if TYPE_CHECKING:
    from shardsched.router.router import Router


def database_for(settings: Settings) -> Database:
    wanted = settings.database
    return Database(
        wanted.url,
        pool_size=wanted.max_pool_size,
        max_overflow=wanted.max_overflow,
        recycle_seconds=wanted.connection_recycle_time,
    )


@contextmanager
def open_ledger(settings: Settings) -> Iterator[Ledger]:
    with closing(database_for(settings)) as database:
        require_current(database)
        ledger = Ledger(database, mirrored=settings.nova is not None)
        if settings.transport_url is None:
            # No worker has been running to do it.
            ledger.lapse(noted=settings.router.history_size > 0)
            ledger.queue.expire()
        yield ledger


def _place_daemons(ledger: Ledger, settings: Settings) -> None:
    """With no broker, no worker is running to see that the fleet has changed."""
    if ledger.daemon_sets.stored():
        from shardsched.shards.local import LocalWorkers

        with closing(LocalWorkers(ledger, settings)) as workers:
            workers.catch_up(ledger.shard_names())


@contextmanager
def open_ledger_for_update(settings: Settings) -> Iterator[Ledger]:
    """With no broker, daemons are placed afterwards, and then the queue runs."""
    with open_ledger(settings) as ledger:
        yield ledger
        # Beside routers, these files may name only the database, and lack their routes and quotas.
        if settings.transport_url is not None or ledger.queue.has_routers():
            return
        _place_daemons(ledger, settings)
        if ledger.queue.has_open():
            with _local_router(settings, ledger) as router:
                _run_queue(settings, ledger, router)


@contextmanager
def open_scheduler(loaded: Loaded) -> Iterator[Client]:
    """A client of the routers on the broker, or, with no broker, of a router and workers in this process."""
    settings = loaded.settings
    with _in_process(settings) if settings.transport_url is None else _over_broker(loaded) as client:
        yield client


@contextmanager
def _over_broker(loaded: Loaded) -> Iterator[Client]:
    from shardsched.rpc.transport import open_transport

    router = loaded.settings.router
    transport = open_transport(loaded.oslo)
    try:
        client = Client(transport, topic=router.topic, timeout=router.timeout + 10)
        # A queue outlives its routers, so without this a command would wait out the whole timeout to learn of none.
        client.ping()
        yield client
    finally:
        transport.cleanup()


@contextmanager
def _in_process(settings: Settings) -> Iterator[Client]:
    from shardsched.router.endpoint import Endpoint

    with open_ledger(settings) as ledger, _local_router(settings, ledger) as router:
        endpoint = Endpoint(router, ledger, lambda: settings.rules)
        channel = _DirectChannel(endpoint, lambda: _run_queue(settings, ledger, router))
        yield Client._over(channel)
        channel.catch_up()


@contextmanager
def _local_router(settings: Settings, ledger: Ledger) -> Iterator["Router"]:
    from shardsched.router.router import Router
    from shardsched.shards.local import LocalWorkers
    from shardsched.shards.plugin_check import require_usable

    require_usable(settings.rules, configured_shards(settings), ledger.shard_aggregates())
    with (
        closing(LocalWorkers(ledger, settings)) as workers,
        closing(Router(settings.router, ledger, workers)) as router,
    ):
        yield router


def _run_queue(settings: Settings, ledger: Ledger, router: "Router") -> None:
    """The command has done its own work by now, and keeps its result whatever becomes of this."""
    try:
        if ledger.queue.has_open():
            from shardsched.router.queue.runner import Runner

            ledger.queue.expire()
            runner = Runner(router, ledger, settings.rules)
            runner.run_out()
            if runner.placed:
                messages.note(f"The queue ran, and placed {runner.placed:,} request{'s' * (runner.placed > 1)}.")
        ledger.queue.discard_notices()
        ledger.queue.forget(settings.router.queue.keep_outcomes)
    except SchedulerError as error:
        messages.warn(f"the queue could not be run: {error}")


class _DirectChannel:
    """The queue runs once for all of a command's changes, so that the order holds over a whole file."""

    def __init__(self, endpoint: object, run_queue: Callable[[], None]) -> None:
        self._endpoint, self._run_queue = endpoint, run_queue
        self._has_changed = False

    def call(self, method: str, arguments: Mapping[str, Any], timeout: float | None = None) -> Any:
        if method in ("outcome", "pending"):
            self.catch_up()
        self._has_changed |= method not in READING_METHODS
        return getattr(self._endpoint, method)({}, **arguments)

    def catch_up(self) -> None:
        if self._has_changed:
            self._has_changed = False
            self._run_queue()

    def close(self) -> None:
        """The command that made the endpoint closes it."""
