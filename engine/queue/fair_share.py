"""Dominant resource fairness between projects."""

import heapq
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence

from shardsched.engine.queue.priority import Priority
from shardsched.model.queue.tickets import ProjectUse, Waiter


class FairShare(Priority):
    """Serves the project with the smallest dominant share next. Within a project, priority decides."""

    def take_turns(self, waiters: Sequence[Waiter], use: ProjectUse) -> Iterator[Waiter]:
        queues: dict[str | None, deque[tuple[int, Waiter]]] = {}
        for position, waiter in enumerate(waiters):
            queues.setdefault(waiter.project, deque()).append((position, waiter))
        used = {project: Counter(use.used.get(project, {})) for project in queues}

        def sort_key(project: str | None) -> tuple[float, int, str | None]:
            return _dominant_share(used[project], use.capacity), queues[project][0][0], project

        turns = sorted(map(sort_key, queues))
        while turns:
            *_, project = heapq.heappop(turns)
            _, waiter = queues[project].popleft()
            yield waiter
            if queues[project]:
                used[project].update(waiter.demand)
                heapq.heappush(turns, sort_key(project))


def _dominant_share(used: Mapping[str, int], capacity: Mapping[str, int]) -> float:
    return max((amount / capacity[name] for name, amount in used.items() if capacity.get(name)), default=0.0)
