"""Dominant resource fairness between projects."""

import heapq
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence

from shardsched.engine.queue.priority import Priority
from shardsched.model.queue.tickets import ProjectUse, Waiter


class FairShare(Priority):
    """The next turn goes to the project whose largest share of any resource is smallest. Priority counts within it."""

    def take_turns(self, waiters: Sequence[Waiter], use: ProjectUse) -> Iterator[Waiter]:
        lines: dict[str | None, deque[tuple[int, Waiter]]] = {}
        for place, waiter in enumerate(waiters):
            lines.setdefault(waiter.project, deque()).append((place, waiter))
        used = {project: Counter(use.used.get(project, {})) for project in lines}

        def standing(project: str | None) -> tuple[float, int, str | None]:
            return _dominant_share(used[project], use.capacity), lines[project][0][0], project

        turns = sorted(map(standing, lines))
        while turns:
            *_, project = heapq.heappop(turns)
            _, waiter = lines[project].popleft()
            yield waiter
            if lines[project]:
                used[project].update(waiter.demand)
                heapq.heappush(turns, standing(project))


def _dominant_share(used: Mapping[str, int], capacity: Mapping[str, int]) -> float:
    return max((amount / capacity[name] for name, amount in used.items() if capacity.get(name)), default=0.0)
