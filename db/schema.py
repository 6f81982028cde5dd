"""The tables of the ledger (the scheduler's database). Times are seconds since the epoch, on the database's clock.

A `Document` column holds text of any length, usually JSON. Several tables have a counter named `turns`. A transaction
increments it just to lock the row, because on Galera two transactions conflict only if both write the same row.
"""

from typing import Any

import sqlalchemy as sa

from shardsched.db.types import Document, Id, Name, sparse_index

REVISION = "0006"
VERSION_TABLE = "shardsched_version"

metadata = sa.MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "fk": "fk_%(table_name)s_%(column_0_N_name)s",
    }
)


def _table(name: str, *columns_and_indexes: sa.schema.SchemaItem, **options: Any) -> sa.Table:
    return sa.Table(name, metadata, *columns_and_indexes, **options)


# One row, with the version of the whole inventory. Every change to the inventory first increments the version, which
# locks the row. Transactions that write claims do not lock it.
fleet = _table(
    "fleet",
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("version", sa.BigInteger, nullable=False),
)

# The compute nodes. `shard` is derived from the host's aggregates by `aggregates.shard_of`. It is stored in this row
# because a transaction that claims the node must conflict with one that changes the node's shard. On Galera, they
# conflict only if both write the same row.
nodes = _table(
    "nodes",
    sa.Column("id", Id, primary_key=True),
    sa.Column("uuid", Name(36), nullable=False, unique=True),
    sa.Column("host", Name(), nullable=False),
    sa.Column("name", Name(), nullable=False),
    sa.Column("cell", Name(), nullable=False),
    sa.Column("shard", Name(64), nullable=False, index=True),
    sa.Column("enabled", sa.Boolean, nullable=False),
    # The fleet's version at the last change to this row. Changes to `usage` do not count.
    sa.Column("version", sa.BigInteger, nullable=False),
    sa.Column("resources", Document, nullable=False),
    sa.Column("facts", Document, nullable=False),  # A `NodeAttributes`.
    sa.Column("usage", Document, nullable=False),  # A `NodeUsage`, which sums the node's claims.
    sa.Column("topology", Document),  # The NUMA `Topology`.
    # The node's nested providers, and their uuids. The uuids have their own column, so that nodes with identical
    # providers have equal `children`, and can share cached search results.
    sa.Column("children", Document),
    sa.Column("child_uuids", Document),
    sa.UniqueConstraint("host", "name"),
    sqlite_autoincrement=True,
)

aggregates = _table(
    "aggregates",
    sa.Column("id", Id, primary_key=True),
    sa.Column("name", Name(), nullable=False, unique=True),
    sa.Column("uuid", Name(36)),
)

aggregate_hosts = _table(
    "aggregate_hosts",
    sa.Column("aggregate_id", Id, sa.ForeignKey("aggregates.id"), primary_key=True),
    sa.Column("host", Name(), primary_key=True, index=True),
)

aggregate_metadata = _table(
    "aggregate_metadata",
    sa.Column("aggregate_id", Id, sa.ForeignKey("aggregates.id"), primary_key=True),
    sa.Column("key", Name(), primary_key=True, index=True),
    sa.Column("value", Document, nullable=False),
)

