"""Translates the stored RequestSpecs of a whole cloud into evacuation requests, once for each distinct spec."""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from shardsched.adapters.nova.check.replay import Replay
from shardsched.adapters.nova.databases.servers import Server
from shardsched.adapters.nova.objects.request_spec import RequestSpec
from shardsched.adapters.nova.refusals import Refusal
from shardsched.model.request import Request, digest_of


def shared_evacuation_requests(replay: Replay, servers: Sequence[Server]) -> Iterator[tuple[Server, Request | str]]:
    """Yield each server with its evacuation request, or with the reason why it has none.

    Servers whose specs are alike share one request. It therefore does not name the instance, its host or the hosts of
    its group, and the caller must supply those.
    """
    requests: dict[str, Request | str] = {}
    for server, spec in replay.stored_specs.specs(servers):
        if isinstance(spec, Refusal):
            yield server, str(spec)
            continue
        shared = _without_server(spec)
        if (key := digest_of(shared)) not in requests:
            try:
                requests[key] = replay.translator.translate_without_source(shared, None, "replay").request
            except Refusal as refusal:
                requests[key] = str(refusal)
        yield server, requests[key]


def _without_server(spec: RequestSpec) -> RequestSpec:
    group = spec.instance_group and replace(spec.instance_group, members=(), hosts=())
    return replace(spec, instance_uuid="", user_id=None, ignore_hosts=(), instance_group=group, original=msgspec.UNSET)
