"""Builds the Placement request groups of a RequestSpec from its flavor, image and ports."""

import copy
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import os_resource_classes  # type: ignore[import-untyped, unused-ignore]

from shardsched.adapters.nova.objects.request_spec import NovaRequestGroup, RequestSpec
from shardsched.adapters.nova.refusals import Refusal
from shardsched.adapters.nova.releases import CloudRelease
from shardsched.adapters.nova.request_spec.features import add_features
from shardsched.adapters.nova.request_spec.pinning import pinned_resources, thread_policy

_GROUP_SPEC = re.compile(r"(resources|trait)([a-zA-Z0-9_-]{1,64})?:(.*)")
_STANDARD_CLASSES = frozenset(os_resource_classes.STANDARDS)


class MemberOf(NamedTuple):
    """Requires a node to be in one of the aggregates, or in none of them if `is_forbidden`."""

    step_name: str  # The rule's name in a refusal message.
    aggregates: tuple[str, ...]
    is_forbidden: bool = False
    description: str = ""  # The words that follow "is in" in a refusal message. If empty, the uuids are listed.


@dataclass
class ResourceRequest:
    """A query for allocation candidates. `main` is the unsuffixed group, and `member_of` applies to it."""

    main: NovaRequestGroup = field(default_factory=NovaRequestGroup)
    suffixed: dict[str, NovaRequestGroup] = field(default_factory=dict)
    group_policy: str | None = None
    root_required: set[str] = field(default_factory=set)
    root_forbidden: set[str] = field(default_factory=set)
    same_subtree: tuple[tuple[str, ...], ...] = ()
    member_of: list[MemberOf] = field(default_factory=list)

    @property
    def groups(self) -> list[NovaRequestGroup]:
        return [self.main, *self.suffixed.values()]

    @property
    def resources(self) -> dict[str, int]:
        total: dict[str, int] = {}
        for group in self.groups:
            for name, amount in group.resources.items():
                total[name] = total.get(name, 0) + amount
        return total

    @property
    def group_traits(self) -> set[str]:
        return {trait for group in self.groups for trait in group.required_traits}


def build_resource_request(
    spec: RequestSpec, release: CloudRelease, *, use_pcpu: bool = True, rebuild: bool = False
) -> ResourceRequest:
    """Build the spec's query for allocation candidates, before the pre-filters add to it. Raises Refusal.

    If `use_pcpu` is False, dedicated CPUs count as VCPU.
    """
    params, destination = spec.request_level_params, spec.requested_destination
    request = ResourceRequest(root_required=set(params.root_required), root_forbidden=set(params.root_forbidden))
    request.same_subtree = params.same_subtree
    request.member_of += [MemberOf("aggregates", tuple(uuids.split(","))) for uuids in destination.aggregates]
    if forbidden := tuple(sorted(destination.forbidden_aggregates)):
        request.member_of.append(MemberOf("aggregates", forbidden, is_forbidden=True))
    _add_extra_specs(request, spec.flavor.extra_specs)
    flavor_group_count = len(request.suffixed)
    request.main.required_traits.update(spec.image.properties.get("traits_required", ()))
    if use_pcpu:
        _add_pinning(request.main, spec)
    for group in spec.requested_resources:
        if not group.requester_id or group.requester_id in request.suffixed:
            raise Refusal("each of the requested_resources needs a requester_id of its own")
        request.suffixed[group.requester_id] = copy.deepcopy(group)
    _add_sizes(request, spec)
    add_features(request.main, spec, release)
    _drop_zeros(request)
    if len(request.suffixed) > 1 and not request.group_policy:
        # Placement needs a group_policy if a query has several suffixed groups. If the flavor alone defines several,
        # the flavor must set the policy. A rebuild is exempt, because it never queries Placement.
        if flavor_group_count > 1 and not rebuild:
            reason = "the flavor has several numbered request groups, so it needs the extra spec group_policy"
            raise Refusal.shown_to_tenant(reason)
        request.group_policy = "none"
    return request


def _add_extra_specs(request: ResourceRequest, extra_specs: dict[str, str]) -> None:
    """Add `resources` and `trait` extra specs. Like Nova, ignore unknown classes and invalid amounts or values."""
    if extra_specs.get("group_policy") in ("none", "isolate"):
        request.group_policy = extra_specs["group_policy"]
    # The keys are sorted because a stored claim refers to the groups by position, so a repeated call must list the
    # groups in the same order.
    for key, value in sorted(extra_specs.items()):
        if not (match := _GROUP_SPEC.fullmatch(key)):
            continue
        kind, suffix, name = match.groups()
        group = request.suffixed.setdefault(suffix, NovaRequestGroup(suffix)) if suffix else request.main
        if kind == "resources":
            with suppress(ValueError):
                if (name in _STANDARD_CLASSES or name.startswith("CUSTOM_")) and (amount := int(value)) >= 0:
                    group.resources[name] = amount
        elif value == "required":
            group.required_traits.add(name)
        elif value == "forbidden":
            group.forbidden_traits.add(name)


def _add_pinning(group: NovaRequestGroup, spec: RequestSpec) -> None:
    group.resources |= pinned_resources(spec)
    if (threads := thread_policy(spec)) == "require":
        group.required_traits.add("HW_CPU_HYPERTHREADING")
    elif threads == "isolate":
        group.forbidden_traits.add("HW_CPU_HYPERTHREADING")


def _add_sizes(request: ResourceRequest, spec: RequestSpec) -> None:
    """Add the flavor's vCPUs, memory and disk. Skip a resource class if a request group has it, even with amount 0."""
    flavor, requested = spec.flavor, request.resources
    swap_gb = -(-flavor.swap // 1024)  # Rounded up.
    disk = flavor.ephemeral_gb + swap_gb + (0 if spec.is_bfv else flavor.root_gb)
    sizes = {"VCPU": 0 if "PCPU" in requested else flavor.vcpus, "MEMORY_MB": flavor.memory_mb, "DISK_GB": disk}
    missing = {name: size for name, size in sizes.items() if name not in requested}
    request.main.resources = missing | request.main.resources


def _drop_zeros(request: ResourceRequest) -> None:
    for group in request.groups:
        group.resources = {name: amount for name, amount in group.resources.items() if amount > 0}
    for suffix, group in list(request.suffixed.items()):
        if not (group.resources or group.required_traits or group.forbidden_traits or group.aggregates):
            del request.suffixed[suffix]
