"""Who keeps the mirror of another system's fleet, and how fresh it is.

Passes are numbered, and a pass takes its number before it reads anything. So whoever reads that the last number
was N knows that pass N + 1 will see all that had happened by then.
"""

import secrets
import threading
import time
from collections.abc import Callable
from typing import Final, NamedTuple, TypeVar

import msgspec
import sqlalchemy as sa

from shardsched.db.documents import encode
from shardsched.db.schema import fleet, mirror
from shardsched.db.sql.database import Database
from shardsched.db.sql.dialects import Now, plus_one
from shardsched.model.errors import Unreachable

T = TypeVar("T")

LEASE_SECONDS: Final = 4.0
_POLL_SECONDS: Final = 0.02


class SyncFindings(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a pass has to say of the fleet as a whole. `dead_cells` has the cause, by the cell's uuid."""

    dead_cells: dict[str, str] = {}
    warnings: tuple[str, ...] = ()
    off_root_classes: tuple[str, ...] = ()
    oldest_compute_version: int = 0
    pins_on_vcpu: bool = False


class MirrorStatus(NamedTuple):
    """`age` is the seconds since the last finished pass began, and `trouble` why a later one failed."""

    active: bool
    age: float | None
    trouble: str | None
    findings: SyncFindings
    fleet_version: int
    begun: int
    finished: int
    wanted: int

    @property
    def dead_cells(self) -> dict[str, str]:
        return self.findings.dead_cells

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.findings.warnings

    @property
    def staleness(self) -> str:
        """In words, for when a pass was waited for in vain."""
        cause = self.trouble or ("its sync is slow" if self.active else "no `shardsched nova sync` is running")
        age = "has never been filled" if self.age is None else f"is stale, {self.age:.0f} s old"
        return f"the mirror of Nova's databases {age}: {cause}"


class SyncPass(NamedTuple):
    """`began_at` is by the ledger's clock."""

    owner: str
    number: int
    began_at: float


class StaleMirror(Unreachable):
    """No pass finished in time, so nothing can be said of the fleet as it is now."""


class LeadershipLost(Exception):
    """Another sync has taken over. Nothing was written."""


class MirrorState:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._polling = threading.Lock()
        self._polled: tuple[float, MirrorStatus] | None = None

    def status(self) -> MirrorStatus:
        row = self._database.read(lambda connection: connection.execute(_STATUS).one())
        found = msgspec.json.decode(row.findings, type=SyncFindings)
        age = row.now - row.fresh_at if row.finished else None
        passes = (row.begun, row.finished, row.wanted)
        return MirrorStatus(row.expires_at > row.now, age, row.trouble, found, row.fleet_version, *passes)

    def recent(self, seconds: float) -> MirrorStatus:
        """A status read at most that long ago, by any thread, and no older than the last that `await_pass` gave."""
        with self._polling:
            if self._polled is None or time.monotonic() - self._polled[0] >= seconds:
                self._polled = time.monotonic(), self.status()
            return self._polled[1]

    def ask(self) -> int:
        """Have a pass begin soon, and give the number that it will have at least."""
        status = self.status()
        number = status.begun + 1
        if status.wanted < number:
            asking = mirror.update().where(mirror.c.wanted < number).values(wanted=number)
            self._database.write(lambda connection: connection.execute(asking))
        return number

    def await_pass(self, deadline: float) -> MirrorStatus:
        """Wait for a pass begun after this call. `deadline` is on the monotonic clock. Raises StaleMirror."""
        number = self.ask()
        while (status := self.recent(_POLL_SECONDS)).finished < number:
            if time.monotonic() + _POLL_SECONDS >= deadline:
                raise StaleMirror(status.staleness)
            time.sleep(_POLL_SECONDS)
        return status

    def acquire(self) -> str | None:
        """Become the active sync, unless there is one. The result is the `owner` of the methods below."""
        if self.status().active:
            return None
        owner = secrets.token_hex(16)
        lapsed = (mirror.c.expires_at <= Now()) | (mirror.c.owner == owner)
        take = mirror.update().where(lapsed).values(owner=owner, expires_at=Now() + LEASE_SECONDS)
        return owner if self._database.write(lambda connection: connection.execute(take).rowcount) else None

    def renew(self, owner: str) -> None:
        """Raises Deposed, like all that follow."""
        self._database.write(lambda connection: _as_owner(connection, owner, expires_at=Now() + LEASE_SECONDS))

    def surrender(self, owner: str) -> None:
        self._database.write(lambda connection: _as_owner(connection, owner, owner="", expires_at=0))

    def begin(self, owner: str) -> SyncPass:
        def take_number(connection: sa.Connection) -> SyncPass:
            _as_owner(connection, owner, begun=plus_one(mirror.c.begun), expires_at=Now() + LEASE_SECONDS)
            return SyncPass(owner, *connection.execute(sa.select(mirror.c.begun, Now())).one())

        return self._database.write(take_number)

    def read(self, work: Callable[[sa.Connection], T]) -> T:
        return self._database.read(work)

    def write(self, during: SyncPass, work: Callable[[sa.Connection], T]) -> T:
        """A transaction that commits only if no other sync has taken over, however long this one was frozen."""

        def fenced(connection: sa.Connection) -> T:
            result = work(connection)
            # Last, so that a takeover seldom has to wait. If it does, it then sees this commit.
            _as_owner(connection, during.owner)
            return result

        return self._database.write(fenced)

    def finish(self, done: SyncPass, findings: SyncFindings) -> None:
        values = {"finished": done.number, "fresh_at": done.began_at, "findings": encode(findings), "trouble": None}
        self._database.write(lambda connection: _as_owner(connection, done.owner, **values))

    def fail(self, owner: str, trouble: str) -> None:
        self._database.write(lambda connection: _as_owner(connection, owner, trouble=trouble))


_STATUS = sa.select(mirror, Now().label("now"), sa.select(fleet.c.version).label("fleet_version"))


def passes_begun(connection: sa.Connection) -> int:
    begun: int = connection.execute(sa.select(mirror.c.begun)).scalar_one()
    return begun


def _as_owner(connection: sa.Connection, held_by: str, /, **values: object) -> None:
    """The row is always changed, because on Galera only two writes of a row conflict."""
    update = mirror.update().where(mirror.c.owner == held_by).values(turns=plus_one(mirror.c.turns), **values)
    if not connection.execute(update).rowcount:
        raise LeadershipLost
