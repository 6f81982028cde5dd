"""Records which workers are alive, and fences a worker so that it cannot claim work that was sent elsewhere.

Work is sent to a worker under its current `epoch`, and its claim commits only if the epoch is unchanged. A router
raises the epoch before it resends the work. Expiry only decides where work is sent, so a wrong expiry is safe.
"""

import itertools
import secrets
from typing import Final, NamedTuple

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from shardsched.db.schema import workers
from shardsched.db.sql.database import Database
from shardsched.db.sql.dialects import Now, read_clock

REGISTRATION_SECONDS: Final = 3.0

_LIVE = (
    sa.select(workers.c.shard, workers.c.name, workers.c.epoch)
    .where(workers.c.addressable, workers.c.expires_at > Now())
    .order_by(workers.c.shard, workers.c.name)
)


class WorkerRegistration(NamedTuple):
    """A worker's ownership of its name."""

    shard: str
    name: str
    owner: str


class LiveWorker(NamedTuple):
    shard: str
    name: str
    epoch: int


class LiveWorkers(NamedTuple):
    workers: tuple[LiveWorker, ...]  # The workers that a router can address.
    now: float  # The database's clock when the workers were read.


class WorkerRegistrations:
    def __init__(self, database: Database) -> None:
        self._database = database

    def register(self, shard: str, host: str) -> WorkerRegistration:
        """Register under the host's first free worker name. Names are reused because each has a lasting broker queue.

        Routers do not see the worker until it renews the registration as addressable.
        """
        owner = secrets.token_hex(16)

        def take(connection: sa.Connection) -> WorkerRegistration | None:
            listed = sa.select(workers.c.name, workers.c.expires_at > Now()).where(workers.c.shard == shard)
            alive = dict(connection.execute(listed).all())
            names = (f"worker-{number}@{host[:100]}" for number in itertools.count(1))
            registration = WorkerRegistration(shard, next(name for name in names if not alive.get(name)), owner)
            owned = {"owner": owner, "addressable": False, "expires_at": Now() + REGISTRATION_SECONDS}
            if registration.name not in alive:
                row = {"shard": shard, "name": registration.name, "epoch": 0, "seq": 0}
                connection.execute(workers.insert().values(row | owned))
                return registration
            expired = workers.update().where(_named(shard, registration.name), workers.c.expires_at <= Now())
            taken = connection.execute(expired.values(epoch=workers.c.epoch + 1, **owned)).rowcount
            return registration if taken else None

        while True:
            try:
                if registration := self._database.write(take):
                    return registration
            except IntegrityError:
                continue

    def renew(self, registration: WorkerRegistration, *, addressable: bool) -> bool:
        """Renew a registration. Return False if it expired and another worker took the name."""
        return self._set_expiry(registration, Now() + REGISTRATION_SECONDS, addressable)

    def unregister(self, registration: WorkerRegistration) -> None:
        self._set_expiry(registration, Now() - 1.0, False)

    def fence(self, worker: LiveWorker) -> None:
        """Raise a worker's epoch. When this returns, work sent under the old epoch has committed or never will."""
        update = workers.update().where(_named(worker.shard, worker.name), workers.c.epoch == worker.epoch)
        self._database.execute(update.values(epoch=worker.epoch + 1))

    def live_worker(self, registration: WorkerRegistration) -> LiveWorker:
        """Return the worker as a router addresses it."""
        shard, name, _ = registration
        epoch = sa.select(workers.c.epoch).where(_named(shard, name))
        return LiveWorker(shard, name, self._database.read(lambda connection: connection.scalar(epoch)) or 0)

    def list_live(self) -> LiveWorkers:
        rows, now = self._database.read(lambda connection: (connection.execute(_LIVE).all(), read_clock(connection)))
        return LiveWorkers(tuple(map(LiveWorker._make, rows)), now)

    def _set_expiry(self, registration: WorkerRegistration, expiry: sa.ColumnElement[float], addressable: bool) -> bool:
        shard, name, owner = registration
        owned = workers.update().where(_named(shard, name), workers.c.owner == owner)
        return self._database.execute(owned.values(expires_at=expiry, addressable=addressable)) > 0


def _named(shard: str, name: str) -> sa.ColumnElement[bool]:
    return (workers.c.shard == shard) & (workers.c.name == name)
