"""The queue as the rest of the product sees it. Each method is a transaction or a read, and is safe to repeat."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Final, NamedTuple

import sqlalchemy as sa

from shardsched.api.batching import leading_batch
from shardsched.api.decision import Failed, Placed, Refused
from shardsched.api.disruption import Standing
from shardsched.api.limits import PAGE_ROWS
from shardsched.api.listings import Page
from shardsched.api.proposals import Hold, Tenant
from shardsched.api.quotas import Quotas
from shardsched.api.request import Request
from shardsched.api.tickets import ProjectUse, Ticket
from shardsched.db import changes
from shardsched.db.atlas import Atlas
from shardsched.db.audit import Finding
from shardsched.db.connection import Database, chunks
from shardsched.db.dialects import Now
from shardsched.db.queue import closing, disruptions, notices, placing, reserving, submitting, survey, tenants, tickets
from shardsched.db.queue.placing import Outcome, Placing
from shardsched.db.queue.watching import Watch
from shardsched.db.schema import notices as unsent
from shardsched.db.schema import queue_head
from shardsched.db.schema import tickets as table

RUNNER_LEASE_SECONDS: Final = 3.0
_NAMES_AT_ONCE: Final = 1000
_ROUTERS_AWAITED_SECONDS: Final = 86_400


class Tenancy(NamedTuple):
    """The instances that might be preempted, with the rest of their gangs, and what limits the choice."""

    tenants: list[Tenant]
    notified: disruptions.Notified
    standings: dict[str, Standing]


class Queue:
    def __init__(self, database: Database, atlas: Atlas) -> None:
        self._database, self._atlas = database, atlas

    def submit(self, requests: Sequence[Request], gang_timeout: float, most_open: int) -> list[Ticket]:
        told: list[Ticket] = []
        while remaining := requests[len(told) :]:
            batch = remaining[: leading_batch(remaining)]
            work = functools.partial(submitting.submit, requests=batch, gang_timeout=gang_timeout, most_open=most_open)
            told += self._database.write(work)
        return told

    def cancel(self, names: Sequence[str], gang_timeout: float) -> list[Ticket]:
        work = functools.partial(closing.cancel, gang_timeout=gang_timeout)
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

    def summary(self) -> survey.QueueSummary:
        return self._database.snapshot(survey.summary)

    def findings(self) -> list[Finding]:
        return self._database.snapshot(survey.findings)

    def expire(self) -> None:
        closing.expire(self._database)

    def forget(self, kept_seconds: float) -> None:
        closing.forget(self._database, kept_seconds)

    def deliver(self, send: notices.Send) -> int:
        return notices.deliver(self._database, send)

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
            self._database.write(lambda connection: changes.announce(connection, changes.Kind.FACTS, {shard: ()}))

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

    def watch(self) -> Watch:
        return Watch(self._database)

    def project_use(self) -> ProjectUse:
        return self._database.read(tenants.project_use)

    def holds(self, numbers: Collection[int] | None = None) -> list[Hold]:
        """Of these tickets, or of all."""
        return self._database.read(lambda connection: reserving.read(connection, numbers))

    def tenancy(self, shard: str, priority: int) -> Tenancy:
        """For a preemptor of that priority."""

        def read(connection: sa.Connection) -> Tenancy:
            found = tenants.with_their_gangs(connection, tenants.below(connection, shard, priority))
            budgets = {key for tenant in found if (key := tenant.request.budget_key)}
            return Tenancy(found, disruptions.notified(connection), disruptions.standings(connection, budgets))

        return self._database.snapshot(read)

    def tenants_on(self, node_id: int) -> list[Tenant]:
        return self._database.read(lambda connection: tenants.on_node(connection, node_id))

    def place(self, placings: Mapping[int, Placing], limits: Quotas, deadline: float) -> Outcome:
        """Raises AlreadyAnswered, and then places none."""
        return self._whole(
            functools.partial(placing.place, limits=limits, deadline=deadline, atlas=self._atlas), placings
        )

    def confirm(self, placings: Mapping[int, Placing]) -> Outcome:
        return self._whole(placing.confirm, placings)

    def nominate(self, nomination: reserving.Nomination, limits: Quotas) -> bool:
        """False if the ledger has changed so that it no longer holds."""
        try:
            self._database.write(lambda connection: reserving.nominate(connection, nomination, limits))
        except reserving.Overtaken:
            return False
        return True

    def give_up_room(self, numbers: Collection[int]) -> None:
        def write(connection: sa.Connection) -> None:
            reserving.release(connection, tickets.lock_waiting(connection, numbers))

        self._database.write(write)

    def record_refusals(self, refusals: Mapping[int, Refused | Failed]) -> set[int]:
        """Count an attempt of each ticket, and say which are no longer waiting."""
        if not refusals:
            return set()
        return self._database.write(lambda connection: tickets.record_refusals(connection, refusals))

    def settle(self, answers: Mapping[int, Placed | Failed], gang_timeout: float) -> None:
        if answers:
            self._database.write(lambda connection: closing.settle(connection, answers, gang_timeout))

    def _whole(self, work: Callable[..., Outcome], placings: Mapping[int, Placing]) -> Outcome:
        while placings:
            try:
                return self._database.write(functools.partial(work, placings=placings))
            except placing.Torn as torn:
                placings = {index: each for index, each in placings.items() if index not in torn.indexes}
        return Outcome({}, set(), {})
