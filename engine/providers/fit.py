"""Finds the nodes whose resource providers can supply a request, and chooses the allocation on one of them.

A "query" is what Nova would send to Placement. A "guest" is an instance from Nova, described by its NUMA and PCI needs.
A "hold" is a claim that Placement does not know of yet.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Final, NamedTuple

import numpy as np
from msgspec.structs import replace

from shardsched.engine.columns import Mask, Vector
from shardsched.engine.numa.guest.in_flight import ReportWithInFlightGuests, failure_reason
from shardsched.engine.numa.guest.pci import pools_by_provider
from shardsched.engine.providers.candidates import (
    ProviderCandidate,
    RootSupply,
    Supply,
    TreeState,
    list_candidates,
    requested_amounts,
    sharing_uuids_under,
)
from shardsched.engine.providers.search import (
    AllocationSearch,
    ChosenProviders,
    concentration_of_free_amounts,
    list_parts,
)
from shardsched.engine.table.host_table import HostTable
from shardsched.engine.table.unit_limits import allows_amount, unit_limit
from shardsched.model.hosts.fleet import Node, NodeUsage
from shardsched.model.numa.guest import DeviceProviders, Guest, read_report
from shardsched.model.providers import ProviderAllocation, ProviderAmounts, ProviderQuery, SharingProvider
from shardsched.model.requests.request import Request

# The search starts with the fullest providers, so the best allocation is nearly always among its first few.
_ALLOCATIONS_COMPARED: Final = 64


class QueryContext(NamedTuple):
    """A query, with everything that decides whether it fits a node, other than the node's tree of providers."""

    query: ProviderQuery
    sharing_providers: tuple[SharingProvider, ...]
    root_supply: RootSupply

    def candidates(self, tree: TreeState) -> list[ProviderCandidate]:
        return list_candidates(tree, self.root_supply, self.sharing_providers, self.query)

    def search(
        self, candidates: Sequence[ProviderCandidate], equivalence_keys: dict[int, Hashable]
    ) -> Iterator[ChosenProviders]:
        parts = list_parts(self.query, candidates, self.sharing_providers)
        return iter(AllocationSearch(self.query, candidates, parts, equivalence_keys))


class _NodeState(NamedTuple):
    """A node's tree of providers. `uuids` and the NUMA report in `numa` link the providers to PCI devices."""

    tree: TreeState
    uuids: tuple[str, ...]
    numa: ReportWithInFlightGuests


