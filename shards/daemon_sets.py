"""Keeps one instance (a daemon) of each daemon set on every matching host of a shard, as Kubernetes does."""

import functools
import logging
import secrets
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from shardsched.api.validation.runtime_classes import RuntimeClasses, with_overhead
from shardsched.conf.routing.matching import routed_shards
from shardsched.conf.settings import RouterSettings
from shardsched.db.inventory.daemon_sets import Daemon
from shardsched.db.ledger import Ledger
from shardsched.db.services.worker_registrations import WorkerRegistration
from shardsched.db.sql.database import chunks
from shardsched.engine.columns import Mask
from shardsched.engine.table.host_table import HostTable
from shardsched.model import limits
from shardsched.model.decision import Decision, Failed, Refused
from shardsched.model.errors import InvalidInput
from shardsched.model.hosts.daemon_sets import (
    daemon_set_name,
    instance_name,
    request_for,
    revision,
    should_run_on,
    should_stay_on,
)
from shardsched.model.hosts.fleet import Node, ShardDelta
from shardsched.model.hosts.inventory import DaemonSet
from shardsched.model.quotas import applicable_quotas
from shardsched.model.requests.request import Request
from shardsched.model.requests.resize import growth
from shardsched.rpc.protocol import BatchRequest
from shardsched.shards.state.shard_state import ShardState

LOG = logging.getLogger(__name__)

# Changes to hosts and daemon sets are handled at once. A periodic resync checks every host, to replace the daemons
# that were released or refused.
_RESYNC_SECONDS = 10.0

_Decide = Callable[[BatchRequest], Sequence[Decision | None]]
_CanGrow = Callable[[Daemon, DaemonSet, Node], bool]


