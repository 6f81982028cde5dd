"""The queue as the rest of the product sees it. Each method is a transaction or a read, and is safe to repeat."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Final, NamedTuple

import sqlalchemy as sa

from shardsched.db.affinity.host_label_cache import HostLabelCache
from shardsched.db.feed import changelog
from shardsched.db.queue import (
    close,
    disruptions,
    nominations,
    notifications,
    place,
    preemptible,
    reporting,
    submit,
    tickets,
)
from shardsched.db.queue.events import QueueWatcher
from shardsched.db.queue.place import PlacementResult, ProposedPlacement
from shardsched.db.reporting.audit import Finding
from shardsched.db.schema import notices as unsent
from shardsched.db.schema import queue_head
from shardsched.db.schema import tickets as table
from shardsched.db.sql.database import Database, chunks
from shardsched.db.sql.dialects import Now
from shardsched.model.batching import leading_batch
from shardsched.model.decision import Failed, Placed, Refused
from shardsched.model.fleet import PlacedInstance
from shardsched.model.limits import PAGE_ROWS
from shardsched.model.listings import Page
from shardsched.model.queue.disruption_budgets import DisruptionStatus
from shardsched.model.queue.proposals import Reservation
from shardsched.model.queue.tickets import ProjectUse, Ticket
from shardsched.model.quotas import Quotas
from shardsched.model.request import Request

RUNNER_LEASE_SECONDS: Final = 3.0
_NAMES_AT_ONCE: Final = 1000
_ROUTERS_AWAITED_SECONDS: Final = 86_400


class PreemptionCandidates(NamedTuple):
    """The instances that might be preempted, with the rest of their gangs, and what limits the choice."""

    tenants: list[PlacedInstance]
    notified: disruptions.NotifiedVictims
    standings: dict[str, DisruptionStatus]


class QueueStore:
    def __init__(self, database: Database, atlas: HostLabelCache) -> None:
        self._database, self._atlas = database, atlas

    def submit(self, requests: Sequence[Request], gang_timeout: float, most_open: int) -> list[Ticket]:
        told: list[Ticket] = []
        while remaining := requests[len(told) :]:
            batch = remaining[: leading_batch(remaining)]
            work = functools.partial(submit.submit, requests=batch, gang_timeout=gang_timeout, most_open=most_open)
            told += self._database.write(work)
        return told

    def cancel(self, names: Sequence[str], gang_timeout: float) -> list[Ticket]:
        work = functools.partial(close.cancel, gang_timeout=gang_timeout)
        parts = (self._database.write(functools.partial(work, names=some)) for some in chunks(names, _NAMES_AT_ONCE))
        return [ticket for part in parts for ticket in part]

    def outcomes(self, names: Sequence[str]) -> list[Ticket]:
        return self._database.snapshot(lambda connection: tickets.outcomes(connection, names))

    def concerning(self, name: str) -> list[Ticket]:
        return self._database.snapshot(lambda connection: tickets.concerning(connection, name))

    def pending(self, after: int, limit: int = PAGE_ROWS) -> Page[Ticket]:
        """Oldest first. The marker is a number, to pass as `after`."""

        def read(connection: sa.Connection) -> Page[Ticket]:
            stubs = tickets.read(connection, tickets.IS_OPEN, table.c.number > after, limit=limit + 1)
            marker = str(stubs[limit - 1].number) if len(stubs) > limit else None
            return Page(tuple(tickets.described(connection, stubs[:limit])), marker)

        return self._database.snapshot(read)

    def has_open(self) -> bool:
        query = sa.select(sa.exists().where(tickets.IS_OPEN))
        return bool(self._database.read(lambda connection: connection.scalar(query)))

    def summary(self) -> reporting.QueueSummary:
        return self._database.snapshot(reporting.summary)

    def findings(self) -> list[Finding]:
        return self._database.snapshot(reporting.findings)

    def expire(self) -> None:
        close.expire(self._database)

    def forget(self, kept_seconds: float) -> None:
        close.forget(self._database, kept_seconds)

    def deliver(self, send: notifications.Send) -> int:
        return notifications.deliver(self._database, send)

    def discard_notices(self) -> None:
        """For a command with no broker. They are kept if routers have lately been running, to send them."""
        any_unsent = sa.select(sa.select(unsent.c.id).exists())
        if self._database.read(lambda connection: connection.scalar(any_unsent)) and not self.has_routers():
            self._database.write(lambda connection: connection.execute(unsent.delete()))

    def has_routers(self) -> bool:
        """Whether a router has run the queue in the last day."""
        lately = sa.select(queue_head.c.expires_at >= Now() - _ROUTERS_AWAITED_SECONDS)
        return bool(self._database.read(lambda connection: connection.scalar(lately)))

    def stir(self, shard: str) -> None:
        """Have the shard's waiting requests tried again, as when its rules have changed."""
        if self.has_open():
            self._database.write(
                lambda connection: changelog.announce(connection, changelog.EntryKind.FACTS, {shard: ()})
            )

    def lead(self, runner: str, *, is_leading: bool) -> bool:
        """Take or renew the lease to run the queue. It only spares work: two runners at once break no promise."""
        is_free = (queue_head.c.runner == runner) | (queue_head.c.expires_at <= Now())
        if not is_leading and not self._database.read(lambda connection: connection.scalar(sa.select(is_free))):
            return False
        take = queue_head.update().where(is_free).values(runner=runner, expires_at=Now() + RUNNER_LEASE_SECONDS)
        return self._database.write(lambda connection: connection.execute(take).rowcount) > 0

    def resign(self, runner: str) -> None:
        leave = queue_head.update().where(queue_head.c.runner == runner).values(runner="", expires_at=Now())
        self._database.write(lambda connection: connection.execute(leave))

    def watch(self) -> QueueWatcher:
        return QueueWatcher(self._database)

    def project_use(self) -> ProjectUse:
        return self._database.read(preemptible.read_project_usage)

    def holds(self, numbers: Collection[int] | None = None) -> list[Reservation]:
        """Of these tickets, or of all."""
        return self._database.read(lambda connection: nominations.read(connection, numbers))

    def tenancy(self, shard: str, priority: int) -> PreemptionCandidates:
        """For a preemptor of that priority."""

        def read(connection: sa.Connection) -> PreemptionCandidates:
            found = preemptible.add_gang_members(
                connection, preemptible.find_below_priority(connection, shard, priority)
            )
            budgets = {key for tenant in found if (key := tenant.request.budget_key)}
            return PreemptionCandidates(
                found, disruptions.notified(connection), disruptions.standings(connection, budgets)
            )

        return self._database.snapshot(read)

    def tenants_on(self, node_id: int) -> list[PlacedInstance]:
        return self._database.read(lambda connection: preemptible.find_on_node(connection, node_id))

    def place(self, placings: Mapping[int, ProposedPlacement], limits: Quotas, deadline: float) -> PlacementResult:
        """Raises AlreadyAnswered, and then places none."""
        return self._whole(
            functools.partial(place.place, limits=limits, deadline=deadline, atlas=self._atlas), placings
        )

    def confirm(self, placings: Mapping[int, ProposedPlacement]) -> PlacementResult:
        return self._whole(place.confirm, placings)

    def nominate(self, nomination: nominations.Nomination, limits: Quotas) -> bool:
        """False if the ledger has changed so that it no longer holds."""
        try:
            self._database.write(lambda connection: nominations.nominate(connection, nomination, limits))
        except nominations.StaleNomination:
            return False
        return True

    def give_up_room(self, numbers: Collection[int]) -> None:
        def write(connection: sa.Connection) -> None:
            nominations.release(connection, tickets.lock_waiting(connection, numbers))

        self._database.write(write)

    def record_refusals(self, refusals: Mapping[int, Refused | Failed]) -> set[int]:
        """Count an attempt of each ticket, and say which are no longer waiting."""
        if not refusals:
            return set()
        return self._database.write(lambda connection: tickets.record_refusals(connection, refusals))

    def settle(self, answers: Mapping[int, Placed | Failed], gang_timeout: float) -> None:
        if answers:
            self._database.write(lambda connection: close.settle(connection, answers, gang_timeout))

    def _whole(
        self, work: Callable[..., PlacementResult], placings: Mapping[int, ProposedPlacement]
    ) -> PlacementResult:
        while placings:
            try:
                return self._database.write(functools.partial(work, placings=placings))
            except place.PartialPlacement as torn:
                placings = {index: each for index, each in placings.items() if index not in torn.indexes}
        return PlacementResult({}, set(), {})
