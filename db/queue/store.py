"""The interface to the stored tickets (queued requests). Each method is one transaction or read, and is idempotent."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Final

import sqlalchemy as sa

from shardsched.db.affinity.member_cache import HostLabelCache
from shardsched.db.nodes import changelog
from shardsched.db.queue import close, nominations, place, preemptible, reporting, submit, tickets
from shardsched.db.queue.events import QueueWatcher
from shardsched.db.queue.notifications import Send, deliver
from shardsched.db.queue.place import PlacementResult, Placements
from shardsched.db.queue.preemptible_cache import PreemptibleCache
from shardsched.db.reporting.audit import Finding
from shardsched.db.schema import notices as unsent
from shardsched.db.schema import queue_head
from shardsched.db.schema import tickets as table
from shardsched.db.sql.database import Database, chunks
from shardsched.db.sql.dialects import Now
from shardsched.model.decision import Failed, Placed, Refused
from shardsched.model.hosts.fleet import PlacedInstance
from shardsched.model.limits import PAGE_ROWS
from shardsched.model.queue.nominees import Nominee
from shardsched.model.queue.proposals import NominatedCapacity
from shardsched.model.queue.tickets import ProjectUse, Ticket
from shardsched.model.quotas import Quotas
from shardsched.model.reports.call_results import Page
from shardsched.model.requests.batching import count_that_fits_one_batch
from shardsched.model.requests.request import Request

LEADERSHIP_SECONDS: Final = 3.0
_NAMES_PER_TRANSACTION: Final = 1000
_RECENT_ROUTER_SECONDS: Final = 86_400


class QueueStore:
    def __init__(self, database: Database, host_labels: HostLabelCache) -> None:
        self._database, self._host_labels = database, host_labels

    def submit(self, requests: Sequence[Request], gang_timeout: float, max_open: int) -> list[Ticket]:
        results: list[Ticket] = []
        while remaining := requests[len(results) :]:
            batch = remaining[: count_that_fits_one_batch(remaining)]
            work = functools.partial(submit.submit, requests=batch, gang_timeout=gang_timeout, max_open=max_open)
            results += self._database.write(work)
        return results

    def cancel(self, names: Sequence[str], gang_timeout: float) -> list[Ticket]:
        work = functools.partial(close.cancel, gang_timeout=gang_timeout)
        batches = chunks(names, _NAMES_PER_TRANSACTION)
        parts = (self._database.write(functools.partial(work, names=batch)) for batch in batches)
        return [ticket for part in parts for ticket in part]

    def outcomes(self, names: Sequence[str]) -> list[Ticket]:
        return self._database.snapshot(lambda connection: tickets.outcomes(connection, names))

    def tickets_for(self, name: str) -> list[tickets.TicketAndRequest]:
        return self._database.snapshot(lambda connection: tickets.tickets_for(connection, name))

    def failed_tickets(self) -> list[tickets.TicketAndRequest]:
        return self._database.snapshot(tickets.failed)

    def pending(self, after: int, limit: int = PAGE_ROWS) -> Page[Ticket]:
        """Return a page of open tickets, oldest first. The marker is a ticket number, to pass as `after`."""

        def read(connection: sa.Connection) -> Page[Ticket]:
            rows = tickets.read(connection, tickets.IS_OPEN, table.c.number > after, limit=limit + 1)
            marker = str(rows[limit - 1].number) if len(rows) > limit else None
            return Page(tuple(tickets.to_tickets(connection, rows[:limit])), marker)

        return self._database.snapshot(read)

    def has_open_tickets(self) -> bool:
        query = sa.select(sa.exists().where(tickets.IS_OPEN))
        return bool(self._database.read(lambda connection: connection.scalar(query)))

    def summary(self) -> reporting.QueueSummary:
        return self._database.snapshot(reporting.summary)

    def findings(self) -> list[Finding]:
        return self._database.snapshot(reporting.findings)

    def expire(self) -> None:
        close.expire(self._database)

    def delete_old(self, kept_seconds: float) -> None:
        close.delete_old(self._database, kept_seconds)

    def deliver_notifications(self, send: Send) -> int:
        return deliver(self._database, send)

    def discard_notifications(self) -> None:
        """Delete the unsent notifications, unless a router has run recently and may still send them.

        This is for a command that runs without a broker, and so cannot send them itself.
        """
        any_unsent = sa.select(sa.select(unsent.c.id).exists())
        if self._database.read(lambda connection: connection.scalar(any_unsent)) and not self.has_routers():
            self._database.execute(unsent.delete())

    def has_routers(self) -> bool:
        """Return whether the deployment uses routers, which is assumed if one has led the queue in the last day."""
        # `queue_head` has one row. Its `runner` is the router that leads the queue, until `expires_at`.
        is_recent = sa.select(queue_head.c.expires_at >= Now() - _RECENT_ROUTER_SECONDS)
        return bool(self._database.read(lambda connection: connection.scalar(is_recent)))

    def requeue_shard(self, shard: str) -> None:
        """Make the queue retry a shard's waiting requests, for example after the shard's rules have changed."""
        if self.has_open_tickets():
            # The queue watches the changelog, and treats this entry as a change to the shard, even though the entry
            # lists no nodes.
            self._database.write(lambda it: changelog.log_changes(it, changelog.EntryKind.ATTRIBUTES, {shard: ()}))

    def try_lead(self, runner: str, *, is_leading: bool) -> bool:
        """Acquire or renew the leadership of the queue.

        The leadership exists only to avoid duplicate work, so it is safe if two routers lead at once.
        """
        is_free = (queue_head.c.runner == runner) | (queue_head.c.expires_at <= Now())
        if not is_leading and not self._database.read(lambda connection: connection.scalar(sa.select(is_free))):
            return False
        take = queue_head.update().where(is_free).values(runner=runner, expires_at=Now() + LEADERSHIP_SECONDS)
        return self._database.execute(take) > 0

    def resign(self, runner: str) -> None:
        leave = queue_head.update().where(queue_head.c.runner == runner).values(runner="", expires_at=Now())
        self._database.execute(leave)

    def watch(self) -> QueueWatcher:
        return QueueWatcher(self._database)

    def project_use(self) -> ProjectUse:
        return self._database.read(preemptible.read_project_usage)

    def read_nominations(self, numbers: Collection[int] | None = None) -> list[NominatedCapacity]:
        """Return the nominations (reserved capacity) of these tickets, or of all tickets if `numbers` is None."""
        return self._database.read(lambda connection: nominations.read(connection, numbers))

    def nominees(self) -> list[Nominee]:
        return self._database.read(lambda connection: nominations.read_nominees(connection, self._host_labels))

    def lowest_priority(self, project: str | None) -> float:
        return self._database.read(lambda connection: preemptible.lowest_priority(connection, project))

    def preemptible_cache(self, shard: str) -> PreemptibleCache:
        return PreemptibleCache(self._database, shard)

    def instances_on(self, node_id: int) -> list[PlacedInstance]:
        return self._database.read(lambda connection: preemptible.find_on_node(connection, node_id))

    def place(self, placements: Placements, limits: Quotas, deadline: float) -> PlacementResult:
        """Claim the placements. If a request already has a result, claim nothing and raise AlreadyAnswered."""
        work = functools.partial(place.place, limits=limits, deadline=deadline, host_labels=self._host_labels)
        return self._write_whole_placements(work, placements)

    def confirm(self, placements: Placements) -> PlacementResult:
        """Finalize placements that were provisional (claimed while plugins were still running)."""
        return self._write_whole_placements(place.confirm, placements)

    def nominate(self, nomination: nominations.Nomination, limits: Quotas) -> bool:
        """Store a nomination. Return False if a change in the ledger has made the nomination invalid."""
        try:
            self._database.write(lambda connection: nominations.nominate(connection, nomination, limits))
        except nominations.StaleNomination:
            return False
        return True

    def release_nominations(self, numbers: Collection[int]) -> None:
        self._database.write(lambda it: nominations.release(it, tickets.lock_waiting(it, numbers)))

    def record_refusals(self, refusals: Mapping[int, Refused | Failed]) -> set[int]:
        """Store each ticket's refusal and add 1 to its attempts. Return the tickets that are no longer waiting."""
        return self._database.write(lambda it: tickets.record_refusals(it, refusals)) if refusals else set()

    def end_tickets(self, results: Mapping[int, Placed | Failed], gang_timeout: float) -> None:
        if results:
            self._database.write(lambda connection: close.finish(connection, results, gang_timeout))

    def _write_whole_placements(self, work: Callable[..., PlacementResult], placements: Placements) -> PlacementResult:
        """Run the transaction. If it claims only part of a placement, roll back and retry without that placement."""
        while placements:
            try:
                return self._database.write(functools.partial(work, placements=placements))
            except place.PartialPlacement as error:
                placements = {index: placements[index] for index in placements if index not in error.indexes}
        return PlacementResult({}, set(), {})
