"""Nominees: queued requests that have triggered a preemption. Hosts are reserved for them while their victims leave."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardsched.model.labels.host_labels import Labels
from shardsched.model.labels.relations import has_relations
from shardsched.model.requests.request import Request


class Nominee(NamedTuple):
    """A preempting request, with one of its reserved hosts and that host's labels."""

    request: Request
    host: str
    labels: Labels


class Nominees:
    """The nominees of all shards. A nominee is kept only if its labels, server group or rules could affect others."""

    def __init__(self, nominees: Iterable[Nominee] = ()) -> None:
        # By project, and then by shape, which is a request without its id and instance names.
        self._by_project: dict[str | None, dict[bytes, list[Nominee]]] = {}
        self._instances: set[str] = set()
        for nominee in nominees:
            self.add(nominee)

    def add(self, nominee: Nominee) -> None:
        if has_relations(request := nominee.request):
            self._by_project.setdefault(request.project, {}).setdefault(request.shape, []).append(nominee)
            self._instances.update(request.instances)

    def remove(self, request: Request) -> None:
        if self.includes(request):
            self._instances.difference_update(request.instances)
            for same_shape in self._by_project.get(request.project, {}).values():
                same_shape[:] = [nominee for nominee in same_shape if nominee.request.id != request.id]

    def includes(self, request: Request) -> bool:
        return request.instances[0] in self._instances

    def of_project(self, project: str | None) -> list[Sequence[Nominee]]:
        """Return the project's nominees, in groups whose requests differ only in their ids and instance names."""
        return [same_shape for same_shape in self._by_project.get(project, {}).values() if same_shape]
