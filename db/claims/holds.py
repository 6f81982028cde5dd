"""Reads, confirms and drops holds, and looks up the nodes that they refer to.

A hold is a temporary claim. It reserves an instance's capacity and its place in a server group while an adapter (a
front end, such as the one for Nova) makes the allocation in another system, such as Placement.

A worker commits a hold like any other claim. Confirming a hold places the instance, except in Nova mode, where
Placement is the source of truth. There a confirmed hold stays until the Nova sync service sees the allocation.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import sqlalchemy as sa

from shardsched.db.claim_states import MAIN_SLOT, ClaimState
from shardsched.db.claims import records
from shardsched.db.claims.records import Claim
from shardsched.db.documents import decode_assignment, decode_attributes, decode_ids, decode_usage
from shardsched.db.schema import aggregate_hosts, aggregate_metadata, claims, mirror, nodes
from shardsched.db.sql.database import Database, rows_among
from shardsched.db.sql.pipeline import fetch
from shardsched.db.sql.prepared import PreparedStatement
from shardsched.model.hosts.host_states import states_of
from shardsched.model.hosts.inventory import ZONE_KEY
from shardsched.model.numa.guest import Guest, HostNumaReport, read_guest, read_report
from shardsched.model.providers import ProviderAllocation
from shardsched.model.requests.request import Request

_ZONE = (
    sa.select(sa.func.min(aggregate_metadata.c.value))
    .join_from(aggregate_hosts, aggregate_metadata, aggregate_hosts.c.aggregate_id == aggregate_metadata.c.aggregate_id)
    .where(aggregate_hosts.c.host == nodes.c.host, aggregate_metadata.c.key == ZONE_KEY)
    .scalar_subquery()
)
_NODE_REFS = sa.select(nodes.c.id, nodes.c.host, nodes.c.name, nodes.c.uuid, nodes.c.cell, nodes.c.shard, _ZONE)
_NODE_REFS_BY_ID = PreparedStatement(_NODE_REFS.where(nodes.c.id.in_(sa.bindparam("ids", expanding=True))))
# `mirror.begun` is the number of the last sync pass that has begun. Only a later pass is sure to see the allocation in
# Placement, so only a later pass may change the confirmed hold.
_CONFIRM = PreparedStatement(
    claims.update()
    .where(claims.c.instance.in_(sa.bindparam("instances", expanding=True)))
    .where(claims.c.slot.in_(sa.bindparam("slots", expanding=True)), claims.c.expires_at.is_not(None))
    .values(expires_at=sa.null(), after_pass=sa.select(mirror.c.begun).scalar_subquery())
)


class NodeRef(NamedTuple):
    """The ids, names and location of a node, as an adapter needs them for its reply."""

    id: int
    host: str
    name: str
    uuid: str
    cell: str
    shard: str
    zone: str | None  # None if no aggregate of the host has an availability zone.


class Hold(NamedTuple):
    """One instance's temporary claim, with its node and its alternates."""

    instance: str
    node: NodeRef
    alternates: tuple[NodeRef, ...]
    confirmed: bool
    guest: Guest | None = None  # The NUMA layout and PCI devices that a Nova server asks for, if any.
    # The allocations on the node and its alternates. They are set only if the request uses nested or sharing providers.
    allocations: tuple[ProviderAllocation, ...] = ()


