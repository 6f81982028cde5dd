"""The ways to divide an amount, and a bound on how many are tried."""

from collections.abc import Iterator, Sequence

_STEPS = 2000


class SearchBudgetExhausted(Exception):
    """The search has tried as many ways as it may."""


class SearchBudget:
    """Fitting is bin packing, so only a bound keeps one odd request on one odd host from stalling a worker."""

    def __init__(self) -> None:
        self._left = _STEPS

    def spend(self) -> None:
        self._left -= 1
        if self._left < 0:
            raise SearchBudgetExhausted


def splits(total: int, most: Sequence[int], least: int = 0) -> Iterator[tuple[int, ...]]:
    """Every way to divide the total into parts within the bounds, starting with the one that fills the first parts."""
    if min(most, default=least) < least or not least * len(most) <= total <= sum(most):
        return
    parts, start, left = [least] * len(most), 0, total - least * len(most)
    while True:
        for index in range(start, len(most)):
            parts[index] = least + min(left, most[index] - least)
            left -= parts[index] - least
        yield tuple(parts)
        # Move one from the last part that can give it to those after it, and fill those anew.
        room = 0
        for index in reversed(range(len(most))):
            if parts[index] > least and room > left:
                parts[index] -= 1
                start, left = index + 1, left + 1
                break
            left += parts[index] - least
            room += most[index] - least
        else:
            return


def levelled(total: int, most: dict[int, int]) -> dict[int, int]:
    """The total divided as evenly as the bounds allow. If they are too small, the parts come to less."""
    parts = {}
    for position, key in enumerate(sorted(most, key=most.__getitem__)):
        parts[key] = max(0, min(most[key], total // (len(most) - position)))
        total -= parts[key]
    return parts
