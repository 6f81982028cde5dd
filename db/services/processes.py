"""Lists the running routers and workers with their settings, for operators. Scheduling does not use the list."""

import logging
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from typing import Final, Literal

import msgspec
import sqlalchemy as sa

from shardsched.concurrency.periodic import PeriodicTasks
from shardsched.db.schema import processes
from shardsched.db.sql.database import Database
from shardsched.db.sql.dialects import Now
from shardsched.model.errors import SchedulerError
from shardsched.model.reports.readiness import Readiness

LOG = logging.getLogger(__name__)

_RENEW_SECONDS: Final = 2.0
# A process stays in the list for this long after its last renewal.
_LISTED_SECONDS: Final = 8.0
_EXPIRED_ROW_RETENTION_SECONDS: Final = 3600.0


class ProcessInfo(msgspec.Struct, frozen=True):
    role: Literal["router", "worker"]
    host: str
    settings: dict[str, str]  # The settings that the process's peers must share, as text.
    sources: dict[str, str] = {}  # Where each setting was set. A default has no entry.
    shard: str | None = None
    routes: dict[str, tuple[str, ...]] = {}  # The shards that each route names.
    readiness: Readiness = Readiness()  # For a router, whether it considers itself ready to serve.
    pid: int = msgspec.field(default_factory=os.getpid)
    version: str = version("shardsched")

    @property
    def name(self) -> str:
        return f"{self.host} (pid {self.pid})"


class Processes:
    def __init__(self, database: Database) -> None:
        self._database = database

    def running(self) -> list[ProcessInfo]:
        # The column `profile` holds a ProcessInfo as JSON, and is unrelated to scheduling profiles.
        query = sa.select(processes.c.profile).where(processes.c.expires_at > Now())
        texts = self._database.read(lambda connection: connection.scalars(query).all())
        infos = (msgspec.json.decode(text, type=ProcessInfo) for text in texts)
        return sorted(infos, key=lambda info: (info.role, info.shard or "", info.host, info.pid))

    def renew(self, key: str, info: ProcessInfo) -> None:
        values = {"profile": msgspec.json.encode(info).decode(), "expires_at": Now() + _LISTED_SECONDS}

        def write(connection: sa.Connection) -> None:
            if not connection.execute(processes.update().where(processes.c.id == key).values(values)).rowcount:
                is_old = processes.c.expires_at < Now() - _EXPIRED_ROW_RETENTION_SECONDS
                connection.execute(processes.delete().where(is_old))
                connection.execute(processes.insert().values(id=key, **values))

        self._database.write(write)

    def remove(self, key: str) -> None:
        self._database.execute(processes.delete().where(processes.c.id == key))


class ProcessHeartbeat:
    """Keeps this process listed until `close`. Each renewal calls `describe`, to pick up reloaded settings."""

    def __init__(self, registry: Processes, describe: Callable[[], ProcessInfo]) -> None:
        self._registry, self._describe = registry, describe
        self._key = secrets.token_hex(16)
        self._renew()
        self._tasks = PeriodicTasks()
        self._tasks.start("renew the entry in the list of processes", _RENEW_SECONDS, self._renew)

    def close(self) -> None:
        # If the database is down or hangs, the entry stays until it expires.
        if self._tasks.stop(_RENEW_SECONDS):
            with suppress(SchedulerError):
                self._registry.remove(self._key)

    def _renew(self) -> None:
        try:
            self._registry.renew(self._key, self._describe())
        except SchedulerError as error:
            # Log at debug level only, because each worker already logs a warning when the database is down.
            LOG.debug("Cannot renew this process's entry in the list of processes: %s", error)
