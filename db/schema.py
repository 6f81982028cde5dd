"""The tables. Times are seconds since the epoch, by the database's clock."""

import sqlalchemy as sa

from shardsched.db.types import Document, Id, Name, sparse_index

REVISION = "0001"
VERSION_TABLE = "shardsched_version"

metadata = sa.MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "fk": "fk_%(table_name)s_%(column_0_N_name)s",
    }
)

# One row, which every change to the inventory takes first. No claim takes it.
fleet = sa.Table(
    "fleet",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("version", sa.BigInteger, nullable=False),
)

# `shard` is the stored result of `aggregates.shard_of`. It is on this row because a claim must conflict with a
# change of membership, and on Galera only two writes of one row conflict.
# `version` is the fleet's version when anything but `usage` last changed.
nodes = sa.Table(
    "nodes",
    metadata,
    sa.Column("id", Id, primary_key=True),
    sa.Column("uuid", Name(36), nullable=False, unique=True),
    sa.Column("host", Name(), nullable=False),
    sa.Column("name", Name(), nullable=False),
    sa.Column("cell", Name(), nullable=False),
    sa.Column("shard", Name(64), nullable=False, index=True),
    sa.Column("enabled", sa.Boolean, nullable=False),
    sa.Column("version", sa.BigInteger, nullable=False),
    sa.Column("resources", Document, nullable=False),
    sa.Column("facts", Document, nullable=False),
    sa.Column("usage", Document, nullable=False),
    sa.Column("topology", Document),
    sa.UniqueConstraint("host", "name"),
    sqlite_autoincrement=True,
)

aggregates = sa.Table(
    "aggregates",
    metadata,
    sa.Column("id", Id, primary_key=True),
    sa.Column("name", Name(), nullable=False, unique=True),
    sa.Column("uuid", Name(36)),
)

aggregate_hosts = sa.Table(
    "aggregate_hosts",
    metadata,
    sa.Column("aggregate_id", Id, sa.ForeignKey("aggregates.id"), primary_key=True),
    sa.Column("host", Name(), primary_key=True, index=True),
)

aggregate_metadata = sa.Table(
    "aggregate_metadata",
    metadata,
    sa.Column("aggregate_id", Id, sa.ForeignKey("aggregates.id"), primary_key=True),
    sa.Column("key", Name(), primary_key=True, index=True),
    sa.Column("value", Document, nullable=False),
)

# The primary key is what stops an instance from being placed twice: a plain request always takes the same `slot`.
# A hold's slot is named after its request, and a mirrored claim's after its node. See `claim_edits.State`.
# `charge` is what the claim takes of its node, if not what its request asks for. A hold that is not confirmed by
# `expires_at` lapses. Only a mirror pass numbered above `after_pass` may change one that is confirmed.
# `assignment` is its exact CPUs, pages and devices, which count whatever its `charge`.
# `request` is the request's shape. `excused` marks an instance that was adopted, or that joined an affinity group
# which adoption had already split: what it breaks is not the scheduler's fault. For `tally`, see `db.quotas`.
# `kind` is a key of `kinds`. `node_version` tells the audit whether the node's facts have changed since.
# `note` is a `documents.Note`, once the instance has been changed.
claims = sa.Table(
    "claims",
    metadata,
    sa.Column("instance", Name(), primary_key=True),
    sa.Column("slot", Name(40), primary_key=True, server_default=""),
    sa.Column("state", Name(8), nullable=False, server_default="placed"),
    sa.Column("node_id", Id, nullable=False),
    sa.Column("request_id", Name(), nullable=False),
    sa.Column("fingerprint", Name(32), nullable=False),
    sa.Column("request", Document, nullable=False),
    sa.Column("group_key", Name(32)),
    sa.Column("group_rule", Name(340)),
    sa.Column("kind", Name(32)),
    sa.Column("node_version", sa.BigInteger),
    sa.Column("alternates", Document, nullable=False),
    sa.Column("excused", sa.Boolean, nullable=False),
    sa.Column("alternate_ids", Document),
    sa.Column("charge", Document),
    sa.Column("assignment", Document),
    sa.Column("expires_at", sa.Double),
    sa.Column("after_pass", sa.BigInteger),
    sa.Column("start", Document),
    sa.Column("tally", Name(32)),
    sparse_index("claims", "tally"),
    sa.Column("note", Document),
    sa.Column("holder", Name(32)),
    sa.Column("priority", sa.Integer, nullable=False, server_default="0"),
    sa.Column("gang_key", Name(32)),
    sa.Column("budget_key", Name(32)),
    sparse_index("claims", "gang_key"),
    sparse_index("claims", "budget_key"),
    sa.Index("ix_claims_state_node_id", "state", "node_id"),
    # These two hold all that a census reads.
    sparse_index("claims", "group_key", "group_rule", "excused", "node_id"),
    sparse_index("claims", "kind", "node_id"),
)

