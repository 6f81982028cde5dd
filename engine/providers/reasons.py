"""Explains a refusal by naming the Placement request group, resource class or trait that no provider can supply."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import Final, NamedTuple

from msgspec.structs import replace

from shardsched.engine.columns import Mask
from shardsched.engine.providers.candidates import ProviderCandidate, TreeState, is_in_aggregates, is_in_tree
from shardsched.engine.providers.fit import ProviderFit, QueryContext, describe_tree
from shardsched.engine.table.host_table import HostTable
from shardsched.model.providers import ProviderQuery, RequestGroup
from shardsched.model.requests.request import Request

_MAX_GROUPS_NAMED: Final = 8


class _UsableProvider(NamedTuple):
    """A provider that is available to a node which passed the earlier filters."""

    candidate: ProviderCandidate
    root: ProviderCandidate
    context: QueryContext


class _ProviderNeed(NamedTuple):
    """One condition that a provider must meet for a request group, with its text for the refusal."""

    text: str
    test: Callable[[_UsableProvider], bool]


def describe_shortage(hosts: HostTable, request: Request, left: Mask) -> str:
    """Say why no node in `left` has providers for the request's first (most preferred) Placement query.

    `left` marks the nodes that passed the earlier filters.
    """
    query, suffixes = request.overrides.provider_queries[0], request.overrides.provider_suffixes
    contexts = [
        (context, rows) for context, rows in ProviderFit(hosts, request).contexts(left) if context.query == query
    ]
    if not contexts:
        return "none has the provider that the request names with in_tree"
    trees = hosts.distinct_states(TreeState, describe_tree)
    for suffix, key, needs in _needs_of_each_group(query, suffixes):
        # The counts are cached for each distinct tree, because a full cloud refuses the same request again and again.
        counts = (
            trees.evaluate((_ProviderNeed, context, key), partial(_count_needs_met, context, needs), among=rows)
            for context, rows in contexts
        )
        most_needs_met = max(int(count_by_node.max()) for count_by_node in counts)
        if most_needs_met < len(needs):
            # List the needs up to and including the first that no provider meets.
            listed = " and ".join(need.text for need in needs[: most_needs_met + 1])
            return f"none has a provider for {f'the group {suffix}' if suffix else 'the unsuffixed group'} {listed}"
    return _describe_combination(query, suffixes)


def describe_request_groups_asking_for(request: Request, resource_class: str) -> str:
    """List the suffixed request groups that ask for `resource_class`, as text to append to a refusal.

    Return an empty string if there are no such groups.
    """
    queries, suffixes = request.overrides.provider_queries, request.overrides.provider_suffixes
    groups = zip(suffixes, queries[0].groups[1:], strict=False) if queries else ()
    amounts = ((suffix, dict(group.resources).get(resource_class)) for suffix, group in groups)
    named = [f"the group {suffix} asks for {amount}" for suffix, amount in amounts if amount]
    return f" ({', '.join(named[:_MAX_GROUPS_NAMED])})" if named else ""


def _needs_of_each_group(
    query: ProviderQuery, suffixes: Sequence[str]
) -> Iterator[tuple[str, object, list[_ProviderNeed]]]:
    """Yield a request group's suffix, a cache key, and the needs that must all be met by a single provider."""
    unsuffixed = query.groups[0]
    # Each resource class of the unsuffixed group can come from a different provider, and any of those providers can
    # supply the group's traits. So each resource class and each trait requirement gets its own list of needs.
    for name, amount in unsuffixed.resources:
        needs = list(_needs(replace(unsuffixed, resources=((name, amount),), required=()), is_unsuffixed=True))
        # If only root providers can supply the resource class, an earlier filter has already checked the amount. Such a
        # class is checked here only if it has other needs too.
        if name not in query.root_classes or len(needs) > 1:
            yield "", name, needs
    for suffix, group in zip(suffixes, query.groups[1:], strict=False):
        yield suffix, group, list(_needs(group, is_unsuffixed=False))
    for traits in unsuffixed.required:
        yield "", traits, [_ProviderNeed(_with_trait(traits), partial(_supplies_with_trait, unsuffixed, traits))]


def _count_needs_met(context: QueryContext, needs: Sequence[_ProviderNeed], trees: Sequence[TreeState]) -> list[int]:
    """Return how many needs each tree's best provider meets. A provider's count stops at its first unmet need."""

    def count(usable: _UsableProvider) -> int:
        return len(list(takewhile(lambda need: need.test(usable), needs)))

    return [
        max(count(_UsableProvider(candidate, root=candidates[0], context=context)) for candidate in candidates)
        for candidates in map(context.candidates, trees)
    ]


def _needs(group: RequestGroup, *, is_unsuffixed: bool) -> Iterator[_ProviderNeed]:
    for name, amount in group.resources:
        yield _ProviderNeed(f"with {amount} {name} free", partial(_can_supply, name, amount))
    for traits in group.required:
        yield _ProviderNeed(_with_trait(traits), partial(_has_any_trait, traits))
    if group.forbidden:
        text = f"without the trait {' or '.join(sorted(group.forbidden))}"
        yield _ProviderNeed(text, lambda usable: usable.candidate.lacks_forbidden_traits(group))
    if group.member_of or group.not_member_of:
        text = "in the required aggregates" if group.member_of else "outside the forbidden aggregates"
        yield _ProviderNeed(
            text, lambda usable: is_in_aggregates(usable.candidate, group, usable.root if is_unsuffixed else None)
        )
    if group.in_tree:
        yield _ProviderNeed(
            f"in the tree of {group.in_tree}",
            lambda usable: is_in_tree(usable.candidate, group, usable.context.sharing_providers),
        )


def _with_trait(traits: frozenset[str]) -> str:
    return f"with the trait {' or '.join(sorted(traits))}"


def _can_supply(name: str, amount: int, usable: _UsableProvider) -> bool:
    return usable.candidate.can_supply([(name, amount)])


def _has_any_trait(traits: frozenset[str], usable: _UsableProvider) -> bool:
    return not usable.candidate.provider.traits.isdisjoint(traits)


def _supplies_with_trait(group: RequestGroup, traits: frozenset[str], usable: _UsableProvider) -> bool:
    return _has_any_trait(traits, usable) and any(usable.candidate.can_supply([wanted]) for wanted in group.resources)


def _describe_combination(query: ProviderQuery, suffixes: Sequence[str]) -> str:
    """Describe a request whose groups each have a provider somewhere, but not all on one node."""
    named = [f"{suffix} ({_describe(group)})" for suffix, group in zip(suffixes, query.groups[1:], strict=False)]
    if len(named) > _MAX_GROUPS_NAMED:
        named[_MAX_GROUPS_NAMED:] = [f"{len(named) - _MAX_GROUPS_NAMED} more"]
    if query.groups[0].resources:
        named.append(f"unsuffixed ({_describe(query.groups[0])})")
    rules = ["group_policy=isolate"] if query.isolate else []
    rules += ["same_subtree"] if query.same_subtree else []
    condition = f" under {' and '.join(rules)}" if rules else ""
    return f"none can supply these groups together{condition}: {', '.join(named)}"


def _describe(group: RequestGroup) -> str:
    amounts = [f"{amount} {name}" for name, amount in group.resources]
    return ", ".join([*amounts, *(" or ".join(sorted(traits)) for traits in group.required)])
