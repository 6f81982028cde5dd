"""The interface to the ledger (the scheduler's database). Methods are idempotent and open their own transactions."""

import copy
import functools
import heapq
import itertools
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa

from shardsched.constraints.registry import dependencies_of
from shardsched.db import cleanup, scratch
from shardsched.db.affinity import groups
from shardsched.db.affinity import related_instances as related
from shardsched.db.affinity.member_cache import HostLabelCache, MemberCache
from shardsched.db.claims import adopt, commit, confirm, expiry, insert, quotas, records, status
from shardsched.db.claims.holds import Holds
from shardsched.db.claims.optimistic import OptimisticClaim
from shardsched.db.claims.provisional import ProvisionalClaims
from shardsched.db.history import History, HistoryEntry
from shardsched.db.inventory import aggregates, loads, updates
from shardsched.db.inventory.daemon_sets import DaemonSets
from shardsched.db.inventory.shard_view import ShardView
from shardsched.db.mirror.refused_actions import nova_mode_error
from shardsched.db.mirror.state import MirrorState
from shardsched.db.moves import MoveStore
from shardsched.db.nodes import numa
from shardsched.db.queue import disruptions, tickets
from shardsched.db.queue.history import with_tickets
from shardsched.db.queue.store import QueueStore
from shardsched.db.reporting import audit, buffer_pool, listings, zones
from shardsched.db.services import cancellation
from shardsched.db.services.message_parts import MessageParts
from shardsched.db.services.processes import Processes
from shardsched.db.services.worker_registrations import WorkerRegistrations
from shardsched.db.sql.database import Database, Work, chunks
from shardsched.db.sql.dialects import read_clock
from shardsched.model import limits
from shardsched.model.decision import Decision, Failed, Placed
from shardsched.model.hosts.fleet import GroupMembers
from shardsched.model.hosts.inventory import Aggregate, HostMembership, Inventory
from shardsched.model.hosts.load import HostLoadSettings
from shardsched.model.hosts.plan import Plan
from shardsched.model.labels.topology_counts import TopologyCounts
from shardsched.model.numa.topology import PoolSizes
from shardsched.model.queue.disruption_budgets import DisruptionStatus
from shardsched.model.queue.tickets import Waiter
from shardsched.model.quotas import Quotas, QuotaUsage
from shardsched.model.reports.call_results import Allocation, HostCpus, HostRow, Page, Released, Removed, Reported
from shardsched.model.reports.history import HistoryRecord
from shardsched.model.requests.batching import count_that_fits_one_batch
from shardsched.model.requests.request import Request
from shardsched.model.requests.resize import ConfirmOrRevert

T = TypeVar("T")

# If a transaction changes more hosts than this, it gets a longer idle timeout, because it computes for a long time
# between statements.
_LARGE_CHANGE_HOSTS = 10_000
_CONFIRMS_PER_TRANSACTION = 1000
# A `MemberCache` grows with each server group and each set of labels that it reads, so it is replaced after this long.
_MEMBER_CACHE_SECONDS = 10.0


