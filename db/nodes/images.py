"""Stores the known images (those whose sizes the inventory lists), and the images that each node has or is pulling.

A node's images are stored separately from its attributes and usage. Reporting images therefore never conflicts with a
claim. If a claim needs no image, the node's images are not read. The lock on a node's row also protects its images.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from shardsched.db.claim_states import ClaimState
from shardsched.db.documents import decode_claim_request, encode
from shardsched.db.nodes import node_locks
from shardsched.db.schema import claims, images, node_images, nodes
from shardsched.db.sql.database import chunks, delete_among, rows_among
from shardsched.db.sql.dialects import read_clock
from shardsched.model.hosts.images import KnownImage, NodeImages, StartupEstimate, images_of
from shardsched.model.hosts.inventory import Host
from shardsched.model.hosts.plan import Plan
from shardsched.model.requests.request import Request

_decode_image = msgspec.json.Decoder(KnownImage).decode
_decode_node_images = msgspec.json.Decoder(dict[str, float]).decode


def known_since(connection: sa.Connection, version: int = 0) -> tuple[int, list[KnownImage]]:
    """Return the `version` to pass next time, and the images that were written after inventory version `version`."""
    query = sa.select(images.c.version, images.c.image).where(images.c.version > version).order_by(images.c.name)
    rows = connection.execute(query).all()
    return max((row.version for row in rows), default=version), [_decode_image(row.image) for row in rows]


def of_nodes(connection: sa.Connection, node_ids: Collection[int]) -> dict[int, NodeImages]:
    """Return each node's images. A node that has never had an image is left out."""
    rows = rows_among(connection, sa.select(node_images), node_images.c.node_id, node_ids)
    return {node_id: _decode_node_images(text) for node_id, text in rows}


def put_known(connection: sa.Connection, known_images: Sequence[KnownImage], version: int) -> tuple[int, set[str]]:
    """Add or replace images. Return how many changed, and the shards that must be notified."""
    texts = {image.name: encode(image) for image in known_images}
    stored_texts = dict(rows_among(connection, sa.select(images.c.name, images.c.image), images.c.name, texts))
    changed_names = [name for name, text in texts.items() if stored_texts.get(name) != text]
    for names in chunks(changed_names):
        connection.execute(images.delete().where(images.c.name.in_(names)))
        connection.execute(images.insert(), [{"name": it, "version": version, "image": texts[it]} for it in names])
    return len(changed_names), set(connection.scalars(sa.select(nodes.c.shard).distinct()) if changed_names else ())


def put_reported(connection: sa.Connection, hosts: Sequence[Host], hosts_to_lock: Collection[str]) -> dict[int, str]:
    """Store the images that the hosts report. Return the nodes that changed, as a mapping from node id to host.

    A host may have made its report before an instance was placed on it. An image that the report omits is therefore
    kept if it is still being pulled for one of the host's instances.

    `hosts_to_lock` are the hosts that the transaction will change later. Their nodes are locked here together with the
    reporting hosts' nodes, because locking in two steps could deadlock.
    """
    reported = {host.name: host.images for host in hosts if host.images is not None}
    if not reported:
        return {}
    query = sa.select(nodes.c.id, nodes.c.host)
    host_of = dict(rows_among(connection, query, nodes.c.host, list({*reported, *hosts_to_lock})))
    node_locks.lock(connection, host_of)
    # Each image maps to its arrival time. A reported image is already there, so its time is 0.
    after = {node_id: dict.fromkeys(reported[host], 0.0) for node_id, host in host_of.items() if host in reported}
    before = of_nodes(connection, after)
    now = read_clock(connection)
    pulling_ids = [node_id for node_id, arrivals in before.items() if any(time > now for time in arrivals.values())]
    # Listing every state lets the query use the index on state and node.
    requests = sa.select(claims.c.node_id, claims.c.request).where(claims.c.state.in_([it.value for it in ClaimState]))
    for node_id, request_json in rows_among(connection, requests, claims.c.node_id, pulling_ids):
        for name in images_of(decode_claim_request(request_json)):
            if (arrival := before[node_id].get(name, 0)) > now:
                after[node_id].setdefault(name, arrival)
    changed = {node_id: arrivals for node_id, arrivals in after.items() if arrivals != before.get(node_id, {})}
    _write(connection, changed)
    return {node_id: host_of[node_id] for node_id in changed}


def record_pulls(connection: sa.Connection, plans: Iterable[Plan], rows: Sequence[dict[str, Any]]) -> set[int]:
    """Record that each node in `plans` is pulling the images of its new instances. Return the nodes that changed.

    `rows` are the claims that are about to be inserted. The start-up estimate is added to each row here, so that a
    repeated request gets the same estimate.
    """
    estimates: dict[str, str] = {}
    arrivals_by_node: dict[int, dict[str, float]] = {}
    for plan in plans:
        if plan.selections[0].startup:
            for instance, selection in zip(plan.request.instances, plan.selections, strict=True):
                startup = selection.startup or StartupEstimate((), 0)
                estimates[instance] = encode(StartupEstimate(startup.needed, startup.seconds))
                if startup.arrival_times:
                    arrivals_by_node.setdefault(selection.node.id, {}).update(startup.arrival_times)
    if estimates:
        for row in rows:
            row["start"] = estimates.get(row["instance"])
    return _add(connection, arrivals_by_node)


def record_running(connection: sa.Connection, running: Sequence[tuple[int, Request]]) -> set[int]:
    """Record that each node already has the images of the instances that run on it. Return the nodes that changed.

    Each item of `running` is a node's id and a request whose instances run on that node. The nodes must be locked.
    """
    names = {name for _, request in running for name in images_of(request)}
    known_names = {name for (name,) in rows_among(connection, sa.select(images.c.name), images.c.name, names)}
    if not known_names:
        return set()
    arrivals: dict[int, dict[str, float]] = {}
    for node_id, request in running:
        arrivals.setdefault(node_id, {}).update(dict.fromkeys(known_names.intersection(images_of(request)), 0.0))
    return _add(connection, arrivals)


def _add(connection: sa.Connection, added: Mapping[int, NodeImages]) -> set[int]:
    """Add images to nodes, and return the nodes that changed.

    If a node already has an image or is pulling it, the stored arrival time is kept.
    """
    before = of_nodes(connection, added) if added else {}
    merged = {node_id: {**new_images, **before.get(node_id, {})} for node_id, new_images in added.items()}
    changed = {node_id: arrivals for node_id, arrivals in merged.items() if arrivals != before.get(node_id, {})}
    _write(connection, changed)
    return set(changed)


def _write(connection: sa.Connection, changed: Mapping[int, NodeImages]) -> None:
    if changed:
        delete_among(connection, node_images.c.node_id, sorted(changed))
        rows = [{"node_id": node_id, "held": encode(arrivals)} for node_id, arrivals in changed.items()]
        connection.execute(node_images.insert(), rows)
