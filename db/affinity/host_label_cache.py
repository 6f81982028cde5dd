"""Caches the host, shard and labels of nodes in any shard, for counting instances by domain."""

import sys
import threading
from collections.abc import Iterable

import sqlalchemy as sa

from shardsched.db.documents import decode_attributes
from shardsched.db.schema import fleet, nodes
from shardsched.db.sql.database import rows_among
from shardsched.model.labels.host_labels import HostLabels

_FLEET_VERSION = sa.select(fleet.c.version)
_NODES = sa.select(nodes.c.id, nodes.c.host, nodes.c.shard, nodes.c.facts)
_CHANGED = sa.select(nodes.c.id).where(nodes.c.version > sa.bindparam("since"))


class HostLabelCache:
    """Threads share one cache. Entries are replaced but never removed, so a lookup needs no lock."""

    def __init__(self) -> None:
        self.host_of: dict[int, str] = {}
        self.shard_of: dict[str, str] = {}
        self.labels = HostLabels()
        self._version = 0
        self._lock = threading.Lock()

    def load(self, connection: sa.Connection, node_ids: Iterable[int] = (), hosts: Iterable[str] = ()) -> None:
        """Load those of the nodes and hosts that exist, and update the entries that have changed."""
        with self._lock:
            # Inventory changes commit one at a time with increasing versions, so this cursor misses none.
            version: int = connection.execute(_FLEET_VERSION).scalar_one()
            to_read = set(node_ids).difference(self.host_of)
            if version < self._version:
                # The database was restored from a backup.
                to_read.update(self.host_of)
            elif version > self._version and self.host_of:
                to_read.update(self.host_of.keys() & connection.scalars(_CHANGED, {"since": self._version}).all())
            rows = rows_among(connection, _NODES, nodes.c.id, list(to_read))
            rows += rows_among(connection, _NODES, nodes.c.host, list(set(hosts).difference(self.shard_of)))
            if rows:
                # Host names are interned, as in a worker's table, so that lookups there succeed on identity.
                self.labels = self.labels.updated(
                    {sys.intern(row.host): decode_attributes(row.facts).labels for row in rows}
                )
            for node_id, name, shard, _ in rows:
                host = sys.intern(name)
                self.shard_of[host], self.host_of[node_id] = shard, host
            self._version = version
