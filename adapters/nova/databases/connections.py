"""Connections to Nova's and Placement's databases, with a check of each database's schema revision."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final, NamedTuple, TypeVar
from urllib.parse import urlparse

import sqlalchemy as sa

from shardsched.conf.settings import NovaSettings
from shardsched.db.sql.database import Database
from shardsched.model.errors import InvalidInput, SchedulerError, Unreachable, quoted

T = TypeVar("T")

# Without this timeout, a server that accepts a connection and never responds would block a thread forever.
_READ_TIMEOUT_SECONDS: Final = 30


class SupportedSchema(NamedTuple):
    name: str
    table: str  # A table whose presence identifies the database.
    revisions: tuple[str, ...]  # The alembic revisions that shardsched can read.


_API_SCHEMA = SupportedSchema("Nova's API database", "cell_mappings", ("b30f573d3377", "cdeec0c85668"))
_CELL_REVISIONS = ("1acf2c98e646", "13863f4e1612", "d60bddf7a903", "2903cd72dc14", "ab450ba04102")
_CELL_SCHEMA = SupportedSchema("a Nova cell's database", "compute_nodes", _CELL_REVISIONS)
_PLACEMENT_SCHEMA = SupportedSchema("Placement's database", "resource_providers", ("422ece571366", "a082b8bb98d0"))

_CELL0_UUID = "00000000-0000-0000-0000-000000000000"
_REVISION = sa.select(sa.column("version_num", sa.String)).select_from(sa.table("alembic_version"))


class UnknownSchema(InvalidInput):
    """Raised for an unsupported schema revision. `nova sync` stops rather than risk misreading the data."""


class MissingSchema(UnknownSchema):
    """Raised when the database is empty or belongs to another service."""


@dataclass(frozen=True)
class CellMapping:
    id: int
    uuid: str
    name: str
    disabled: bool
    url: str = field(repr=False)  # The URL contains the cell's password, so it must never be logged, stored or sent.

    @property
    def label(self) -> str:
        return f"the cell {quoted(self.name)}"


class SourceDatabase:
    """One of Nova's or Placement's databases. Error messages name it by `label` and never include credentials."""

    def __init__(self, label: str, url: str, schema: SupportedSchema) -> None:
        self._label, self._schema, self._schema_checked = label, schema, False
        try:
            parsed = sa.make_url(url)
            if parsed.get_backend_name() in ("mysql", "mariadb"):
                # These two parameters belong to oslo.db, and the driver does not accept them.
                parsed = parsed.difference_update_query(["plugin", "binary_prefix"])
                parsed = parsed.update_query_dict({"read_timeout": str(_READ_TIMEOUT_SECONDS)})
            self._database = Database(parsed.render_as_string(hide_password=False), pool_size=2)
        except (sa.exc.ArgumentError, ValueError, InvalidInput):
            # The library's message would quote the password.
            raise InvalidInput(f"{label} is not the URL of a MySQL, MariaDB or PostgreSQL database") from None
        if self._database.backend == "sqlite":
            raise InvalidInput(f"{label} is an SQLite file; only MySQL, MariaDB and PostgreSQL can be mirrored")

    def read(self, work: Callable[[sa.Connection], T]) -> T:
        return self._run(self._database.read, work)

    def snapshot(self, work: Callable[[sa.Connection], T]) -> T:
        """Run `work` in a snapshot transaction. Raises UnknownSchema."""

        def check_and_work(connection: sa.Connection) -> T:
            # Check on every call, because Nova's schema can be upgraded while this process runs.
            self._check_schema(connection)
            return work(connection)

        return self._run(self._database.snapshot, check_and_work)

    def close(self) -> None:
        self._database.close()

    def _run(self, transaction: Callable[[Callable[[sa.Connection], T]], T], work: Callable[[sa.Connection], T]) -> T:
        try:
            return transaction(work)
        except UnknownSchema:
            raise
        except SchedulerError as error:
            raise Unreachable(f"{self._label}: {error}") from None
        except (TypeError, ValueError, OSError) as error:
            # Drivers raise these errors for bad URL options, and their messages may quote the options.
            raise Unreachable(f"{self._label}: the driver failed with {type(error).__name__}") from None

    def _check_schema(self, connection: sa.Connection) -> None:
        schema, where = self._schema, f"{self._label} ({self._database.location})"
        if not self._schema_checked and not sa.inspect(connection).has_table(schema.table):
            raise MissingSchema(f"{where} is not {schema.name}: it has no table {schema.table}")
        has_version_table = self._schema_checked or sa.inspect(connection).has_table("alembic_version")
        revision = connection.scalar(_REVISION) if has_version_table else None
        if revision not in schema.revisions:
            description = f"the schema revision {quoted(revision)}" if revision else "no schema revision"
            raise UnknownSchema(
                f"{where} has {description}, and this version of shardsched knows only {', '.join(schema.revisions)}; "
                "use a version of shardsched that knows this release, or go back to nova-scheduler"
            )
        self._schema_checked = True


def open_api(settings: NovaSettings) -> SourceDatabase:
    return SourceDatabase("[api_database] connection", settings.api_database.url, _API_SCHEMA)


def open_placement(settings: NovaSettings) -> SourceDatabase:
    return SourceDatabase("[placement_database] connection", settings.placement_database.url, _PLACEMENT_SCHEMA)


def open_cell0(settings: NovaSettings) -> SourceDatabase:
    return SourceDatabase("[database] connection", settings.cell0_database.url, _CELL_SCHEMA)


def open_cell(mapping: CellMapping, settings: NovaSettings) -> SourceDatabase:
    """Open a cell's database. A URL template is filled in from `[database] connection`. Raises InvalidInput."""
    url = mapping.url
    if "{" in url:
        try:
            base = urlparse(settings.cell0_database.url)
            names = ("scheme", "username", "password", "hostname", "port", "query", "fragment")
            url = url.format(path=base.path.lstrip("/"), **{name: getattr(base, name) for name in names})
        except (LookupError, ValueError, AttributeError):
            message = f"{mapping.label}: its URL is a template that [database] connection cannot fill"
            raise InvalidInput(message) from None
    return SourceDatabase(mapping.label, url, _CELL_SCHEMA)


def read_cell_mappings(connection: sa.Connection, *, with_cell0: bool = False) -> list[CellMapping]:
    """List the Nova cells. Cell0 is omitted by default, because it has no hosts, only unscheduled instances."""
    cells = table("cell_mappings", "id uuid name disabled database_connection")
    return [
        CellMapping(row.id, row.uuid, row.name or row.uuid, bool(row.disabled), row.database_connection or "")
        for row in connection.execute(sa.select(cells).order_by(cells.c.id))
        if with_cell0 or row.uuid != _CELL0_UUID
    ]


def table(name: str, columns: str) -> sa.TableClause:
    return sa.table(name, *map(sa.column, columns.split()))
