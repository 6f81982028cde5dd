"""Looks up the names of Nova's servers for the status page. shardsched's own database has only their UUIDs."""

from collections.abc import Collection

from shardsched.adapters.nova.databases import servers
from shardsched.adapters.nova.databases.nova_databases import NovaDatabases
from shardsched.model.errors import Unreachable


class ServerNameLookup:
    def __init__(self, databases: NovaDatabases) -> None:
        self._databases = databases

    def names_of(self, instances: Collection[str]) -> dict[str, str]:
        """Return the names by UUID. The servers of a cell that cannot be read are left out."""
        return {server.uuid: server.name for server in servers.with_uuids(self._databases, instances).servers}

    def instances_named(self, name: str) -> list[str]:
        """Return the UUIDs of the servers with this name.

        Raises Unreachable if no server was found and a cell could not be read.
        """
        matches, cell_errors = servers.matching(self._databases, name)
        if cell_errors and not matches:
            raise Unreachable(cell_errors[0])
        return [server.uuid for server in matches]
