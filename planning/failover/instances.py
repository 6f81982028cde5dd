"""The instances that a failover must place again."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from shardsched.model.hosts.fleet import PlacedInstance
from shardsched.model.requests.request import Request


class RunningInstance(NamedTuple):
    """An instance, with the request that would give it a new host. Equal requests are one shared `Request` object."""

    instance: str
    host: str
    request: Request | str  # If no request can be built, this is the reason.
    name: str | None = None  # The name of a Nova server.

    def evacuation_request(self) -> Request:
        """Return a copy of the shared request, with this instance's name filled in."""
        assert isinstance(self.request, Request)
        request = replace(self.request, id=self.instance, instances=(self.instance,))
        # `source_host` makes the evacuation try the shard of the instance's current host first.
        return request.with_overrides(source_host=self.host) if request.is_from_adapter else request


def running_instances(placed_instances: Iterable[PlacedInstance]) -> list[RunningInstance]:
    """Convert each PlacedInstance to a RunningInstance.

    The request's `host` is dropped, because it applies only to the first placement.
    """
    requests: dict[bytes, Request] = {}  # By shape, which is a request without its id and instance names.
    running = []
    for placed in placed_instances:
        request = replace(placed.request, host=None, gang=None, lease=None)
        running.append(RunningInstance(placed.instance, placed.host, requests.setdefault(request.shape, request)))
    return running
