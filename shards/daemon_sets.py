"""Keeping one instance of each daemon set on each of a shard's hosts that it matches."""

import functools
import logging
import secrets
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from shardsched.api.validation.runtime_classes import RuntimeClasses, with_overhead
from shardsched.conf.settings import RouterSettings
from shardsched.db.inventory.daemon_sets import Daemon
from shardsched.db.ledger import Ledger
from shardsched.db.services.worker_registrations import WorkerRegistration
from shardsched.db.sql.database import chunks
from shardsched.engine.table.columns import Mask
from shardsched.engine.table.host_table import HostTable
from shardsched.model import daemon_sets as rules
from shardsched.model import limits
from shardsched.model.decision import Decision, Failed, Refused
from shardsched.model.errors import InvalidInput
from shardsched.model.fleet import Node, ShardDelta
from shardsched.model.inventory import DaemonSet
from shardsched.model.quotas import binding
from shardsched.model.request import Request
from shardsched.model.resize import growth
from shardsched.rpc.protocol import BatchRequest
from shardsched.shards.state import ShardState

LOG = logging.getLogger(__name__)

# Changes to hosts and to sets are acted on at once. This is for instances that were released or refused.
_REVIEW_SECONDS = 10.0


class DaemonSetController:
    """Every worker of a shard has one. Where two race, the second finds its request a repeat."""

    def __init__(self, shard: str, ledger: Ledger, state: ShardState) -> None:
        self._shard, self._ledger, self._state = shard, ledger, state
        self._is_placing = False
        self._sets: tuple[DaemonSet, ...] | None = None
        self._review_at: float | None = None
        self._changed: set[str] = set()
        # By set, what an instance takes and the hosts that have no room for it.
        self._short: dict[str, tuple[Mapping[str, int], frozenset[str]]] = {}
        self._troubles: dict[str, str] = {}
        state.watchers.append(self._note)

    @property
    def is_minding(self) -> bool:
        """Whether `place` may have anything to do."""
        return self._review_at is not None

    def place(
        self,
        settings: RouterSettings,
        lease: WorkerRegistration,
        decide: Callable[[BatchRequest], Sequence[Decision | None]],
    ) -> bool:
        """Bring the instances into line, and say whether any were decided. The table must be fresh."""
        if self._review_at is None or self._is_placing:
            return False
        self._is_placing = True
        try:
            requests = self._due(self._state.hosts, settings.runtime_classes)
            for some in chunks(requests, limits.REQUESTS_PER_CALL):
                epoch, deadline = self._ledger.leases.current(lease).epoch, self._ledger.now() + settings.timeout
                batch = BatchRequest(tuple(some), epoch, deadline, quotas=binding(settings.quotas, some))
                for request, answer in zip(some, decide(batch), strict=True):
                    self._answered(request, answer)
        finally:
            self._is_placing = False
        return bool(requests)

    def _note(self, delta: ShardDelta) -> None:
        if delta.daemon_sets is not None and delta.daemon_sets != self._sets:
            self._sets, self._review_at = delta.daemon_sets, 0.0
        if self._sets:
            self._changed.update(node.host for node in delta.nodes)

    def _due(self, hosts: HostTable, classes: RuntimeClasses) -> list[Request]:
        """Free the instances that should go, and give a request for each that is missing and has room."""
        is_review = time.monotonic() >= (self._review_at or 0.0)
        for resources, short in () if is_review else self._short.values():
            fitting = hosts.from_facts((DaemonSetController, short), functools.partial(hosts.named, short))
            self._changed.update(_hosts_at(hosts, fitting & _has_room(hosts, resources)))
        if not (is_review or self._changed):
            return []
        among = None if is_review else self._changed
        sets, placed = self._ledger.daemon_sets.placed(self._shard, among)
        rows = range(len(hosts)) if among is None else hosts.named(among).nonzero()[0].tolist()
        nodes = {hosts.nodes[row].id: hosts.nodes[row] for row in rows} if sets else {}
        if going := _unwanted(sets, placed, nodes, functools.partial(self._can_grow, hosts, classes)):
            self._ledger.daemon_sets.retire(going)
            # Their successors need the room.
            self._state.refresh()
            return self._due(hosts, classes)
        if is_review:
            self._short.clear()
            self._review_at = time.monotonic() + _REVIEW_SECONDS if self._sets else None
        present = {daemon.instance for daemon in placed}
        requests = [request for each in sets for request in self._missing(each, hosts, nodes, present, classes)]
        self._changed = set()
        return requests

    def _can_grow(self, hosts: HostTable, classes: RuntimeClasses, daemon: Daemon, into: DaemonSet, node: Node) -> bool:
        """If not, it keeps what it has, or others would take that too."""
        try:
            wanted = with_overhead(rules.request_for(into, ""), classes).resources
        except InvalidInput:
            return False
        more = growth(daemon.resources, wanted)
        if not (fits := all(hosts.free(name)[hosts.row_of(node)] >= amount for name, amount in more.items())):
            self._complain(daemon.instance, f"no room on {node.host} for its new size, so the old one stays")
        return fits

    def _answered(self, request: Request, answer: Decision | None) -> None:
        if isinstance(answer, Refused | Failed):
            self._complain(request.instances[0], answer.message)
        else:
            self._troubles.pop(request.instances[0], None)

    def _missing(
        self,
        daemons: DaemonSet,
        hosts: HostTable,
        nodes: Mapping[int, Node],
        present: set[str],
        classes: RuntimeClasses,
    ) -> list[Request]:
        try:
            resources = with_overhead(rules.request_for(daemons, ""), classes).resources
        except InvalidInput as error:
            self._complain(daemons.name, str(error))
            return []
        room = _has_room(hosts, resources)
        lacking = [
            node
            for node in nodes.values()
            if rules.instance_name(daemons.name, node.host) not in present and rules.wants(daemons, node)
        ]
        _, short = self._short.pop(daemons.name, (resources, frozenset[str]()))
        short = (short - self._changed).union(node.host for node in lacking if not room[hosts.row_of(node)])
        if short:
            self._short[daemons.name] = resources, short
            self._complain(daemons.name, f"no room on {len(short):,} of its hosts, such as {min(short)}")
        # A new id each time, or one that was released would be taken for a late copy.
        request_id = f"{rules.edition(daemons)}-{secrets.token_hex(8)}"
        fitting = (node.host for node in lacking if node.host not in short)
        return [with_overhead(rules.request_for(daemons, host, request_id), classes) for host in fitting]

    def _complain(self, subject: str, trouble: str) -> None:
        if self._troubles.get(subject) != trouble:
            self._troubles[subject] = trouble
            LOG.warning("Daemon set %s in the shard %s: %s", rules.set_name(subject), self._shard, trouble)


def _unwanted(
    sets: Sequence[DaemonSet],
    placed: Sequence[Daemon],
    nodes: Mapping[int, Node],
    can_grow: Callable[[Daemon, DaemonSet, Node], bool],
) -> list[Daemon]:
    editions = {each.name: (each, rules.edition(each)) for each in sets}

    def stays(daemon: Daemon) -> bool:
        daemons, edition = editions.get(rules.set_name(daemon.instance), (None, ""))
        if daemons is None:
            return False
        # A node that has changed since the table was read is judged once the table shows that.
        node = nodes.get(daemon.node_id)
        if node is None or node.version != daemon.version:
            return True
        is_current = daemon.request_id.startswith(edition)
        return rules.keeps(daemons, node) and (is_current or not can_grow(daemon, daemons, node))

    return [daemon for daemon in placed if not stays(daemon)]


def _has_room(hosts: HostTable, resources: Mapping[str, int]) -> Mask:
    room: Mask = np.logical_and.reduce([hosts.free(name) >= amount for name, amount in resources.items() if amount])
    return room


def _hosts_at(hosts: HostTable, mask: Mask) -> list[str]:
    return [hosts.nodes[row].host for row in mask.nonzero()[0].tolist()]
