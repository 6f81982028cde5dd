"""Builds the planner's inputs for a Nova cloud: the request that moves each server, and why some servers must stay."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from shardsched.adapters.nova.check.evacuations import NO_REQUEST, EvacuationRequests
from shardsched.adapters.nova.check.replay import Replay
from shardsched.adapters.nova.databases.nova_databases import NovaDatabases
from shardsched.adapters.nova.migration.restrictions import MigrationRestrictions, needs_live_migration
from shardsched.adapters.nova.migration.server_states import ServerState, read_compute_hosts, read_server_states
from shardsched.adapters.nova.migration.start_order import PlannedMigration
from shardsched.conf.settings import NovaSettings
from shardsched.model.decision import Failed
from shardsched.model.errors import Unreachable
from shardsched.model.requests.overrides import NodeRule


@dataclass
class MoveExclusions:
    """What a plan must leave out because of earlier moves. Both mappings are keyed by the server's UUID."""

    must_stay: dict[str, str] = field(default_factory=dict)  # Why the server is not moved.
    excluded_destinations: dict[str, set[str]] = field(default_factory=dict)  # The hosts that it must not move to.


class MovableServers(NamedTuple):
    """The servers that a plan may consider. The mappings are keyed by the server's UUID."""

    states: Mapping[str, ServerState]
    requests: EvacuationRequests  # Each request allows only the destinations that Nova would accept.
    must_stay: dict[str, str]  # For each server that cannot be moved, the reason.
    cell_errors: list[str]  # Why each unreadable cell could not be read.


class MovableServerReader:
    def __init__(self, replay: Replay, databases: NovaDatabases, settings: NovaSettings) -> None:
        self._replay, self._databases, self._settings = replay, databases, settings

    def read(self, exclusions: MoveExclusions, hosts: Collection[str] | None = None) -> MovableServers:
        """Read the servers on these hosts, or on all hosts."""
        return self._build(*read_server_states(self._databases, hosts=hosts), exclusions)

    def find_obstacle(self, planned: PlannedMigration) -> str | None:
        """Return why a planned migration is no longer possible, or None if Nova should still accept it."""
        current = self._build(*read_server_states(self._databases, uuid=planned.instance), MoveExclusions())
        if (state := current.states.get(planned.instance)) is None or state.server.host != planned.source:
            return f"it is no longer on {planned.source}"
        if obstacle := current.must_stay.get(planned.instance):
            return obstacle
        if needs_live_migration(state) != planned.is_live:
            return f"it is now {state.vm_state}"
        if isinstance(request := current.requests.from_stored_spec(planned.instance), str):
            return request
        # Check the request in the form that the conductor will send. That request names the destination, and a request
        # that names a destination has no `source_host`.
        request = replace(request, host=planned.destination)
        answer = self._replay.explain(request.with_overrides(source_host=None, is_fit_check=True))
        if isinstance(answer, Failed):
            raise Unreachable(answer.message)
        return None if answer.fits else answer.message

    def _build(
        self, states: dict[str, ServerState], cell_errors: list[str], exclusions: MoveExclusions
    ) -> MovableServers:
        hosts = read_compute_hosts(self._databases, self._settings.service_down_time)
        restrictions = MigrationRestrictions(
            hosts, skips_version_check=self._settings.skip_hypervisor_version_check_on_lm
        )
        requests = EvacuationRequests(self._replay, [state.server for state in states.values()])
        must_stay = {}
        for uuid, state in states.items():
            # `shared_requests` has each server's request. Servers with equal RequestSpecs share one.
            if (request := requests.shared_requests.get(uuid)) is None:
                must_stay[uuid] = NO_REQUEST
            elif obstacle := restrictions.obstacle(state, request) or exclusions.must_stay.get(uuid):
                must_stay[uuid] = obstacle
            elif rules := (
                *restrictions.destination_rules(state),
                *_rules_excluding(exclusions.excluded_destinations.get(uuid, ())),
            ):
                requests.limit_destinations(uuid, rules)
        return MovableServers(states, requests, must_stay, cell_errors)


def _rules_excluding(hosts: Collection[str]) -> list[NodeRule]:
    names, reason = tuple(sorted(host.lower() for host in hosts)), "each was already tried as a destination"
    return (
        [NodeRule("earlier move", "lowercase_host", names, reason, negate=True, blocks_only_new_instances=True)]
        if names
        else []
    )
