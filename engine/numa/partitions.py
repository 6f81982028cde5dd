"""Enumerates the ways to divide an amount into parts, and limits how many steps a search for a NUMA layout may take."""

from collections.abc import Iterator, Sequence

_MAX_STEPS = 2000


class SearchBudgetExhausted(Exception):
    """The search has used all of its steps."""


class SearchBudget:
    """Limits the steps of one search for a NUMA layout.

    The search is a bin packing problem, so without a limit an unusual request could stall a worker.
    """

    def __init__(self) -> None:
        self._steps_left = _MAX_STEPS

    def spend(self) -> None:
        self._steps_left -= 1
        if self._steps_left < 0:
            raise SearchBudgetExhausted


def splits(total: int, upper_bounds: Sequence[int], lower_bound: int = 0) -> Iterator[tuple[int, ...]]:
    """Yield every division of the total into parts within the bounds. Earlier parts are filled first."""
    parts = [lower_bound] * len(upper_bounds)
    start = 0
    remainder = total - lower_bound * len(upper_bounds)
    if min(upper_bounds, default=lower_bound) < lower_bound or remainder < 0 or total > sum(upper_bounds):
        return
    while True:
        for index in range(start, len(upper_bounds)):
            parts[index] = lower_bound + min(remainder, upper_bounds[index] - lower_bound)
            remainder -= parts[index] - lower_bound
        yield tuple(parts)
        # Find the last part that can move one unit to the parts after it. Move that unit and refill those parts.
        # `remainder` is how much the later parts have above their lower bound. `later_capacity` is the most that they
        # could have above it.
        later_capacity = 0
        for index in reversed(range(len(upper_bounds))):
            if parts[index] > lower_bound and later_capacity > remainder:
                parts[index] -= 1
                start, remainder = index + 1, remainder + 1
                break
            remainder += parts[index] - lower_bound
            later_capacity += upper_bounds[index] - lower_bound
        else:
            return


def divide_evenly(total: int, upper_bounds: dict[int, int]) -> dict[int, int]:
    """Divide the total as evenly as the upper bounds allow. If the bounds are too small, the parts sum to less."""
    parts = {}
    for position, key in enumerate(sorted(upper_bounds, key=upper_bounds.__getitem__)):
        parts[key] = max(0, min(upper_bounds[key], total // (len(upper_bounds) - position)))
        total -= parts[key]
    return parts
