"""Connections to Nova's and Placement's databases."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Final, TypeVar
from urllib.parse import urlparse

import sqlalchemy as sa

from shardsched.adapters.nova.databases import schemas
from shardsched.conf.settings import DatabaseSettings, NovaSettings
from shardsched.db.sql.database import Database
from shardsched.model.errors import InvalidInput, SchedulerError, Unreachable, quoted

T = TypeVar("T")

# Without this timeout, a server that accepts a connection and never responds would block a thread forever.
_READ_TIMEOUT_SECONDS: Final = 30
# A process keeps few connections open, because it runs few queries at a time in any one of these databases.
_POOL_SIZE: Final = 2

_CELL0_UUID = "00000000-0000-0000-0000-000000000000"
_CELLS = schemas.API.table("cell_mappings")
_REVISIONS = sa.select(sa.column("version_num", sa.String)).select_from(sa.table("alembic_version"))


class UnreadableSchema(InvalidInput):
    """Raised when a database lacks a table or a column that shardsched uses."""


class _QueryRejected(Unreachable):
    """Raised when the server answers a query with an error."""


@dataclass(frozen=True)
class CellMapping:
    """A row of Nova's `cell_mappings` table."""

    id: int
    uuid: str
    name: str
    disabled: bool
    url: str = field(repr=False)  # The URL contains the cell's password, so it must never be logged, stored or sent.

    @property
    def label(self) -> str:
        return f"the cell {quoted(self.name)}"


class SourceDatabase:
    """One of Nova's or Placement's databases. Error messages name it by `label` and never include credentials.

    `revision_warning` is set if the last snapshot found a schema revision that shardsched does not know.
    """

    def __init__(self, label: str, settings: DatabaseSettings, schema: schemas.SourceSchema) -> None:
        self._label, self._schema = label, schema
        self._has_revision_table = False
        self.revision_warning: str | None = None
        try:
            self._database = Database(
                _driver_url(settings.url),
                pool_size=min(settings.max_pool_size or _POOL_SIZE, _POOL_SIZE),
                max_overflow=settings.max_overflow,
                recycle_seconds=settings.connection_recycle_time,
            )
        except Exception:
            # A bad driver name or option in the URL can cause an error of any type, which may quote the password.
            raise InvalidInput(f"{label} is not the URL of a MySQL, MariaDB or PostgreSQL database") from None
        if self._database.backend == "sqlite":
            raise InvalidInput(f"{label} is an SQLite file; only MySQL, MariaDB and PostgreSQL can be mirrored")

    def read(self, work: Callable[[sa.Connection], T]) -> T:
        return self._run(self._database.read, work)

    def snapshot(self, work: Callable[[sa.Connection], T]) -> T:
        """Run `work` in a snapshot transaction. Raises UnreadableSchema if a table or a column is missing."""

        def read_revision_and_work(connection: sa.Connection) -> T:
            # The revision is read every time, because a schema can be upgraded while this process runs.
            self._read_revision(connection)
            return work(connection)

        try:
            return self._run(self._database.snapshot, read_revision_and_work)
        except _QueryRejected:
            self._has_revision_table = False
            self._require_columns()
            raise

    @property
    def table_names(self) -> list[str]:
        return list(self._schema.columns)

    def check_schema(self) -> None:
        """Raise UnreadableSchema if a column that shardsched uses is missing. Otherwise, update `revision_warning`."""
        self._require_columns()
        self.read(self._read_revision)

    def close(self) -> None:
        self._database.close()

    @property
    def _where(self) -> str:
        return f"{self._label} ({self._database.location})"

    def _run(self, transaction: Callable[[Callable[[sa.Connection], T]], T], work: Callable[[sa.Connection], T]) -> T:
        """Run `work` through `transaction`, and replace any database error with one that has no credentials."""
        connected = False

        def note_connection_and_work(connection: sa.Connection) -> T:
            nonlocal connected
            connected = True
            return work(connection)

        try:
            return transaction(note_connection_and_work)
        except SchedulerError as error:
            is_rejected = isinstance(error.__cause__, sa.exc.DBAPIError)
            raise (_QueryRejected if is_rejected else Unreachable)(f"{self._label}: {error}") from None
        except Exception as error:
            if connected:
                raise
            # Drivers raise errors of any type for bad URL options, and their messages may quote the options.
            raise Unreachable(f"{self._label}: the driver failed with {type(error).__name__}") from None

    def _require_columns(self) -> None:
        if missing := self.read(self._schema.describe_missing):
            raise UnreadableSchema(f"{self._where} {missing}") from None

    def _read_revision(self, connection: sa.Connection) -> None:
        self._has_revision_table = self._has_revision_table or sa.inspect(connection).has_table("alembic_version")
        revisions = connection.scalars(_REVISIONS).all() if self._has_revision_table else []
        unknown = sorted(set(revisions).difference(self._schema.revisions))
        if revisions and not unknown:
            self.revision_warning = None
            return
        description = (
            f"the unknown schema revision {', '.join(map(quoted, unknown))}" if unknown else "no schema revision"
        )
        self.revision_warning = f"{self._where} has {description}; this version of shardsched was not tested with it"


def _driver_url(text: str) -> str:
    # These two parameters are for oslo.db's engines, and the driver does not accept them.
    url = sa.make_url(text).difference_update_query(["plugin", "binary_prefix"])
    if url.get_backend_name() in ("mysql", "mariadb") and "read_timeout" not in url.query:
        url = url.update_query_dict({"read_timeout": str(_READ_TIMEOUT_SECONDS)})
    return url.render_as_string(hide_password=False)


def open_api(settings: NovaSettings) -> SourceDatabase:
    return SourceDatabase("[api_database] connection", settings.api_database, schemas.API)


def open_placement(settings: NovaSettings) -> SourceDatabase:
    return SourceDatabase("[placement_database] connection", settings.placement_database, schemas.PLACEMENT)


def open_cell0(settings: NovaSettings) -> SourceDatabase:
    return SourceDatabase("[database] connection", settings.cell0_database, schemas.CELL)


def open_cell(mapping: CellMapping, settings: NovaSettings) -> SourceDatabase:
    """Open a cell's database. As in Nova, every option except the URL comes from `[database]`. Raises InvalidInput."""
    url = _fill_template(mapping.url, settings.cell0_database.connection)
    return SourceDatabase(mapping.label, replace(settings.cell0_database, connection=url), schemas.CELL)


def _fill_template(url: str, cell0_url: str) -> str:
    """Fill in a cell mapping's URL template, such as `{scheme}://{username}@...`, from cell0's URL."""
    # As in Nova, a URL that cannot be filled in is used as it is. It may be a plain URL with a brace in its password.
    with contextlib.suppress(LookupError, ValueError, AttributeError, TypeError):
        base = urlparse(cell0_url)
        names = ("scheme", "username", "password", "hostname", "port", "query", "fragment")
        return url.format(path=base.path.lstrip("/"), **{name: getattr(base, name) for name in names})
    return url


def read_cell_mappings(connection: sa.Connection, *, with_cell0: bool = False) -> list[CellMapping]:
    """List the Nova cells. Cell0 is omitted by default, because it has no hosts, only unscheduled instances."""
    return [
        CellMapping(row.id, row.uuid, row.name or row.uuid, bool(row.disabled), row.database_connection or "")
        for row in connection.execute(sa.select(_CELLS).order_by(_CELLS.c.id))
        if with_cell0 or row.uuid != _CELL0_UUID
    ]
