"""The ledger as the rest of the product sees it. Each method is a transaction or a read, and is safe to repeat."""

import copy
import functools
import itertools
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from shardsched.db import scratch
from shardsched.db.affinity import counts
from shardsched.db.affinity.host_label_cache import HostLabelCache
from shardsched.db.affinity.member_cache import MemberCache
from shardsched.db.claims import adopt, commit, confirm, insert, quotas, release, status
from shardsched.db.claims.holds import Holds
from shardsched.db.claims.optimistic import OptimisticClaim
from shardsched.db.claims.provisional import ProvisionalClaims
from shardsched.db.feed.shard_view import ShardView
from shardsched.db.inventory import aggregates, numa, updates
from shardsched.db.inventory.daemon_sets import DaemonSets
from shardsched.db.mirror.state import MirrorState
from shardsched.db.queue import disruptions, tickets
from shardsched.db.queue.history import with_tickets
from shardsched.db.queue.store import QueueStore
from shardsched.db.reporting import audit, listings
from shardsched.db.reporting.history import History, HistoryEntry
from shardsched.db.services import cancellation, cleanup
from shardsched.db.services.processes import Processes
from shardsched.db.services.worker_registrations import WorkerRegistrations
from shardsched.db.sql.database import Database, chunks
from shardsched.db.sql.dialects import read_clock
from shardsched.model import limits
from shardsched.model.batching import leading_batch
from shardsched.model.decision import Decision, Failed, Placed
from shardsched.model.errors import InvalidInput
from shardsched.model.fleet import GroupMembers, Plan
from shardsched.model.history import Account
from shardsched.model.inventory import Aggregate, Inventory, Membership
from shardsched.model.labels.topology_counts import TopologyCounts
from shardsched.model.listings import Allocation, HostCpus, HostRow, Page, Released, Removed, Reported
from shardsched.model.numa.topology import PoolSizes
from shardsched.model.queue.disruption_budgets import DisruptionStatus
from shardsched.model.queue.tickets import Waiter
from shardsched.model.quotas import Quotas, QuotaUsage
from shardsched.model.request import Request
from shardsched.model.resize import ConfirmOrRevert

# Rolls grow with each kind and group that they are asked about.
_ROLLS_SECONDS = 10.0
_THROUGH_NOVA = {
    "schedule": ("schedule", "server create"),
    "submit": ("submit", "server create"),
    "cancel": ("cancel", "server delete"),
    "pending": ("pending", "server list --status BUILD"),
    "outcome": ("outcome", "server show"),
    "adopt": ("adopt", "server create"),
    "release": ("release", "server delete"),
    "resize": ("resize", "server resize"),
    "move": ("move", "server migrate"),
    "reschedule": ("reschedule", "server evacuate"),
    "confirm": ("confirm", "server migration confirm"),
    "revert": ("revert", "server migration revert"),
    "report": ("report (inventory load)", "aggregate set"),
    "enable": ("host enable", "compute service set --enable"),
    "disable": ("host disable", "compute service set --disable"),
    "remove": ("remove (host remove)", "compute service delete"),
}


def refusal_in_nova_mode(action: str) -> InvalidInput:
    """`action` is a key of `_THROUGH_NOVA`."""
    name, instead = _THROUGH_NOVA[action]
    return InvalidInput(f"{name} is refused in Nova mode, where the fleet is Nova's; use `openstack {instead}`")


