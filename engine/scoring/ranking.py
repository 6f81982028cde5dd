"""From scores to an order of hosts, with ties broken at random."""

import hashlib
import math
import os
import random
from collections.abc import Iterable, Iterator

import numpy as np

from shardsched.engine.table.columns import Mask, Rows, Vector
from shardsched.model.request import Request

# Sums that are equal on paper can differ in their last bits.
_TIE = 1e-12


def rng_for(request: Request, seed: int | None, attempt: int) -> random.Random:
    """With a seed, a request always rolls the same, whatever came before it. A retry rolls differently."""
    if seed is None:
        return _UNSEEDED
    key = f"{seed} {attempt} {request.instances[0]}".encode()
    return random.Random(int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()))


def masked(totals: Vector, fits: Mask) -> Vector:
    """A copy, with minus infinity for the nodes that do not fit. It writes to the fewer kind of row."""
    if 2 * (count := np.count_nonzero(fits)) < len(totals):
        scores, rows = np.full(len(totals), -np.inf), fits.nonzero()[0]
        scores[rows] = totals[rows]
    else:
        scores = totals.copy()
        if count < len(totals):
            scores[(~fits).nonzero()[0]] = -np.inf
    return scores


def least_tying(score: float) -> float:
    return score - _TIE * max(1.0, abs(score))


def best_rows(scores: Vector) -> Rows:
    """The rows that share the best score. There are none if nothing fits."""
    best = scores.item(scores.argmax())
    if best == -math.inf:
        return np.zeros(0, np.intp)
    return (scores >= least_tying(best)).nonzero()[0]


def tiers(totals: Vector, fits: Mask, best: Rows | None = None) -> Iterator[Rows]:
    """The rows that fit, by score, best first. The `best` may be known already, and usually no more are wanted."""
    if best is not None:
        yield best
    scores = masked(totals, fits)
    while True:
        if best is not None:
            scores[best] = -math.inf
        if not len(best := best_rows(scores)):
            return
        yield best


def ranked(by_score: Iterable[Rows], totals: Vector, dice: random.Random, drawn: dict[int, float]) -> Iterator[int]:
    """Each tier in a random order. The rows that are taken are noted in `drawn`, with their scores."""
    for tier in by_score:
        remaining = len(tier)
        # A shuffle that notes its swaps, since the rows may be thousands and are not ours to change.
        swapped: dict[int, int] = {}
        while remaining:
            index = dice.randrange(remaining)
            remaining -= 1
            row = tier.item(swapped.get(index, index))
            swapped[index] = swapped.get(remaining, remaining)
            drawn[row] = totals.item(row)
            yield row


_UNSEEDED = random.Random()
# Or forked workers would all roll the same, and race for the same hosts.
os.register_at_fork(after_in_child=_UNSEEDED.seed)
