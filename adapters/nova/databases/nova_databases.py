"""Opens Nova's API and cell databases for the occasional queries of periodic jobs and commands."""

import functools
from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

import sqlalchemy as sa

from shardsched.adapters.nova.databases import connections
from shardsched.adapters.nova.databases.schemas import API
from shardsched.api.validation.inventory import check_shard_name
from shardsched.concurrency.threads import run_in_thread
from shardsched.conf.settings import NovaSettings
from shardsched.model.errors import InvalidInput, SchedulerError
from shardsched.model.hosts.inventory import SHARD_KEY

T = TypeVar("T")

_METADATA = API.table("aggregate_metadata")


class NovaDatabases:
    def __init__(self, settings: NovaSettings) -> None:
        self.settings = settings
        self.api = connections.open_api(settings)

    def check_schemas(self) -> list[str]:
        """Check the API and Placement databases, and return a warning for each whose schema revision is unknown.

        Raises InvalidInput if either lacks a required column.
        """
        with closing(connections.open_placement(self.settings)) as placement:
            self.api.check_schema()
            placement.check_schema()
            return [source.revision_warning for source in (self.api, placement) if source.revision_warning]

    def check_cells(self) -> list[str]:
        """Return a warning for each cell that cannot be read or has an unknown schema revision."""
        warnings = []
        for cell in self.list_cells():
            try:
                with closing(self.open_cell(cell)) as source:
                    source.check_schema()
                warnings += [source.revision_warning] if source.revision_warning else []
            except SchedulerError as error:
                # The error's text starts with words such as "the cell 'cell1'", which complete this sentence.
                warnings.append(f"no host would be used in {error}")
        return warnings

    def list_cells(self, *, with_cell0: bool = False) -> list[connections.CellMapping]:
        return self.api.read(lambda connection: connections.read_cell_mappings(connection, with_cell0=with_cell0))

    def open_cell(self, cell: connections.CellMapping) -> connections.SourceDatabase:
        return connections.open_cell(cell, self.settings)

    def read_cells(
        self, work: Callable[[sa.Connection], T], *, with_cell0: bool = False
    ) -> tuple[dict[connections.CellMapping, T], dict[connections.CellMapping, str]]:
        """Run `work` on a snapshot of each cell, in parallel. Return the results, and each failed cell's error."""

        def read(cell: connections.CellMapping) -> T:
            with closing(self.open_cell(cell)) as source:
                return source.snapshot(work)

        reads = {cell: run_in_thread(functools.partial(read, cell)) for cell in self.list_cells(with_cell0=with_cell0)}
        results, errors = {}, {}
        for cell, future in reads.items():
            try:
                results[cell] = future.result()
            except SchedulerError as error:
                errors[cell] = str(error)
        return results, errors

    def shard_names(self) -> set[str]:
        """Return the valid shard names in aggregate metadata. `nova sync` reports the invalid names."""
        query = sa.select(_METADATA.c["key"], _METADATA.c.value).where(_METADATA.c["key"] == SHARD_KEY)
        rows = self.api.snapshot(lambda connection: connection.execute(query).all())
        # MySQL's comparison ignores case, so the keys are compared again.
        return {name for key, name in rows if key == SHARD_KEY and _is_shard_name(name or "")}

    def close(self) -> None:
        self.api.close()


def _is_shard_name(name: str) -> bool:
    try:
        check_shard_name(name)
    except InvalidInput:
        return False
    return True
