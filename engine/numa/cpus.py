"""Chooses which CPUs to pin, after the layout search has decided how many come from each NUMA node.

Sets of CPUs are bit masks. The CPUs that stay unpinned must still meet the `shared_demands`. Each such demand is a pair
of a mask and a count, and guarantees that at least that many CPUs in the mask stay unpinned.
"""

import math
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
    cpu_count: int  # The minimum number of CPUs to pin.
    needs_whole_cores: bool = False  # True to pin whole cores, as few as possible.


class TieBreaks(NamedTuple):
    """The preferences that choose among layouts that are otherwise equally good."""

    current_assignment: Assignment | None = None  # Among equal layouts, prefer to keep this assignment.
    # The mask of CPUs whose core type or frequency some requests require. Among equal layouts, avoid these CPUs.
    scarce_cpus: int = 0


def pin(
    state: HostNumaState,
    requirements: Sequence[CpuRequirement],
    shared_demands: Demands,
    tie_breaks: TieBreaks,
    budget: SearchBudget,
    taken_cpus: int = 0,
) -> list[int] | None:
    """Return a CPU mask for each requirement, or None if no choice meets both the requirements and `shared_demands`.

    Requirements for whole cores must come first in `requirements`. Only the recursive call passes `taken_cpus`, the
    CPUs that were chosen for the earlier requirements.
    """
    usable = (state.free_cpus | state.shared_cpus) & ~taken_cpus
    if not requirements:
        # If `taken_cpus` is set, this is a recursive call, and the caller has already checked the shared demands.
        return [] if taken_cpus or can_supply(usable, shared_demands) else None
    requirement, later_requirements = requirements[0], requirements[1:]
    other_demands = [*((other.cpu_mask, other.cpu_count) for other in later_requirements), *shared_demands]
    requirement = CpuRequirement(requirement.cpu_mask & usable, requirement.cpu_count, requirement.needs_whole_cores)
    if requirement.needs_whole_cores:
        masks = _whole_core_masks(state, requirement, other_demands, tie_breaks)
    else:
        masks = _thread_masks(state, requirement, usable, other_demands, tie_breaks)
    for cpus in masks:
        budget.spend()
        if cpus.bit_count() < requirement.cpu_count:
            return None
        if can_supply(usable & ~cpus, other_demands):
            later_masks = pin(state, later_requirements, shared_demands, tie_breaks, budget, taken_cpus | cpus)
            if later_masks is not None:
                return [cpus, *later_masks]
    return None


def _whole_core_masks(
    state: HostNumaState, requirement: CpuRequirement, other_demands: Demands, tie_breaks: TieBreaks
) -> Iterator[int]:
    """Yield masks of whole cores that meet the requirement, the preferred choice first."""
    cores = [core for _, whole in _groups_in_order(state, requirement, tie_breaks) for core in whole]
    if tie_breaks.current_assignment:
        pinned = tie_breaks.current_assignment.pinned
        cores.sort(key=lambda core: not core & pinned)
    yield _take_until(cores, requirement.cpu_count)
    # This is reached only if the first choice used cores that another requirement needs. Sort the cores into
    # classes. The other requirements cannot tell the cores of one class apart, so only the number of cores taken from
    # each class matters.
    equivalent: dict[tuple[int, ...], list[int]] = {}
    for core in cores:
        equivalent.setdefault((core.bit_count(), *(bool(core & mask) for mask, _ in other_demands)), []).append(core)
    yield from _class_combinations(list(equivalent.values()), requirement.cpu_count)


def _class_combinations(classes: Sequence[Sequence[int]], cpus_needed: int) -> Iterator[int]:
    """Yield one mask for each way to take enough CPUs from these classes of interchangeable cores."""
    if cpus_needed <= 0:
        yield 0
    elif sum(len(cores) * cores[0].bit_count() for cores in classes) >= cpus_needed:
        cores, threads = classes[0], classes[0][0].bit_count()
        for count in range(min(len(cores), math.ceil(cpus_needed / threads)), -1, -1):
            for rest in _class_combinations(classes[1:], cpus_needed - count * threads):
                yield sum(cores[:count]) | rest


