"""A plugin that orders the queue by dominant resource fairness between projects.

A project's dominant share is the largest fraction of the fleet's capacity that it uses in any resource class.
"""

import heapq
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence

from shardsched.engine.queue.priority import Priority
from shardsched.model.queue.tickets import ProjectUse, Waiter


class FairShare(Priority):
    """Serves the project with the smallest dominant share next. Within a project, priority decides."""

    def take_turns(self, waiters: Sequence[Waiter], use: ProjectUse) -> Iterator[Waiter]:
        """Yield the queued requests and gangs (`waiters`) in the order in which to try them."""
        queues: dict[str | None, deque[tuple[int, Waiter]]] = {}
        for position, waiter in enumerate(waiters):
            queues.setdefault(waiter.project, deque()).append((position, waiter))
        used_by_project = {project: Counter(use.used.get(project, {})) for project in queues}

        def sort_key(project: str | None) -> tuple[float, int, str | None]:
            first_position, _ = queues[project][0]
            return _dominant_share(used_by_project[project], use.capacity), first_position, project

        heap = sorted(map(sort_key, queues))  # A sorted list is a valid heap.
        while heap:
            *_, project = heapq.heappop(heap)
            _, waiter = queues[project].popleft()
            yield waiter
            if queues[project]:
                used_by_project[project].update(waiter.demand)
                heapq.heappush(heap, sort_key(project))


def _dominant_share(used: Mapping[str, int], capacity: Mapping[str, int]) -> float:
    return max((amount / capacity[name] for name, amount in used.items() if capacity.get(name)), default=0.0)
