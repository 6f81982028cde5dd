"""Checks whether a set of CPUs can meet several guarantees at once.

A guarantee promises a number of CPUs, which must all be within its bit mask.
"""

from collections.abc import Sequence

SharedCpuDemand = tuple[int, int]  # One guarantee: a CPU mask, and the number of CPUs needed from that mask.


def can_supply(cpus: int, guarantees: Sequence[SharedCpuDemand]) -> bool:
    """Return whether the CPUs in the mask `cpus` can meet every guarantee, with no CPU given to two guarantees."""
    has_partial_overlap = False
    for mask, _ in guarantees:
        needed_within_mask = 0
        for other_mask, count in guarantees:
            common = other_mask & mask
            if common == other_mask:
                needed_within_mask += count
            elif common and common != mask:
                has_partial_overlap = True
        if needed_within_mask > (mask & cpus).bit_count():
            return False
    # Counting is enough when any two masks are nested or disjoint, as those of NUMA nodes and caches are.
    return not has_partial_overlap or _has_matching(cpus, guarantees)


def _has_matching(cpus: int, guarantees: Sequence[SharedCpuDemand]) -> bool:
    """Return whether a bipartite matching gives every guarantee its CPUs.

    A guarantee that finds no idle CPU in its mask takes one from another guarantee, which must then find a replacement.
    """
    owned = [0] * len(guarantees)
    idle = cpus

    def give_one_cpu(taker: int, visited: set[int]) -> bool:
        nonlocal idle
        visited.add(taker)
        mask = guarantees[taker][0]
        if spare := idle & mask:
            idle ^= spare & -spare  # `x & -x` is the lowest set bit of x.
            owned[taker] |= spare & -spare
            return True
        for giver in range(len(owned)):
            if giver not in visited and (candidates := owned[giver] & mask) and give_one_cpu(giver, visited):
                owned[giver] ^= candidates & -candidates
                owned[taker] |= candidates & -candidates
                return True
        return False

    return all(give_one_cpu(taker, set()) for taker, (_, count) in enumerate(guarantees) for _ in range(count))
