"""Leader election and freshness tracking for the sync service, which copies Nova's state into the ledger.

The service works in passes, and each pass gets its number before it reads anything. If the last started pass is N,
pass N + 1 is therefore sure to see everything that has happened so far. A quick pass is the exception: it reads
Placement, the services and the aggregates, but not the instances or the compute nodes' reports.
"""

import secrets
import time
from collections.abc import Callable, Sequence
from typing import Final, NamedTuple, TypeVar

import msgspec
import sqlalchemy as sa

from shardsched.concurrency.coalescer import Coalescer
from shardsched.concurrency.retry import Backoff
from shardsched.db.documents import encode
from shardsched.db.schema import fleet, mirror
from shardsched.db.sql.database import Database
from shardsched.db.sql.dialects import Now, plus_one
from shardsched.db.sql.pipeline import fetch
from shardsched.db.sql.prepared import PreparedStatement
from shardsched.model.errors import Unreachable
from shardsched.model.providers import SharingProvider

T = TypeVar("T")

LEASE_SECONDS: Final = 4.0
_STALE_SECONDS: Final = 60.0
_POLL_SECONDS: Final = 0.005
_STATUS = sa.select(mirror, Now().label("now"), sa.select(fleet.c.version).label("fleet_version"))
_REQUESTED_PASSES = PreparedStatement(
    sa.select(mirror.c.wanted > mirror.c.finished, mirror.c.wanted_full > mirror.c.finished_full)
)


class SyncFindings(msgspec.Struct, frozen=True, omit_defaults=True):
    """Cloud-wide results of a sync pass. `dead_cells` maps each unreadable Nova cell's uuid to the cause."""

    dead_cells: dict[str, str] = {}
    warnings: tuple[str, ...] = ()
    non_root_classes: tuple[str, ...] = msgspec.field(default=(), name="off_root_classes")
    oldest_compute_version: int = 0
    has_legacy_pinning: bool = msgspec.field(default=False, name="pins_on_vcpu")
    # The name of every cell that the sync reads, by uuid. It includes the dead cells, but not cell0.
    cells: dict[str, str] = {}
    # The major versions of Nova that the controllers may be running. Usually there is one.
    nova_releases: tuple[int, ...] = ()
    sharing_providers: tuple[SharingProvider, ...] = ()


class MirrorStatus(NamedTuple):
    """How fresh the mirror (the ledger's copy of Nova's state) is."""

    has_leader: bool  # Whether a sync process holds the lease.
    age: float | None  # The seconds since the start of the last full pass that finished.
    error: str | None  # The error message, if the last pass failed.
    findings: SyncFindings
    fleet_version: int
    # Pass numbers.
    last_started_pass: int
    last_finished_pass: int
    last_requested_pass: int
    last_finished_full_pass: int
    last_requested_full_pass: int

    def has_finished(self, number: int, *, is_quick_pass: bool = False) -> bool:
        return (self.last_finished_pass if is_quick_pass else self.last_finished_full_pass) >= number

    @property
    def cells(self) -> dict[str, str]:
        return self.findings.cells

    @property
    def dead_cells(self) -> dict[str, str]:
        return self.findings.dead_cells

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.findings.warnings

    @property
    def is_stale(self) -> bool:
        """Whether the sync is failing, not running, or far behind."""
        return bool(self.error) or not self.has_leader or self.age is None or self.age > _STALE_SECONDS

    @property
    def stale_message(self) -> str:
        """The error message for a caller that timed out waiting for a pass."""
        cause = self.error or ("its sync is slow" if self.has_leader else "no `shardsched nova sync` is running")
        age = "has never been filled" if self.age is None else f"is stale, {self.age:.0f} s old"
        return f"the mirror of Nova's databases {age}: {cause}"


class RequestedPasses(NamedTuple):
    """Which kinds of pass have been requested and have not finished."""

    quick: bool
    full: bool


class SyncPass(NamedTuple):
    owner: str  # The leader's fencing token.
    number: int
    began_at: float  # On the database's clock.
    is_quick_pass: bool = False


class StaleMirror(Unreachable):
    """Raised when no sync pass finishes in time, so the current state of the cloud is unknown."""


class LeadershipLost(Exception):
    """Raised when another sync process has become the leader. The transaction wrote nothing."""


