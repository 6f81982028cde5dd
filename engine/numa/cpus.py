"""Choosing which CPUs, once it is settled how many come from where."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from shardsched.engine.numa.partitions import SearchBudget
from shardsched.model.numa.assignment import Assignment
from shardsched.model.numa.cpu_lists import bits
from shardsched.model.numa.host_state import HostNumaState
from shardsched.model.numa.shared_cpus import SharedCpuDemand, covers
from shardsched.model.numa.topology_masks import CoreGroup


class CpuRequirement(NamedTuple):
    """At least `cpus` CPUs to pin within the mask. With `whole`, every thread of as few cores as have that many."""

    within: int
    cpus: int
    whole: bool = False


class TieBreaks(NamedTuple):
    """What breaks ties: keep what the instance has `now`, and spare the CPUs that other requests have `prized`."""

    now: Assignment | None = None
    prized: int = 0


def pin(
    room: HostNumaState,
    parts: Sequence[CpuRequirement],
    owed: Sequence[SharedCpuDemand],
    taste: TieBreaks,
    effort: SearchBudget,
    gone: int = 0,
) -> list[int] | None:
    """The CPUs of each part, such that the shared set can still give what is `owed`. Whole cores must come first."""
    left = (room.free | room.shared) & ~gone
    if not parts:
        return [] if gone or covers(left, owed) else None
    part, rest = parts[0], parts[1:]
    others = [*((each.within, each.cpus) for each in rest), *owed]
    part = CpuRequirement(part.within & left, part.cpus, part.whole)
    for cpus in _whole_cores(room, part, others, taste) if part.whole else _threads(room, part, left, others, taste):
        effort.spend()
        if cpus.bit_count() < part.cpus:
            return None
        if covers(left & ~cpus, others) and (later := pin(room, rest, owed, taste, effort, gone | cpus)) is not None:
            return [cpus, *later]
    return None


def _whole_cores(
    room: HostNumaState, part: CpuRequirement, others: Sequence[SharedCpuDemand], taste: TieBreaks
) -> Iterator[int]:
    cores = [core for _, whole in _groups_in_order(room, part, taste) for core in whole]
    if taste.now:
        pinned = taste.now.pinned
        cores.sort(key=lambda core: not core & pinned)
    yield _enough(cores, part.cpus)
    # The best cores were needed by something else. Cores that nothing else tells apart need only be counted.
    alike: dict[tuple[int, ...], list[int]] = {}
    for core in cores:
        alike.setdefault((core.bit_count(), *(bool(core & mask) for mask, _ in others)), []).append(core)
    yield from _some_of_each(list(alike.values()), part.cpus)


def _some_of_each(classes: Sequence[Sequence[int]], wanted: int) -> Iterator[int]:
    if wanted <= 0:
        yield 0
    elif sum(len(cores) * cores[0].bit_count() for cores in classes) >= wanted:
        cores, threads = classes[0], classes[0][0].bit_count()
        for count in range(min(len(cores), -(-wanted // threads)), -1, -1):
            for rest in _some_of_each(classes[1:], wanted - count * threads):
                yield sum(cores[:count]) | rest


def _threads(
    room: HostNumaState, part: CpuRequirement, left: int, others: Sequence[SharedCpuDemand], taste: TieBreaks
) -> Iterator[int]:
    def in_order() -> Iterator[int]:
        kept = taste.now.pinned & part.within if taste.now else 0
        given = kept.bit_count()
        yield from bits(kept)
        for group, whole in _groups_in_order(room, part._replace(within=part.within & ~kept), taste):
            # Threads whose siblings are taken go first, but only as many as save a core from being broken.
            cpus = group.cpus & part.within & ~kept
            loose, wanted = list(bits(cpus & ~sum(whole))), part.cpus - given
            broken = min(len(whole), max(0, -(-(wanted - len(loose)) // group.threads)))
            first = max(0, wanted - broken * group.threads)
            yield from chain(loose[:first], *map(bits, whole[:broken]), loose[first:], *map(bits, whole[broken:]))
            given += cpus.bit_count()

    yield _enough(in_order(), part.cpus)
    # Passing over each CPU that the others cannot do without finds a way whenever there is one.
    chosen, wanted = 0, part.cpus
    for cpu in in_order():
        if covers(left & ~chosen & ~cpu, [(part.within, wanted - 1), *others]):
            chosen, wanted = chosen | cpu, wanted - 1
            if not wanted:
                yield chosen
                return


def _enough(pieces: Sequence[int] | Iterator[int], wanted: int) -> int:
    cpus = 0
    for piece in pieces:
        cpus |= piece
        if cpus.bit_count() >= wanted:
            break
    return cpus


def _groups_in_order(room: HostNumaState, part: CpuRequirement, taste: TieBreaks) -> list[tuple[CoreGroup, list[int]]]:
    """With their whole free cores. The fullest cache cluster that has enough is first; failing that, the emptiest."""
    within = part.within
    groups = [
        (group, [core for core in whole if core & within == core])
        for group, whole in zip(room.masks.groups, room.whole_cores, strict=True)
        if group.cpus & within
    ]
    if len(groups) > 1:
        usable = sum(sum(whole) for _, whole in groups) if part.whole else within

        def rank(group: CoreGroup) -> tuple[bool, bool, int]:
            free = (group.cache & usable).bit_count()
            return bool(group.cpus & taste.prized), free < part.cpus, free if free >= part.cpus else -free

        groups.sort(key=lambda pair: rank(pair[0]))
    return groups
