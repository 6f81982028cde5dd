"""Trying stored RequestSpecs against the mirror, to learn before the switch what would go differently."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from shardsched.adapters.nova.check.stored_specs import Server, Stored
from shardsched.adapters.nova.objects.request_spec import RequestSpec
from shardsched.adapters.nova.request_spec.cloud import Refusal, Unsupported
from shardsched.adapters.nova.request_spec.translation import Translation
from shardsched.adapters.nova.request_spec.translator import Translator
from shardsched.db.ledger import Ledger
from shardsched.model import limits
from shardsched.model.decision import Explanation, Failed
from shardsched.model.errors import InvalidInput, SchedulerError, quoted
from shardsched.model.request import Request

_LOOKUP_SECONDS = 60.0

Problem = Literal["unsupported", "cannot_evacuate", "routes_away"]


class Finding(msgspec.Struct, frozen=True):
    instance: str
    name: str
    host: str | None
    shard: str | None
    problem: Problem
    detail: str


@dataclasses.dataclass(frozen=True)
class Replay:
    """`route` gives the shards that a request's route allows. Nothing here claims or holds anything."""

    ledger: Ledger
    stored: Stored
    translator: Translator
    route: Callable[[Request], Sequence[str]]
    explain: Callable[[Request], Explanation | Failed]

    def translation(self, spec: RequestSpec) -> Translation:
        """Raises Refusal."""
        translation = self.translator.translate(spec, None, "replay", time.monotonic() + _LOOKUP_SECONDS)
        terms, group = translation.terms, translation.request.group
        if group and group.policy == "affinity" and spec.instance_group:
            # The conductor adds the group's hosts, which a stored spec lacks.
            hosts = self.translator.cloud.hosts_of(spec.instance_group.members).values()
            terms = replace(terms, group_hosts=dict.fromkeys(hosts, 1))
        return dataclasses.replace(translation, request=replace(translation.request, terms=terms))

    def boot(self, flavor: str, project: str | None, zone: str | None) -> Request:
        """A request that would take room for one server. Raises InvalidInput."""
        spec = replace(self.stored.boot_of(flavor), project_id=project, availability_zone=zone)
        try:
            translation = self.translation(spec)
        except Refusal as refusal:
            raise InvalidInput(f"the flavor {quoted(flavor)} cannot be scheduled: {refusal}") from None
        # Its copies share these offers, which were counted only as far as its one instance.
        offers = translation.candidates.offers(limits.INSTANCES_PER_REQUEST) if translation.candidates else None
        return replace(translation.request, terms=replace(translation.terms, claim="hold", offers=offers))

    def evacuations(self, servers: Sequence[Server]) -> Iterator[tuple[str, Request]]:
        """By uuid, for those that are on a host and whose specs can be translated."""
        for server, spec in self.stored.specs([server for server in servers if server.host]):
            if isinstance(spec, RequestSpec):
                with contextlib.suppress(Refusal):
                    yield server.uuid, self.translation(spec).request

    def findings(self, servers: Sequence[Server]) -> Iterator[list[Finding]]:
        """For each server in turn. Each is tried as if it were the only one to move."""
        shards = self.ledger.shards_of_hosts(sorted({server.host for server in servers if server.host}))
        for server, spec in self.stored.specs(servers):
            shard = shards.get(server.host or "")
            problems = self._try(server, spec, shard)
            yield [Finding(server.uuid, server.name, server.host, shard, *problem) for problem in problems]

    def _try(self, server: Server, spec: RequestSpec | Refusal, shard: str | None) -> Iterator[tuple[Problem, str]]:
        if isinstance(spec, Refusal):
            yield "unsupported", str(spec)
            return
        try:
            translation = self.translation(spec)
        except Unsupported as refusal:
            yield "unsupported", str(refusal)
            return
        except Refusal as refusal:
            if server.host:
                yield "cannot_evacuate", str(refusal)
            return
        if server.host is None:
            return
        request = translation.request
        answer = self.explain(request)
        if isinstance(answer, Failed):
            raise SchedulerError(f"cannot replay {server.uuid}: {answer.message}")
        if not answer.fits:
            yield "cannot_evacuate", answer.message
        routed = self.route(replace(request, terms=replace(translation.terms, present_host=None)))
        if shard and shard not in routed:
            yield "routes_away", f"it is in the shard {shard}, and its route leads to {', '.join(sorted(routed))}"