class Ledger:
    """Every method raises Unreachable when the database is away. Names and inventories must have been validated.

    A ledger that is `mirrored` is a copy of Nova's fleet, which only the sync and holds may change.
    `clock` is the time of day by which workers tell whether an image has arrived.
    """

    def __init__(self, database: Database, *, mirrored: bool = False, clock: Callable[[], float] = time.time) -> None:
        self._database, self._clock = database, clock
        self._atlas = HostLabelCache()
        self.mirrored = mirrored
        self.leases = WorkerRegistrations(database)
        self.daemon_sets = DaemonSets(database)
        self.history = History(database)
        self.processes = Processes(database)
        self.holds = Holds(database, mirrored=mirrored)
        self.provisional = ProvisionalClaims(database)
        self.mirror = MirrorState(database)

    @property
    def queue(self) -> QueueStore:
        return QueueStore(self._database, self._atlas)

    def require_own(self, action: str) -> None:
        """Raises InvalidInput in a mirror."""
        if self.mirrored:
            raise refusal_in_nova_mode(action)

    def on_behalf_of(self, call: str | None) -> "Ledger":
        """A ledger whose changes raise Abandoned if that copy of a call has been cancelled."""
        if call is None:
            return self
        ledger = copy.copy(self)
        ledger._database = self._database.checked_by(functools.partial(cancellation.require_wanted, token=call))
        return ledger

    def cancel(self, calls: Sequence[str]) -> None:
        cancellation.cancel(self._database, calls)

    def cancelled(self) -> frozenset[str]:
        return self._database.read(cancellation.cancelled)

    def now(self) -> float:
        return self._database.read(read_clock)

    def view(self, shard: str) -> ShardView:
        return ShardView(self._database, shard, self._clock)

    def rolls(self, last: MemberCache | None = None) -> MemberCache:
        """For a batch's `members`, `census` and `claim`, so that they need not each read the same.

        The `last` batch's serve again while they are young, but not in a mirror, where they would seldom hold.
        """
        if last and not self.mirrored and time.monotonic() < last.made_at + _ROLLS_SECONDS:
            return last
        return MemberCache(self._atlas)

    def members(self, requests: Sequence[Request], rolls: MemberCache | None = None) -> dict[str, GroupMembers]:
        """Where the requests' groups are, by `Request.group_key`."""
        if not any(request.group for request in requests):
            return {}
        return self._database.read(lambda connection: counts.members(connection, requests, rolls or self.rolls()))

    def census(
        self, requests: Sequence[Request], members: Mapping[str, GroupMembers], rolls: MemberCache
    ) -> TopologyCounts:
        """The instances that the requests' rules speak of, and those whose rules speak of them."""
        if not any(request.has_neighbours for request in requests):
            return TopologyCounts()
        return self._database.read(lambda connection: counts.read(connection, requests, members, rolls))

    def budget(self, limits: Quotas) -> QuotaUsage:
        """What those projects hold, in every shard."""
        return self._database.read(lambda connection: quotas.read(connection, limits)) if limits else QuotaUsage({}, {})

    def claim(
        self,
        plans: Sequence[Plan],
        authority: commit.FencingToken,
        rolls: MemberCache | None = None,
        presumed: OptimisticClaim | None = None,
    ) -> commit.PlanResult:
        """The plans' requests must be one batch, as `leading_batch` cuts them."""
        known = rolls or self.rolls()
        verdict = self._database.write(lambda connection: commit.commit(connection, plans, authority, known, presumed))
        if committed := list(itertools.compress(plans, verdict.accepted)):
            known.count_own(committed, authority.shard, authority.lease.name, authority.head)
        return verdict

    def why(self, name: str) -> list[Account]:
        """The history of a request or an instance, with its place in the queue and any preemption of it."""
        return with_tickets(self.history.why(name), self.queue.concerning(name))

    def standings(self, keys: Collection[str] | None = None) -> dict[str, DisruptionStatus]:
        """How these disruption budgets stand, or all of them, by `Request.budget_key`."""
        return self._database.snapshot(lambda connection: disruptions.standings(connection, keys))

    def waiting(self) -> list[Waiter]:
        """The queued requests, oldest first, with each gang as one, even if it is incomplete."""
        return self._database.read(tickets.waiters)

    def find_previous_results(self, requests: Sequence[Request]) -> list[Placed | Failed | None]:
        """For each request: its earlier placement, its conflict, Underway, or None if it is to be decided."""
        return (
            self._database.read(lambda connection: insert.find_previous_results(connection, requests))
            if requests
            else []
        )

    def adopt(self, requests: Sequence[Request]) -> list[Decision]:
        self.require_own("adopt")
        decisions: list[Decision] = []
        while remaining := requests[len(decisions) :]:
            try:
                batch = remaining[: leading_batch(remaining)]
                decisions += self._database.write(functools.partial(adopt.adopt, requests=batch))
            except insert.AlreadyAnswered:
                continue
        return decisions

    def release(self, instances: Sequence[str]) -> Released:
        self.require_own("release")
        freed: set[str] = set()
        for some in chunks(instances, limits.INSTANCES_PER_REQUEST):
            freed |= self._database.write(functools.partial(release.release, instances=some))
        return Released(
            tuple(name for name in instances if name in freed), tuple(name for name in instances if name not in freed)
        )

    def standing(self, instance: str, operation: str) -> status.InstanceStatus:
        return self._database.snapshot(lambda connection: status.read(connection, instance, operation))

    def settle(self, ending: ConfirmOrRevert, operation: str, instances: Sequence[str]) -> list[HistoryEntry]:
        """Confirm or revert each of the instances, which must be distinct. Each entry has one's decision."""
        self.require_own(ending)
        settle = functools.partial(confirm.settle, ending=ending, operation=operation)
        parts = (self._database.write(functools.partial(settle, instances=some)) for some in chunks(instances, 1000))
        return [entry for part in parts for entry in part]

    def lapse(self, *, noted: bool) -> int:
        """End the leases and moves that have run out, and count them. If `noted`, `why` will tell of them."""
        count = 0
        while not self.mirrored and (due := self._database.read(confirm.due)):
            if not (entries := self._database.write(functools.partial(confirm.lapse, instances=due))):
                break
            count += len(entries)
            if noted:
                self.history.append(entries)
        return count

    def unconfirmed(self) -> list[confirm.Unconfirmed]:
        return self._database.read(confirm.unconfirmed)

    def report(self, listed: Inventory, memberships: Mapping[str, Membership] | None = None) -> Reported:
        """Add or replace the hosts and aggregates, all or none. Check `conf:` metadata first, with `check_overrides`.

        `memberships` is for a format such as CSV, which lists no aggregates, and where each listed host speaks for
        itself. Its `aggregates` become exactly those named, which are made if need be, but it stays in its shard
        unless one of them names another. A `shard` takes it out of the aggregates of other shards and, if need be,
        into one named after that shard. No other host and no metadata is touched.
        """
        self.require_own("report")
        return self._database.write_long(lambda connection: updates.report(connection, listed, memberships or {}))

    def set_enabled(self, hosts: Sequence[str], enabled: bool) -> None:
        """Raises InvalidInput for an unknown host, and then changes none."""
        self.require_own("enable" if enabled else "disable")
        self._database.write_long(lambda connection: updates.set_enabled(connection, hosts, enabled))

    def remove(
        self, hosts: Sequence[str], aggregate_names: Sequence[str] = (), set_names: Sequence[str] = ()
    ) -> Removed:
        """Raises Conflict if a host holds instances, and then removes nothing. An unknown name is only reported."""
        self.require_own("remove")
        removed = self._database.write_long(lambda it: updates.remove(it, hosts, aggregate_names, set_names))
        if set_names:
            self.daemon_sets.retire_orphans()
        return removed

    def tidy(self, shard: str) -> None:
        cleanup.tidy(self._database, shard)
        self.provisional.expire()
        if not self.mirrored:
            cleanup.expire_holds(self._database)
            self.queue.expire()

    def copy_to(self, path: Path) -> float:
        """Write everything to a new SQLite file, for `scratch.Scratch`, and say of which moment it is."""
        return scratch.copy(self._database, path)

    def dump(self) -> Inventory:
        return self._database.snapshot(listings.dump)

    def hosts(self, marker: str | None = None, limit: int = limits.PAGE_ROWS) -> Page[HostRow]:
        return self._database.snapshot(lambda connection: listings.hosts(connection, marker, limit))

    def allocations(self, marker: str | None = None, limit: int = limits.PAGE_ROWS) -> Page[Allocation]:
        return self._database.read(lambda connection: listings.allocations(connection, marker, limit))

    def cpusets(self, host: str, sizes: PoolSizes | None) -> HostCpus:
        """`sizes` are those that the host's shard fixes."""
        return self._database.snapshot(lambda connection: numa.host_cpus(connection, host, sizes))

    def instances_of(self, ids: Sequence[str]) -> dict[str, list[str]]:
        """For each id that is a placed instance's name, or else a placed request's id, its instances."""
        return self._database.read(lambda connection: listings.instances_of(connection, ids))

    def shards_of_hosts(self, hosts: Sequence[str]) -> dict[str, str]:
        return self._database.read(lambda connection: listings.shards_of_hosts(connection, hosts)) if hosts else {}

    def hosts_of(self, instances: Sequence[str]) -> dict[str, str]:
        """Where each instance is placed, or else has a confirmed hold."""
        return self._database.read(lambda connection: listings.hosts_of(connection, instances)) if instances else {}

    def aggregate_metadata(self) -> dict[str, dict[str, str]]:
        """By each aggregate's uuid, or by its name if it has none."""
        return self._database.snapshot(aggregates.metadata_by_uuid)

    def shard_names(self) -> set[str]:
        return self._database.read(listings.shard_names)

    def shard_aggregates(self) -> tuple[Aggregate, ...]:
        """The aggregates that name a shard, with their metadata but not their hosts."""
        return self._database.snapshot(aggregates.defining)

    def hosts_in_several_shards(self) -> dict[str, str]:
        """A warning for each such host."""
        return self._database.read(aggregates.in_several_shards)

    def summaries(self, also: Sequence[str] = ()) -> list[listings.ShardSummary]:
        """A row for each shard that has hosts, aggregates or workers, for the default, and for those in `also`."""
        workers = Counter(worker.shard for worker in self.leases.roster().workers)
        return self._database.snapshot(lambda connection: listings.summaries(connection, workers, also))

    def books(self) -> audit.AuditSnapshot:
        """Everything, as it was at one moment, for `shardsched.shards.audit`."""
        return self._database.snapshot(audit.read_snapshot)
