"""Generates provider trees and queries, and writes a query as Placement's API takes it."""

from typing import NamedTuple
from urllib.parse import urlencode

from msgspec.structs import replace

from shardsched.model.providers import SHARING_TRAIT, ProviderQuery, RequestGroup
from stack.fleet import Host, uuid_of
from stack.provider_trees import ExtraProvider

TRAITS = ("CUSTOM_A", "CUSTOM_B", "CUSTOM_C")
AGGREGATES = ("red", "green", "blue")
DEVICE_CLASSES = ("VGPU", "NET_BW_EGR_KILOBIT_PER_SEC", "SRIOV_NET_VF")


class Case(NamedTuple):
    query: ProviderQuery
    root_required: tuple = ()
    root_forbidden: tuple = ()


def some(rng, choices, chance):
    return tuple(choice for choice in choices if rng.random() < chance)


def inventory(rng, totals):
    fields = {"total": rng.choice(totals)}
    options = {"reserved": 1, "allocation_ratio": rng.choice([0.5, 1.5]), "min_unit": 2, "max_unit": 2, "step_size": 2}
    return fields | {name: options[name] for name in some(rng, options, 0.1)}


def provider(rng, name, parent, classes, totals=(1, 2, 4, 6), **fields):
    resources = {each: inventory(rng, totals) for each in classes}
    fields = {"traits": some(rng, TRAITS, 0.45), "aggregates": some(rng, AGGREGATES, 0.25)} | fields
    return ExtraProvider(
        name, parent, resources, used={it: rng.randint(1, 2) for it in some(rng, classes, 0.25)}, **fields
    )


def make_fleet(rng, size):
    """Return the hosts, and the providers to add to them."""
    hosts, extra = [], []
    for number in range(size):
        name = f"tree{number}"
        root = provider(rng, name, None, ["VCPU", *some(rng, ["DISK_GB"], 0.6), *some(rng, ["VGPU"], 0.15)], (4, 8))
        hosts.append(Host(name, resources={"MEMORY_MB": 1024} | root.resources))
        branches = [provider(rng, f"{name}.{it}", name, some(rng, DEVICE_CLASSES, 0.2)) for it in some(rng, "xy", 0.6)]
        extra += [root, *branches]
        for index in range(rng.randint(0, 5)):
            parent = rng.choice([root, *branches]).name
            leaf = provider(rng, f"{name}.{index}", parent, rng.sample(DEVICE_CLASSES, rng.choice([1, 1, 2])))
            # Like devices are the usual case, and the one that the search takes short cuts for.
            is_like = index and rng.random() < 0.5
            extra.append(ExtraProvider(**vars(extra[-1]) | {"name": leaf.name, "parent": parent}) if is_like else leaf)
    for index in range(3):
        shares = {"traits": (SHARING_TRAIT, *some(rng, TRAITS, 0.4)), "aggregates": (rng.choice(AGGREGATES),)}
        parent = rng.choice([None, None, f"tree{index}"])
        extra.append(provider(rng, f"pool{index}", parent, ["DISK_GB"], (4, 8), **shares))
    return hosts, extra


def make_group(rng, resources, trees):
    def aggregates(count):
        return frozenset(map(uuid_of, rng.sample(AGGREGATES, count)))

    wanted, unwanted, alternative = rng.sample(TRAITS, 3)
    required = rng.choices([(), (frozenset([wanted]),), (frozenset([wanted, alternative]),)], [6, 2, 1.5])[0]
    return RequestGroup(
        tuple(sorted(resources.items())),
        required,
        frozenset(some(rng, [unwanted], 0.15)),
        (aggregates(rng.choice([1, 2])),) if rng.random() < 0.1 else (),
        aggregates(1) if rng.random() < 0.08 else frozenset(),
        uuid_of(rng.choice(trees)) if rng.random() < 0.04 else "",
    )