# A claim records that an instance uses capacity on a node. `slot` tells an instance's claims apart (see
# `db.claim_states`). A hold is a temporary claim that reserves capacity while an allocation is made in another system,
# such as Placement. A hold's slot is its request's fingerprint. A claim copied from Nova has the slot "on <node id>".
claims = _table(
    "claims",
    sa.Column("instance", Name(), primary_key=True),
    sa.Column("slot", Name(40), primary_key=True, server_default=""),
    sa.Column("state", Name(8), nullable=False, server_default="placed"),
    sa.Column("node_id", Id, nullable=False),
    sa.Column("request_id", Name(), nullable=False),
    sa.Column("fingerprint", Name(32), nullable=False),  # A digest that is equal for repeats of the request.
    # `Request.shape`, the request's JSON without its id and instance names.
    sa.Column("request", Document, nullable=False),
    # The key of the instance's server group, and the group's policy as text.
    sa.Column("group_key", Name(32)),
    sa.Column("group_rule", Name(340)),
    # The key of the instance's label set in `kinds`.
    sa.Column("kind", Name(32)),
    # The node's `version` when it was claimed, which tells the audit whether the node's attributes have changed since.
    sa.Column("node_version", sa.BigInteger),
    sa.Column("alternates", Document, nullable=False),  # The names of the alternate hosts.
    # True if the instance was adopted (found already running), was forced onto its host, or joined an affinity group
    # that was already split. The audit does not count its violations as faults.
    sa.Column("excused", sa.Boolean, nullable=False),
    sa.Column("alternate_ids", Document),  # The node ids of a hold's alternates.
    # The amounts that the claim uses on its node, if they differ from its request.
    sa.Column("charge", Document),
    # The CPUs, memory pages and devices that are assigned to the instance. They count as used regardless of `charge`.
    sa.Column("assignment", Document),
    sa.Column("expires_at", sa.Double),
    # The number of the last sync pass (see `mirror`) that had begun when the hold was confirmed. Only a later pass is
    # sure to see the allocation in Placement, so only a later pass may change the hold.
    sa.Column("after_pass", sa.BigInteger),
    sa.Column("start", Document),  # A `StartupEstimate`.
    sa.Column("tally", Name(32)),  # A digest of the project and the amounts. See `db.claims.quotas`.
    sparse_index("claims", "tally"),
    # A `ChangeNote`, once the instance has been resized or moved.
    sa.Column("note", Document),
    sa.Column("holder", Name(32)),  # The claim is provisional while the table `holders` has this token.
    sa.Column("priority", sa.Integer, nullable=False, server_default="0"),
    sa.Column("gang_key", Name(32)),
    sa.Column("budget_key", Name(32)),  # The key of the instance's disruption budget.
    sparse_index("claims", "gang_key"),
    sparse_index("claims", "budget_key"),
    sa.Index("ix_claims_state_node_id", "state", "node_id"),
    # These two indexes cover everything that `MemberCache` reads.
    sparse_index("claims", "group_key", "group_rule", "excused", "node_id"),
    sparse_index("claims", "kind", "node_id"),
)

# `kinds` has each distinct set of instance labels, and `kind_tags` indexes those sets, so that a label selector can
# find the sets that match it. See `db.affinity.label_index`.
kinds = _table(
    "kinds",
    sa.Column("key", Name(32), primary_key=True),
    sa.Column("description", Document, nullable=False),
)

kind_tags = _table(
    "kind_tags",
    sa.Column("tag", Name(32), primary_key=True),
    sa.Column("kind", Name(32), primary_key=True, index=True),
)