class ProviderFit:
    """Evaluates a request's provider queries on the current host table. A node uses the first query that fits it."""

    def __init__(self, hosts: HostTable, request: Request, released: ProviderAmounts = ()) -> None:
        """Count the holds on sharing providers as usage, except for the amounts in `released`."""
        self._hosts, self._queries, self._released = hosts, request.overrides.provider_queries, dict(released)
        self._sharing = tuple(map(self._with_held_amounts, request.overrides.sharing_providers))

    def passing_nodes(self, guest: Guest | None = None) -> Mask:
        """Return the nodes whose providers can supply one of the queries.

        With `guest`, the guest's NUMA cells must also fit together with the devices that the allocation chooses.
        """
        if guest is None:
            return self._evaluate(TreeState, describe_tree, _fits, None)
        return self._evaluate(_NodeState, _describe_node, partial(_fits_with_guest, guest=guest), guest)

    def choose(self, row: int, guest: Guest | None) -> tuple[ProviderAllocation, ProviderQuery, DeviceProviders]:
        """Choose the best allocation on the node in `row`. That node must be one of the `passing_nodes`.

        Return the allocation, the query that it satisfies, and the providers of the guest's devices.
        """
        node = self._hosts.nodes[row]
        state = _describe_node(node, self._hosts.usage(row), needs_uuid=True)[1]
        # The filters that check the guest are optional, so the guest may not fit. Then fall back to an allocation that
        # ignores its NUMA cells, and then to one that ignores the guest altogether.
        guests_to_try = (guest, replace(guest, cells=()), None) if guest and has_devices(self._queries) else (None,)
        for required_guest in guests_to_try:
            for query in self._queries:
                context = QueryContext(query, self._sharing, self._root_supply(query, row))
                if not self._nodes_matching_in_tree(query)[row]:
                    continue
                if best := _best_choice(context, state, required_guest):
                    choice, sharing_uuids = best
                    uuids = state.uuids + sharing_uuids
                    devices = _device_providers(query, choice, uuids, guest) if guest else ()
                    return _to_allocation(query, choice, uuids), query, devices
        raise AssertionError(f"the providers of {node.host} cannot supply a request that passed the filter")

    def contexts(self, among: Mask) -> Iterator[tuple[QueryContext, Mask]]:
        """For each query, split the nodes into sets whose root providers can supply the same amounts.

        Yield the context and the mask of each set. There are only a few such sets.
        """
        for query in self._queries:
            columns, remaining = self._root_columns(query), among & self._nodes_matching_in_tree(query)
            sharing_providers = tuple(_with_free_amounts_capped(shared, query) for shared in self._sharing)
            while remaining.any():
                row = int(remaining.argmax())
                same_supply = remaining.copy()
                for column in columns:
                    same_supply &= column == column[row]
                yield (
                    QueryContext(query, sharing_providers, self._root_supply(query, row, caps_free_amounts=True)),
                    same_supply,
                )
                remaining &= ~same_supply

    def _evaluate(
        self,
        state_type: type,
        describe: Callable[[Node, NodeUsage], tuple[Hashable, Hashable]],
        fits: Callable[..., bool],
        key: Hashable,
    ) -> Mask:
        """Return the nodes that pass `fits`, which is run once for each distinct node state and cached under `key`."""
        states, passing = self._hosts.distinct_states(state_type, describe), np.zeros(len(self._hosts), bool)
        for context, rows in self.contexts(~passing):
            passing |= states.evaluate((context, key), partial(_test_each, partial(fits, context)), among=rows) > 0
        return passing

    def _with_held_amounts(self, shared: SharingProvider) -> SharingProvider:
        used = Counter(dict(shared.used))
        for name, _ in shared.provider.resources:
            used[name] += self._hosts.held_on_sharing[shared.uuid, name] - self._released.get((shared.uuid, name), 0)
        return replace(shared, used=tuple(sorted(used.items())))

    def _nodes_matching_in_tree(self, query: ProviderQuery) -> Mask:
        """Return the nodes that meet every `in_tree` of the query. An `in_tree` for a sharing provider is ignored."""
        named_uuids = {
            group.in_tree
            for group in query.groups
            if group.in_tree and not sharing_uuids_under(group.in_tree, self._sharing)
        }
        mask = np.ones(len(self._hosts), bool)
        for uuid in named_uuids:
            rows = self._hosts.cached(ProviderFit, self._rows_by_provider)
            mask &= np.arange(len(mask)) == rows.get(uuid, -1)
        return mask

    def _rows_by_provider(self) -> dict[str, int]:
        return {uuid: row for row, node in enumerate(self._hosts.nodes) for uuid in (node.uuid, *node.child_uuids)}

    def _root_columns(self, query: ProviderQuery) -> list[Vector | Mask]:
        """Return the columns that decide what a root provider can supply.

        A free amount is capped at the query's total. If it is below the query's smallest amount, it counts as 0. More
        root providers then compare equal, so that fewer searches are needed.
        """
        columns: list[Vector | Mask] = []
        for name, amounts in requested_amounts(query).items():
            columns += [allows_amount(self._hosts, name, amount) for amount in set(amounts)]
            if name not in query.root_classes:
                limit = np.minimum(self._hosts.free(name), unit_limit(self._hosts, name, "max_amount"))
                columns.append(np.where(limit < min(amounts), 0, np.minimum(limit, sum(amounts))))
        return columns

    def _root_supply(self, query: ProviderQuery, row: int, *, caps_free_amounts: bool = False) -> RootSupply:
        """Return what the node's root provider can supply for the query.

        With `caps_free_amounts`, no amount exceeds what the query can take, so that more roots compare equal.
        """
        supply = []
        for name, amounts in requested_amounts(query).items():
            if not (resource := self._hosts.nodes[row].resources.get(name)):
                continue
            # A class in `root_classes` is also in the request's `resources`, so another filter checked its free amount.
            free = sum(amounts) if name in query.root_classes else int(self._hosts.free(name)[row])
            limit = free if name in query.root_classes else min(free, resource.max_amount, sum(amounts))
            if limit >= min(amounts):
                allowed = frozenset(filter(resource.allows, amounts))
                supply.append((name, Supply(limit if caps_free_amounts else free, limit, allowed)))
        return tuple(supply)


def has_devices(queries: Sequence[ProviderQuery]) -> bool:
    """Return whether any of the queries has a request group for one of the guest's PCI devices."""
    return any(group.device is not None for query in queries for group in query.groups)


def describe_tree(node: Node, usage: NodeUsage) -> tuple[Hashable, TreeState]:
    """Return the key by which the host table groups equal nodes, and the state that they share."""
    state = TreeState.of(node, usage)
    return state, state


