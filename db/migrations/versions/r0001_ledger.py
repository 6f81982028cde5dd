"""The first schema."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from shardsched.db.types import Document, Id, Name, sparse_index

revision = "0001"
down_revision = None


def upgrade() -> None:
    fleet = _table("fleet", ["id"], _column("id", sa.Integer, autoincrement=False), _column("version", sa.BigInteger))
    op.bulk_insert(fleet, [{"id": 1, "version": 0}])
    _table(
        "nodes",
        ["id"],
        _column("id", Id),
        _column("uuid", Name(36)),
        _column("host", Name(255)),
        _column("name", Name(255)),
        _column("cell", Name(255)),
        _column("shard", Name(64), index=True),
        _column("enabled", sa.Boolean),
        _column("version", sa.BigInteger),
        _column("resources", Document),
        _column("facts", Document),
        _column("usage", Document),
        _column("topology", Document, nullable=True),
        sa.UniqueConstraint("uuid", name="uq_nodes_uuid"),
        sa.UniqueConstraint("host", "name", name="uq_nodes_host_name"),
        sqlite_autoincrement=True,
    )
    _table(
        "aggregates",
        ["id"],
        _column("id", Id),
        _column("name", Name(255)),
        _column("uuid", Name(36), nullable=True),
        sa.UniqueConstraint("name", name="uq_aggregates_name"),
    )
    _table(
        "aggregate_hosts",
        ["aggregate_id", "host"],
        _column("aggregate_id", Id),
        _column("host", Name(255), index=True),
        sa.ForeignKeyConstraint(["aggregate_id"], ["aggregates.id"], name="fk_aggregate_hosts_aggregate_id"),
    )
    _table(
        "aggregate_metadata",
        ["aggregate_id", "key"],
        _column("aggregate_id", Id),
        _column("key", Name(255), index=True),
        _column("value", Document),
        sa.ForeignKeyConstraint(["aggregate_id"], ["aggregates.id"], name="fk_aggregate_metadata_aggregate_id"),
    )
    _table(
        "claims",
        ["instance", "slot"],
        _column("instance", Name(255)),
        _column("slot", Name(40), server_default=""),
        _column("state", Name(8), server_default="placed"),
        _column("node_id", Id),
        _column("request_id", Name(255)),
        _column("fingerprint", Name(32)),
        _column("request", Document),
        _column("group_key", Name(32), nullable=True),
        _column("group_rule", Name(340), nullable=True),
        _column("kind", Name(32), nullable=True),
        _column("node_version", sa.BigInteger, nullable=True),
        _column("alternates", Document),
        _column("excused", sa.Boolean),
        _column("alternate_ids", Document, nullable=True),
        _column("charge", Document, nullable=True),
        _column("assignment", Document, nullable=True),
        _column("expires_at", sa.Double, nullable=True),
        _column("after_pass", sa.BigInteger, nullable=True),
        _column("start", Document, nullable=True),
        _column("tally", Name(32), nullable=True),
        sparse_index("claims", "tally"),
        _column("note", Document, nullable=True),
        _column("holder", Name(32), nullable=True),
        _column("priority", sa.Integer, server_default="0"),
        _column("gang_key", Name(32), nullable=True),
        _column("budget_key", Name(32), nullable=True),
        sparse_index("claims", "gang_key"),
        sparse_index("claims", "budget_key"),
        sa.Index("ix_claims_state_node_id", "state", "node_id"),
        sparse_index("claims", "group_key", "group_rule", "excused", "node_id"),
        sparse_index("claims", "kind", "node_id"),
    )
    _table(
        "holders",
        ["token"],
        _column("token", Name(32)),
        _column("instances", Document),
        _column("expires_at", sa.Double),
    )
    _table("kinds", ["key"], _column("key", Name(32)), _column("description", Document))
    _table("kind_tags", ["tag", "kind"], _column("tag", Name(32)), _column("kind", Name(32), index=True))
    counters = ("turns", "wanted", "begun", "finished")
    mirror = _table(
        "mirror",
        ["id"],
        _column("id", sa.Integer, autoincrement=False),
        _column("owner", Name(32)),
        _column("expires_at", sa.Double),
        *(_column(name, sa.BigInteger) for name in counters),
        _column("fresh_at", sa.Double),
        _column("findings", Document),
        _column("trouble", Document, nullable=True),
    )
    zeros = dict.fromkeys((*counters, "expires_at", "fresh_at"), 0)
    op.bulk_insert(mirror, [{"id": 1, "owner": "", "findings": "{}", **zeros}])
    _table(
        "releases",
        ["request_id", "instance"],
        _column("request_id", Name(255)),
        _column("instance", Name(255)),
        _column("released_at", sa.Double, index=True),
    )
    _table(
        "images",
        ["name"],
        _column("name", Name(255)),
        _column("version", sa.BigInteger, index=True),
        _column("image", Document),
    )
    _table("node_images", ["node_id"], _column("node_id", Id, autoincrement=False), _column("held", Document))
    _table(
        "operations",
        ["instance", "id"],
        _column("instance", Name(255)),
        _column("id", Name(255)),
        _column("digest", Name(32)),
        _column("done_at", sa.Double, index=True),
    )
    _table("daemon_sets", ["name"], _column("name", Name(64)), _column("description", Document))
    _table("host_reports", ["host"], _column("host", Name(255)), _column("reported_at", sa.Double, index=True))
    _table("cancelled_calls", ["token"], _column("token", Name(64)), _column("cancelled_at", sa.Double))
    parent = _column("parent", Name(32), nullable=True, index=True)
    _table("scopes", ["key"], _column("key", Name(32)), _column("turns", sa.BigInteger), parent)
    _table(
        "workers",
        ["shard", "name"],
        _column("shard", Name(64)),
        _column("name", Name(255)),
        _column("owner", Name(32)),
        _column("epoch", sa.BigInteger),
        _column("addressable", sa.Boolean),
        _column("expires_at", sa.Double),
        _column("seq", sa.BigInteger),
    )
    _table("shards", ["name"], _column("name", Name(64)), _column("seq", sa.BigInteger))
    _table(
        "changes",
        ["shard", "stream", "seq"],
        _column("shard", Name(64)),
        _column("stream", Name(255)),
        _column("seq", sa.BigInteger, autoincrement=False),
        _column("kind", Name(16)),
        _column("node_ids", Document),
    )
    _table(
        "history",
        ["id"],
        _column("id", Id),
        _column("instances", sa.Integer),
        _column("refusals", sa.Integer),
        _column("checksums", Document),
        _column("entries", Document),
    )
    _table("processes", ["id"], _column("id", Name(32)), _column("expires_at", sa.Double), _column("profile", Document))
    _queue()


def _queue() -> None:
    head = _table(
        "queue_head",
        ["id"],
        _column("id", sa.Integer, autoincrement=False),
        _column("version", sa.BigInteger),
        _column("issued", sa.BigInteger),
        _column("runner", Name(32)),
        _column("expires_at", sa.Double),
    )
    op.bulk_insert(head, [{"id": 1, "version": 0, "issued": 0, "runner": "", "expires_at": 0}])
    _table(
        "tickets",
        ["number"],
        _column("number", sa.BigInteger, autoincrement=False),
        _column("version", sa.BigInteger, index=True),
        _column("status", Name(16)),
        _column("request_id", Name(255), index=True),
        _column("request", Document),
        _column("gang_key", Name(32), nullable=True),
        _column("submitted_at", sa.Double),
        _column("due_at", sa.Double, nullable=True),
        _column("finished_at", sa.Double, nullable=True),
        _column("attempts", sa.Integer),
        _column("turns", sa.BigInteger),
        _column("decision", Document, nullable=True),
        sa.Index("ix_tickets_status_number", "status", "number"),
        *(sparse_index("tickets", name) for name in ("gang_key", "due_at", "finished_at")),
    )
    _table(
        "ticket_instances", ["instance"], _column("instance", Name(255)), _column("ticket", sa.BigInteger, index=True)
    )
    _table(
        "reservations",
        ["ticket", "node_id"],
        _column("ticket", sa.BigInteger, autoincrement=False),
        _column("node_id", Id, autoincrement=False),
        _column("amounts", Document),
        _column("preempts", sa.Boolean),
        _column("expires_at", sa.Double),
    )
    _table(
        "evictions",
        ["ticket", "instance"],
        _column("ticket", sa.BigInteger, autoincrement=False),
        _column("instance", Name(255), index=True),
        _column("request_id", Name(255)),
        _column("victim", Document),
        _column("gang_key", Name(32), nullable=True),
        _column("budget_key", Name(32), nullable=True),
        _column("members", sa.Integer),
        _column("expires_at", sa.Double),
    )
    _table("notices", ["id"], _column("id", Id), _column("events", Document), sqlite_autoincrement=True)


def _table(name: str, key: list[str], *parts: Any, **options: Any) -> sa.Table:
    return op.create_table(name, *parts, sa.PrimaryKeyConstraint(*key, name=f"pk_{name}"), **options)


def _column(name: str, kind: Any, *, nullable: bool = False, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=nullable, **options)
