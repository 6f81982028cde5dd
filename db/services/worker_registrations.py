"""Which workers are alive, and the fence that stops one from claiming work that has gone elsewhere.

Work is sent to a worker under its lease's `epoch`, and its claim commits only if the epoch is still that.
A router raises the epoch before it sends the work again. Expiry only says whom to send to, so it can be wrong safely.
"""

import itertools
import secrets
from typing import Final, NamedTuple

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from shardsched.db.schema import workers
from shardsched.db.sql.database import Database
from shardsched.db.sql.dialects import Now, read_clock

LEASE_SECONDS: Final = 3.0


class WorkerRegistration(NamedTuple):
    """A worker's hold on its name."""

    shard: str
    name: str
    owner: str


class LiveWorker(NamedTuple):
    shard: str
    name: str
    epoch: int


class LiveWorkers(NamedTuple):
    """The workers that a router can address, and the database's clock when they were read."""

    workers: tuple[LiveWorker, ...]
    now: float


class WorkerRegistrations:
    def __init__(self, database: Database) -> None:
        self._database = database

    def acquire(self, shard: str, host: str) -> WorkerRegistration:
        """Take the host's first name that no live worker has. Names are reused, as each has a lasting broker queue.

        Routers do not see the lease until it is renewed as addressable.
        """
        owner = secrets.token_hex(16)

        def take(connection: sa.Connection) -> WorkerRegistration | None:
            listed = sa.select(workers.c.name, workers.c.expires_at > Now()).where(workers.c.shard == shard)
            alive = dict(connection.execute(listed).all())
            names = (f"worker-{number}@{host[:100]}" for number in itertools.count(1))
            lease = WorkerRegistration(shard, next(name for name in names if not alive.get(name)), owner)
            held = {"owner": owner, "addressable": False, "expires_at": Now() + LEASE_SECONDS}
            if lease.name not in alive:
                row = {"shard": shard, "name": lease.name, "epoch": 0, "seq": 0}
                connection.execute(workers.insert().values(row | held))
                return lease
            lapsed = workers.update().where(_named(shard, lease.name), workers.c.expires_at <= Now())
            return lease if connection.execute(lapsed.values(epoch=workers.c.epoch + 1, **held)).rowcount else None

        while True:
            try:
                if lease := self._database.write(take):
                    return lease
            except IntegrityError:
                continue

    def renew(self, lease: WorkerRegistration, *, addressable: bool) -> bool:
        """False if the lease lapsed and another worker took its name."""
        return self._set_expiry(lease, Now() + LEASE_SECONDS, addressable)

    def surrender(self, lease: WorkerRegistration) -> None:
        """Free the name for the next worker."""
        self._set_expiry(lease, Now() - 1.0, False)

    def revoke(self, worker: LiveWorker) -> None:
        """When this returns, whatever was sent to the worker under that epoch is either committed or never will be."""
        fence = workers.update().where(_named(worker.shard, worker.name), workers.c.epoch == worker.epoch)
        self._database.write(lambda connection: connection.execute(fence.values(epoch=worker.epoch + 1)))

    def current(self, lease: WorkerRegistration) -> LiveWorker:
        """The lease as a router addresses it."""
        epoch = sa.select(workers.c.epoch).where(_named(lease.shard, lease.name))
        return LiveWorker(
            lease.shard, lease.name, self._database.read(lambda connection: connection.scalar(epoch)) or 0
        )

    def roster(self) -> LiveWorkers:
        def read(connection: sa.Connection) -> LiveWorkers:
            return LiveWorkers(tuple(map(LiveWorker._make, connection.execute(_LIVE).all())), read_clock(connection))

        return self._database.read(read)

    def _set_expiry(self, lease: WorkerRegistration, expires_at: sa.ColumnElement[float], addressable: bool) -> bool:
        held = workers.update().where(_named(lease.shard, lease.name), workers.c.owner == lease.owner)
        update = held.values(expires_at=expires_at, addressable=addressable)
        return self._database.write(lambda connection: connection.execute(update).rowcount) > 0


def _named(shard: str, name: str) -> sa.ColumnElement[bool]:
    return (workers.c.shard == shard) & (workers.c.name == name)


_LIVE = (
    sa.select(workers.c.shard, workers.c.name, workers.c.epoch)
    .where(workers.c.addressable, workers.c.expires_at > Now())
    .order_by(workers.c.shard, workers.c.name)
)
