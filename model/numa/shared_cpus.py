"""Whether a set of CPUs can keep several promises at once, each of so many CPUs within a mask."""

from collections.abc import Sequence

SharedCpuDemand = tuple[int, int]


def covers(cpus: int, guarantees: Sequence[SharedCpuDemand]) -> bool:
    """Whether each guarantee can be given CPUs of its own."""
    crossing = False
    for mask, _ in guarantees:
        inside = 0
        for other, count in guarantees:
            common = other & mask
            if common == other:
                inside += count
            elif common and common != mask:
                crossing = True
        if inside > (mask & cpus).bit_count():
            return False
    # Counting settles it where any two masks are nested or apart, as those of nodes and caches are.
    return not crossing or _matched(cpus, guarantees)


def _matched(cpus: int, guarantees: Sequence[SharedCpuDemand]) -> bool:
    """Bipartite matching: a guarantee that finds no idle CPU takes one from another that can do with some other."""
    owned = [0] * len(guarantees)
    idle = cpus

    def find(taker: int, asked: set[int]) -> bool:
        nonlocal idle
        asked.add(taker)
        mask = guarantees[taker][0]
        if spare := idle & mask:
            idle ^= spare & -spare
            owned[taker] |= spare & -spare
            return True
        for giver in range(len(owned)):
            if giver not in asked and (wanted := owned[giver] & mask) and find(giver, asked):
                owned[giver] ^= wanted & -wanted
                owned[taker] |= wanted & -wanted
                return True
        return False

    return all(find(taker, set()) for taker, (_, count) in enumerate(guarantees) for _ in range(count))
