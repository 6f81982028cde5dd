"""Stores daemon sets, each of which runs one instance on every matching host, as in Kubernetes.

Those instances (daemons) have ordinary claims. Prefixes on the instance name and the request id mark a daemon's claim.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from shardsched.db.claims import records
from shardsched.db.documents import decode_claim_request, encode
from shardsched.db.nodes.node_locks import LockedNode
from shardsched.db.schema import claims, daemon_sets, nodes
from shardsched.db.sql.database import Database, chunks, delete_among, rows_among
from shardsched.model import limits
from shardsched.model.hosts import daemon_sets as rules
from shardsched.model.hosts.inventory import DaemonSet
from shardsched.model.text.names import check_count

_RELEASES_PER_TRANSACTION = 1000

_decode = functools.lru_cache(maxsize=1024)(msgspec.json.Decoder(DaemonSet).decode)
_DAEMONS = (
    sa.select(claims.c.instance, claims.c.request_id, nodes.c.id, nodes.c.version, claims.c.request)
    .join_from(claims, nodes, claims.c.node_id == nodes.c.id)
    # Match the prefix as a range, so that the primary key is used. ";" is the character after ":".
    .where(claims.c.instance > rules.INSTANCE_PREFIX, claims.c.instance < rules.INSTANCE_PREFIX.replace(":", ";"))
    .where(claims.c.request_id.startswith(rules.REQUEST_PREFIX))
)


class Daemon(NamedTuple):
    """One placed instance of a daemon set."""

    instance: str
    request_id: str
    node_id: int
    node_version: int  # The node's current version, which rises whenever its attributes change.
    request: str  # The request of the daemon's claim, as stored JSON.

    @property
    def resources(self) -> Mapping[str, int]:
        return decode_claim_request(self.request).resources


class DaemonSets:
    def __init__(self, database: Database) -> None:
        self._database = database

    def read_sets(self) -> tuple[DaemonSet, ...]:
        return self._database.read(read)

    def read_placed(self, shard: str, hosts: Collection[str] | None) -> tuple[tuple[DaemonSet, ...], list[Daemon]]:
        """Return the daemon sets, and their instances on `hosts` or, if that is None, in the whole shard.

        Both are read from one snapshot.
        """
        query = _DAEMONS.where(nodes.c.shard == shard)
        sets, rows = self._database.snapshot(lambda it: (read(it), rows_among(it, query, nodes.c.host, hosts)))
        return sets, list(map(Daemon._make, rows))

    def release(self, daemons: Sequence[Daemon]) -> None:
        """Delete these daemons' claims. A claim is kept if its request id has changed since the daemon was read."""
        for chunk in chunks(daemons, _RELEASES_PER_TRANSACTION):
            self._database.write(functools.partial(_release, daemons=chunk))

    def release_orphans(self) -> None:
        """Delete the instances of daemon sets that have been removed."""
        sets, rows = self._database.snapshot(lambda connection: (read(connection), connection.execute(_DAEMONS).all()))
        names = {daemon_set.name for daemon_set in sets}
        self.release([Daemon._make(row) for row in rows if rules.daemon_set_name(row.instance) not in names])


def read(connection: sa.Connection) -> tuple[DaemonSet, ...]:
    return tuple(map(_decode, connection.scalars(sa.select(daemon_sets.c.description).order_by(daemon_sets.c.name))))


def put(connection: sa.Connection, sets: Sequence[DaemonSet]) -> int:
    """Add or replace daemon sets, and return how many changed. The caller must hold the inventory lock."""
    if not sets:
        return 0
    stored_sets = {daemon_set.name: daemon_set for daemon_set in read(connection)}
    check_count(len({*stored_sets, *(daemon_set.name for daemon_set in sets)}), limits.DAEMON_SETS, "daemon sets", ())
    if changed_sets := [daemon_set for daemon_set in sets if daemon_set != stored_sets.get(daemon_set.name)]:
        delete(connection, [daemon_set.name for daemon_set in changed_sets])
        connection.execute(daemon_sets.insert(), [{"name": it.name, "description": encode(it)} for it in changed_sets])
    return len(changed_sets)


def delete(connection: sa.Connection, names: Sequence[str]) -> list[str]:
    """Delete daemon sets, and return the names that existed."""
    removed = [name for (name,) in rows_among(connection, sa.select(daemon_sets.c.name), daemon_sets.c.name, names)]
    delete_among(connection, daemon_sets.c.name, removed)
    return removed


def release_on_nodes(connection: sa.Connection, locked: Mapping[int, LockedNode], node_ids: Collection[int]) -> None:
    """Delete the daemons on locked nodes that are about to be removed."""
    occupied = [node_id for node_id in node_ids if locked[node_id].usage.instances]
    for chunk in chunks(rows_among(connection, _DAEMONS, nodes.c.id, occupied)):
        stored_claims = records.read(connection, [row.instance for row in chunk])
        records.replace(connection, locked, [claim for claim in stored_claims if claim.node_id in node_ids], ())


def _release(connection: sa.Connection, daemons: Sequence[Daemon]) -> None:
    locked, stored_claims = records.lock(connection, [daemon.instance for daemon in daemons])
    daemon_keys = {(daemon.instance, daemon.request_id) for daemon in daemons}
    removed = [claim for claim in stored_claims if (claim.instance, claim.request_id) in daemon_keys]
    records.log_changes(connection, locked, records.replace(connection, locked, removed, ()))
