"""Infers the flavors from the placed instances, because without Nova nothing else defines the flavors."""

from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from shardsched.model.errors import InvalidInput, quoted, suggestion
from shardsched.model.hosts.fleet import PlacedInstance
from shardsched.model.requests.request import Request


class PlacedFlavors:
    """The flavors of the placed instances. Each gets the size and extra specs that most of its instances have."""

    def __init__(self, instances: Iterable[PlacedInstance]) -> None:
        self._requests: dict[str, list[Request]] = {}
        for placed in instances:
            if placed.request.flavor.name:
                self._requests.setdefault(placed.request.flavor.name, []).append(placed.request)
        self._commonest_requests: dict[str, Request] = {}

    def flavor_names(self) -> list[str]:
        return sorted(self._requests)

    def boot_request(self, flavor: str, project: str | None, zone: str | None) -> Request:
        """Return a request for one more instance of the flavor. Raises InvalidInput."""
        if flavor not in self._requests:
            alternatives = "; give a FILE of requests, or pass nova.conf to use Nova's flavors"
            advice = suggestion(flavor, self._requests) or alternatives
            raise InvalidInput(f"no placed instance has the flavor {quoted(flavor)}{advice}")
        if flavor not in self._commonest_requests:
            requests = [_with_flavor_fields_only(request) for request in self._requests[flavor]]
            # Requests that differ only in their id and instance names have the same `shape`.
            [(commonest, _)] = Counter(request.shape for request in requests).most_common(1)
            self._commonest_requests[flavor] = next(request for request in requests if request.shape == commonest)
        return replace(self._commonest_requests[flavor], instances=(flavor,), project=project, zone=zone)


def _with_flavor_fields_only(request: Request) -> Request:
    """Return a request with only the fields that a flavor determines."""
    return Request(
        instances=(),
        resources=request.resources,
        flavor=request.flavor,
        cpu_pools=request.cpu_pools,
        memory=request.memory,
        devices=request.devices,
        runtime_class=request.runtime_class,
        own_resources=request.own_resources,  # The amounts without the overhead of the runtime class.
    )
