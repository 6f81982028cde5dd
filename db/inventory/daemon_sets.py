"""The stored daemon sets. Their instances are ordinary claims, known by their names and their requests' ids."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from shardsched.db.claims import records
from shardsched.db.claims.node_locks import LockedNode
from shardsched.db.documents import decode_shape, encode
from shardsched.db.schema import claims, daemon_sets, nodes, shards
from shardsched.db.sql.database import Database, chunks, rows_among
from shardsched.model import daemon_sets as rules
from shardsched.model import limits
from shardsched.model.inventory import DaemonSet
from shardsched.model.names import check_count

_RETIRED_AT_ONCE = 1000

_decode = functools.lru_cache(maxsize=1024)(msgspec.json.Decoder(DaemonSet).decode)
_DAEMONS = (
    sa.select(claims.c.instance, claims.c.request_id, nodes.c.id, nodes.c.version, claims.c.request)
    .join_from(claims, nodes, claims.c.node_id == nodes.c.id)
    # A range of the primary key.
    .where(claims.c.instance > rules.INSTANCE_PREFIX, claims.c.instance < rules.INSTANCE_PREFIX.replace(":", ";"))
    .where(claims.c.request_id.startswith(rules.REQUEST_PREFIX))
)


class Daemon(NamedTuple):
    """A daemon set's claim. `version` is its node's, and `request` is as it is stored."""

    instance: str
    request_id: str
    node_id: int
    version: int
    request: str

    @property
    def resources(self) -> Mapping[str, int]:
        return decode_shape(self.request).resources


class DaemonSets:
    def __init__(self, database: Database) -> None:
        self._database = database

    def stored(self) -> tuple[DaemonSet, ...]:
        return self._database.read(read)

    def placed(self, shard: str, hosts: Collection[str] | None) -> tuple[tuple[DaemonSet, ...], list[Daemon]]:
        """The sets, and at the same moment their instances on those hosts of the shard, or on all."""
        query, among = _DAEMONS.where(nodes.c.shard == shard), None if hosts is None else list(hosts)
        return self._database.snapshot(
            lambda it: (read(it), list(map(Daemon._make, rows_among(it, query, nodes.c.host, among))))
        )

    def retire(self, daemons: Sequence[Daemon]) -> None:
        """Free these very claims, and not one that another worker has since put in its place."""
        for some in chunks(daemons, _RETIRED_AT_ONCE):
            self._database.write(functools.partial(_retire, daemons=some))

    def retire_orphans(self) -> None:
        """Free the instances of the sets that have been removed."""
        sets, found = self._database.snapshot(lambda it: (read(it), it.execute(_DAEMONS).all()))
        names = {each.name for each in sets}
        self.retire([Daemon._make(row) for row in found if rules.set_name(row.instance) not in names])


def read(connection: sa.Connection) -> tuple[DaemonSet, ...]:
    return tuple(map(_decode, connection.scalars(sa.select(daemon_sets.c.description).order_by(daemon_sets.c.name))))


def put(connection: sa.Connection, wanted: Sequence[DaemonSet]) -> int:
    """Add or replace sets, under the inventory's turn, and say how many differed."""
    if not wanted:
        return 0
    present = {each.name: each for each in read(connection)}
    check_count(len(present.keys() | {each.name for each in wanted}), limits.DAEMON_SETS, "daemon sets", ())
    if differing := [each for each in wanted if each != present.get(each.name)]:
        delete(connection, [each.name for each in differing])
        connection.execute(daemon_sets.insert(), [{"name": it.name, "description": encode(it)} for it in differing])
    return len(differing)


def delete(connection: sa.Connection, names: Sequence[str]) -> list[str]:
    """Gives those of the names that existed."""
    going = [name for (name,) in rows_among(connection, sa.select(daemon_sets.c.name), daemon_sets.c.name, names)]
    if going:
        connection.execute(daemon_sets.delete().where(daemon_sets.c.name.in_(going)))
    return going


def every_shard(connection: sa.Connection) -> set[str]:
    """Each that has ever had a host."""
    return set(connection.scalars(sa.select(shards.c.name)))


def clear(connection: sa.Connection, locked: Mapping[int, LockedNode], node_ids: Collection[int]) -> None:
    """Free the daemons on locked nodes that are about to be removed."""
    occupied = [node_id for node_id in node_ids if locked[node_id].usage.instances]
    for some in chunks(rows_among(connection, _DAEMONS, nodes.c.id, occupied)):
        found = records.read(connection, [row.instance for row in some])
        records.replace(connection, locked, [claim for claim in found if claim.node_id in node_ids], ())


def _retire(connection: sa.Connection, daemons: Sequence[Daemon]) -> None:
    locked, found = records.lock(connection, [daemon.instance for daemon in daemons])
    named = {(daemon.instance, daemon.request_id) for daemon in daemons}
    going = [claim for claim in found if (claim.instance, claim.request_id) in named]
    records.announce(connection, locked, records.replace(connection, locked, going, ()))
