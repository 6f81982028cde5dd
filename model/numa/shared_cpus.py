"""Checks whether a set of shared CPUs can meet several guarantees at once."""

from collections.abc import Sequence

SharedCpuDemand = tuple[int, int]  # One guarantee: a CPU mask, and the number of CPUs needed from that mask.


def can_supply(cpus: int, guarantees: Sequence[SharedCpuDemand]) -> bool:
    """Return whether every guarantee can be given CPUs that no other guarantee uses."""
    has_overlap = False
    for mask, _ in guarantees:
        inside = 0
        for other, count in guarantees:
            common = other & mask
            if common == other:
                inside += count
            elif common and common != mask:
                has_overlap = True
        if inside > (mask & cpus).bit_count():
            return False
    # Counting is enough when any two masks are nested or disjoint, as those of NUMA nodes and caches are.
    return not has_overlap or _has_matching(cpus, guarantees)


def _has_matching(cpus: int, guarantees: Sequence[SharedCpuDemand]) -> bool:
    """Run bipartite matching. A guarantee with no idle CPU takes a CPU from a guarantee that has an alternative."""
    owned = [0] * len(guarantees)
    idle = cpus

    def find(taker: int, visited: set[int]) -> bool:
        nonlocal idle
        visited.add(taker)
        mask = guarantees[taker][0]
        if spare := idle & mask:
            idle ^= spare & -spare  # `x & -x` is the lowest set bit of x.
            owned[taker] |= spare & -spare
            return True
        for giver in range(len(owned)):
            if giver not in visited and (candidates := owned[giver] & mask) and find(giver, visited):
                owned[giver] ^= candidates & -candidates
                owned[taker] |= candidates & -candidates
                return True
        return False

    return all(find(taker, set()) for taker, (_, count) in enumerate(guarantees) for _ in range(count))
