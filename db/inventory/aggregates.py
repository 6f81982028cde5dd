"""Reads and writes aggregates, and defines the query that derives a host's shard from them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from shardsched.db.schema import aggregate_hosts, aggregate_metadata, aggregates, nodes
from shardsched.db.sql.database import chunks, delete_among, rows_among
from shardsched.model.hosts import isolation
from shardsched.model.hosts.inventory import DEFAULT_SHARD, SHARD_KEY, Aggregate

_IS_SHARD_KEY = aggregate_metadata.c.key == SHARD_KEY
# If an aggregate names a shard, this join has a row for each host in the aggregate. The `value` column is the shard.
_HOSTS_WITH_SHARD = aggregate_hosts.join(
    aggregate_metadata, (aggregate_hosts.c.aggregate_id == aggregate_metadata.c.aggregate_id) & _IS_SHARD_KEY
)
_SHARD_COUNT = sa.func.count(aggregate_metadata.c.value.distinct())


def shard_of(host: sa.ColumnElement[str]) -> sa.ColumnElement[str]:
    """Return SQL for a host's shard. If its aggregates do not name exactly one shard, it is in the default shard."""
    only_shard = sa.select(sa.case((_SHARD_COUNT == 1, sa.func.min(aggregate_metadata.c.value))))
    of_host = only_shard.select_from(_HOSTS_WITH_SHARD).where(aggregate_hosts.c.host == host)
    return sa.func.coalesce(of_host.scalar_subquery(), DEFAULT_SHARD)


def multi_shard_warnings(connection: sa.Connection, hosts: Sequence[str] | None = None) -> dict[str, str]:
    """Return a warning for each host whose aggregates name more than one shard."""
    query = sa.select(aggregate_hosts.c.host, aggregate_metadata.c.value).select_from(_HOSTS_WITH_SHARD)
    shards_by_host: dict[str, set[str]] = {}
    for host, shard in rows_among(connection, query, aggregate_hosts.c.host, hosts):
        shards_by_host.setdefault(host, set()).add(shard)
    multi_shard_hosts = {host: shards for host, shards in sorted(shards_by_host.items()) if len(shards) > 1}
    isolated_aggregates = _isolated_aggregates(connection, with_hosts=True) if multi_shard_hosts else []
    isolated_shard_names = isolation.isolated_shards(isolated_aggregates)
    isolated_hosts = {host for aggregate in isolated_aggregates for host in aggregate.hosts}
    warnings = {}
    for host, shards in multi_shard_hosts.items():
        is_isolated = host in isolated_hosts or shards & isolated_shard_names
        effect = f"so it is put in the shard {DEFAULT_SHARD}"
        if is_isolated:
            effect = "and is isolated, so it takes no instances"
        warnings[host] = f"the host {host} is in the shards {' and '.join(sorted(shards))}, {effect}"
    return warnings


def isolated_shards(connection: sa.Connection) -> set[str]:
    """Return the shards whose hosts take only the requests that a route sends there."""
    return isolation.isolated_shards(_isolated_aggregates(connection, with_hosts=False))


def _isolated_aggregates(connection: sa.Connection, *, with_hosts: bool) -> list[Aggregate]:
    query = sa.select(aggregates.c.name).join(aggregate_metadata)
    names = connection.scalars(query.where(aggregate_metadata.c.key == isolation.ISOLATED_KEY)).all()
    return list(filter(isolation.is_isolated, read(connection, names, with_hosts=with_hosts).values()))


def hosts_in_shards(connection: sa.Connection, shards: Collection[str]) -> set[str]:
    """Return the hosts of these shards, including each host whose aggregates also name another shard."""
    members = sa.select(aggregate_hosts.c.host).select_from(_HOSTS_WITH_SHARD)
    rows = [
        *rows_among(connection, members, aggregate_metadata.c.value, shards),
        *rows_among(connection, sa.select(nodes.c.host), nodes.c.shard, shards),
    ]
    return {host for (host,) in rows}


