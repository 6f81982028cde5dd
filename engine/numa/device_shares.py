"""Estimates what the free share of a device is worth, given how often each size of share is requested.

For example, suppose that half of the requests are for 650 thousandths of a GPU, and half are for 320. A free share of
680 is then worth two thirds of a GPU, a free share of 350 one third, and a free share of 210 nothing.

Packing the requested shares onto the fewest devices is the cutting stock problem. Its linear program gives each size a
price: how many more devices one more share of that size would need. A free share is worth the highest total price of
the shares that fit in it. The program is solved by the simplex method with column generation (Gilmore and Gomory).
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from shardsched.engine.columns import Vector
from shardsched.model.numa.topology import WHOLE_DEVICE

# These two limits bound the time. The prices from an unfinished search are still a usable estimate.
_MAX_SIZES = 32
_MAX_STEPS = 256
_TOLERANCE = 1e-9

_Sizes = NDArray[np.intp]


def free_share_values(frequencies: Mapping[int, float]) -> Vector:
    """Return the value of each free share from 0 to WHOLE_DEVICE. An unused device has the value 1.

    `frequencies` says how often each size is requested. Sizes are in thousandths of a device.
    """
    most_common = dict(sorted(frequencies.items(), key=lambda item: -item[1])[:_MAX_SIZES])
    sizes = np.array(list(most_common), np.intp)
    prices = _prices(sizes, np.array(list(most_common.values()), np.float64))
    values = np.minimum(_best_totals(sizes, prices)[-1], 1.0)
    values[WHOLE_DEVICE] = 1.0
    return values


def _prices(sizes: _Sizes, frequencies: Vector) -> Vector:
    # A pattern is one way to fill a device: a count for each size. Each column is a pattern that is in use. At first,
    # each device holds shares of only one size.
    patterns = np.diag((WHOLE_DEVICE // sizes).astype(np.float64))
    for _ in range(_MAX_STEPS):
        # At these prices, each pattern in use costs exactly one device.
        prices = np.linalg.solve(patterns.T, np.ones(len(sizes))).astype(np.float64)
        new_pattern = _best_pattern(sizes, prices)
        if new_pattern @ prices <= 1 + _TOLERANCE:
            break
        # The new pattern saves devices. Use more and more of it, and drop the first pattern that is no longer needed.
        devices_by_pattern, reduction = np.linalg.solve(patterns, np.column_stack([frequencies, new_pattern])).T
        reduced = np.flatnonzero(reduction > _TOLERANCE)
        patterns[:, reduced[np.argmin(devices_by_pattern[reduced] / reduction[reduced])]] = new_pattern
    return prices


def _best_pattern(sizes: _Sizes, prices: Vector) -> Vector:
    """Return how many shares of each size give one device the highest total price."""
    totals, pattern, free = _best_totals(sizes, prices), np.zeros(len(sizes)), WHOLE_DEVICE
    for index in reversed(range(len(sizes))):
        counts = np.arange(free // sizes[index] + 1)
        count = int(np.argmax(counts * prices[index] + totals[index][free - counts * sizes[index]]))
        pattern[index], free = count, free - count * sizes[index]
    return pattern


def _best_totals(sizes: _Sizes, prices: Vector) -> list[Vector]:
    """Solve the knapsack problem for every free share. Item `i` of the result uses only the first `i` sizes."""
    totals = [np.zeros(WHOLE_DEVICE + 1)]
    for size, price in zip(sizes.tolist(), prices.tolist(), strict=True):
        best, count = totals[-1].copy(), 1
        # Adding 1, 2, 4... shares of this size, each at most once, covers every possible count.
        while (milli := count * size) <= WHOLE_DEVICE:
            best[milli:] = np.maximum(best[milli:], best[:-milli] + count * price)
            count *= 2
        totals.append(best)
    return totals