def _thread_masks(
    state: HostNumaState, requirement: CpuRequirement, usable: int, other_demands: Demands, tie_breaks: TieBreaks
) -> Iterator[int]:
    """Yield masks of CPUs that meet the requirement and need not be whole cores, the preferred choice first."""

    def in_order() -> Iterator[int]:
        # A resized instance keeps the CPUs that it has, where possible.
        kept = tie_breaks.current_assignment.pinned & requirement.cpu_mask if tie_breaks.current_assignment else 0
        yielded_count = kept.bit_count()
        yield from bits(kept)
        without_kept = requirement._replace(cpu_mask=requirement.cpu_mask & ~kept)
        for group, free_cores in _groups_in_order(state, without_kept, tie_breaks):
            # A "single thread" is an available CPU on a core that is not wholly available. Prefer single threads. If
            # there are too few, free cores are needed as well. In that case, use those cores in full and take fewer
            # single threads, to avoid splitting a free core.
            cpus = group.cpus & requirement.cpu_mask & ~kept
            single_threads = list(bits(cpus & ~sum(free_cores)))
            cpus_needed = requirement.cpu_count - yielded_count
            core_count = min(len(free_cores), max(0, math.ceil((cpus_needed - len(single_threads)) / group.threads)))
            single_count = max(0, cpus_needed - core_count * group.threads)
            yield from chain(single_threads[:single_count], *map(bits, free_cores[:core_count]))
            yield from chain(single_threads[single_count:], *map(bits, free_cores[core_count:]))
            yielded_count += cpus.bit_count()

    yield _take_until(in_order(), requirement.cpu_count)
    # This is reached only if the first choice failed. Now take a CPU only if the other requirements can still be
    # met without it. This finds a solution whenever one exists.
    selected_cpus, cpus_needed = 0, requirement.cpu_count
    for cpu in in_order():
        if can_supply(usable & ~selected_cpus & ~cpu, [(requirement.cpu_mask, cpus_needed - 1), *other_demands]):
            selected_cpus, cpus_needed = selected_cpus | cpu, cpus_needed - 1
            if not cpus_needed:
                yield selected_cpus
                return


def _take_until(masks: Iterable[int], cpus_needed: int) -> int:
    """Combine the masks in order until the result has at least `cpus_needed` CPUs, or the masks run out."""
    cpus = 0
    for mask in masks:
        cpus |= mask
        if cpus.bit_count() >= cpus_needed:
            break
    return cpus


def _groups_in_order(
    state: HostNumaState, requirement: CpuRequirement, tie_breaks: TieBreaks
) -> list[tuple[CoreGroup, list[int]]]:
    """Return the groups of interchangeable cores, each with its whole free cores, the best group first.

    Groups with scarce CPUs come last. Apart from that, groups are ordered by the number of free CPUs in their cache
    cluster. Clusters with enough free CPUs come first, from fewest to most. The others follow, from most to fewest.
    """
    within = requirement.cpu_mask
    groups = [
        (group, [core for core in whole if core & within == core])
        for group, whole in zip(state.masks.groups, state.free_cores_by_group, strict=True)
        if group.cpus & within
    ]
    if len(groups) > 1:
        usable = sum(sum(whole) for _, whole in groups) if requirement.needs_whole_cores else within

        def rank(group: CoreGroup) -> tuple[bool, bool, int]:
            free = (group.cache & usable).bit_count()
            return (
                bool(group.cpus & tie_breaks.scarce_cpus),
                free < requirement.cpu_count,
                free if free >= requirement.cpu_count else -free,
            )

        groups.sort(key=lambda pair: rank(pair[0]))
    return groups
