"""Replays Nova's stored RequestSpecs as dry runs, to show what shardsched would schedule differently."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from shardsched.adapters.nova.databases.servers import Server
from shardsched.adapters.nova.mirror.cloud_lookups import CachedHostsCloud
from shardsched.adapters.nova.mirror.stored_specs import SpecOrRefusal, StoredSpecs
from shardsched.adapters.nova.objects.request_spec import RequestSpec, with_updated_original
from shardsched.adapters.nova.refusals import Refusal, Unsupported
from shardsched.adapters.nova.request_spec.cloud import Cloud
from shardsched.adapters.nova.request_spec.translation import Translation
from shardsched.adapters.nova.scheduling.translator import Translator
from shardsched.db.ledger import Ledger
from shardsched.model.decision import Explanation, Failed
from shardsched.model.errors import InvalidInput, SchedulerError, quoted
from shardsched.model.requests.request import Request

# "routes_away" means that the server's route does not lead to the shard that the server is in.
ReplayProblem = Literal["unsupported", "cannot_evacuate", "routes_away"]


class ReplayFinding(msgspec.Struct, frozen=True):
    """A problem that shardsched would have if it scheduled an existing server again."""

    instance: str
    name: str
    host: str | None
    shard: str | None
    problem: ReplayProblem
    detail: str
    step: str | None = None  # The constraint or filter that removed the last hosts, if one did.


@dataclasses.dataclass(frozen=True)
class Replay:
    """Translates and explains Nova's stored RequestSpecs and flavors, without claiming anything."""

    ledger: Ledger
    stored_specs: StoredSpecs
    translator: Translator
    shards_for: Callable[[Request], Sequence[str]]  # Returns the shards that a request's route allows.
    explain: Callable[[Request], Explanation | Failed]  # Schedules a request as a dry run.

    def translate(self, spec: RequestSpec) -> Translation:
        """Translate a stored spec. Raises Refusal."""
        return self.translator.translate(_with_group_hosts(spec, self.translator.cloud), None, "replay")

    def flavor_names(self) -> list[str]:
        """List the flavors, each in the form that `boot_request` takes.

        That form is normally the flavor's name. If the flavor has no name, or its name is also some flavor's id, the
        flavor's own id is used instead.
        """
        specs = self.stored_specs.flavor_specs()
        names = ((flavor_id, spec.flavor.name) for flavor_id, spec in specs.items())
        return sorted(name if name and name not in specs else flavor_id for flavor_id, name in names)

    def boot_request(self, flavor: str, project: str | None, zone: str | None) -> Request:
        """Return a request that boots one server of the flavor. Raises InvalidInput."""
        spec = replace(self.stored_specs.boot_spec(flavor), project_id=project, availability_zone=zone)
        try:
            translation = self.translate(spec)
        except Refusal as refusal:
            raise InvalidInput(f"the flavor {quoted(flavor)} cannot be scheduled: {refusal}") from None
        # Use the claim mode of a real boot. A "hold" is a temporary claim.
        return translation.request.with_overrides(claim_mode="hold")

    def evacuation_requests(self, servers: Sequence[Server]) -> Iterator[tuple[str, Request]]:
        """Yield each server's uuid and evacuation request. Skip servers with no host or with an untranslatable spec."""
        servers_with_host, cloud = [server for server in servers if server.host], CachedHostsCloud(self.ledger)
        # Read all the servers' hosts at once. Calling `translate` instead would make several queries for each server.
        hosts = cloud.hosts_of([server.uuid for server in servers_with_host])
        for server, spec in self.stored_specs.specs(servers_with_host):
            if isinstance(spec, RequestSpec):
                with contextlib.suppress(Refusal):
                    complete_spec = _with_group_hosts(spec, cloud)
                    request = self.translator.translate_without_source(complete_spec, None, "replay", cloud).request
                    yield server.uuid, request.with_overrides(source_host=hosts.get(server.uuid))

    def findings(self, servers: Sequence[Server]) -> Iterator[list[ReplayFinding]]:
        """Yield the findings of each server. Each replay assumes that no other server moves."""
        shards = self.ledger.shards_of_hosts(sorted({server.host for server in servers if server.host}))
        for server, spec in self.stored_specs.specs(servers):
            shard = shards.get(server.host or "")
            yield list(self._find_problems(server, spec, shard))

    def _find_problems(self, server: Server, spec: SpecOrRefusal, shard: str | None) -> Iterator[ReplayFinding]:
        def finding(problem: ReplayProblem, detail: str, step: str | None = None) -> ReplayFinding:
            return ReplayFinding(server.uuid, server.name, server.host, shard, problem, detail, step)

        if isinstance(spec, Refusal):
            yield finding("unsupported", str(spec))
            return
        try:
            request = self.translate(spec).request
        except Refusal as refusal:
            if isinstance(refusal, Unsupported):
                yield finding("unsupported", str(refusal))
            elif server.host:
                yield finding("cannot_evacuate", str(refusal))
            return
        if server.host is None:
            return
        answer = self.explain(request.with_overrides(is_fit_check=True))
        if isinstance(answer, Failed):
            raise SchedulerError(f"cannot replay {server.uuid}: {answer.message}")
        if not answer.fits:
            # The last step of a funnel (the host count after each filter) is the one that removed the last hosts.
            yield finding("cannot_evacuate", answer.message, answer.funnel[-1].step if answer.funnel else None)
        route_shards = self.shards_for(request.with_overrides(source_host=None))
        if shard and shard not in route_shards:
            detail = f"it is in the shard {shard}, and its route leads to {', '.join(sorted(route_shards))}"
            yield finding("routes_away", detail)


def _with_group_hosts(spec: RequestSpec, cloud: Cloud) -> RequestSpec:
    """Add the server group's hosts to the spec, as Nova's conductor does. A stored spec lacks them."""
    if group := spec.instance_group:
        hosts = set(cloud.hosts_of(group.members).values())
        spec = replace(spec, instance_group=replace(group, hosts=tuple(sorted(hosts))))
    return with_updated_original(spec)  # The spec also carries Nova's original JSON, which must get the same changes.
