"""Putting the parts together for a command."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from shardsched.api.client import Client
from shardsched.conf.loading import Loaded
from shardsched.conf.settings import Settings
from shardsched.db.connection import Database
from shardsched.db.ledger import Ledger
from shardsched.db.migrate import require_current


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
        yield ledger


def place_daemons(ledger: Ledger, settings: Settings) -> None:
    """With no broker, no worker is running to see that the fleet has changed."""
    if settings.transport_url is None and ledger.daemon_sets.stored():
        from shardsched.shards.local import LocalWorkers

        with closing(LocalWorkers(ledger, settings)) as workers:
            workers.catch_up(ledger.shard_names())


@contextmanager
def open_scheduler(loaded: Loaded) -> Iterator[Client]:
    """A client of the routers on the broker, or, with no broker, of a router and workers in this process."""
    settings = loaded.settings
    with _in_process(settings) if settings.transport_url is None else _over_broker(loaded) as client:
        yield client


@contextmanager
def _over_broker(loaded: Loaded) -> Iterator[Client]:
    from shardsched.api.channel import open_transport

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
    from shardsched.router.router import Router
    from shardsched.shards.local import LocalWorkers

    with (
        open_ledger(settings) as ledger,
        closing(LocalWorkers(ledger, settings)) as workers,
        closing(Router(settings.router, ledger, workers)) as router,
    ):
        yield Client.over(_DirectChannel(Endpoint(router, ledger, lambda: settings.rules)))


class _DirectChannel:
    def __init__(self, endpoint: object) -> None:
        self._endpoint = endpoint

    def call(self, method: str, arguments: Mapping[str, Any], timeout: float | None = None) -> Any:
        return getattr(self._endpoint, method)({}, **arguments)

    def close(self) -> None:
        """The command that made the endpoint closes it."""