def read(
    connection: sa.Connection, names: Sequence[str] | None = None, *, with_hosts: bool = True
) -> dict[str, Aggregate]:
    """Return the named aggregates, or all of them, in name order."""
    name_query = sa.select(aggregates.c.name)
    metadata: dict[str, dict[str, str]] = {}
    entries = name_query.add_columns(aggregate_metadata.c.key, aggregate_metadata.c.value).outerjoin(aggregate_metadata)
    for name, key, value in sorted(rows_among(connection, entries, aggregates.c.name, names), key=tuple):
        metadata.setdefault(name, {}).update({} if key is None else {key: value})
    hosts: dict[str, list[str]] = {}
    if with_hosts:
        members = name_query.add_columns(aggregate_hosts.c.host).join(aggregate_hosts)
        for name, host in rows_among(connection, members, aggregates.c.name, names):
            hosts.setdefault(name, []).append(host)
    return {name: Aggregate(name, tuple(sorted(hosts.get(name, ()))), entries) for name, entries in metadata.items()}


def of_shard(connection: sa.Connection, shard: str | None = None) -> tuple[Aggregate, ...]:
    """Return the aggregates that name `shard`, without their hosts. If `shard` is None, any shard matches."""
    query = sa.select(aggregates.c.name).join(aggregate_metadata).where(_IS_SHARD_KEY)
    names = connection.scalars(query if shard is None else query.where(aggregate_metadata.c.value == shard)).all()
    return tuple(read(connection, names, with_hosts=False).values())


def uuids(connection: sa.Connection) -> dict[str, str | None]:
    """Return each aggregate's uuid by name. Only an aggregate that was copied from Nova has a uuid."""
    return dict(connection.execute(sa.select(aggregates.c.name, aggregates.c.uuid)).all())


def metadata_by_uuid(connection: sa.Connection) -> dict[str, dict[str, str]]:
    """Return each aggregate's metadata, keyed by uuid, or by name for an aggregate without a uuid."""
    uuid_of = uuids(connection)
    return {uuid_of[name] or name: aggregate.metadata for name, aggregate in read(connection, with_hosts=False).items()}


def of_hosts(connection: sa.Connection, hosts: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Return the sorted names of each host's aggregates. A host in no aggregate is left out."""
    query = sa.select(aggregate_hosts.c.host, aggregates.c.name).join(aggregates)
    names: dict[str, list[str]] = {}
    for host, name in rows_among(connection, query, aggregate_hosts.c.host, hosts):
        names.setdefault(host, []).append(name)
    return {host: tuple(sorted(aggregate_names)) for host, aggregate_names in names.items()}


def write(connection: sa.Connection, updates: Sequence[Aggregate], stored_by_name: Mapping[str, Aggregate]) -> None:
    """Add or replace the aggregates in `updates`. `stored_by_name` has the current state of those that exist."""
    if new_rows := [{"name": aggregate.name} for aggregate in updates if aggregate.name not in stored_by_name]:
        connection.execute(aggregates.insert(), new_rows)
    id_of = _ids(connection, [aggregate.name for aggregate in updates])
    host_rows: list[dict[str, Any]] = []
    metadata_rows: list[dict[str, Any]] = []
    for aggregate in updates:
        row_id = id_of[aggregate.name]
        old_hosts = stored_by_name.get(aggregate.name, Aggregate(aggregate.name)).hosts
        for removed_hosts in chunks(sorted(set(old_hosts).difference(aggregate.hosts))):
            delete_hosts = aggregate_hosts.delete().where(aggregate_hosts.c.aggregate_id == row_id)
            connection.execute(delete_hosts.where(aggregate_hosts.c.host.in_(removed_hosts)))
        host_rows += [{"aggregate_id": row_id, "host": host} for host in set(aggregate.hosts).difference(old_hosts)]
        metadata_rows += [
            {"aggregate_id": row_id, "key": key, "value": value} for key, value in aggregate.metadata.items()
        ]
    delete_among(connection, aggregate_metadata.c.aggregate_id, id_of.values())
    for table, rows in ((aggregate_hosts, host_rows), (aggregate_metadata, metadata_rows)):
        if rows:
            connection.execute(table.insert(), rows)


def delete(connection: sa.Connection, names: Sequence[str]) -> None:
    ids = _ids(connection, names).values()
    for id_column in (aggregate_hosts.c.aggregate_id, aggregate_metadata.c.aggregate_id, aggregates.c.id):
        delete_among(connection, id_column, ids)


def _ids(connection: sa.Connection, names: Sequence[str]) -> dict[str, int]:
    return dict(rows_among(connection, sa.select(aggregates.c.name, aggregates.c.id), aggregates.c.name, names))
