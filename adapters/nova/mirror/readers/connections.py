"""Connections to Nova's and Placement's databases, and the schemas that we know them by."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final, NamedTuple, TypeVar
from urllib.parse import urlparse

import sqlalchemy as sa

from shardsched.conf.settings import NovaSettings
from shardsched.db.sql.database import Database
from shardsched.model.errors import InvalidInput, SchedulerError, Unreachable, quoted

T = TypeVar("T")

# A server that accepts a connection and then says nothing must not hold a thread for ever.
_SILENCE_SECONDS: Final = 30


class Schema(NamedTuple):
    """`revisions` are the alembic revisions in which the columns that we read mean what we take them to."""

    name: str
    table: str
    revisions: tuple[str, ...]


API: Final = Schema("Nova's API database", "cell_mappings", ("b30f573d3377", "cdeec0c85668"))
CELL: Final = Schema(
    "a Nova cell's database",
    "compute_nodes",
    ("1acf2c98e646", "13863f4e1612", "d60bddf7a903", "2903cd72dc14", "ab450ba04102"),
)
PLACEMENT: Final = Schema("Placement's database", "resource_providers", ("422ece571366", "a082b8bb98d0"))

_CELL0 = "00000000-0000-0000-0000-000000000000"
_REVISION = sa.select(sa.column("version_num", sa.String)).select_from(sa.table("alembic_version"))


class UnknownSchema(InvalidInput):
    """Reading on could mean misreading, so the sync stops."""


class MissingSchema(UnknownSchema):
    """The database is empty, or someone else's."""


@dataclass(frozen=True)
class CellMapping:
    """`url` has the cell's password, and must stay in this process's memory."""

    id: int
    uuid: str
    name: str
    disabled: bool
    url: str = field(repr=False)

    @property
    def label(self) -> str:
        return f"the cell {quoted(self.name)}"


class Source:
    """A database that is only read. `label` names it in messages, which never have its credentials."""

    def __init__(self, label: str, url: str, schema: Schema) -> None:
        self._schema = schema
        try:
            parsed = sa.make_url(url)
            if parsed.get_backend_name() in ("mysql", "mariadb"):
                # The first two are oslo.db's own, and mean nothing to the driver.
                parsed = parsed.difference_update_query(["plugin", "binary_prefix"])
                parsed = parsed.update_query_dict({"read_timeout": str(_SILENCE_SECONDS)})
            self._database = Database(parsed.render_as_string(hide_password=False), pool_size=2)
        except (sa.exc.ArgumentError, ValueError, InvalidInput):
            # The library's message would quote the password.
            raise InvalidInput(f"{label} is not the URL of a MySQL, MariaDB or PostgreSQL database") from None
        if self._database.backend == "sqlite":
            raise InvalidInput(f"{label} is an SQLite file; only MySQL, MariaDB and PostgreSQL can be mirrored")
        self._label = label
        self._checked = False

    def read(self, work: Callable[[sa.Connection], T]) -> T:
        return self._run(self._database.read, work)

    def snapshot(self, work: Callable[[sa.Connection], T]) -> T:
        """The schema is checked each time, as a cloud is upgraded while it runs. Raises UnknownSchema."""

        def checked(connection: sa.Connection) -> T:
            self._check(connection)
            return work(connection)

        return self._run(self._database.snapshot, checked)

    def close(self) -> None:
        self._database.close()

    def _run(self, how: Callable[[Callable[[sa.Connection], T]], T], work: Callable[[sa.Connection], T]) -> T:
        try:
            return how(work)
        except UnknownSchema:
            raise
        except SchedulerError as error:
            raise Unreachable(f"{self._label}: {error}") from None
        except (TypeError, ValueError, OSError) as error:
            # A driver objects in these ways to a URL's options, and might quote them.
            raise Unreachable(f"{self._label}: the driver failed with {type(error).__name__}") from None

    def _check(self, connection: sa.Connection) -> None:
        schema, where = self._schema, f"{self._label} ({self._database.where})"
        if not self._checked and not sa.inspect(connection).has_table(schema.table):
            raise MissingSchema(f"{where} is not {schema.name}: it has no table {schema.table}")
        versioned = self._checked or sa.inspect(connection).has_table("alembic_version")
        found = connection.scalar(_REVISION) if versioned else None
        if found not in schema.revisions:
            has = f"the schema revision {quoted(found)}" if found else "no schema revision"
            raise UnknownSchema(
                f"{where} has {has}, and this version of shardsched knows only {', '.join(schema.revisions)}; "
                "use a version of shardsched that knows this release, or go back to nova-scheduler"
            )
        self._checked = True


def open_api(settings: NovaSettings) -> Source:
    return Source("[api_database] connection", settings.api_database.url, API)


def open_cell(mapping: CellMapping, settings: NovaSettings) -> Source:
    """Raises InvalidInput."""
    try:
        url = cell_url(mapping.url, settings.cell0_database.url)
    except InvalidInput as error:
        raise InvalidInput(f"{mapping.label}: {error}") from None
    return Source(mapping.label, url, CELL)


def cell_mappings(connection: sa.Connection, *, with_cell0: bool = False) -> list[CellMapping]:
    """Cell0 has no hosts, only the servers that never got one."""
    cells = table("cell_mappings", "id uuid name disabled database_connection")
    return [
        CellMapping(row.id, row.uuid, row.name or row.uuid, bool(row.disabled), row.database_connection or "")
        for row in connection.execute(sa.select(cells).order_by(cells.c.id))
        if with_cell0 or row.uuid != _CELL0
    ]


def cell_url(mapped: str, base: str) -> str:
    """A cell's URL may be a template over the parts of `[database] connection`. Raises InvalidInput."""
    if "{" not in mapped:
        return mapped
    try:
        parts = urlparse(base)
        names = ("scheme", "username", "password", "hostname", "port", "query", "fragment")
        return mapped.format(path=parts.path.lstrip("/"), **{name: getattr(parts, name) for name in names})
    except (LookupError, ValueError, AttributeError):
        raise InvalidInput("its URL is a template that [database] connection cannot fill") from None


def table(name: str, columns: str) -> sa.TableClause:
    return sa.table(name, *map(sa.column, columns.split()))