def _describe_node(node: Node, usage: NodeUsage, *, needs_uuid: bool = False) -> tuple[Hashable, _NodeState]:
    # The uuid of a node without children is not needed. Leaving it out lets many such nodes share one cached result.
    uuids = (node.uuid if needs_uuid or node.children else "", *node.child_uuids)
    state = _NodeState(TreeState.of(node, usage), uuids, ReportWithInFlightGuests.of(usage))
    return state, state


def _with_free_amounts_capped(shared: SharingProvider, query: ProviderQuery) -> SharingProvider:
    """Return a copy of the provider whose free amounts are capped at the query's totals.

    The copy is part of a cache key. Without the cap, every claim on the provider would change the key. With the cap,
    the key stays the same until the provider is nearly full.
    """
    totals, used = {name: sum(amounts) for name, amounts in requested_amounts(query).items()}, dict(shared.used)
    padded_usage = (
        (name, max(used.get(name, 0), resource.capacity - totals.get(name, 0)))
        for name, resource in shared.provider.resources
    )
    return replace(shared, used=tuple(padded_usage))


def _test_each(test: Callable[[Hashable], bool], states: Sequence[Hashable]) -> list[bool]:
    return list(map(test, states))


def _fits(context: QueryContext, tree: TreeState) -> bool:
    return next(context.search(context.candidates(tree), {}), None) is not None


def _fits_with_guest(context: QueryContext, state: _NodeState, guest: Guest) -> bool:
    candidates = context.candidates(state.tree)
    return next(_choices(context, state, candidates, guest, compares_free_amounts=False), None) is not None


def _best_choice(
    context: QueryContext, state: _NodeState, guest: Guest | None
) -> tuple[ChosenProviders, tuple[str, ...]] | None:
    """Return the best allocation, and the uuids of the sharing providers among the candidates, in order."""
    candidates = context.candidates(state.tree)
    search = partial(_choices, context, state, candidates, guest)
    choices = list(islice(search(compares_free_amounts=True), _ALLOCATIONS_COMPARED))
    # The search above treats fewer providers as interchangeable than the search in `passing_nodes` did, so it can reach
    # its step limit although the node passed. In that case, search as `passing_nodes` did, and take the first result.
    if not (choices := choices or list(islice(search(compares_free_amounts=False), 1))):
        return None
    best = choices[0] if len(choices) == 1 else max(choices, key=partial(concentration_of_free_amounts, candidates))
    return best, _sharing_uuids(candidates)


def _choices(
    context: QueryContext,
    state: _NodeState,
    candidates: Sequence[ProviderCandidate],
    guest: Guest | None,
    *,
    compares_free_amounts: bool,
) -> Iterator[ChosenProviders]:
    """Yield the allocations that suit the guest.

    With `compares_free_amounts`, providers that have different free amounts are not interchangeable.
    """
    uuids = state.uuids + _sharing_uuids(candidates)
    pools = pools_by_provider(read_report(state.numa.report)) if guest else {}
    equivalence_keys: dict[int, Hashable] = {}
    for position, candidate in enumerate(candidates):
        free = tuple(supply.free for supply in candidate.supply.values()) if compares_free_amounts or guest else ()
        ancestors = candidate.ancestors - {position} if compares_free_amounts else None
        equivalence_keys[position] = free, ancestors, pools.get(uuids[position]) if guest else None
    for choice in context.search(candidates, equivalence_keys):
        if guest is None:
            yield choice
        else:
            providers = _device_providers(context.query, choice, uuids, guest)
            if not failure_reason(state.numa, replace(guest, providers=providers)):
                yield choice


def _sharing_uuids(candidates: Sequence[ProviderCandidate]) -> tuple[str, ...]:
    return tuple(candidate.sharing_provider.uuid for candidate in candidates if candidate.sharing_provider)


def _device_providers(
    query: ProviderQuery, choice: ChosenProviders, uuids: Sequence[str], guest: Guest
) -> DeviceProviders:
    if not has_devices([query]):
        return ()
    return tuple(
        tuple(sorted(uuids[position] for part, position in choice if query.groups[part.group].device == device))
        for device in range(len(guest.devices))
    )


def _to_allocation(query: ProviderQuery, choice: ChosenProviders, uuids: Sequence[str]) -> ProviderAllocation:
    amounts: Counter[tuple[str, str]] = Counter()
    mappings: list[set[str]] = [set() for _ in query.groups]
    for part, position in choice:
        amounts.update({(uuids[position], name): amount for name, amount in part.resources})
        mappings[part.group].add(uuids[position])
    return ProviderAllocation(
        uuids[0], tuple(sorted(amounts.items())), tuple(tuple(sorted(mapping)) for mapping in mappings)
    )
