"""The hosts, shards and labels of the nodes that censuses have met, in any shard. It spares reading them each time."""

import sys
import threading
from collections.abc import Iterable

import sqlalchemy as sa

from shardsched.db.documents import decode_facts
from shardsched.db.schema import fleet, nodes
from shardsched.db.sql.database import rows_among
from shardsched.model.labels.host_labels import HostLabels

_FLEET_VERSION = sa.select(fleet.c.version)
_SITES = sa.select(nodes.c.id, nodes.c.host, nodes.c.shard, nodes.c.facts)
_CHANGED = sa.select(nodes.c.id).where(nodes.c.version > sa.bindparam("since"))


class HostLabelCache:
    """Threads share one. Entries are replaced but never removed, so a lookup needs no lock."""

    def __init__(self) -> None:
        self.host_of: dict[int, str] = {}
        self.shard_of: dict[str, str] = {}
        self.sites = HostLabels()
        self._version = 0
        self._reading = threading.Lock()

    def cover(self, connection: sa.Connection, node_ids: Iterable[int] = (), hosts: Iterable[str] = ()) -> None:
        """Learn of those of the nodes and hosts that exist, and bring all that is known up to date."""
        with self._reading:
            # Changes to the inventory commit one at a time, each under a higher version, so this cursor loses none.
            version: int = connection.execute(_FLEET_VERSION).scalar_one()
            wanted = set(node_ids).difference(self.host_of)
            if version < self._version:
                # The database was restored from a backup.
                wanted.update(self.host_of)
            elif version > self._version and self.host_of:
                wanted.update(self.host_of.keys() & connection.scalars(_CHANGED, {"since": self._version}).all())
            rows = rows_among(connection, _SITES, nodes.c.id, list(wanted))
            rows += rows_among(connection, _SITES, nodes.c.host, list(set(hosts).difference(self.shard_of)))
            if rows:
                # Interned, as in a worker's table, which makes each lookup there a matter of identity.
                self.sites = self.sites.updated({sys.intern(row.host): decode_facts(row.facts).labels for row in rows})
            for node_id, name, shard, _ in rows:
                host = sys.intern(name)
                self.shard_of[host], self.host_of[node_id] = shard, host
            self._version = version
