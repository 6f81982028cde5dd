"""Searches one node's resource providers for the allocations that satisfy a Placement query.

Identical providers are interchangeable, and so are identical request groups. The search does not try their
permutations, so taking 8 of 8 identical devices costs 8 steps, whereas Placement lists all 40,320 permutations.

A "candidate" here is a provider that the node may use, and not one of Placement's allocation candidates. It is
identified by its position in the list of candidates. The root provider is at position 0.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Final, NamedTuple

from shardsched.engine.providers.candidates import ProviderCandidate, is_in_aggregates, is_in_tree, requested_amounts
from shardsched.model.providers import ProviderQuery, RequestGroup, SharingProvider

# A search ends after this many steps. Without a limit, it could take exponential time when neither the request groups
# nor the providers are interchangeable.
MAX_STEPS: Final = 20_000


class GroupPart(NamedTuple):
    """What one provider must supply: a suffixed request group, or one resource class of the unsuffixed group."""

    group: int  # The group's index in the query. The unsuffixed group is 0.
    resources: tuple[tuple[str, int], ...]
    suppliers: tuple[int, ...]  # The positions of the candidates that could supply this part, ignoring the other parts.
    kind: Hashable  # Parts of one kind are interchangeable.


# The position of the chosen candidate for each part.
ChosenProviders = tuple[tuple[GroupPart, int], ...]


def list_parts(
    query: ProviderQuery, candidates: Sequence[ProviderCandidate], sharing_providers: Sequence[SharingProvider]
) -> list[GroupPart]:
    """Return the unsuffixed group's parts, and then one part for each suffixed group, the hardest to place first."""
    unsuffixed = query.groups[0]
    usable = [
        position
        for position, candidate in enumerate(candidates)
        if candidate.lacks_forbidden_traits(unsuffixed) and is_in_aggregates(candidate, unsuffixed, candidates[0])
        if is_in_tree(candidate, unsuffixed, sharing_providers)
        and not (candidate.sharing_provider and unsuffixed.in_tree)
    ]
    parts = []
    for class_and_amount in unsuffixed.resources:
        suppliers = tuple(position for position in usable if candidates[position].can_supply([class_and_amount]))
        parts.append(GroupPart(0, (class_and_amount,), suppliers, class_and_amount))
    by_kind: dict[tuple[tuple[int, ...], RequestGroup], list[int]] = {}
    for index, group in enumerate(query.groups[1:], 1):
        subtrees = tuple(number for number, members in enumerate(query.same_subtree) if index in members)
        by_kind.setdefault((subtrees, group), []).append(index)
    suppliers_by_group = {group: _suppliers_of(group, candidates, sharing_providers) for _, group in by_kind}

    def difficulty(kind: tuple[tuple[int, ...], RequestGroup]) -> tuple[object, ...]:
        subtrees, group = kind
        return not subtrees, subtrees, len(suppliers_by_group[group]), -sum(amount for _, amount in group.resources)

    for kind_id, kind in enumerate(sorted(by_kind, key=difficulty)):
        _, group = kind
        parts += [GroupPart(index, group.resources, suppliers_by_group[group], kind_id) for index in by_kind[kind]]
    return parts


def _suppliers_of(
    group: RequestGroup, candidates: Sequence[ProviderCandidate], sharing_providers: Sequence[SharingProvider]
) -> tuple[int, ...]:
    """Return the positions of the candidates that could supply this suffixed request group."""
    # Placement finds no provider for a group that only forbids traits or aggregates.
    if not (group.resources or group.required or group.member_of):
        return ()
    return tuple(
        position
        for position, candidate in enumerate(candidates)
        if candidate.can_supply(group.resources) and candidate.has_traits(group)
        if is_in_aggregates(candidate, group, None) and is_in_tree(candidate, group, sharing_providers)
    )


