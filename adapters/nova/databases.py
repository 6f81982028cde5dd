"""Nova's databases, for the jobs that read them only now and then."""

from contextlib import closing
from dataclasses import dataclass, field

import sqlalchemy as sa

from shardsched.adapters.nova.mirror.sources import CELL, PLACEMENT, Source, cell_url, open_api, table
from shardsched.api.errors import InvalidInput, quoted
from shardsched.api.inventory import SHARD_KEY
from shardsched.api.validation import check_shard_name
from shardsched.conf.settings import NovaSettings

_CELL0 = "00000000-0000-0000-0000-000000000000"
_CELLS = table("cell_mappings", "id uuid name database_connection")
_METADATA = table("aggregate_metadata", "key value")


@dataclass(frozen=True)
class Cell:
    id: int
    uuid: str
    name: str
    url: str = field(repr=False)


class Databases:
    def __init__(self, settings: NovaSettings) -> None:
        self._settings = settings
        self.api = open_api(settings)

    def check_schemas(self) -> None:
        """Raises InvalidInput unless the API's and Placement's databases are ones that the mirror can read."""
        self.api.snapshot(lambda _connection: None)
        url = self._settings.placement_database.url
        with closing(Source("[placement_database] connection", url, PLACEMENT)) as placement:
            placement.snapshot(lambda _connection: None)

    def cells(self, *, with_cell0: bool = False) -> list[Cell]:
        """Cell0 has no hosts, only the servers that never got one."""
        rows = self.api.read(lambda connection: connection.execute(sa.select(_CELLS).order_by(_CELLS.c.id)).all())
        return [
            Cell(row.id, row.uuid, row.name or row.uuid, row.database_connection)
            for row in rows
            if with_cell0 or row.uuid != _CELL0
        ]

    def open(self, cell: Cell) -> Source:
        return Source(f"the cell {quoted(cell.name)}", cell_url(cell.url, self._settings.cell0_database.url), CELL)

    def shard_names(self) -> set[str]:
        """Those that aggregates give. The mirror reports the ones that are not valid."""
        query = sa.select(_METADATA.c["key"], _METADATA.c.value).where(_METADATA.c["key"] == SHARD_KEY)
        rows = self.api.snapshot(lambda connection: connection.execute(query).all())
        return {name for key, name in rows if key == SHARD_KEY and _is_shard_name(name or "")}

    def close(self) -> None:
        self.api.close()


def _is_shard_name(name: str) -> bool:
    try:
        check_shard_name(name)
    except InvalidInput:
        return False
    return True
