"""Reads the parts of a HostState from Nova's databases with Nova's own objects, and caches them.

This code runs in a subprocess. "The worker" is the shardsched process that started it and sends it requests.
"""

from __future__ import annotations

import collections
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import nova.conf
from nova import context, objects
from nova.db.main import api, models
from nova.scheduler import host_manager

# A request with at most this many hosts bypasses the cache. Reading them takes only milliseconds, and nova-scheduler
# also reads its hosts for every request.
_FEW_HOSTS = 100
_HOSTS_PER_QUERY = 500
# A node is read again when its NodeInfo changes. Some changes in Nova do not affect the NodeInfo, so cache entries also
# expire at this age.
_MAX_AGE_SECONDS = 600


class NodeInfo(NamedTuple):
    """A compute node, as the worker describes it."""

    uuid: str
    host: str
    nodename: str
    cell_uuid: str
    report_digest: float  # Changes when the usage that the node reports changes.
    version: int  # Changes when any other attribute of the node changes.


Attributes = dict[str, Any]
# Takes a context that targets the hosts' cell, and returns each host's attributes in order.
_Read = Callable[[Any, Sequence[NodeInfo]], list[Attributes]]


class _CacheEntry(NamedTuple):
    host: NodeInfo  # The worker's description of the node when the attributes were read.
    read_at: float
    attributes: Attributes


class CellAttributeCache:
    """Caches, for each node, the attributes that `read` gets from the database of the node's cell."""

    def __init__(self, read: _Read, max_age: float, on_progress: Callable[[], None]) -> None:
        self._read, self._max_age, self._on_progress = read, max_age, on_progress
        self._entries: dict[str, _CacheEntry] = {}

    def refresh(self, hosts: Sequence[NodeInfo]) -> None:
        now = time.monotonic()
        stale_by_cell = collections.defaultdict(list)
        for host in hosts:
            entry = self._entries.get(host.uuid)
            if len(hosts) <= _FEW_HOSTS or not entry or entry.host != host or now - entry.read_at > self._max_age:
                stale_by_cell[host.cell_uuid].append(host)
        admin = context.get_admin_context()
        for cell_uuid, stale in stale_by_cell.items():
            with context.target_cell(admin, objects.CellMapping.get_by_uuid(admin, cell_uuid)) as cell:
                for start in range(0, len(stale), _HOSTS_PER_QUERY):
                    page = stale[start : start + _HOSTS_PER_QUERY]
                    for host, attributes in zip(page, self._read(cell, page)):
                        self._entries[host.uuid] = _CacheEntry(host, now, attributes)
                    self._on_progress()

    def attributes_of(self, host: NodeInfo) -> Attributes:
        return self._entries[host.uuid].attributes


class AggregateCache:
    """The cache of all aggregates.

    When the aggregates of the worker's hosts change, the caller increases `wanted_version`. The next `refresh` then
    reads the aggregates again.
    """

    def __init__(self) -> None:
        self.wanted_version = 0
        self._version, self._read_at = -1, 0.0
        self._by_host: dict[str, list[Any]] = {}

    def refresh(self, _hosts: Sequence[NodeInfo]) -> None:
        now = time.monotonic()
        if self._version < self.wanted_version or now - self._read_at > _MAX_AGE_SECONDS:
            by_host = collections.defaultdict(list)
            for aggregate in objects.AggregateList.get_all(context.get_admin_context()):
                for host in aggregate.hosts:
                    by_host[host].append(aggregate)
            self._by_host, self._version, self._read_at = by_host, self.wanted_version, now

    def attributes_of(self, host: NodeInfo) -> Attributes:
        return {"aggregates": self._by_host.get(host.host, [])}


class HostAttributeCaches:
    """Holds the cache for each attribute of a HostState.

    `on_progress` is called after each query, so that the worker does not mistake a long read for a filter that hangs.
    """

    def __init__(self, on_progress: Callable[[], None]) -> None:
        self.aggregates = AggregateCache()
        self._compute_nodes = CellAttributeCache(_read_compute_nodes, _MAX_AGE_SECONDS, on_progress)
        self._by_attribute: dict[str, AggregateCache | CellAttributeCache] = {
            "aggregates": self.aggregates,
            "instances": CellAttributeCache(_read_instances, _MAX_AGE_SECONDS, on_progress),
            # A filter may check a service's heartbeat, so services are cached for only one report interval.
            "service": CellAttributeCache(_read_services, nova.conf.CONF.report_interval, on_progress),
        }

    def cache_for(self, attribute: str) -> AggregateCache | CellAttributeCache:
        return self._by_attribute.get(attribute, self._compute_nodes)


def _read_compute_nodes(cell: Any, hosts: Sequence[NodeInfo]) -> list[Attributes]:
    """Read the nodes' attributes.

    A node that has just been deleted gets HostState's defaults. That is safe, because Placement refuses a claim on a
    deleted node.
    """
    nodes = {node.uuid: node for node in objects.ComputeNodeList.get_all_by_uuids(cell, [host.uuid for host in hosts])}
    results = []
    for host in hosts:
        state = host_manager.HostState(host.host, host.nodename, host.cell_uuid)
        state.update(compute=nodes.get(host.uuid))
        del state.aggregates, state.instances
        results.append(vars(state))
    return results


def _read_instances(cell: Any, hosts: Sequence[NodeInfo]) -> list[Attributes]:
    by_host: dict[str, dict[str, Any]] = {host.host: {} for host in hosts}
    conditions = {"host": list(by_host), "deleted": False}
    # Nova loads an instance's flavor and metadata when a filter or weigher first reads them.
    for instance in objects.InstanceList.get_by_filters(cell, conditions, expected_attrs=[]):
        by_host.setdefault(instance.host, {})[instance.uuid] = instance
    return [{"instances": by_host[host.host]} for host in hosts]


def _read_services(cell: Any, hosts: Sequence[NodeInfo]) -> list[Attributes]:
    # Query the table directly, because Nova's objects cannot look up services by a list of hosts.
    @api.pick_context_manager_reader  # type: ignore[untyped-decorator]
    def query(reader: Any) -> Any:
        services = api.model_query(reader, models.Service, read_deleted="no").filter_by(binary="nova-compute")
        return services.filter(models.Service.host.in_({host.host for host in hosts})).all()

    services = {row.host: dict(objects.Service._from_db_object(cell, objects.Service(), row)) for row in query(cell)}
    return [{"service": host_manager.ReadOnlyDict(services.get(host.host))} for host in hosts]