def make_case(rng, providers):
    trees = [each.name for each in providers if each.parent is None]
    wanted = {"MEMORY_MB": 1} | {it: rng.randint(1, 3) for it in some(rng, ["VCPU", "DISK_GB"], 0.5)}
    groups = [make_group(rng, wanted | dict.fromkeys(some(rng, DEVICE_CLASSES, 0.1), 1), trees)]
    for _ in range(rng.choice([0, 1, 1, 2, 2, 3])):
        classes = rng.sample([*DEVICE_CLASSES * 2, "VCPU", "DISK_GB"], rng.choice([1, 1, 1, 2]))
        is_like = len(groups) > 1 and rng.random() < 0.5
        groups.append(
            groups[-1] if is_like else make_group(rng, {it: rng.choice([1, 1, 2, 3]) for it in classes}, trees)
        )
    same_subtree = ()
    if len(groups) > 1 and rng.random() < 0.35:
        if rng.random() < 0.5 or len(groups) == 2:
            groups.append(RequestGroup(required=(frozenset([rng.choice(TRAITS)]),)))
        same_subtree = (tuple(range(rng.randint(1, len(groups) - 2), len(groups))),)
    # With isolate, Placement miscounts a class that the unsuffixed group and another take from one provider.
    overlaps = any(name in dict(groups[0].resources) for group in groups[1:] for name, _ in group.resources)
    query = ProviderQuery(tuple(groups), not overlaps and rng.random() < 0.6, same_subtree)
    wanted_on_root, unwanted_on_root = rng.sample(TRAITS, 2)
    return Case(query, some(rng, [wanted_on_root], 0.08), some(rng, [unwanted_on_root], 0.08))


def as_query_string(case):
    query = case.query
    pairs = [
        ("group_policy", "isolate" if query.isolate else "none"),
        ("root_required", ",".join([*case.root_required, *(f"!{it}" for it in case.root_forbidden)])),
        *(("same_subtree", ",".join(map(str, members))) for members in query.same_subtree),
    ]
    for position, group in enumerate(query.groups):
        suffix = position or ""
        pairs += [
            (f"resources{suffix}", ",".join(f"{name}:{amount}" for name, amount in group.resources)),
            *((f"required{suffix}", ("in:" if len(it) > 1 else "") + ",".join(it)) for it in group.required),
            *((f"required{suffix}", f"!{trait}") for trait in group.forbidden),
            *((f"member_of{suffix}", f"in:{','.join(uuids)}") for uuids in group.member_of),
            *((f"member_of{suffix}", f"!{uuid}") for uuid in group.not_member_of),
            (f"in_tree{suffix}", group.in_tree),
        ]
    return urlencode([pair for pair in pairs if pair[1]])


def without_each_feature(case):
    """Yield each feature's name with the case as it would be without that feature."""
    query = case.query

    def in_groups(change):
        return case._replace(query=replace(query, groups=tuple(replace(it, **change(it)) for it in query.groups)))

    yield (
        "required",
        in_groups(lambda it: {"required": tuple(t for t in it.required if len(t) > 1 or not it.resources)}),
    )
    yield "any-of", in_groups(lambda it: {"required": tuple(frozenset([min(traits)]) for traits in it.required)})
    yield "forbidden", in_groups(lambda _: {"forbidden": frozenset()})
    yield "member_of", in_groups(lambda _: {"member_of": ()})
    yield "forbidden aggregates", in_groups(lambda _: {"not_member_of": frozenset()})
    yield "in_tree", in_groups(lambda _: {"in_tree": ""})
    yield "root_required", case._replace(root_required=(), root_forbidden=())
    yield "same_subtree", case._replace(query=replace(query, same_subtree=()))
    yield "group_policy", case._replace(query=replace(query, isolate=False))
    yield "numbered groups", case._replace(query=ProviderQuery(query.groups[:1]))
    unnumbered = RequestGroup((("MEMORY_MB", 1),))
    yield "unnumbered group", case._replace(query=replace(query, groups=(unnumbered, *query.groups[1:])))
    if not query.groups[-1].resources:
        yield "resourceless", case._replace(query=ProviderQuery(query.groups[:-1], query.isolate))
