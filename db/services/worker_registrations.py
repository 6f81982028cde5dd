"""Records which workers are alive, and fences a worker so that it cannot commit work that was resent to another.

Each worker has an `epoch`, which is a fencing token. A router sends work with the worker's current epoch, and the work
commits only if the epoch is unchanged. The router increments the epoch before it resends the work. The expiry of a
registration decides only where work is sent, so it is safe for a live worker's registration to expire.
"""

import itertools
import secrets
from typing import Final, NamedTuple

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from shardsched.db.schema import workers
from shardsched.db.sql.database import Database
from shardsched.db.sql.dialects import Now, read_clock

# A registration expires this long after its last renewal.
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
    owner: str  # A random id, which distinguishes this process from others that have had the same name.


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
        """Register under the host's first free worker name.

        Names are reused, because each new name leaves a queue behind on the broker. Routers send the worker nothing
        until it calls `renew` with `addressable` set.
        """
        owner = secrets.token_hex(16)

        def take_free_name(connection: sa.Connection) -> WorkerRegistration | None:
            query = sa.select(workers.c.name, workers.c.expires_at > Now()).where(workers.c.shard == shard)
            is_alive = dict(connection.execute(query).all())
            names = (f"worker-{number}@{host[:100]}" for number in itertools.count(1))
            registration = WorkerRegistration(shard, next(name for name in names if not is_alive.get(name)), owner)
            ownership = {"owner": owner, "addressable": False, "expires_at": Now() + REGISTRATION_SECONDS}
            if registration.name not in is_alive:  # The table has no row for this name yet.
                row = {"shard": shard, "name": registration.name, "epoch": 0, "seq": 0}
                connection.execute(workers.insert().values(row | ownership))
                return registration
            take_over = workers.update().where(_named(shard, registration.name), workers.c.expires_at <= Now())
            has_succeeded = connection.execute(take_over.values(epoch=workers.c.epoch + 1, **ownership)).rowcount
            return registration if has_succeeded else None

        while True:
            try:
                if registration := self._database.write(take_free_name):
                    return registration
            except IntegrityError:  # Another worker inserted the same name first.
                continue

    def renew(self, registration: WorkerRegistration, *, addressable: bool) -> bool:
        """Renew a registration. Return False if it expired and another worker took the name."""
        return self._set_expiry(registration, Now() + REGISTRATION_SECONDS, addressable)

    def unregister(self, registration: WorkerRegistration) -> None:
        self._set_expiry(registration, Now() - 1.0, addressable=False)

    def fence(self, worker: LiveWorker) -> None:
        """Increment a worker's epoch. When this returns, work sent with the old epoch has committed or never will."""
        update = workers.update().where(_named(worker.shard, worker.name), workers.c.epoch == worker.epoch)
        self._database.execute(update.values(epoch=worker.epoch + 1))

    def live_worker(self, registration: WorkerRegistration) -> LiveWorker:
        """Return the registered worker with its current epoch."""
        shard, name, _ = registration
        epoch = sa.select(workers.c.epoch).where(_named(shard, name))
        return LiveWorker(shard, name, self._database.read(lambda connection: connection.scalar(epoch)) or 0)

    def list_live(self) -> LiveWorkers:
        rows, now = self._database.read(lambda connection: (connection.execute(_LIVE).all(), read_clock(connection)))
        return LiveWorkers(tuple(map(LiveWorker._make, rows)), now)

    def _set_expiry(self, registration: WorkerRegistration, expiry: sa.ColumnElement[float], addressable: bool) -> bool:
        shard, name, owner = registration
        update = workers.update().where(_named(shard, name), workers.c.owner == owner)
        return self._database.execute(update.values(expires_at=expiry, addressable=addressable)) > 0


def _named(shard: str, name: str) -> sa.ColumnElement[bool]:
    return (workers.c.shard == shard) & (workers.c.name == name)
