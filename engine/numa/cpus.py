"""Chooses which CPUs to pin, after the layout search has decided how many come from each NUMA node."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from shardsched.engine.numa.host_state import HostNumaState
from shardsched.engine.numa.partitions import SearchBudget
from shardsched.model.numa.assignment import Assignment
from shardsched.model.numa.cpu_lists import bits
from shardsched.model.numa.shared_cpus import SharedCpuDemand, can_supply
from shardsched.model.numa.topology_masks import CoreGroup

Demands = Sequence[SharedCpuDemand]


class CpuRequirement(NamedTuple):
    cpu_mask: int  # The mask of CPUs to choose from.
    cpus: int  # The minimum number of CPUs to pin.
    whole_cores: bool = False  # True to pin whole cores, as few as possible.


class TieBreaks(NamedTuple):
    """The preferences that choose among layouts that are otherwise equally good."""

    current_assignment: Assignment | None = None  # Among equal layouts, prefer to keep this assignment.
    scarce_cpus: int = 0  # Among equal layouts, avoid the CPUs in this mask.


def pin(
    state: HostNumaState,
    parts: Sequence[CpuRequirement],
    shared_demands: Demands,
    ties: TieBreaks,
    budget: SearchBudget,
    taken_cpus: int = 0,
) -> list[int] | None:
    """Return a CPU mask for each requirement, or None if the shared CPU set could then not meet `shared_demands`.

    Requirements for whole cores must come first in `parts`.
    """
    usable = (state.free_cpus | state.shared_cpus) & ~taken_cpus
    if not parts:
        return [] if taken_cpus or can_supply(usable, shared_demands) else None
    part, rest = parts[0], parts[1:]
    others = [*((later_part.cpu_mask, later_part.cpus) for later_part in rest), *shared_demands]
    part = CpuRequirement(part.cpu_mask & usable, part.cpus, part.whole_cores)
    masks = _whole_cores(state, part, others, ties) if part.whole_cores else _threads(state, part, usable, others, ties)
    for cpus in masks:
        budget.spend()
        if cpus.bit_count() < part.cpus:
            return None
        if can_supply(usable & ~cpus, others):
            later = pin(state, rest, shared_demands, ties, budget, taken_cpus | cpus)
            if later is not None:
                return [cpus, *later]
    return None


def _whole_cores(state: HostNumaState, part: CpuRequirement, others: Demands, ties: TieBreaks) -> Iterator[int]:
    cores = [core for _, whole in _groups_in_order(state, part, ties) for core in whole]
    if ties.current_assignment:
        pinned = ties.current_assignment.pinned
        cores.sort(key=lambda core: not core & pinned)
    yield _take_until(cores, part.cpus)
    # The first choice used cores that another requirement needs. Cores that are interchangeable for all other
    # requirements form a class, so only the number taken from each class matters.
    equivalent: dict[tuple[int, ...], list[int]] = {}
    for core in cores:
        equivalent.setdefault((core.bit_count(), *(bool(core & mask) for mask, _ in others)), []).append(core)
    yield from _class_combinations(list(equivalent.values()), part.cpus)


def _class_combinations(classes: Sequence[Sequence[int]], cpus_needed: int) -> Iterator[int]:
    if cpus_needed <= 0:
        yield 0
    elif sum(len(cores) * cores[0].bit_count() for cores in classes) >= cpus_needed:
        cores, threads = classes[0], classes[0][0].bit_count()
        for count in range(min(len(cores), -(-cpus_needed // threads)), -1, -1):
            for rest in _class_combinations(classes[1:], cpus_needed - count * threads):
                yield sum(cores[:count]) | rest


def _threads(
    state: HostNumaState, part: CpuRequirement, usable: int, others: Demands, ties: TieBreaks
) -> Iterator[int]:
    def in_order() -> Iterator[int]:
        kept = ties.current_assignment.pinned & part.cpu_mask if ties.current_assignment else 0
        given = kept.bit_count()
        yield from bits(kept)
        for group, whole in _groups_in_order(state, part._replace(cpu_mask=part.cpu_mask & ~kept), ties):
            # Prefer threads whose siblings are in use, but take fewer of them if that avoids splitting a free core.
            cpus = group.cpus & part.cpu_mask & ~kept
            single_threads = list(bits(cpus & ~sum(whole)))
            cpus_needed = part.cpus - given
            split_cores = min(len(whole), max(0, -(-(cpus_needed - len(single_threads)) // group.threads)))
            first = max(0, cpus_needed - split_cores * group.threads)
            yield from chain(single_threads[:first], *map(bits, whole[:split_cores]))
            yield from chain(single_threads[first:], *map(bits, whole[split_cores:]))
            given += cpus.bit_count()

    yield _take_until(in_order(), part.cpus)
    # The first choice failed. Now take a CPU only if the other requirements can still be met without it. This finds a
    # solution whenever one exists.
    selected_cpus, cpus_needed = 0, part.cpus
    for cpu in in_order():
        if can_supply(usable & ~selected_cpus & ~cpu, [(part.cpu_mask, cpus_needed - 1), *others]):
            selected_cpus, cpus_needed = selected_cpus | cpu, cpus_needed - 1
            if not cpus_needed:
                yield selected_cpus
                return


def _take_until(pieces: Iterable[int], cpus_needed: int) -> int:
    cpus = 0
    for piece in pieces:
        cpus |= piece
        if cpus.bit_count() >= cpus_needed:
            break
    return cpus


def _groups_in_order(state: HostNumaState, part: CpuRequirement, ties: TieBreaks) -> list[tuple[CoreGroup, list[int]]]:
    """Return the core groups, each with its whole free cores.

    The fullest cache cluster that has enough CPUs comes first. If no cluster has enough, the emptiest comes first.
    """
    within = part.cpu_mask
    groups = [
        (group, [core for core in whole if core & within == core])
        for group, whole in zip(state.masks.groups, state.whole_cores, strict=True)
        if group.cpus & within
    ]
    if len(groups) > 1:
        usable = sum(sum(whole) for _, whole in groups) if part.whole_cores else within

        def rank(group: CoreGroup) -> tuple[bool, bool, int]:
            free = (group.cache & usable).bit_count()
            return bool(group.cpus & ties.scarce_cpus), free < part.cpus, free if free >= part.cpus else -free

        groups.sort(key=lambda pair: rank(pair[0]))
    return groups
