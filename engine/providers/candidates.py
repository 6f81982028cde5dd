"""Lists the resource providers that one node can use for a Placement query, and checks them against request groups."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from shardsched.model.hosts.fleet import MEMBER_OF, Node, NodeUsage
from shardsched.model.providers import SHARING_TRAIT, Provider, ProviderQuery, RequestGroup, SharingProvider


class TreeState(NamedTuple):
    """A node's provider tree, and the usage of the child providers in that tree.

    The root's inventory is left out, so nodes that differ only in that inventory have equal states.
    """

    root: Provider
    children: tuple[Provider, ...]
    used: tuple[tuple[int, str, int], ...]  # (a child's position in the tree, resource class, amount) triples.

    @classmethod
    def of(cls, node: Node, usage: NodeUsage) -> "TreeState":
        sharing_uuid = node.uuid if SHARING_TRAIT in node.traits else ""
        root = Provider((), node.traits, frozenset(node.attributes.get(MEMBER_OF, ())), sharing_uuid=sharing_uuid)
        if not usage.on_children:
            return cls(root, node.children, ())
        position_of = {uuid: position for position, uuid in enumerate(node.child_uuids, 1)}
        used = ((position_of[uuid], name, amount) for (uuid, name), amount in usage.on_children if uuid in position_of)
        return cls(root, node.children, tuple(sorted(used)))


class Supply(NamedTuple):
    """How much of one resource class one provider can supply."""

    free: int
    limit: int  # The most that one instance can take in total.
    amounts: frozenset[int]  # The requested amounts that the provider's min_unit, max_unit and step_size allow.


RootSupply = tuple[tuple[str, Supply], ...]


class ProviderCandidate(NamedTuple):
    """A provider that a node could use for a query. The search refers to it by its position in a list."""

    provider: Provider
    supply: Mapping[str, Supply]
    ancestors: frozenset[int]  # The positions of this candidate and its ancestors in the list of candidates.
    sharing_provider: SharingProvider | None = None  # Set only for a sharing provider outside the node's tree.
    # For a provider inside the node's tree, this has the uuids of the sharing providers that are in the same tree.
    sharing_uuids_in_tree: frozenset[str] = frozenset()

    def can_supply(self, resources: Iterable[tuple[str, int]]) -> bool:
        return all(
            (supply := self.supply.get(name)) and amount in supply.amounts and amount <= supply.limit
            for name, amount in resources
        )

    def has_traits(self, group: RequestGroup) -> bool:
        return self.lacks_forbidden_traits(group) and _has_one_of_each(self.provider.traits, group.required)

    def lacks_forbidden_traits(self, group: RequestGroup) -> bool:
        return self.provider.traits.isdisjoint(group.forbidden)


def requested_amounts(query: ProviderQuery) -> dict[str, list[int]]:
    amounts: dict[str, list[int]] = {}
    for group in query.groups:
        for name, amount in group.resources:
            amounts.setdefault(name, []).append(amount)
    return amounts


def list_candidates(
    state: TreeState, root_supply: RootSupply, sharing_providers: Sequence[SharingProvider], query: ProviderQuery
) -> list[ProviderCandidate]:
    """Return the root, then its children in order, and then the sharing providers that the tree can use."""
    requested = {name: amounts for name, amounts in requested_amounts(query).items() if name not in query.root_classes}
    used: dict[int, dict[str, int]] = {}
    for position, name, amount in state.used:
        used.setdefault(position, {})[name] = amount
    tree = (state.root, *state.children) if sharing_providers else ()  # This is needed only to match sharing providers.
    sharing_uuids_in_tree = frozenset(provider.sharing_uuid for provider in tree if provider.sharing_uuid)
    candidates = [
        ProviderCandidate(state.root, dict(root_supply), frozenset([0]), sharing_uuids_in_tree=sharing_uuids_in_tree)
    ]
    # A child always comes after its parent.
    for position, child in enumerate(state.children, 1):
        supply = _supply_of(child, used.get(position, {}), requested)
        ancestors = candidates[child.parent].ancestors | {position}
        candidates.append(ProviderCandidate(child, supply, ancestors, sharing_uuids_in_tree=sharing_uuids_in_tree))
    # The tree can use a sharing provider of another tree if the two have an aggregate in common.
    aggregates = frozenset[str]().union(*(provider.aggregates for provider in tree))
    usable = [
        shared
        for shared in sharing_providers
        if shared.uuid not in sharing_uuids_in_tree and not aggregates.isdisjoint(shared.provider.aggregates)
    ]
    position_of = {shared.uuid: position for position, shared in enumerate(usable, len(candidates))}
    for shared in usable:
        ancestors = frozenset(position_of[uuid] for uuid in (shared.uuid, *shared.ancestors) if uuid in position_of)
        supply = _supply_of(shared.provider, dict(shared.used), requested)
        candidates.append(ProviderCandidate(shared.provider, supply, ancestors, shared))
    return candidates


def is_in_aggregates(candidate: ProviderCandidate, group: RequestGroup, root: ProviderCandidate | None) -> bool:
    """Return whether the provider meets the request group's required and forbidden aggregates.

    Pass `root` for the unsuffixed group, where the root's aggregates also count for its children.
    """
    aggregates = candidate.provider.aggregates
    if not aggregates.isdisjoint(group.not_member_of):
        return False
    if root and not root.provider.aggregates.isdisjoint(group.not_member_of):
        return False
    if _has_one_of_each(aggregates, group.member_of):
        return True
    return (
        root is not None
        and not candidate.sharing_provider
        and _has_one_of_each(root.provider.aggregates, group.member_of)
    )


def is_in_tree(candidate: ProviderCandidate, group: RequestGroup, sharing_providers: Sequence[SharingProvider]) -> bool:
    """Return whether the provider meets the request group's `in_tree`.

    This function checks only an `in_tree` that names a sharing provider. For any other `in_tree`, the caller must
    already have checked that the named provider belongs to this node.
    """
    if not group.in_tree:
        return True
    allowed_uuids = sharing_uuids_under(group.in_tree, sharing_providers)
    if candidate.sharing_provider:
        return candidate.sharing_provider.uuid in allowed_uuids
    return not allowed_uuids or not allowed_uuids.isdisjoint(candidate.sharing_uuids_in_tree)


def sharing_uuids_under(uuid: str, sharing_providers: Sequence[SharingProvider]) -> set[str]:
    """Return the uuids of the sharing providers in the subtree that starts at the provider `uuid`."""
    return {shared.uuid for shared in sharing_providers if uuid in (shared.uuid, *shared.ancestors)}


def _supply_of(provider: Provider, used: Mapping[str, int], requested: Mapping[str, list[int]]) -> dict[str, Supply]:
    supply = {}
    for name, resource in provider.resources:
        if name in requested:
            free = resource.capacity - used.get(name, 0)
            allowed = frozenset(amount for amount in requested[name] if resource.allows(amount))
            supply[name] = Supply(free, min(free, resource.max_amount), allowed)
    return supply


def _has_one_of_each(names: frozenset[str], sets: Iterable[frozenset[str]]) -> bool:
    return not any(names.isdisjoint(choices) for choices in sets)