class AllocationSearch:
    """Iterates over a node's distinct allocations, starting with those that use the fullest providers.

    `equivalence_keys` maps a candidate's position to a key. Candidates whose keys differ are never interchangeable.
    """

    def __init__(
        self,
        query: ProviderQuery,
        candidates: Sequence[ProviderCandidate],
        parts: Sequence[GroupPart],
        equivalence_keys: Mapping[int, Hashable] = {},
    ) -> None:
        self._query, self._candidates, self._equivalence_keys = query, candidates, equivalence_keys
        self._parts = [part._replace(suppliers=self._fullest_first(part)) for part in parts]
        totals = {name: sum(amounts) for name, amounts in requested_amounts(query).items()}
        # For each candidate, the amounts that the search may still take from it.
        self._available = [
            {name: min(supply.limit, totals[name]) for name, supply in candidate.supply.items()}
            for candidate in candidates
        ]
        # For each candidate, the kinds of the parts that have been placed on it.
        self._taken_kinds: list[tuple[Hashable, ...]] = [() for _ in candidates]
        # The positions of the candidates that a suffixed group has taken. Empty unless group_policy=isolate.
        self._taken_by_suffixed_groups: set[int] = set()
        self._chosen: list[int] = []  # The candidate of each part that has been placed so far.
        self._steps = 0

    def __iter__(self) -> Iterator[ChosenProviders]:
        if all(part.suppliers for part in self._parts) and self._has_enough_in_total():
            self._signatures = [self._signature(position) for position in range(len(self._candidates))]
            yield from self._extend(0)

    def _fullest_first(self, part: GroupPart) -> tuple[int, ...]:
        def sort_key(position: int) -> tuple[int, int]:
            candidate = self._candidates[position]
            return sum(candidate.supply[name].free for name, _ in part.resources), len(candidate.provider.traits)

        return tuple(sorted(part.suppliers, key=sort_key)) if len(part.suppliers) > 1 else part.suppliers

    def _signature(self, position: int) -> Hashable:
        """Return a value that is equal for two candidates only if they are interchangeable in this query."""
        candidate, unsuffixed = self._candidates[position], self._query.groups[0]
        # Under same_subtree, a provider's place in the tree matters. Only sibling leaves are interchangeable.
        # `ancestors` includes the candidate itself, so a leaf is in exactly one candidate's `ancestors`.
        is_leaf = self._query.same_subtree and sum(position in other.ancestors for other in self._candidates) == 1
        tree_position = (
            (candidate.ancestors - {position} if is_leaf else position) if self._query.same_subtree else None
        )
        return (
            position == 0,
            tree_position,
            tuple(position in part.suppliers for part in self._parts),
            tuple(sorted(self._available[position].items())),
            tuple(candidate.provider.traits.isdisjoint(traits) for traits in unsuffixed.required),
            self._equivalence_keys.get(position),
        )

    def _has_enough_in_total(self) -> bool:
        """Return False if the providers have too little in total.

        This rules out the usual impossible requests, on which the search would spend the most steps.
        """
        needed: Counter[str] = Counter()
        suppliers: dict[str, set[int]] = {}
        for part in self._parts:
            for name, amount in part.resources:
                needed[name] += amount
                suppliers.setdefault(name, set()).update(part.suppliers)
        if any(
            sum(self._available[position][name] for position in suppliers[name]) < amount
            for name, amount in needed.items()
        ):
            return False
        suffixed = [part for part in self._parts if part.group]
        if self._query.isolate and len({position for part in suffixed for position in part.suppliers}) < len(suffixed):
            return False
        counts, examples = Counter(part.kind for part in suffixed), {part.kind: part for part in suffixed}
        return all(self._count_fitting(part, part.suppliers) >= counts[kind] for kind, part in examples.items())

    def _count_fitting(self, part: GroupPart, suppliers: Sequence[int]) -> int:
        """Return how many parts like this one the candidates can still take."""
        part_count, needs_own_provider = len(self._parts), self._query.isolate and part.group
        total = 0
        for position in suppliers:
            count = min(
                (self._available[position][name] // amount for name, amount in part.resources), default=part_count
            )
            total += min(count, position not in self._taken_by_suffixed_groups) if needs_own_provider else count
        return total

    def _extend(self, first_supplier: int) -> Iterator[ChosenProviders]:
        """Place the next part in every distinct way, and yield each complete allocation.

        The part's suppliers before the index `first_supplier` are skipped.
        """
        index = len(self._chosen)
        if index == len(self._parts):
            # Nova ignores an allocation request that has nothing from the compute node's own provider.
            if any(position == 0 and part.resources for part, position in zip(self._parts, self._chosen, strict=True)):
                yield tuple(zip(self._parts, self._chosen, strict=True))
            return
        part, tried = self._parts[index], set()
        identical_count = sum(later.kind == part.kind for later in self._parts[index:])
        if identical_count > 1 and self._count_fitting(part, part.suppliers[first_supplier:]) < identical_count:
            return
        for supplier_index in range(first_supplier, len(part.suppliers)):
            position = part.suppliers[supplier_index]
            state = self._signatures[position], self._taken_kinds[position]
            if state in tried or not self._count_fitting(part, [position]) or self._steps >= MAX_STEPS:
                continue
            tried.add(state)
            self._steps += 1
            self._take(part, position)
            if self._meets_group_rules():
                # Identical parts take their providers in order, so that no permutation of them is tried.
                yield from self._extend(supplier_index if identical_count > 1 else 0)
            self._give_back(part, position)

    def _take(self, part: GroupPart, position: int) -> None:
        self._chosen.append(position)
        self._taken_kinds[position] += (part.kind,)
        for name, amount in part.resources:
            self._available[position][name] -= amount
        if part.group and self._query.isolate:
            self._taken_by_suffixed_groups.add(position)

    def _give_back(self, part: GroupPart, position: int) -> None:
        self._chosen.pop()
        self._taken_kinds[position] = self._taken_kinds[position][:-1]
        for name, amount in part.resources:
            self._available[position][name] += amount
        if part.group:
            self._taken_by_suffixed_groups.discard(position)

    def _meets_group_rules(self) -> bool:
        """Check the rules that span several parts: `same_subtree`, and the unsuffixed group's required traits.

        A rule is checked only when the last of its parts has just been placed.
        """
        unsuffixed, group = self._query.groups[0], self._parts[len(self._chosen) - 1].group
        if not group:
            if len(self._chosen) < len(unsuffixed.resources):
                return True
            traits_by_provider = [self._candidates[position].provider.traits for position in self._chosen]
            return all(
                any(not traits.isdisjoint(choices) for traits in traits_by_provider) for choices in unsuffixed.required
            )
        if not (subtrees := [members for members in self._query.same_subtree if group in members]):
            return True
        by_group = {part.group: position for part, position in zip(self._parts, self._chosen, strict=False)}
        return all(
            self._is_one_subtree({by_group[member] for member in members})
            for members in subtrees
            if by_group.keys() >= {*members}
        )

    def _is_one_subtree(self, positions: set[int]) -> bool:
        """Return whether one of the candidates is an ancestor of all the others."""
        return bool(positions.intersection(*(self._candidates[position].ancestors for position in positions)))


def concentration_of_free_amounts(candidates: Sequence[ProviderCandidate], choice: ChosenProviders) -> tuple[int, int]:
    """Rate an allocation by the room that it leaves for large requests. Higher is better.

    Return two sums of squares: that of each provider's free amounts, and that of each subtree's free amounts. Such a
    sum is highest when the free amounts are concentrated in a few places.
    """
    free = Counter(
        {
            (position, name): supply.free
            for position, candidate in enumerate(candidates)
            for name, supply in candidate.supply.items()
        }
    )
    for part, position in choice:
        free.subtract({(position, name): amount for name, amount in part.resources})
    in_subtrees: Counter[tuple[int, str]] = Counter()
    for (position, name), amount in free.items():
        in_subtrees.update({(ancestor, name): max(0, amount) for ancestor in candidates[position].ancestors})
    return sum(max(0, amount) ** 2 for amount in free.values()), sum(amount**2 for amount in in_subtrees.values())
