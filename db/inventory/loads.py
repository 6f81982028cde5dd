"""Stores each node's measured CPU and memory load.

The loads have a separate table, so that writing a sample never conflicts with writing a claim.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

import msgspec
import sqlalchemy as sa

from shardsched.db.claim_states import ClaimState
from shardsched.db.claims.records import charged_resources
from shardsched.db.documents import decode_resources, encode
from shardsched.db.schema import claims, node_loads, nodes
from shardsched.db.sql.database import Database, chunks, delete_among, rows_among
from shardsched.db.sql.dialects import Now, read_clock, upsert
from shardsched.model import limits
from shardsched.model.errors import InvalidInput, quoted, unknown_host_error
from shardsched.model.hosts.load import HostLoadSettings, HostSample, Load, LoadHistory, LoadRecord, NodeLoad
from shardsched.model.hosts.load_smoothing import add_sample

# A node that has had no sample for this long is treated as one that was never measured.
RETENTION_SECONDS: Final = 86_400.0
_HOSTS_PER_TRANSACTION: Final = 200

_decode_load = msgspec.json.Decoder(NodeLoad).decode
_decode_history = msgspec.json.Decoder(LoadHistory).decode

_IS_FRESH: Final = node_loads.c.expires_at >= Now()
_STATE: Final = sa.case((node_loads.c.node_id.is_(None), "missing"), (_IS_FRESH, "fresh"), else_="stale")
_NODES_WITH_LOADS: Final = nodes.outerjoin(node_loads, node_loads.c.node_id == nodes.c.id)
_FRESH_IN_SHARD: Final = (
    sa.select(node_loads.c.node_id, node_loads.c.summary)
    .join_from(node_loads, nodes, node_loads.c.node_id == nodes.c.id)
    .where(_IS_FRESH, nodes.c.shard == sa.bindparam("shard"))
)
# If a claim's amounts differ from those of its request, the column `charge` has the claim's amounts. So the query
# fetches `request` only if `charge` is NULL. The WHERE clause lists every state and so excludes no claim, but it lets
# the database use the index on the state and the node.
_CLAIMS: Final = sa.select(
    claims.c.node_id, claims.c.instance, sa.case((claims.c.charge.is_(None), claims.c.request)), claims.c.charge
).where(claims.c.state.in_([state.value for state in ClaimState]))


class LoadCoverage(NamedTuple):
    """How many of a shard's enabled hosts have a fresh measurement of their load, a stale one, or none."""

    fresh: int
    stale: int
    missing: int


class MeasuredHost(NamedTuple):
    name: str
    shard: str
    state: str  # "fresh", "stale" or "missing".
    size: Load  # The host's physical CPUs and memory.
    load: NodeLoad | None
    measured_at: float | None


class LoadStore:
    """Reads and stores the measured load of nodes."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def node_names(self) -> list[tuple[str, str]]:
        """Return (host name, node name) for each host that has exactly one node."""
        return [(host, name) for host, name in self._single_nodes(nodes.c.name)]

    def hosts(self) -> list[MeasuredHost]:
        rows = self._single_nodes(
            nodes.c.shard, _STATE, nodes.c.resources, node_loads.c.summary, node_loads.c.measured_at
        )
        return [
            MeasuredHost(
                name=host,
                shard=shard,
                state=state,
                size=Load.physical(decode_resources(resources)),
                load=_decode_load(summary) if summary else None,
                measured_at=measured_at,
            )
            for host, shard, state, resources, summary, measured_at in sorted(rows, key=lambda row: row.host)
        ]

    def store_samples(self, samples: Sequence[HostSample], settings: HostLoadSettings) -> None:
        """Store samples from Prometheus in short transactions.

        If another router has just stored a sample for a host, that host is skipped.
        """
        for chunk in chunks(samples, _HOSTS_PER_TRANSACTION):

            def write(connection: sa.Connection, chunk: Sequence[HostSample] = chunk) -> None:
                node_ids = _node_ids(connection, chunk)
                by_node = {node_ids[each.host][0]: each for each in chunk if len(node_ids.get(each.host, ())) == 1}
                _store(connection, by_node, settings, min_age=0.8 * settings.interval)

            self._database.write(write)

    def read_all(self) -> dict[int, LoadRecord]:
        return self._database.read(lambda connection: _read(connection, None))

    def coverage(self) -> dict[str, LoadCoverage]:
        rows = self._single_nodes(nodes.c.shard, nodes.c.enabled, _STATE)
        counts = Counter((shard, state) for _, shard, enabled, state in rows if enabled)
        return {shard: LoadCoverage(*(counts[shard, state] for state in LoadCoverage._fields)) for shard, _ in counts}

    def forget_all(self) -> None:
        self._database.execute(node_loads.delete())

    def _single_nodes(self, *columns: sa.ColumnElement[Any]) -> list[Any]:
        """Return the host and these columns of each node. A host with several nodes is never measured or returned."""
        query = sa.select(nodes.c.host, *columns).select_from(_NODES_WITH_LOADS)
        rows = self._database.read(lambda connection: connection.execute(query).all())
        counts = Counter(row.host for row in rows)
        return [row for row in rows if counts[row.host] == 1]


def store_reported_samples(
    connection: sa.Connection, samples: Sequence[HostSample], settings: HostLoadSettings
) -> None:
    """Store an agent's samples. Raises InvalidInput if a host is unknown. Unknown instances are ignored."""
    node_ids = _node_ids(connection, samples)
    for index, sample in enumerate(samples):
        path = ("load", index, "host")
        if sample.host not in node_ids:
            known_hosts = connection.scalars(sa.select(nodes.c.host).limit(limits.NAMES_SUGGESTED_FROM))
            raise unknown_host_error(sample.host, known_hosts, path)
        if len(node_ids[sample.host]) > 1:
            raise InvalidInput(f"the host {quoted(sample.host)} has several nodes, so it has no single load", path)
    _store(connection, {node_ids[sample.host][0]: sample for sample in samples}, settings, min_age=0.0)


