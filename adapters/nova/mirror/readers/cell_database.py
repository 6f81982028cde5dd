"""One cell's services, nodes and instances. It is read on a thread of its own, so that a dead cell delays no other."""

import datetime
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Final, NamedTuple, TypeVar

import sqlalchemy as sa

from shardsched.adapters.nova.mirror import node_attributes
from shardsched.adapters.nova.mirror.readers.change_tracker import Changes, Copy
from shardsched.adapters.nova.mirror.readers.connections import Source, table

T = TypeVar("T")

# An instance is in one of these from before the scheduler is asked until it has its new flavor, or has failed to.
_RESIZING: Final = ("resize_prep", "resize_migrating", "resize_migrated", "resize_finish")

services = table("services", "id host binary disabled forced_down last_seen_up created_at version deleted")
IS_COMPUTE: Final = (services.c.binary == "nova-compute") & (services.c.deleted == 0)
_nodes = table("compute_nodes", " ".join(("id", "deleted", *node_attributes.COLUMNS)))
_instances = table("instances", "id uuid host node project_id image_ref task_state hidden deleted")
_metadata = table("instance_system_metadata", "id instance_uuid key value deleted")


class Touched(NamedTuple):
    """By uuid. `recounted` are the nodes of which only the gauges may have changed."""

    nodes: set[str]
    recounted: set[str]
    instances: set[str]


class Reading(NamedTuple):
    services: Changes
    nodes: Changes
    instances: Changes
    images: Changes
    image_ids: Changes


class CellCopy:
    """Only the thread that runs the passes may use it, apart from `read`."""

    def __init__(self, source: Source, service_down_time: int) -> None:
        self.source = source
        self._down_time = datetime.timedelta(seconds=service_down_time)
        service, instance = services.c, _instances.c
        last_seen = sa.func.coalesce(service.last_seen_up, service.created_at)
        # The time of a heartbeat is not copied, only whether it is recent, so a heartbeat changes nothing.
        up = last_seen.between(sa.bindparam("earliest"), sa.bindparam("latest")).label("up")
        columns = [service.host, service.disabled, service.forced_down, service.version, up]
        self._services = Copy(service.id, columns, IS_COMPUTE)
        self._nodes = Copy(_nodes.c.id, [_nodes.c[name] for name in node_attributes.COLUMNS], _nodes.c.deleted == 0)
        resizing = instance.task_state.in_(_RESIZING).label("resizing")
        # During a resize across cells the instance is in both, and hidden in the one that it does not run in.
        visible = instance.hidden.is_(None) | (instance.hidden == sa.false())
        columns = [instance.uuid, instance.host, instance.node, instance.project_id, resizing]
        witnesses = [instance.host, instance.node, resizing]
        self._instances = Copy(instance.id, columns, instance.deleted == 0, visible, witnesses=witnesses)
        entry = _metadata.c
        of_image = entry["key"].startswith("image_", autoescape=True)
        self._images = Copy(entry.id, [entry.instance_uuid, entry["key"], entry.value], entry.deleted == 0, of_image)
        self._image_ids = Copy(instance.id, [instance.uuid, instance.image_ref], instance.deleted == 0, visible)
        self.image_ids: dict[str, str] = {}
        self.services: dict[str, Any] = {}
        self.nodes: dict[str, Any] = {}
        self.instances: dict[str, Any] = {}
        self.nodes_of: dict[str, set[str]] = {}
        self.node_named: dict[tuple[str, str], str] = {}
        self.oldest_version: int | None = None
        self.instances_on: dict[str, set[str]] = {}
        self.images: dict[str, dict[str, str]] = {}

    def read(self, answered: threading.Event, *, with_images: bool) -> Reading:
        def read(connection: sa.Connection) -> Reading:
            answered.set()
            now = datetime.datetime.now(datetime.UTC).replace(tzinfo=None)
            window = {"earliest": now - self._down_time, "latest": now + self._down_time}
            return Reading(
                self._services.changes(connection, window),
                self._nodes.changes(connection),
                self._instances.changes(connection),
                self._images.changes(connection) if with_images else Changes(),
                self._image_ids.changes(connection) if with_images else Changes(),
            )

        return self.source.snapshot(read)

    def accept(self, reading: Reading, touched: Touched) -> None:
        before, after = self._nodes.update(reading.nodes)
        _reindex(self.nodes, self.nodes_of, before, after)
        for row in before:
            self.node_named.pop((row.host, row.hypervisor_hostname), None)
        self.node_named.update(((row.host, row.hypervisor_hostname), row.uuid) for row in after)
        touched.nodes.update(row.uuid for row in (*before, *after))
        before, after = self._services.update(reading.services)
        if before or after:
            self.services = {row.host: row for row in self._services.rows.values()}
            versions = [row.version or 0 for row in self.services.values() if not row.forced_down]
            self.oldest_version = min(versions, default=None)
        touched.nodes.update(uuid for row in (*before, *after) for uuid in self.nodes_of.get(row.host, ()))
        before, after = self._instances.update(reading.instances)
        _reindex(self.instances, self.instances_on, before, after)
        touched.instances.update(row.uuid for row in (*before, *after))
        hosts = {row.host for row in (*before, *after)} if self.images or self.image_ids else set()
        before, after = self._images.update(reading.images)
        for row in before:
            self.images[row.instance_uuid].pop(row.key, None)
            if not self.images[row.instance_uuid]:
                del self.images[row.instance_uuid]
        for row in after:
            self.images.setdefault(row.instance_uuid, {})[row.key] = row.value
        hosts.update(found.host for row in (*before, *after) if (found := self.instances.get(row.instance_uuid)))
        before, after = self._image_ids.update(reading.image_ids)
        for row in before:
            self.image_ids.pop(row.uuid, None)
        self.image_ids.update((row.uuid, row.image_ref) for row in after if row.image_ref)
        hosts.update(found.host for row in (*before, *after) if (found := self.instances.get(row.uuid)))
        touched.recounted.update(uuid for host in hosts for uuid in self.nodes_of.get(host, ()))


def in_background(work: Callable[[], T]) -> Future[T]:
    """Not in a pool, whose threads would keep the process from ending while a database hangs."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _reindex(by_uuid: dict[str, Any], by_host: dict[str, set[str]], before: Any, after: Any) -> None:
    for row in before:
        by_uuid.pop(row.uuid, None)
        by_host[row.host].discard(row.uuid)
    for row in after:
        by_uuid[row.uuid] = row
        by_host.setdefault(row.host, set()).add(row.uuid)