class MirrorState:
    """Reads and writes the single row of the table `mirror`.

    An `owner` is the token that `acquire_lease` gives to the leader. A method that takes an `owner` or a SyncPass
    raises LeadershipLost if another process has become the leader.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        # Concurrent callers share one read, even if it fails. With a plain lock, they would read one at a time during
        # an outage, and their timeouts would add up.
        self._refresh_cache = Coalescer(self._read_unless_cached)
        self._cached: tuple[float, MirrorStatus] | None = None

    def status(self) -> MirrorStatus:
        row = self._database.read(lambda connection: connection.execute(_STATUS).one_or_none())
        if row is None or row.fleet_version is None:
            raise self._rows_missing_error()
        findings = msgspec.json.decode(row.findings, type=SyncFindings)
        age = row.now - row.fresh_at if row.finished else None
        passes = (row.begun, row.finished, row.wanted, row.finished_full, row.wanted_full)
        return MirrorStatus(row.expires_at > row.now, age, row.trouble, findings, row.fleet_version, *passes)

    def requested_passes(self) -> RequestedPasses:
        """Return which passes are requested. The sync calls this very often, so it reads much less than `status`."""
        rows = self._database.read(lambda connection: fetch(connection, _REQUESTED_PASSES.bind(connection.dialect)))
        if not rows:
            raise self._rows_missing_error()
        return RequestedPasses(*map(bool, rows[0]))

    def _rows_missing_error(self) -> Unreachable:
        return Unreachable(f"the database {self._database.location} has lost the rows that `db sync` created")

    def cached_status(self, max_age: float) -> MirrorStatus:
        """Return a status at most `max_age` seconds old, and no older than the last result of `wait_for_pass`."""
        return self._cached_within(max_age) or self._refresh_cache(max_age)

    def _cached_within(self, max_age: float) -> MirrorStatus | None:
        cached = self._cached
        return cached[1] if cached and time.monotonic() - cached[0] < max_age else None

    def _read_unless_cached(self, max_ages: Sequence[float]) -> list[MirrorStatus]:
        if (status := self._cached_within(min(max_ages))) is None:
            started_at, status = time.monotonic(), self.status()
            self._cached = started_at, status
        return [status] * len(max_ages)

    def request_pass(self, *, is_quick_pass: bool = False, wake_sync: Callable[[], None] = lambda: None) -> int:
        """Ask the sync service to start a pass soon. Return the lowest number that the pass can have.

        `wake_sync` is called after the request is stored, unless another caller had already requested the same pass.
        """
        status = self.status()
        number = status.last_started_pass + 1
        if (status.last_requested_pass if is_quick_pass else status.last_requested_full_pass) < number:
            column = mirror.c.wanted if is_quick_pass else mirror.c.wanted_full
            if self._database.execute(mirror.update().where(column < number).values({column: number})):
                wake_sync()
        return number

    def wait_for_pass(
        self, deadline: float, *, is_quick_pass: bool = False, wake_sync: Callable[[], None] = lambda: None
    ) -> MirrorStatus:
        """Wait for a pass that starts after this call. Raises StaleMirror at the monotonic `deadline`.

        One pass serves all the calls that were already waiting when it started.
        """
        number = self.request_pass(is_quick_pass=is_quick_pass, wake_sync=wake_sync)
        backoff = Backoff(_POLL_SECONDS, deadline=deadline)
        while not (status := self.cached_status(_POLL_SECONDS)).has_finished(number, is_quick_pass=is_quick_pass):
            if not backoff.pause():
                raise StaleMirror(status.stale_message)
        return status

    def acquire_lease(self) -> str | None:
        """Become the leader and return the owner token, or return None if another sync process is the leader."""
        if self.status().has_leader:
            return None
        owner = secrets.token_hex(16)
        available = (mirror.c.expires_at <= Now()) | (mirror.c.owner == owner)
        update = mirror.update().where(available).values(owner=owner, expires_at=Now() + LEASE_SECONDS)
        return owner if self._database.execute(update) else None

    def renew_lease(self, owner: str) -> None:
        self._database.write(lambda connection: _update_as_owner(connection, owner, expires_at=Now() + LEASE_SECONDS))

    def release_lease(self, owner: str) -> None:
        self._database.write(lambda connection: _update_as_owner(connection, owner, owner="", expires_at=0))

    def begin_pass(self, owner: str, *, is_quick_pass: bool = False) -> SyncPass:
        def start(connection: sa.Connection) -> SyncPass:
            _update_as_owner(connection, owner, begun=plus_one(mirror.c.begun), expires_at=Now() + LEASE_SECONDS)
            number, now = connection.execute(sa.select(mirror.c.begun, Now())).one()
            return SyncPass(owner, number, now, is_quick_pass)

        return self._database.write(start)

    def read(self, work: Callable[[sa.Connection], T]) -> T:
        return self._database.read(work)

    def write(self, sync_pass: SyncPass, work: Callable[[sa.Connection], T]) -> T:
        """Run a transaction that commits only if this process is still the leader at the moment of the commit."""

        def fenced(connection: sa.Connection) -> T:
            result = work(connection)
            # The check locks the `mirror` row until the commit. The check comes last to keep that time short, because
            # no other process can become the leader while the row is locked. A process that had to wait for the lock
            # sees this commit when it becomes the leader.
            _update_as_owner(connection, sync_pass.owner)
            return result

        return self._database.write(fenced)

    def finish_pass(self, sync_pass: SyncPass, findings: SyncFindings) -> None:
        owner, number, began_at, is_quick_pass = sync_pass
        values: dict[str, object] = {"finished": number, "findings": encode(findings), "trouble": None}
        values |= {} if is_quick_pass else {"finished_full": number, "fresh_at": began_at}
        self._database.write(lambda connection: _update_as_owner(connection, owner, **values))

    def record_error(self, owner: str, error: str) -> None:
        self._database.write(lambda connection: _update_as_owner(connection, owner, trouble=error))


def _update_as_owner(connection: sa.Connection, lease_owner: str, /, **values: object) -> None:
    # Incrementing the counter `turns` changes the row even if there are no values to set, so this transaction conflicts
    # with a takeover by another process. Galera does not replicate row locks, and detects only conflicting writes.
    update = mirror.update().where(mirror.c.owner == lease_owner).values(turns=plus_one(mirror.c.turns), **values)
    if not connection.execute(update).rowcount:
        raise LeadershipLost