# What rules can tell of some claims' instances, and the tags by which a selector finds it. See `db.kinds`.
kinds = sa.Table(
    "kinds",
    metadata,
    sa.Column("key", Name(32), primary_key=True),
    sa.Column("description", Document, nullable=False),
)

kind_tags = sa.Table(
    "kind_tags",
    metadata,
    sa.Column("tag", Name(32), primary_key=True),
    sa.Column("kind", Name(32), primary_key=True, index=True),
)

# A row for each request whose claims are still provisional. See `provisional`.
holders = sa.Table(
    "holders",
    metadata,
    sa.Column("token", Name(32), primary_key=True),
    sa.Column("instances", Document, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
)

# One row: the lease of the sync that mirrors another system's fleet, and the numbers of its passes.
# `fresh_at` is when the last finished pass began. No claim takes this row.
mirror = sa.Table(
    "mirror",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("owner", Name(32), nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
    sa.Column("turns", sa.BigInteger, nullable=False),
    sa.Column("wanted", sa.BigInteger, nullable=False),
    sa.Column("begun", sa.BigInteger, nullable=False),
    sa.Column("finished", sa.BigInteger, nullable=False),
    sa.Column("fresh_at", sa.Double, nullable=False),
    sa.Column("findings", Document, nullable=False),
    sa.Column("trouble", Document),
)

# `version` is the fleet's version when the image last changed. A row is never deleted, so readers need only a cursor.
images = sa.Table(
    "images",
    metadata,
    sa.Column("name", Name(), primary_key=True),
    sa.Column("version", sa.BigInteger, nullable=False, index=True),
    sa.Column("image", Document, nullable=False),
)

node_images = sa.Table(
    "node_images",
    metadata,
    sa.Column("node_id", Id, primary_key=True, autoincrement=False),
    sa.Column("held", Document, nullable=False),
)

daemon_sets = sa.Table(
    "daemon_sets",
    metadata,
    sa.Column("name", Name(64), primary_key=True),
    sa.Column("description", Document, nullable=False),
)

host_reports = sa.Table(
    "host_reports",
    metadata,
    sa.Column("host", Name(), primary_key=True),
    sa.Column("reported_at", sa.Double, nullable=False, index=True),
)

cancelled_calls = sa.Table(
    "cancelled_calls",
    metadata,
    sa.Column("token", Name(64), primary_key=True),
    sa.Column("cancelled_at", sa.Double, nullable=False),
)

# What was lately released, so that a late copy of its request cannot bring it back.
releases = sa.Table(
    "releases",
    metadata,
    sa.Column("request_id", Name(), primary_key=True),
    sa.Column("instance", Name(), primary_key=True),
    sa.Column("released_at", sa.Double, nullable=False, index=True),
)

# The resizes, moves and the like that were lately made, so that a late copy of one is not made again.
operations = sa.Table(
    "operations",
    metadata,
    sa.Column("instance", Name(), primary_key=True),
    sa.Column("id", Name(), primary_key=True),
    sa.Column("digest", Name(32), nullable=False),
    sa.Column("done_at", sa.Double, nullable=False, index=True),
)

# Rows to lock, one for each rule that spans nodes, such as a group's. They hold no state and can be deleted.
# `parent` is set on a shard's own row of a label's scope. See `db.label_scopes`.
scopes = sa.Table(
    "scopes",
    metadata,
    sa.Column("key", Name(32), primary_key=True),
    sa.Column("turns", sa.BigInteger, nullable=False),
    sa.Column("parent", Name(32), index=True),
)

# A worker's lease, and the head of its stream in `changes`.
workers = sa.Table(
    "workers",
    metadata,
    sa.Column("shard", Name(64), primary_key=True),
    sa.Column("name", Name(), primary_key=True),
    sa.Column("owner", Name(32), nullable=False),
    sa.Column("epoch", sa.BigInteger, nullable=False),
    sa.Column("addressable", sa.Boolean, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
    sa.Column("seq", sa.BigInteger, nullable=False),
)

# The head of a shard's stream of changes that no worker made: releases, adoptions and the inventory's.
shards = sa.Table(
    "shards",
    metadata,
    sa.Column("name", Name(64), primary_key=True),
    sa.Column("seq", sa.BigInteger, nullable=False),
)

# A row per transaction and shard, listing the nodes that it changed.
changes = sa.Table(
    "changes",
    metadata,
    sa.Column("shard", Name(64), primary_key=True),
    sa.Column("stream", Name(), primary_key=True),
    sa.Column("seq", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("kind", Name(16), nullable=False),
    sa.Column("node_ids", Document, nullable=False),
)

# A row for each lot of decisions that a router wrote. See `db.history`.
history = sa.Table(
    "history",
    metadata,
    sa.Column("id", Id, primary_key=True),
    sa.Column("instances", sa.Integer, nullable=False),
    sa.Column("refusals", sa.Integer, nullable=False),
    sa.Column("checksums", Document, nullable=False),
    sa.Column("entries", Document, nullable=False),
)

processes = sa.Table(
    "processes",
    metadata,
    sa.Column("id", Name(32), primary_key=True),
    sa.Column("expires_at", sa.Double, nullable=False),
    sa.Column("profile", Document, nullable=False),
)

# One row. Whoever adds or withdraws tickets takes it first and stamps them with its `version`, so versions appear in
# order. `issued` is the last ticket's number, and `runner` holds the lease to run the queue. No claim takes this row.
queue_head = sa.Table(
    "queue_head",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("version", sa.BigInteger, nullable=False),
    sa.Column("issued", sa.BigInteger, nullable=False),
    sa.Column("runner", Name(32), nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
)

# A row for each submitted request. `decision` is its latest. `due_at` is when its incomplete gang times out, or
# else when room that it held for having waited long was taken back. `turns` only changes, to lock the row.
tickets = sa.Table(
    "tickets",
    metadata,
    sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("version", sa.BigInteger, nullable=False, index=True),
    sa.Column("status", Name(16), nullable=False),
    sa.Column("request_id", Name(), nullable=False, index=True),
    sa.Column("request", Document, nullable=False),
    sa.Column("gang_key", Name(32)),
    sa.Column("submitted_at", sa.Double, nullable=False),
    sa.Column("due_at", sa.Double),
    sa.Column("finished_at", sa.Double),
    sa.Column("attempts", sa.Integer, nullable=False),
    sa.Column("turns", sa.BigInteger, nullable=False),
    sa.Column("decision", Document),
    sa.Index("ix_tickets_status_number", "status", "number"),
    *(sparse_index("tickets", name) for name in ("gang_key", "due_at", "finished_at")),
)

# The latest ticket of each instance.
ticket_instances = sa.Table(
    "ticket_instances",
    metadata,
    sa.Column("instance", Name(), primary_key=True),
    sa.Column("ticket", sa.BigInteger, nullable=False, index=True),
)

# Room that is kept for a ticket which preempts, or else has waited long. A node's `usage` has the sum, as `held`.
reservations = sa.Table(
    "reservations",
    metadata,
    sa.Column("ticket", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("node_id", Id, primary_key=True, autoincrement=False),
    sa.Column("amounts", Document, nullable=False),
    sa.Column("preempts", sa.Boolean, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
)

# A ticket's victims. `request_id` is the victim's, and `members` is how many its disruption budget had at the time.
evictions = sa.Table(
    "evictions",
    metadata,
    sa.Column("ticket", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("instance", Name(), primary_key=True, index=True),
    sa.Column("request_id", Name(), nullable=False),
    sa.Column("victim", Document, nullable=False),
    sa.Column("gang_key", Name(32)),
    sa.Column("budget_key", Name(32)),
    sa.Column("members", sa.Integer, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
)

# Notifications that are still to be sent: a row for each transaction that caused some.
notices = sa.Table(
    "notices",
    metadata,
    sa.Column("id", Id, primary_key=True),
    sa.Column("events", Document, nullable=False),
    sqlite_autoincrement=True,
)
