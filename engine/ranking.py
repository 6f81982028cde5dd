"""From scores to an order of hosts, with ties broken at random."""

import hashlib
import math
import os
import random
from collections.abc import Iterator

import numpy as np

from shardsched.api.request import Request
from shardsched.engine.columns import Vector

# Sums that are equal on paper can differ in their last bits.
_TIE = 1e-12


def dice_for(request: Request, seed: int | None, attempt: int) -> random.Random:
    """With a seed, a request always rolls the same, whatever came before it. A retry rolls differently."""
    if seed is None:
        return _UNSEEDED
    key = f"{seed} {attempt} {request.instances[0]}".encode()
    return random.Random(int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()))


def best_rows(scores: Vector) -> np.typing.NDArray[np.intp]:
    """The rows that share the best score. There are none if nothing fits."""
    best = scores.item(scores.argmax())
    if best == -math.inf:
        return np.zeros(0, np.intp)
    return (scores >= best - _TIE * max(1.0, abs(best))).nonzero()[0]


def ranked(scores: Vector, dice: random.Random, drawn: dict[int, float] | None = None) -> Iterator[int]:
    """The rows that fit, best first. Only as many are sorted as are taken. Moves their `scores` into `drawn`."""
    while remaining := len(tied := best_rows(scores)):
        while remaining:
            index = dice.randrange(remaining)
            row = tied.item(index)
            remaining -= 1
            tied[index] = tied[remaining]
            if drawn is not None:
                drawn[row] = scores.item(row)
            scores[row] = -math.inf
            yield row


_UNSEEDED = random.Random()
# Or forked workers would all roll the same, and race for the same hosts.
os.register_at_fork(after_in_child=_UNSEEDED.seed)