def fresh_in_shard(connection: sa.Connection, shard: str) -> dict[int, NodeLoad]:
    return {node_id: _decode_load(text) for node_id, text in connection.execute(_FRESH_IN_SHARD, {"shard": shard})}


def delete_old(database: Database, now: float) -> None:
    old = sa.select(node_loads.c.node_id).where(node_loads.c.expires_at < now - RETENTION_SECONDS)
    if node_ids := database.read(lambda connection: connection.scalars(old).all()):
        database.write(lambda connection: delete_among(connection, node_loads.c.node_id, node_ids))


def _node_ids(connection: sa.Connection, samples: Sequence[HostSample]) -> dict[str, list[int]]:
    by_host: dict[str, list[int]] = {}
    hosts = [sample.host for sample in samples]
    for host, node_id in rows_among(connection, sa.select(nodes.c.host, nodes.c.id), nodes.c.host, hosts):
        by_host.setdefault(host, []).append(node_id)
    return by_host


def _read(connection: sa.Connection, node_ids: Sequence[int] | None) -> dict[int, LoadRecord]:
    rows = rows_among(connection, sa.select(node_loads), node_loads.c.node_id, node_ids)
    return {
        row.node_id: LoadRecord(
            row.measured_at, row.expires_at, _decode_load(row.summary), _decode_history(row.history)
        )
        for row in rows
    }


def _store(
    connection: sa.Connection, samples: Mapping[int, HostSample], settings: HostLoadSettings, min_age: float
) -> None:
    """Add each node's sample to its record, unless the record is less than `min_age` seconds old.

    If two processes store samples for the same node at the same time, only one of the samples is kept.
    """
    now, stored = read_clock(connection), _read(connection, list(samples))
    due_ids = [
        node_id for node_id in samples if node_id not in stored or abs(now - stored[node_id].measured_at) >= min_age
    ]
    allocations, rows = _allocations(connection, due_ids), []
    resources = rows_among(connection, sa.select(nodes.c.id, nodes.c.resources), nodes.c.id, due_ids)
    # The rows are written in the order of their ids, so that two writers cannot deadlock.
    for node_id, text in sorted(map(tuple, resources)):
        cpus = Load.physical(decode_resources(text)).cpus
        record = add_sample(stored.get(node_id), samples[node_id], cpus, allocations.get(node_id, {}), now, settings)
        row: dict[str, Any] = {"node_id": node_id, "measured_at": now, "expires_at": record.expires_at}
        rows.append(row | {"summary": encode(record.load), "history": encode(record.history)})
    for chunk in chunks(rows, _HOSTS_PER_TRANSACTION):
        upsert(connection, node_loads, list(chunk))


def _allocations(connection: sa.Connection, node_ids: Sequence[int]) -> dict[int, dict[str, Load]]:
    """Return the CPUs and memory that are allocated to each instance, by node id and then by instance."""
    by_node: dict[int, dict[str, Load]] = {}
    for node_id, instance, request, charge in rows_among(connection, _CLAIMS, claims.c.node_id, node_ids):
        if amounts := charged_resources(request, charge):
            on_node, size = by_node.setdefault(node_id, {}), Load.allocated(amounts)
            # An instance that is being resized in place has two claims on its node.
            if other := on_node.get(instance):
                size = Load(size.cpus + other.cpus, size.memory_mb + other.memory_mb)
            on_node[instance] = size
    return by_node
