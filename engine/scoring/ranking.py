"""Orders hosts by score, and breaks ties at random."""

import hashlib
import math
import os
import random
from collections.abc import Iterable, Iterator

import numpy as np

from shardsched.engine.columns import Mask, Rows, Vector
from shardsched.model.requests.request import Request

# Treat scores this close as tied, because sums that are mathematically equal can differ in their last bits.
_TIE_TOLERANCE = 1e-12

# The row numbers, in ascending order, of the nodes in the host table that have the same score.
Tier = Rows | list[int]


def rng_for(request: Request, seed: int | None, attempt: int) -> random.Random:
    """Return the generator for tie-breaks. With a seed, the same request and attempt get the same sequence."""
    if seed is None:
        return _UNSEEDED
    key = f"{seed} {attempt} {request.instances[0]}".encode()
    return random.Random(int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()))


def masked_scores(totals: Vector, fits: Mask) -> Vector:
    """Return a copy of the nodes' total scores, with minus infinity for the nodes that do not fit."""
    count = np.count_nonzero(fits)
    # Both branches give the same result. Each indexes only the smaller set of rows, which is faster.
    if 2 * count < len(totals):
        scores, rows = np.full(len(totals), -np.inf), fits.nonzero()[0]
        scores[rows] = totals[rows]
    else:
        scores = totals.copy()
        if count < len(totals):
            scores[(~fits).nonzero()[0]] = -np.inf
    return scores


def best_rows(scores: Vector) -> Rows:
    """Return the rows that share the best score. The result is empty if no row fits."""
    if (best := scores.item(scores.argmax())) == -math.inf:
        return np.zeros(0, np.intp)
    return (scores >= lowest_tied_score(best)).nonzero()[0]


def lowest_tied_score(best: float) -> float:
    return best - _TIE_TOLERANCE * max(1.0, abs(best))


def score_tiers(totals: Vector, fits: Mask) -> Iterator[Rows]:
    """Yield the rows that fit, grouped by equal score, best first."""
    scores = masked_scores(totals, fits)
    while len(best := best_rows(scores)):
        yield best
        scores[best] = -math.inf


def ranked(tiers: Iterable[Tier], totals: Vector, rng: random.Random, yielded: dict[int, float]) -> Iterator[int]:
    """Yield the rows of each tier in random order, and record each row's score in `yielded`."""
    for tier in tiers:
        for index in _shuffled_indexes(len(tier), rng) if len(tier) > 1 else (0,):
            row = int(tier[index])
            yielded[row] = totals.item(row)
            yield row


def _shuffled_indexes(count: int, rng: random.Random) -> Iterator[int]:
    """Shuffle lazily (Fisher-Yates), because a tier may have thousands of rows and only a few are needed."""
    swapped: dict[int, int] = {}
    for last in range(count - 1, -1, -1):
        index = rng.randrange(last + 1)
        yield swapped.get(index, index)
        swapped[index] = swapped.get(last, last)


_UNSEEDED = random.Random()
# Reseed after a fork, or else forked workers would break ties in the same way and race for the same hosts.
os.register_at_fork(after_in_child=_UNSEEDED.seed)
