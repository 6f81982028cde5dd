"""Translates the stored RequestSpecs of a whole cloud into evacuation requests, once for each distinct spec."""

from collections.abc import Iterator, Sequence
from typing import Final

from msgspec.structs import replace

from shardsched.adapters.nova.check.replay import Replay
from shardsched.adapters.nova.databases.servers import Server
from shardsched.adapters.nova.mirror.cloud_lookups import CachedHostsCloud
from shardsched.adapters.nova.mirror.stored_specs import SpecOrRefusal
from shardsched.adapters.nova.objects.request_spec import RequestSpec
from shardsched.adapters.nova.refusals import Refusal
from shardsched.adapters.nova.request_spec.cloud import Cloud
from shardsched.model.requests.overrides import NodeRule
from shardsched.model.requests.request import Request, digest_of

# The reason that is given for a server that has no evacuation request.
NO_REQUEST: Final = "its RequestSpec cannot be scheduled; `shardsched nova check` says why"


class EvacuationRequests:
    """The evacuation requests of some servers.

    `shared_requests` maps each server's UUID to a request. Servers with equal specs share one request. A server is
    omitted if its spec cannot be translated. A plan considers every server but moves only a few, so a server's own
    request is built only on demand, by `complete_request`.
    """

    def __init__(self, replay: Replay, servers: Sequence[Server]) -> None:
        self._replay, self._cloud = replay, CachedHostsCloud(replay.ledger)
        self.shared_requests: dict[str, Request] = {}
        self._specs: dict[str, tuple[Server, RequestSpec]] = {}
        on_hosts = [server for server in servers if server.host]
        for server, spec, request in _translate_shared(replay, on_hosts, self._cloud):
            if isinstance(request, Request) and isinstance(spec, RequestSpec):
                self.shared_requests[server.uuid], self._specs[server.uuid] = request, (server, spec)
        self._added_rules: dict[str, tuple[NodeRule, ...]] = {}
        # Servers that have the same spec and the same added rules share one request. The key is `id(spec)` and the
        # rules.
        self._restricted_requests: dict[tuple[int, tuple[NodeRule, ...]], Request] = {}

    def limit_destinations(self, uuid: str, rules: tuple[NodeRule, ...]) -> None:
        """Add node rules to a server's request. Call this at most once for each server."""
        self._added_rules[uuid], (_, spec) = rules, self._specs[uuid]
        if (key := (id(spec), rules)) not in self._restricted_requests:
            self._restricted_requests[key] = self._with_added_rules(uuid, self.shared_requests[uuid])
        self.shared_requests[uuid] = self._restricted_requests[key]

    def complete_request(self, uuid: str) -> Request | str:
        """Return the server's own request, or the reason why it has none.

        Unlike a shared request, this request names the instance, its host and the hosts of its server group.
        """
        server, shared_spec = self._specs[uuid]
        spec = self._replay.stored_specs.spec_for(server, shared_spec)
        if group := spec.instance_group:
            hosts = tuple(sorted(set(self._cloud.hosts_of([uuid, *group.members]).values())))
            spec = replace(spec, instance_group=replace(group, hosts=hosts))
        if isinstance(request := _translate(self._replay, spec, self._cloud), str):
            return request
        return self._with_added_rules(uuid, request).with_overrides(source_host=server.host)

    def from_stored_spec(self, uuid: str) -> Request | str:
        """Like `complete_request`, but read the spec from Nova again.

        Out-of-tree plugins need the spec's original JSON, which a shared spec does not keep.
        """
        server, _ = self._specs[uuid]
        request = dict(self._replay.evacuation_requests([server])).get(uuid)
        return self._with_added_rules(uuid, request) if request else NO_REQUEST

    def _with_added_rules(self, uuid: str, request: Request) -> Request:
        return request.with_overrides(node_rules=request.overrides.node_rules + self._added_rules.get(uuid, ()))


def shared_evacuation_requests(replay: Replay, servers: Sequence[Server]) -> Iterator[tuple[Server, Request | str]]:
    """Yield each server with its evacuation request, or with the reason why it has none.

    Servers with equal specs share one request. A request therefore does not name the instance, its host or the hosts of
    its server group, and the caller must supply them.
    """
    for server, _, request in _translate_shared(replay, servers, CachedHostsCloud(replay.ledger)):
        yield server, request


def _translate_shared(
    replay: Replay, servers: Sequence[Server], cloud: Cloud
) -> Iterator[tuple[Server, SpecOrRefusal, Request | str]]:
    # Servers with equal specs share one spec object, so the key is `id(spec)`.
    by_spec_identity: dict[int, Request | str] = {}
    by_spec_without_project: dict[str, Request | str] = {}

    def translate(spec: RequestSpec) -> Request | str:
        if replay.translator.reads_project:
            return _translate(replay, spec, cloud)
        if (key := digest_of(replace(spec, project_id=None))) not in by_spec_without_project:
            by_spec_without_project[key] = _translate(replay, spec, cloud)
        request = by_spec_without_project[key]
        return replace(request, project=spec.project_id) if isinstance(request, Request) else request

    for server, spec in replay.stored_specs.shared_specs(servers):
        if isinstance(spec, Refusal):
            yield server, spec, str(spec)
            continue
        if id(spec) not in by_spec_identity:
            by_spec_identity[id(spec)] = translate(spec)
        yield server, spec, by_spec_identity[id(spec)]


def _translate(replay: Replay, spec: RequestSpec, cloud: Cloud) -> Request | str:
    try:
        return replay.translator.translate_without_source(spec, None, "replay", cloud).request
    except Refusal as refusal:
        return str(refusal)