class Ledger:
    """The database of hosts and of claims, each of which records that an instance uses capacity on a node.

    Arguments must already be validated, and every method may raise Unreachable.

    In `nova_mode`, the ledger is a copy (mirror) of Nova's hosts and instances. It then changes only through the Nova
    sync service and through holds (temporary claims).

    `clock` is the wall clock that workers use to decide whether an image pull has finished.
    """

    def __init__(self, database: Database, *, nova_mode: bool = False, clock: Callable[[], float] = time.time) -> None:
        self._database, self._clock = database, clock
        self._host_labels = HostLabelCache()
        self.nova_mode = nova_mode
        self.workers = WorkerRegistrations(database)
        self.daemon_sets = DaemonSets(database)
        self.history = History(database)
        self.loads = loads.LoadStore(database)
        self.processes = Processes(database)
        self.message_parts = MessageParts(database)
        self.holds = Holds(database, nova_mode=nova_mode)
        self.provisional = ProvisionalClaims(database)  # The claims that wait for the permit and bind plugins.
        self.mirror = MirrorState(database)
        self.moves = MoveStore(database)

    @property
    def queue(self) -> QueueStore:
        return QueueStore(self._database, self._host_labels)

    def require_not_nova_mode(self, action: str) -> None:
        if self.nova_mode:
            raise nova_mode_error(action)

    def on_behalf_of(self, call_token: str | None) -> "Ledger":
        """Return a ledger whose writes raise Abandoned if the RPC call with this token has been cancelled."""
        if call_token is None:
            return self
        ledger = copy.copy(self)
        check = functools.partial(cancellation.require_not_cancelled, token=call_token)
        ledger._database = self._database.checked_by(check)
        return ledger

    def cancel_calls(self, call_tokens: Sequence[str]) -> None:
        cancellation.cancel(self._database, call_tokens)

    def cancelled_calls(self) -> frozenset[str]:
        return self._database.read(cancellation.cancelled)

    def now(self) -> float:
        return self._database.read(read_clock)

    def shard_view(self, shard: str) -> ShardView:
        return ShardView(self._database, shard, self._clock)

    def member_cache(self, previous: MemberCache | None = None) -> MemberCache:
        """Return a cache that records which hosts have server group members or labelled instances.

        Pass the cache to `related_instances` and `claim`. `previous`, the last batch's cache, is reused until it
        expires. Nova mode always gets a new cache, because there the previous one is seldom up to date.
        """
        if previous and not self.nova_mode and time.monotonic() < previous.created_at + _MEMBER_CACHE_SECONDS:
            return previous
        return MemberCache(self._host_labels)

    def group_members(self, requests: Sequence[Request]) -> dict[str, GroupMembers]:
        """Return the members of the requests' server groups, by `Request.group_key`."""
        keys = groups.keys_of(requests)
        return self._database.read(lambda connection: groups.members(connection, keys)) if keys else {}

    def related_instances(self, requests: Sequence[Request], cache: MemberCache) -> related.RelatedInstances:
        """Return the placed instances that the requests' server groups, affinity and spread rules refer to."""
        if not any(dependencies_of(request).depends_on_other_instances for request in requests):
            return related.RelatedInstances({}, TopologyCounts())
        return self._database.read(lambda connection: related.read(connection, requests, cache))

    def quota_usage(self, limits: Quotas) -> QuotaUsage:
        return self._database.read(lambda connection: quotas.read(connection, limits)) if limits else QuotaUsage({}, {})

    def claim(
        self,
        plans: Sequence[Plan],
        token: commit.FencingToken,
        cache: MemberCache | None = None,
        optimistic: OptimisticClaim | None = None,
        wait_to_commit: Callable[[], bool] = lambda: False,
    ) -> commit.PlanResult:
        """Check each plan (the hosts chosen for a request) against the ledger, and commit those that are still valid.

        The plans' requests must form one batch, as `count_that_fits_one_batch` defines it. `wait_to_commit` is called
        after the last statement of each try of the transaction, and returns whether it had to wait.
        """
        cache = cache or self.member_cache()

        def write(connection: sa.Connection) -> commit.PlanResult:
            result = commit.commit(connection, plans, token, cache, optimistic)
            # The last statement checked the deadline, but the deadline may pass during a wait.
            if wait_to_commit() and read_clock(connection) >= token.deadline:
                raise commit.StaleFencingToken
            return result

        result = self._database.write(write)
        if committed := list(itertools.compress(plans, result.accepted)):
            with cache.lock:
                cache.add_committed(committed, token.shard, token.registration.name, token.head)
        return result

    def why(self, name: str) -> list[HistoryRecord]:
        """Return the history of a request or an instance, including preemptions, migrations and time in the queue."""
        request_records = with_tickets(self.history.why(name), self.queue.tickets_for(name))
        move_records = self.moves.history_records(name)
        return list(heapq.merge(request_records, move_records, key=lambda record: record.answered_at))

    def disruption_statuses(self) -> dict[str, DisruptionStatus]:
        """Return the status of each disruption budget by `Request.budget_key`."""
        return self._database.snapshot(lambda connection: disruptions.read_statuses(connection, None))

    def queue_waiters(self) -> list[Waiter]:
        """Return the queued requests, oldest first. The requests of a gang, complete or not, form one Waiter."""
        return self._database.read(tickets.waiters)

    def find_previous_results(self, requests: Sequence[Request]) -> list[Placed | Failed | None]:
        """Return each request's previous result (a placement, a conflict or InProgress), or None for a new request."""
        return self._database.read(lambda it: insert.find_previous_results(it, requests)) if requests else []

    def adopt(self, requests: Sequence[Request]) -> list[Decision]:
        self.require_not_nova_mode("adopt")
        decisions: list[Decision] = []
        while remaining := requests[len(decisions) :]:
            try:
                batch = remaining[: count_that_fits_one_batch(remaining)]
                decisions += self._database.write(functools.partial(adopt.adopt, requests=batch))
            except insert.AlreadyAnswered:
                # Another transaction claimed one of the instances first. The next attempt finds that claim.
                continue
        return decisions

    def release(self, instances: Sequence[str]) -> Released:
        self.require_not_nova_mode("release")
        freed: set[str] = set()
        for chunk in chunks(instances, limits.INSTANCES_PER_REQUEST):
            freed |= self._database.write(functools.partial(records.release, instances=chunk))
        unknown = tuple(name for name in instances if name not in freed)
        return Released(tuple(name for name in instances if name in freed), unknown)

    def instance_status(self, instance: str, operation_id: str) -> status.InstanceStatus:
        return self._database.snapshot(lambda connection: status.read(connection, instance, operation_id))

    def confirm_or_revert(
        self, action: ConfirmOrRevert, operation_id: str, instances: Sequence[str]
    ) -> list[HistoryEntry]:
        """Confirm or revert the instances, which must be distinct. Each returned entry has one instance's decision."""
        self.require_not_nova_mode(action)
        work = functools.partial(confirm.confirm_or_revert, action=action, operation_id=operation_id)
        entries: list[HistoryEntry] = []
        for chunk in chunks(instances, _CONFIRMS_PER_TRANSACTION):
            entries += self._database.write(functools.partial(work, instances=chunk))
        return entries

    def expire(self, *, record_history: bool) -> int:
        """End everything that has expired: claims, reservations for queued requests, and incomplete gangs.

        Return the number of leases (claims that must be confirmed in time) and unconfirmed moves that ended.
        """
        count = 0
        for entries in expiry.sweep(self._database, nova_mode=self.nova_mode):
            count += len(entries)
            if entries and record_history:
                self.history.append(entries)
        if not self.nova_mode:
            self.queue.expire()
        return count

    def count_unconfirmed(self) -> list[confirm.UnconfirmedCounts]:
        return self._database.read(confirm.count_unconfirmed)

    def apply_inventory_report(
        self,
        inventory: Inventory,
        memberships: Mapping[str, HostMembership] | None = None,
        host_load_settings: HostLoadSettings | None = None,
    ) -> Reported:
        """Add or replace hosts and aggregates atomically. Call `check_conf_metadata` on the inventory first.

        `memberships` is for a format such as CSV, in which each host lists its own aggregates and shard:

        - The host's aggregates become exactly those listed, which are created if missing. The host stays in its shard
          unless one of those aggregates names another shard.
        - If the host lists a shard, it leaves the aggregates of other shards and, if needed, joins an aggregate named
          after that shard.
        - Other hosts and the aggregates' metadata stay as they are.

        A report that has only samples of measured load does not lock the inventory, and Nova mode accepts it.
        """

        def write(connection: sa.Connection) -> Reported:
            reported = Reported(0, 0, 0, ())
            if not inventory.has_only_load:
                reported = updates.report(connection, inventory, memberships or {})
            if inventory.load:
                loads.store_reported_samples(connection, inventory.load, host_load_settings or HostLoadSettings())
            return reported

        if not inventory.has_only_load:
            self.require_not_nova_mode("report")
        return self._change_inventory(len(inventory.hosts) + len(inventory.load), write)

    def set_enabled(self, hosts: Sequence[str], enabled: bool) -> None:
        """Enable or disable hosts. If a host is unknown, raise InvalidInput and change nothing."""
        self.require_not_nova_mode("enable" if enabled else "disable")
        self._change_inventory(len(hosts), lambda connection: updates.set_enabled(connection, hosts, enabled))

    def remove(
        self, hosts: Sequence[str], aggregate_names: Sequence[str] = (), daemon_set_names: Sequence[str] = ()
    ) -> Removed:
        """Remove hosts, aggregates and daemon sets. If a host has instances, raise Conflict and remove nothing."""
        self.require_not_nova_mode("remove")
        removed = self._change_inventory(
            len(hosts), lambda connection: updates.remove(connection, hosts, aggregate_names, daemon_set_names)
        )
        if daemon_set_names:
            self.daemon_sets.release_orphans()
        return removed

    def _change_inventory(self, host_count: int, work: Work[T]) -> T:
        """Run a transaction that changes the inventory.

        Claims must wait while the transaction holds its locks. A small change therefore gets a short idle timeout: if
        the process freezes during the change, the database soon releases the locks.
        """
        is_large_change = host_count > _LARGE_CHANGE_HOSTS
        return self._database.write_long(work) if is_large_change else self._database.write_probably_short(work)

    def clean_up(self, shard: str) -> None:
        cleanup.delete_old_rows(self._database, shard)

    def copy_to(self, path: Path) -> float:
        """Copy the ledger to a new SQLite file for a `ScratchDatabase`, and return the time of the snapshot."""
        return scratch.copy(self._database, path)

    def dump(self) -> Inventory:
        return self._database.snapshot(listings.dump)

    def hosts(self, marker: str | None = None, limit: int = limits.PAGE_ROWS) -> Page[HostRow]:
        return self._database.snapshot(lambda connection: listings.hosts(connection, marker, limit))

    def allocations(self, marker: str | None = None, limit: int = limits.PAGE_ROWS) -> Page[Allocation]:
        return self._database.read(lambda connection: listings.allocations(connection, marker, limit))

    def cpusets(self, host: str, sizes: PoolSizes | None) -> HostCpus:
        return self._database.snapshot(lambda connection: numa.host_cpus(connection, host, sizes))

    def instances_of(self, ids: Sequence[str]) -> dict[str, list[str]]:
        """Map each id to its placed instances. An id is tried as an instance name first, and then as a request id."""
        return self._database.read(lambda connection: listings.instances_of(connection, ids))

    def shards_of_hosts(self, hosts: Sequence[str]) -> dict[str, str]:
        return self._database.read(lambda connection: listings.shards_of_hosts(connection, hosts)) if hosts else {}

    def hosts_of(self, instances: Sequence[str]) -> dict[str, str]:
        """Return each instance's host.

        If an instance is not placed yet but has a confirmed hold (temporary claim), return the host of that hold.
        """
        return self._database.read(lambda connection: listings.hosts_of(connection, instances)) if instances else {}

    def aggregate_metadata(self) -> dict[str, dict[str, str]]:
        """Return each aggregate's metadata, keyed by uuid, or by name for an aggregate without a uuid."""
        return self._database.snapshot(aggregates.metadata_by_uuid)

    def shard_names(self) -> set[str]:
        return self._database.read(listings.shard_names)

    def shards_with_hosts(self) -> set[str]:
        return self._database.read(listings.shards_with_hosts)

    def all_aggregates(self) -> tuple[Aggregate, ...]:
        """Return every aggregate, with its metadata and its hosts."""
        return tuple(self._database.snapshot(aggregates.read).values())

    def shard_aggregates(self) -> tuple[Aggregate, ...]:
        """Return the aggregates that name a shard, with their metadata but not their hosts."""
        return self._database.snapshot(aggregates.of_shard)

    def multi_shard_warnings(self) -> dict[str, str]:
        """Return a warning message for each host whose aggregates name several shards."""
        return self._database.read(aggregates.multi_shard_warnings)

    def shard_summaries(self, extra_shards: Sequence[str] = ()) -> list[listings.ShardSummary]:
        """Summarize the default shard, `extra_shards`, and every shard that has hosts, aggregates or workers."""
        counts = Counter(worker.shard for worker in self.workers.list_live().workers)
        return self._database.snapshot(lambda connection: listings.shard_summaries(connection, counts, extra_shards))

    def zone_summaries(self, default_zone: str) -> list[zones.ZoneSummary]:
        return self._database.snapshot(lambda connection: zones.zone_summaries(connection, default_zone))

    def buffer_pool(self) -> buffer_pool.BufferPool | None:
        return self._database.read(buffer_pool.read)

    def audit_snapshot(self) -> audit.AuditSnapshot:
        return self._database.snapshot(audit.read_snapshot)
