"""Turns a RequestSpec's request groups into queries, which a worker matches against each node's resource providers."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Final

from shardsched.adapters.nova.objects.request_spec import NovaRequestGroup, PciRequest
from shardsched.adapters.nova.refusals import Refusal, Unsupported
from shardsched.adapters.nova.request_spec.resources import ResourceRequest
from shardsched.model.errors import quoted
from shardsched.model.providers import ProviderAllocation, ProviderQuery, RequestGroup, SharingProvider

AllocationRequest = Mapping[str, Any]

_MAX_GROUPS: Final = 256


def root_classes_of(variants: Sequence[ResourceRequest], non_root_classes: Collection[str]) -> frozenset[str]:
    """Return the resource classes that can be checked against the compute node's root provider alone.

    A class qualifies if only root providers have it, and all `variants` ask for the same total amount. The first
    variant is the request itself. There may also be a fallback variant, which counts pinned CPUs as VCPU.
    """
    first, *others = (variant.resources for variant in variants)
    same_in_all = (name for name, amount in first.items() if all(other.get(name) == amount for other in others))
    return frozenset(name for name in same_in_all if name not in non_root_classes)


def build_query(
    request: ResourceRequest, root_classes: frozenset[str], devices: Sequence[PciRequest], in_tree: str
) -> ProviderQuery:
    """Build the query, keeping the order of the request groups. Raises Refusal if Placement would reject the query."""
    main = RequestGroup(  # This is Placement's unsuffixed group.
        tuple(sorted(request.main.resources.items())),
        tuple(frozenset([trait]) for trait in sorted(request.main.required_traits)),
        frozenset(request.main.forbidden_traits),
        tuple(frozenset(rule.aggregates) for rule in request.member_of if not rule.is_forbidden),
        frozenset(uuid for rule in request.member_of if rule.is_forbidden for uuid in rule.aggregates),
        in_tree,
    )
    _validate(request, main)
    position_of = {suffix: position for position, suffix in enumerate(request.suffixed, 1)}
    return ProviderQuery(
        (main, *(_suffixed_group(suffix, group, devices) for suffix, group in request.suffixed.items())),
        request.group_policy == "isolate",
        tuple(tuple(sorted({position_of[suffix] for suffix in suffixes})) for suffixes in request.same_subtree),
        root_classes,
    )


def useful_sharing_providers(
    queries: Sequence[ProviderQuery], sharing_providers: Sequence[SharingProvider]
) -> tuple[SharingProvider, ...]:
    """Return the sharing providers that could satisfy some request group of the queries."""
    suffixed_groups = [group for query in queries for group in query.groups[1:]]
    # A group that asks for no resources could match any provider.
    if any(not group.resources for group in suffixed_groups):
        return tuple(sharing_providers)
    classes = {name for query in queries for group in query.groups for name, _ in group.resources}
    return tuple(
        shared for shared in sharing_providers if any(name in classes for name, _ in shared.provider.resources)
    )


def as_allocation_request(allocation: ProviderAllocation, suffixes: Sequence[str]) -> AllocationRequest:
    allocations: dict[str, dict[str, dict[str, int]]] = {}
    for (uuid, name), amount in allocation.amounts:
        allocations.setdefault(uuid, {"resources": {}})["resources"][name] = amount
    mappings = zip(("", *suffixes), allocation.mappings, strict=True)
    return {"allocations": allocations, "mappings": {suffix: list(uuids) for suffix, uuids in mappings if uuids}}


def _suffixed_group(suffix: str, group: NovaRequestGroup, devices: Sequence[PciRequest]) -> RequestGroup:
    # If a request group is for a PCI alias, nova-api starts its suffix with the id of the PCI request.
    device_positions = (
        position
        for position, device in enumerate(devices)
        if device.alias_name and device.request_id and suffix.startswith(device.request_id)
    )
    return RequestGroup(
        tuple(sorted(group.resources.items())),
        tuple(frozenset([trait]) for trait in sorted(group.required_traits)),
        frozenset(group.forbidden_traits),
        tuple(map(frozenset, group.aggregates)),
        group.forbidden_aggregates,
        group.in_tree or "",
        next(device_positions, None),
    )


def _validate(request: ResourceRequest, main: RequestGroup) -> None:
    if len(request.suffixed) > _MAX_GROUPS:
        count = len(request.suffixed)
        raise Unsupported.shown_to_tenant(f"the request has {count:,} request groups, and the limit is {_MAX_GROUPS}")
    if not main.resources and main != RequestGroup():
        raise Refusal.shown_to_tenant("the unsuffixed group has traits, aggregates or a host, but no resources")
    in_subtrees = {suffix for suffixes in request.same_subtree for suffix in suffixes}
    if unknown := sorted(in_subtrees - request.suffixed.keys()):
        raise Refusal.shown_to_tenant(
            f"same_subtree names the group {quoted(unknown[0])}, which the request does not have"
        )
    for suffix, group in request.suffixed.items():
        if not group.resources and suffix not in in_subtrees:
            raise Refusal.shown_to_tenant(
                f"the group {quoted(suffix)} asks for no resources, and is in no same_subtree"
            )