# A row for each request that has provisional claims (its plugins are still running). See `db.claims.provisional`.
holders = _table(
    "holders",
    sa.Column("token", Name(32), primary_key=True),
    sa.Column("instances", Document, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
)

# One row, with the state of the sync service, which copies Nova's databases in numbered passes. `owner` and
# `expires_at` are the lease of the service's leader. No claim locks this row.
mirror = _table(
    "mirror",
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("owner", Name(32), nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
    sa.Column("turns", sa.BigInteger, nullable=False),
    # The numbers of the last pass that was requested, the last that began and the last that finished.
    sa.Column("wanted", sa.BigInteger, nullable=False),
    sa.Column("begun", sa.BigInteger, nullable=False),
    sa.Column("finished", sa.BigInteger, nullable=False),
    # Like `wanted` and `finished`, but only for full passes, which also read the instances and the compute nodes.
    sa.Column("wanted_full", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("finished_full", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("fresh_at", sa.Double, nullable=False),  # The start time of the last full pass that finished.
    sa.Column("findings", Document, nullable=False),  # A `SyncFindings`.
    sa.Column("trouble", Document),  # The error message, if the last pass failed.
)

# The known images. `version` is the fleet's version when the image last changed. No image is ever removed, so a reader
# stays up to date by reading only the rows whose `version` is higher than any that it has seen.
images = _table(
    "images",
    sa.Column("name", Name(), primary_key=True),
    sa.Column("version", sa.BigInteger, nullable=False, index=True),
    sa.Column("image", Document, nullable=False),
)

node_images = _table(
    "node_images",
    sa.Column("node_id", Id, primary_key=True, autoincrement=False),
    sa.Column("held", Document, nullable=False),  # The arrival time of each image on the node.
)

daemon_sets = _table(
    "daemon_sets",
    sa.Column("name", Name(64), primary_key=True),
    sa.Column("description", Document, nullable=False),
)

# When each host last reported. See `db.inventory.host_reports`.
host_reports = _table(
    "host_reports",
    sa.Column("host", Name(), primary_key=True),
    sa.Column("reported_at", sa.Double, nullable=False, index=True),
)

# The measured load of nodes. It is stale after `expires_at`. No claim reads or locks these rows.
node_loads = _table(
    "node_loads",
    sa.Column("node_id", Id, primary_key=True, autoincrement=False),
    sa.Column("measured_at", sa.Double, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
    sa.Column("summary", Document, nullable=False),  # A `NodeLoad`.
    sa.Column("history", Document, nullable=False),  # A `LoadHistory`.
)

# RPC calls that their callers have abandoned. See `db.services.cancellation`.
cancelled_calls = _table(
    "cancelled_calls",
    sa.Column("token", Name(64), primary_key=True),
    sa.Column("cancelled_at", sa.Double, nullable=False),
)

# The parts of RPC messages that are too large for the broker. See `rpc.large_messages`.
message_parts = _table(
    "message_parts",
    sa.Column("token", Name(32), primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("text", Document, nullable=False),
    sa.Column("stored_at", sa.Double, nullable=False),
)

# Recent releases, so that a delayed duplicate of a request cannot place its instance again.
releases = _table(
    "releases",
    sa.Column("request_id", Name(), primary_key=True),
    sa.Column("instance", Name(), primary_key=True),
    sa.Column("released_at", sa.Double, nullable=False, index=True),
)

# Recent resizes, moves, confirmations and reverts, so that a delayed duplicate is not applied again.
operations = _table(
    "operations",
    sa.Column("instance", Name(), primary_key=True),
    sa.Column("id", Name(), primary_key=True),
    sa.Column("digest", Name(32), nullable=False),
    sa.Column("done_at", sa.Double, nullable=False, index=True),
)

# Rows that exist only to be locked, one for each server group, label or quota. They hold no state and can be deleted.
# A label also has one child row for each shard. A child's `parent` is the key of the label's own row.
# See `db.affinity.label_index`.
scopes = _table(
    "scopes",
    sa.Column("key", Name(32), primary_key=True),
    sa.Column("turns", sa.BigInteger, nullable=False),
    sa.Column("parent", Name(32), index=True),
)

# Each worker's registration (see `db.services.worker_registrations`). `seq` is the number of the last entry that the
# worker wrote to `changes`.
workers = _table(
    "workers",
    sa.Column("shard", Name(64), primary_key=True),
    sa.Column("name", Name(), primary_key=True),
    sa.Column("owner", Name(32), nullable=False),
    sa.Column("epoch", sa.BigInteger, nullable=False),  # The worker's fencing token.
    sa.Column("addressable", sa.Boolean, nullable=False),  # True if routers may send work to the worker.
    sa.Column("expires_at", sa.Double, nullable=False),
    sa.Column("seq", sa.BigInteger, nullable=False),
)

# Each shard has its own stream (a numbered sequence of entries) in the table `changes`. That stream records releases
# and other changes that are not made by a worker. `seq` is the number of the stream's last entry.
shards = _table(
    "shards",
    sa.Column("name", Name(64), primary_key=True),
    sa.Column("seq", sa.BigInteger, nullable=False),
)

# The changelog. A row lists the nodes that one transaction changed in one shard. See `db.nodes.changelog`.
changes = _table(
    "changes",
    sa.Column("shard", Name(64), primary_key=True),
    sa.Column("stream", Name(), primary_key=True),
    sa.Column("seq", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("kind", Name(16), nullable=False),
    sa.Column("node_ids", Document, nullable=False),
)

# A row for each batch of decisions that a router wrote. See `db.history`.
history = _table(
    "history",
    sa.Column("id", Id, primary_key=True),
    sa.Column("instances", sa.Integer, nullable=False),
    sa.Column("refusals", sa.Integer, nullable=False),
    sa.Column("checksums", Document, nullable=False),  # One for each request id and instance name, for searches.
    sa.Column("entries", Document, nullable=False),
)

# The running routers and workers, for operators.
processes = _table(
    "processes",
    sa.Column("id", Name(32), primary_key=True),
    sa.Column("expires_at", sa.Double, nullable=False),
    sa.Column("profile", Document, nullable=False),  # A `ProcessInfo`.
)

# One row, with the state of the request queue. A transaction that adds or cancels tickets (queued requests) first
# increments `version`, and then copies it to those tickets. The increment locks this row, so versions become visible in
# order. `issued` is the last ticket's number. `runner` is the router that runs the queue, until `expires_at`. No claim
# locks this row.
queue_head = _table(
    "queue_head",
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("version", sa.BigInteger, nullable=False),
    sa.Column("issued", sa.BigInteger, nullable=False),
    sa.Column("runner", Name(32), nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
)

# A ticket is a request that was submitted to the queue. `decision` is the result of its latest attempt.
tickets = _table(
    "tickets",
    sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("version", sa.BigInteger, nullable=False, index=True),
    sa.Column("status", Name(16), nullable=False),
    sa.Column("request_id", Name(), nullable=False, index=True),
    sa.Column("request", Document, nullable=False),
    sa.Column("gang_key", Name(32)),
    sa.Column("submitted_at", sa.Double, nullable=False),
    # For a member of an incomplete gang, the time at which the gang times out. The column has a second use. A request
    # that waits too long gets capacity set aside (see `reservations`). If that reservation expires, the column records
    # when, and the wait for the request's next reservation counts from then.
    sa.Column("due_at", sa.Double),
    sa.Column("finished_at", sa.Double),
    sa.Column("attempts", sa.Integer, nullable=False),
    sa.Column("turns", sa.BigInteger, nullable=False),
    sa.Column("decision", Document),
    sa.Index("ix_tickets_status_number", "status", "number"),
    *(sparse_index("tickets", name) for name in ("gang_key", "due_at", "finished_at")),
)

# The latest ticket of each instance.
ticket_instances = _table(
    "ticket_instances",
    sa.Column("instance", Name(), primary_key=True),
    sa.Column("ticket", sa.BigInteger, nullable=False, index=True),
)

# Capacity that is set aside (nominated) for a ticket, because the ticket preempts instances or has waited too long.
# A node's `usage` has the sum of its reservations.
reservations = _table(
    "reservations",
    sa.Column("ticket", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("node_id", Id, primary_key=True, autoincrement=False),
    sa.Column("amounts", Document, nullable=False),
    sa.Column("preempts", sa.Boolean, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
)

# The instances that a ticket preempts (its victims). `request_id` is the victim's request. `members` is the number of
# instances that shared the victim's disruption budget when the victim was chosen.
evictions = _table(
    "evictions",
    sa.Column("ticket", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("instance", Name(), primary_key=True, index=True),
    sa.Column("request_id", Name(), nullable=False),
    sa.Column("victim", Document, nullable=False),
    sa.Column("gang_key", Name(32)),
    sa.Column("budget_key", Name(32)),
    sa.Column("members", sa.Integer, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
)

# Notifications that have not been sent yet. A row has the notifications of one transaction.
notices = _table(
    "notices",
    sa.Column("id", Id, primary_key=True),
    sa.Column("events", Document, nullable=False),
    sqlite_autoincrement=True,
)

# The moves that `drain` and `rebalance` started. The columns are the fields of a `MoveRecord`.
moves = _table(
    "moves",
    sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("instance", Name(), nullable=False),
    sa.Column("source", Name(), nullable=False),
    sa.Column("destination", Name(), nullable=False),
    sa.Column("reason", Name(), nullable=False),
    sa.Column("detail", Document, nullable=False),
    sa.Column("is_live", sa.Boolean, nullable=False),
    sa.Column("project", Name()),
    sa.Column("flavor", Name()),
    sa.Column("status", Name(16), nullable=False),
    sa.Column("message", Document, nullable=False),
    sa.Column("started_at", sa.Double, nullable=False),
    sa.Column("deadline", sa.Double, nullable=False),
    sa.Column("ended_at", sa.Double, index=True),
    sa.Column("request_id", Name()),
    sa.Column("called_at", sa.Double),  # When Nova was last asked to confirm or abort the migration.
    sa.Column("cell", Name(), nullable=False),
    sa.Column("previous_migration", sa.BigInteger, nullable=False),
)