class DaemonSetController:
    """Places missing daemons and releases unwanted ones.

    Every worker runs a controller. If two place the same daemon at once, the later request is treated as a repeat of
    the earlier one, so the daemon is placed only once.
    """

    def __init__(self, ledger: Ledger, state: ShardState) -> None:
        self._shard, self._ledger, self._state = state.shard, ledger, state
        self._is_placing = False  # Prevents recursion, because the `decide` callback calls `place` again.
        self._sets: tuple[DaemonSet, ...] | None = None
        self._resync_at: float | None = None  # None while there are no daemon sets to look after.
        self._changed_hosts: set[str] = set()
        # By daemon set: the resources of one instance, and the hosts that lack the capacity for it.
        self._without_capacity: dict[str, tuple[Mapping[str, int], frozenset[str]]] = {}
        self._last_warnings: dict[str, str] = {}
        state.delta_callbacks.append(self._on_delta)

    @property
    def has_work(self) -> bool:
        """Whether `place` may have anything to do."""
        return self._resync_at is not None

    def place(self, settings: RouterSettings, registration: WorkerRegistration, decide: _Decide) -> bool:
        """Release and place daemons, and return whether any request was decided.

        `decide` schedules a batch of requests. The worker's copy of the shard's hosts must be up to date.
        """
        if not self.has_work or self._is_placing:
            return False
        self._is_placing = True
        try:
            requests = self._reconcile(settings)
            for chunk in chunks(requests, limits.REQUESTS_PER_CALL):
                epoch = self._ledger.workers.live_worker(registration).epoch  # The worker's fencing token.
                deadline = self._ledger.now() + settings.timeout
                batch = BatchRequest(tuple(chunk), epoch, deadline, quotas=applicable_quotas(settings.quotas, chunk))
                for request, decision in zip(chunk, decide(batch), strict=True):
                    if isinstance(decision, Refused | Failed):
                        self._warn_once(request.instances[0], decision.message)
                    else:
                        self._last_warnings.pop(request.instances[0], None)
        finally:
            self._is_placing = False
        return bool(requests)

    def _on_delta(self, delta: ShardDelta) -> None:
        if delta.daemon_sets is not None and delta.daemon_sets != self._sets:
            self._sets, self._resync_at = delta.daemon_sets, 0.0
        if self._sets:
            self._changed_hosts.update(node.host for node in delta.nodes)

    def _reconcile(self, settings: RouterSettings) -> list[Request]:
        """Release the daemons that should not run, and return a request for each missing daemon that fits."""
        hosts = self._state.hosts
        is_resync = time.monotonic() >= (self._resync_at or 0.0)
        if not is_resync:
            # Between resyncs, check only the hosts that changed, and those that now have room for a missing daemon.
            for resources, full_hosts in self._without_capacity.values():
                was_full = hosts.cached((DaemonSetController, full_hosts), functools.partial(hosts.named, full_hosts))
                freed_rows = (was_full & _has_capacity(hosts, resources)).nonzero()[0].tolist()
                self._changed_hosts.update(hosts.nodes[row].host for row in freed_rows)
            if not self._changed_hosts:
                return []
        host_names = None if is_resync else self._changed_hosts
        sets, placed = self._ledger.daemon_sets.read_placed(self._shard, host_names)
        rows = range(len(hosts)) if host_names is None else hosts.named(host_names).nonzero()[0].tolist()
        nodes = {hosts.nodes[row].id: hosts.nodes[row] for row in rows} if sets else {}
        can_grow = functools.partial(self._can_grow, settings.runtime_classes)
        if unwanted := _unwanted_daemons(sets, placed, nodes, can_grow):
            self._ledger.daemon_sets.release(unwanted)
            # Refresh the table, because the replacement daemons need the freed capacity.
            self._state.refresh()
            return self._reconcile(settings)
        if is_resync:
            self._without_capacity.clear()
            self._resync_at = time.monotonic() + _RESYNC_SECONDS if self._sets else None
        placed_names = {daemon.instance for daemon in placed}
        requests = [request for each in sets for request in self._missing_daemons(each, nodes, placed_names, settings)]
        self._changed_hosts = set()
        return requests

    def _can_grow(self, classes: RuntimeClasses, daemon: Daemon, daemon_set: DaemonSet, node: Node) -> bool:
        """Return whether a daemon's new size fits. If not, the old daemon stays, so that it keeps its capacity."""
        try:
            new_size = with_overhead(request_for(daemon_set, ""), classes).resources
        except InvalidInput:
            return False
        hosts, extra = self._state.hosts, growth(daemon.resources, new_size)
        if not (fits := all(hosts.free(name)[hosts.row_of(node)] >= amount for name, amount in extra.items())):
            self._warn_once(daemon.instance, f"no capacity on {node.host} for its new size, so the old daemon stays")
        return fits

    def _missing_daemons(
        self, daemon_set: DaemonSet, nodes: Mapping[int, Node], placed_names: set[str], settings: RouterSettings
    ) -> list[Request]:
        """Return a request for each of `nodes` that should run the set's daemon, has none, and has room for one.

        `placed_names` has the names of the daemons that are placed. The hosts without room are remembered for later.
        """
        hosts, classes = self._state.hosts, settings.runtime_classes
        try:
            resources = with_overhead(request_for(daemon_set, ""), classes).resources
        except InvalidInput as error:
            self._warn_once(daemon_set.name, str(error))
            return []
        has_capacity = _has_capacity(hosts, resources)
        without_daemon = (
            node for node in nodes.values() if instance_name(daemon_set.name, node.host) not in placed_names
        )
        shards = routed_shards(settings.routes, request_for(daemon_set, ""))
        target_nodes = [node for node in without_daemon if should_run_on(daemon_set, node, shards)]
        _, full_hosts = self._without_capacity.pop(daemon_set.name, (resources, frozenset[str]()))
        newly_full = (node.host for node in target_nodes if not has_capacity[hosts.row_of(node)])
        full_hosts = (full_hosts - self._changed_hosts).union(newly_full)
        if full_hosts:
            self._without_capacity[daemon_set.name] = resources, full_hosts
            message = f"no capacity on {len(full_hosts):,} of its hosts, such as {min(full_hosts)}"
            self._warn_once(daemon_set.name, message)
        # Use a new id each time. With the id of a released daemon, the request would be rejected as a late duplicate.
        request_id = f"{revision(daemon_set)}-{secrets.token_hex(8)}"
        hosts_with_room = (node.host for node in target_nodes if node.host not in full_hosts)
        requests = (with_overhead(request_for(daemon_set, host, request_id), classes) for host in hosts_with_room)
        # If the set's route does not lead to this shard, mark the requests so that isolated hosts refuse them.
        # An isolated host accepts only the requests that are routed to its shard.
        return [request.with_unrouted_shard(None if self._shard in shards else self._shard) for request in requests]

    def _warn_once(self, subject: str, message: str) -> None:
        if self._last_warnings.get(subject) != message:
            self._last_warnings[subject] = message
            LOG.warning("Daemon set %s in the shard %s: %s", daemon_set_name(subject), self._shard, message)


def _unwanted_daemons(
    sets: Sequence[DaemonSet], placed: Sequence[Daemon], nodes: Mapping[int, Node], can_grow: _CanGrow
) -> list[Daemon]:
    """Return the daemons to release.

    A daemon is released if its set was removed, or if the set no longer matches the daemon's host. A daemon from an old
    revision of its set is released too, but only if the replacement will fit.
    """
    # A revision is a digest of the set's template. It is the prefix of the request id of each up-to-date daemon.
    revisions = {each.name: (each, revision(each)) for each in sets}

    def stays(daemon: Daemon) -> bool:
        daemon_set, current_revision = revisions.get(daemon_set_name(daemon.instance), (None, ""))
        if daemon_set is None:
            return False
        # If the node has changed since the host table was read, keep the daemon, and check it after the next refresh.
        node = nodes.get(daemon.node_id)
        if node is None or node.version != daemon.node_version:
            return True
        is_current = daemon.request_id.startswith(current_revision)
        return should_stay_on(daemon_set, node) and (is_current or not can_grow(daemon, daemon_set, node))

    return [daemon for daemon in placed if not stays(daemon)]


def _has_capacity(hosts: HostTable, resources: Mapping[str, int]) -> Mask:
    fits: Mask = np.logical_and.reduce([hosts.free(name) >= amount for name, amount in resources.items() if amount])
    return fits