class Holds:
    """Reads and ends holds. A request's id and fingerprint (digest) identify its holds. Every method is idempotent."""

    def __init__(self, database: Database, *, nova_mode: bool) -> None:
        self._database, self._nova_mode = database, nova_mode

    def find(self, requests: Sequence[Request]) -> list[tuple[Hold, ...] | None]:
        """Return each request's holds in the order of its instances, or None if any instance has no hold."""
        return self._database.read(lambda connection: _find(connection, requests)) if requests else []

    def confirm(self, requests: Sequence[Request]) -> list[bool]:
        """Confirm each request's holds, all or none. A request's result is False if any of its holds is missing."""
        return self._database.write(lambda connection: self._confirm(connection, requests)) if requests else []

    def confirm_allocated(self, requests: Sequence[Request]) -> None:
        """Confirm holds in Nova mode. Placement already has the allocations, so a missing hold does not matter."""
        # A single update is enough, because no node's usage changes. A hold's `slot` is its request's fingerprint.
        slots = [request.fingerprint for request in requests]
        self._database.write(lambda connection: _CONFIRM.run(connection, instances=_instances(requests), slots=slots))

    def drop(self, requests: Sequence[Request]) -> None:
        if requests:
            self._database.write(lambda connection: _drop(connection, requests))

    def nodes(self, *, hosts: Sequence[str] = (), uuids: Sequence[str] = ()) -> list[NodeRef]:
        """Return the nodes that are on any of the hosts or have any of the uuids."""

        def read(connection: sa.Connection) -> list[NodeRef]:
            rows = rows_among(connection, _NODE_REFS, nodes.c.host, hosts)
            rows += rows_among(connection, _NODE_REFS, nodes.c.uuid, uuids)
            return sorted(set(map(NodeRef._make, rows)))

        return self._database.read(read)

    def states_of_host(self, host: str) -> tuple[str, ...]:
        """Return the ways in which a host is out of service, such as being disabled."""
        # Any one node will do, because the nodes of a host share one compute service.
        query = sa.select(nodes.c.facts, nodes.c.enabled).where(nodes.c.host == host).limit(1)
        row = self._database.read(lambda connection: connection.execute(query).first())
        return states_of(decode_attributes(row.facts).attributes, is_enabled=row.enabled) if row else ()

    def numa_reports(self, node_ids: Sequence[int]) -> dict[int, HostNumaReport]:
        query = sa.select(nodes.c.id, nodes.c.usage)
        rows = self._database.read(lambda connection: rows_among(connection, query, nodes.c.id, node_ids))
        return {node_id: read_report(decode_usage(usage).numa_report) for node_id, usage in rows}

    def nodes_named(self, host: str | None, name: str | None) -> list[NodeRef]:
        """Return the nodes with this host, this name, or both. If no host matches exactly, case is ignored."""
        query = _NODE_REFS.order_by(nodes.c.id) if name is None else _NODE_REFS.where(nodes.c.name == name)

        def read(connection: sa.Connection) -> Sequence[Any]:
            if host is None:
                return connection.execute(query).all()
            exact = connection.execute(query.where(nodes.c.host == host)).all()
            return exact or connection.execute(query.where(sa.func.lower(nodes.c.host) == host.lower())).all()

        return list(map(NodeRef._make, self._database.read(read)))

    def _confirm(self, connection: sa.Connection, requests: Sequence[Request]) -> list[bool]:
        locked, before = records.lock(connection, _instances(requests))
        by_request = _claims_by_request(requests, before)
        after = {(claim.instance, claim.slot): claim for claim in before}
        last_sync_pass = connection.scalar(sa.select(mirror.c.begun)) if self._nova_mode else None
        for hold in chain.from_iterable(filter(None, by_request)):
            if hold.expires_at is None:  # The hold is already confirmed.
                continue
            confirmed = hold._replace(expires_at=None, after_pass=last_sync_pass)
            if not self._nova_mode:
                after.pop((hold.instance, hold.slot), None)
                confirmed = confirmed._replace(slot=MAIN_SLOT, state=ClaimState.PLACED.value)
            after[confirmed.instance, confirmed.slot] = confirmed
        changed = records.replace(connection, locked, before, after.values(), accept_excess=self._nova_mode)
        records.log_changes(connection, locked, changed)
        return [request_claims is not None for request_claims in by_request]


def _drop(connection: sa.Connection, requests: Sequence[Request]) -> None:
    locked, stored_claims = records.lock(connection, _instances(requests))
    request_keys = {(request.id, request.fingerprint) for request in requests}
    holds = (claim for claim in stored_claims if claim.state == ClaimState.HELD)
    dropped = [hold for hold in holds if (hold.request_id, hold.fingerprint) in request_keys]
    records.log_changes(connection, locked, records.replace(connection, locked, dropped, ()))


def _find(connection: sa.Connection, requests: Sequence[Request]) -> list[tuple[Hold, ...] | None]:
    by_request = _claims_by_request(requests, records.read(connection, _instances(requests)))
    all_claims = chain.from_iterable(filter(None, by_request))
    ids = {node_id for claim in all_claims for node_id in (claim.node_id, *_alternate_ids(claim))}
    rows = fetch(connection, _NODE_REFS_BY_ID.bind(connection.dialect, ids=list(ids))) if ids else ()
    refs = {ref.id: ref for ref in map(NodeRef._make, rows)}

    def to_hold(claim: Claim) -> Hold:
        alternates = tuple(refs[node_id] for node_id in _alternate_ids(claim) if node_id in refs)
        assignment = decode_assignment(claim.assignment)
        guest = read_guest(assignment.guest) if assignment and assignment.guest else None
        allocations = assignment.allocations if assignment else ()
        is_confirmed = claim.expires_at is None
        return Hold(claim.instance, refs[claim.node_id], alternates, is_confirmed, guest, allocations)

    return [
        tuple(map(to_hold, holds)) if holds and all(hold.node_id in refs for hold in holds) else None
        for holds in by_request
    ]


def _claims_by_request(requests: Sequence[Request], stored_claims: Sequence[Claim]) -> list[list[Claim] | None]:
    """Return each request's claims, or None for a request that lacks a claim for any of its instances."""
    by_key = {(claim.request_id, claim.fingerprint, claim.instance): claim for claim in stored_claims}
    by_request: list[list[Claim] | None] = []
    for request in requests:
        fingerprint = request.fingerprint
        keys = [(request.id, fingerprint, instance) for instance in request.instances]
        by_request.append([by_key[key] for key in keys] if all(key in by_key for key in keys) else None)
    return by_request


def _alternate_ids(claim: Claim) -> list[int]:
    return decode_ids(claim.alternate_ids or "[]")


def _instances(requests: Sequence[Request]) -> list[str]:
    return list({instance for request in requests for instance in request.instances})
