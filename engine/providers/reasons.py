"""Says which request group, class or trait no provider of the remaining nodes can meet."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Final, NamedTuple

from msgspec.structs import replace

from shardsched.engine.columns import Mask
from shardsched.engine.providers.candidates import Candidate, TreeState, is_in_aggregates, is_in_tree
from shardsched.engine.providers.fit import Problem, ProviderFit, describe_tree
from shardsched.engine.table.host_table import HostTable
from shardsched.model.providers import ProviderQuery, RequestGroup
from shardsched.model.request import Request

_MAX_GROUPS_NAMED: Final = 8


class _Seen(NamedTuple):
    """A provider that one of the remaining nodes can use."""

    candidate: Candidate
    root: Candidate
    problem: Problem


def describe_shortage(hosts: HostTable, request: Request, left: Mask) -> str:
    query, trees = request.overrides.provider_queries[0], hosts.distinct_states(TreeState, describe_tree)
    seen = [
        _Seen(candidate, candidates[0], problem)
        for problem, rows in ProviderFit(hosts, request).problems(left)
        if problem.query == query
        for candidates in map(problem.candidates, trees.among(rows))
        for candidate in candidates
    ]
    if not seen:
        return "none has the provider that the request names with in_tree"
    main, suffixes = query.groups[0], request.overrides.provider_suffixes
    # Each class of the unsuffixed group can come from another provider, and any of those can have its traits.
    main_parts = [("", replace(main, resources=(wanted,), required=())) for wanted in main.resources]
    for suffix, group in (*main_parts, *zip(suffixes, query.groups[1:], strict=False)):
        if unmet := _unmet_needs(group, seen, is_main=not suffix):
            return f"none has a provider for {f'the group {suffix}' if suffix else 'the unsuffixed group'} {unmet}"
    suppliers = [it.candidate for it in seen if any(it.candidate.can_supply([wanted]) for wanted in main.resources)]
    for traits in main.required:
        if all(candidate.provider.traits.isdisjoint(traits) for candidate in suppliers):
            return f"none has a provider for the unsuffixed group with the trait {' or '.join(sorted(traits))}"
    return _describe_combination(query, suffixes)


def _unmet_needs(group: RequestGroup, seen: Sequence[_Seen], *, is_main: bool) -> str | None:
    """Apply the group's needs one at a time, and list them up to the first that leaves no provider."""
    texts = []
    for text, test in _needs(group, is_main=is_main):
        texts.append(text)
        if not (seen := list(filter(test, seen))):
            return " and ".join(texts)
    return None


def _needs(group: RequestGroup, *, is_main: bool) -> Iterator[tuple[str, Callable[[_Seen], bool]]]:
    for name, amount in group.resources:
        yield f"with {amount} {name} free", partial(_can_supply, name, amount)
    for traits in group.required:
        yield f"with the trait {' or '.join(sorted(traits))}", partial(_has_any_trait, traits)
    if group.forbidden:
        text = f"without the trait {' or '.join(sorted(group.forbidden))}"
        yield text, lambda it: it.candidate.lacks_forbidden_traits(group)
    if group.member_of or group.not_member_of:
        text = "in the required aggregates" if group.member_of else "outside the forbidden aggregates"
        yield text, lambda it: is_in_aggregates(it.candidate, group, it.root if is_main else None)
    if group.in_tree:
        yield f"in the tree of {group.in_tree}", lambda it: is_in_tree(it.candidate, group, it.problem.sharing)


def _can_supply(name: str, amount: int, seen: _Seen) -> bool:
    return seen.candidate.can_supply([(name, amount)])


def _has_any_trait(traits: frozenset[str], seen: _Seen) -> bool:
    return not seen.candidate.provider.traits.isdisjoint(traits)


def _describe_combination(query: ProviderQuery, suffixes: Sequence[str]) -> str:
    """Describe a request whose groups each have a provider somewhere, but not all on one node."""
    named = [f"{suffix} ({_describe(group)})" for suffix, group in zip(suffixes, query.groups[1:], strict=False)]
    if named[_MAX_GROUPS_NAMED:]:
        named[_MAX_GROUPS_NAMED:] = [f"{len(named) - _MAX_GROUPS_NAMED} more"]
    if query.groups[0].resources:
        named.append(f"unsuffixed ({_describe(query.groups[0])})")
    rules = ["group_policy=isolate"] * query.isolate + ["same_subtree"] * bool(query.same_subtree)
    condition = f" under {' and '.join(rules)}" if rules else ""
    return f"none can supply these groups together{condition}: {', '.join(named)}"


def _describe(group: RequestGroup) -> str:
    amounts = [f"{amount} {name}" for name, amount in group.resources]
    return ", ".join([*amounts, *(" or ".join(sorted(traits)) for traits in group.required)])
