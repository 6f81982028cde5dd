"""Translates a RequestSpec into a request for the router, and the chosen nodes back into allocation requests."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import cast, get_args

import msgspec

from shardsched.adapters.nova.objects.request_spec import NovaRequestGroup, RequestSpec
from shardsched.adapters.nova.refusals import Refusal, Unsupported
from shardsched.adapters.nova.releases import BehaviorChange, CloudRelease
from shardsched.adapters.nova.request_spec import node_rules, provider_queries
from shardsched.adapters.nova.request_spec.cloud import Cloud, NamedNode, NetworkServices
from shardsched.adapters.nova.request_spec.extensions import apply_extensions, overhead
from shardsched.adapters.nova.request_spec.guest import guest_of
from shardsched.adapters.nova.request_spec.pinning import cpu_policy
from shardsched.adapters.nova.request_spec.prefilters import PrefilterContext, apply_prefilters
from shardsched.adapters.nova.request_spec.provider_queries import AllocationRequest
from shardsched.adapters.nova.request_spec.resources import ResourceRequest, build_resource_request
from shardsched.api.validation.runtime_classes import RuntimeClasses
from shardsched.conf.settings import NovaRequestSettings
from shardsched.model import limits
from shardsched.model.errors import quoted
from shardsched.model.providers import ProviderAllocation, ProviderQuery
from shardsched.model.requests.overrides import ExternalImage, Overrides, TenantKeyMatch, Waiver
from shardsched.model.requests.request import Flavor, Group, Image, Policy, Request, Traits, digest_of

# The key in `Overrides.plugin_data` that CrossCellWeigher reads.
PREFERRED_CELL = "preferred_cell"
# The checks that are skipped for every request from Nova. Nova enforces quotas and server group membership itself, and
# treats zones as aggregates. If a node is over capacity in one resource class, Placement still lets the node accept a
# request for other classes.
NOVA_WAIVERS = frozenset({Waiver.QUOTA, Waiver.GROUP_POLICY, Waiver.ZONE, Waiver.OVERFULL})
# Nova sets this hint on a rebuild. A forced host normally skips the filters, but not if the spec has this hint.
_CHECK_HINT = "_nova_check_type"
_INSTANCE_HINTS = ("same_host", "different_host")


@dataclass(frozen=True)
class Translation:
    """A RequestSpec, and the request for the router that was made from it."""

    request: Request
    spec: RequestSpec

    @property
    def overrides(self) -> Overrides:
        return self.request.overrides

    @property
    def is_rebuild(self) -> bool:
        return Waiver.REBUILD in self.overrides.waivers

    def excluding(self, nodes: Iterable[str]) -> "Translation":
        """Return a translation that excludes these nodes, for a retry after Placement rejected the claim on them."""
        rules = (*self.overrides.node_rules, node_rules.exclude_rejected(nodes))
        return dataclasses.replace(self, request=self.request.with_overrides(node_rules=rules))

    def allocation_request(self, node: str, chosen: Sequence[ProviderAllocation]) -> AllocationRequest | None:
        """Return an instance's allocation request on a node.

        `chosen` has the allocations that were stored with the instance's hold (its temporary claim). The result is None
        for a rebuild. It is also None if the request needs nested or sharing providers and no hold was made.
        """
        if allocation := next((candidate for candidate in chosen if candidate.node == node), None):
            suffixes = self.overrides.provider_suffixes
            return provider_queries.as_allocation_request(allocation, suffixes)
        if self.is_rebuild or self.overrides.provider_queries:
            return None
        return {"allocations": {node: {"resources": dict(self.request.resources)}}, "mappings": {"": [node]}}


def translate(
    spec: RequestSpec,
    instance_uuids: Sequence[str] | None,
    *,
    request_id: str,
    cloud: Cloud,
    settings: NovaRequestSettings,
    networks: NetworkServices | None = None,
    runtime_classes: RuntimeClasses | None = None,
) -> Translation:
    """Translate a spec into a request for the router. Raises Refusal.

    The result depends on `cloud`, so translate the spec again after `cloud` is refreshed.
    """
    rebuild = spec.is_rebuild
    overview = cloud.overview()
    if rebuild:
        boot_request = build_resource_request(spec, overview.release, rebuild=True)
        resource_requests = [ResourceRequest(NovaRequestGroup(resources=boot_request.resources))]
    else:
        context = PrefilterContext(spec, overview, settings, networks)
        resource_requests = _build_resource_requests(context, runtime_classes or {})
    primary = resource_requests[0]
    if not (resources := primary.resources) and not rebuild:
        raise Refusal.shown_to_tenant("the flavor asks for no resources")

    root_classes = provider_queries.root_classes_of(resource_requests, () if rebuild else overview.non_root_classes)
    # If the compute node's own provider supplies everything, the request needs no queries for other providers.
    uses_root_only = not primary.suffixed and root_classes == resources.keys() and len(resource_requests) == 1
    required_traits, forbidden_traits = primary.root_required, primary.root_forbidden
    if uses_root_only:
        required_traits = required_traits | primary.main.required_traits
        forbidden_traits = forbidden_traits | primary.main.forbidden_traits
    provider_traits = set() if uses_root_only else primary.group_traits
    if rebuild:
        # No traits are checked for a rebuild. The request still carries them, because routes can match on traits and
        # the rebuild must reach its host's shard.
        provider_traits = boot_request.group_traits | boot_request.root_required

    named_nodes = _named_nodes(spec, cloud)
    destination = spec.requested_destination
    cell = destination.cell.uuid if destination.cell else None
    is_forced = bool(spec.force_hosts or spec.force_nodes) and not spec.scheduler_hints.get(_CHECK_HINT)
    node_names = [node.name for node in named_nodes] if destination.node or spec.force_nodes else []
    required_cell = None if destination.allow_cross_cell_move else cell
    # The unsuffixed request group's `member_of` applies to the node only if the node supplies part of that group.
    member_of = primary.member_of if uses_root_only or not root_classes.isdisjoint(primary.main.resources) else []
    rules = node_rules.build(node_names, required_cell, overview.dead_cells, spec.ignore_hosts, member_of)
    queries: tuple[ProviderQuery, ...] = ()
    if not uses_root_only:
        devices = spec.pci_requests.requests
        in_tree = named_nodes[0].uuid if len(named_nodes) == 1 else ""
        queries = tuple(
            provider_queries.build_query(variant, root_classes, devices, in_tree) for variant in resource_requests
        )
    waivers = NOVA_WAIVERS | {Waiver.REBUILD} if rebuild else NOVA_WAIVERS
    if is_forced:
        waivers |= {Waiver.FORCED_HOST, Waiver.AUDIT}
    pack_cells = settings.packing_host_numa_cells_allocation_strategy
    overrides = Overrides(
        # A hold is a temporary claim, which is confirmed once the allocation is written.
        claim_mode="hold" if instance_uuids and not rebuild else "none",
        idempotency_key=digest_of(msgspec.structs.replace(spec, original=msgspec.UNSET)),
        original_request=spec.original or "",
        waivers=waivers,
        node_rules=tuple(rules),
        plugin_data={PREFERRED_CELL: (cell,)} if cell and destination.allow_cross_cell_move else {},
        provider_queries=queries,
        provider_suffixes=tuple(primary.suffixed),
        sharing_providers=provider_queries.useful_sharing_providers(queries, overview.sharing_providers),
        provider_resources={name: amount for name, amount in resources.items() if name not in root_classes},
        provider_traits=tuple(sorted(provider_traits)),
        guest=None if rebuild else guest_of(spec, overview.release, pack_cells=pack_cells),
        tenant_key_matches=_tenant_key_matches(overview.release),
        image=ExternalImage(spec.image.id, max(spec.image.size or 0, 0) if spec.image.id else 0),
    )
    request = Request(
        instances=_instances(spec, instance_uuids),
        resources={name: amount for name, amount in resources.items() if name in root_classes},
        id=request_id,
        flavor=Flavor(spec.flavor.name, spec.flavor.extra_specs),
        image=Image(spec.image.name or None, {key: str(value) for key, value in spec.image.properties.items()}),
        project=spec.project_id,
        zone=spec.availability_zone or None,
        traits=Traits(tuple(sorted(required_traits)), tuple(sorted(forbidden_traits))),
        hints={key: values[0] if len(values) == 1 else values for key, values in spec.scheduler_hints.items()},
        host=named_nodes[0].host if named_nodes else None,
        group=_server_group(spec),
        overrides=overrides,
    )
    return Translation(apply_extensions(_with_instance_hosts(request, spec, cloud)), spec)


def _build_resource_requests(context: PrefilterContext, runtime_classes: RuntimeClasses) -> list[ResourceRequest]:
    """Return the spec's resource request, followed by a fallback request if one is needed.

    The fallback asks for pinned CPUs as VCPU, for compute nodes that may pin CPUs without reporting PCPU.
    """
    spec, release = context.spec, context.cloud.release
    resource_requests = [build_resource_request(spec, release)]
    may_pin_on_vcpu = context.cloud.has_legacy_pinning or spec.force_hosts or spec.force_nodes
    if may_pin_on_vcpu and cpu_policy(spec) == "dedicated" and not context.settings.disable_fallback_pcpu_query:
        resource_requests.append(build_resource_request(spec, release, use_pcpu=False))
    if overhead_amounts := overhead(spec.flavor.extra_specs, runtime_classes):
        for resource_request in resource_requests:
            resource_request.main.resources = Counter(resource_request.main.resources) + Counter(overhead_amounts)
    primary, *fallbacks = resource_requests
    apply_prefilters(primary, context)
    return [primary, *(dataclasses.replace(primary, main=fallback.main) for fallback in fallbacks)]


def _tenant_key_matches(release: CloudRelease) -> tuple[TenantKeyMatch, ...]:
    """Return how the Nova release matches `filter_tenant_id` in aggregate metadata: as the exact key or as a prefix."""
    if release.has(BehaviorChange.TENANT_KEY_PREFIX):
        return ("prefix",)
    # If the release is uncertain, a host must pass both ways of matching, because neither is always stricter. A key
    # such as `filter_tenant_id2` can restrict an unrestricted host, or add projects to those in `filter_tenant_id`.
    return ("exact", "prefix") if release.may_have(BehaviorChange.TENANT_KEY_PREFIX) else ("exact",)


def _instances(spec: RequestSpec, uuids: Sequence[str] | None) -> tuple[str, ...]:
    count = len(uuids) if uuids else spec.num_instances
    if not 1 <= count <= limits.INSTANCES_PER_REQUEST:
        raise Refusal.shown_to_tenant(f"a request takes 1 to {limits.INSTANCES_PER_REQUEST:,} instances, not {count:,}")
    if not uuids:
        first = spec.instance_uuid or "instance"
        return (first, *(f"{first}+{number}" for number in range(1, count)))
    if not isinstance(uuids, list | tuple) or not all(isinstance(uuid, str) for uuid in uuids) or len({*uuids}) < count:
        raise Refusal("instance_uuids must be a list of distinct uuids")
    return tuple(uuids)


def _named_nodes(spec: RequestSpec, cloud: Cloud) -> list[NamedNode]:
    """Return the nodes of the spec's requested or forced destination, if it has one. All the nodes are on one host."""
    host_name = spec.requested_destination.host or next(iter(spec.force_hosts), None)
    node_name = spec.requested_destination.node or next(iter(spec.force_nodes), None)
    if not host_name and not node_name:
        return []
    forced_hosts = {name.lower() for name in spec.force_hosts}
    nodes = cloud.nodes_named(host_name, node_name)
    nodes = [node for node in nodes if not forced_hosts or node.host.lower() in forced_hosts]
    nodes = [node for node in nodes if not spec.force_nodes or node.name in spec.force_nodes]
    if not nodes:
        raise Refusal(f"No such host - host: {host_name} node: {node_name} ", "the requested host is not available")
    return [node for node in nodes if node.host == nodes[0].host]


def _server_group(spec: RequestSpec) -> Group | None:
    group = spec.instance_group
    if group is None or not (policy := group.policy or next(iter(group.policies), None)):
        return None
    if policy not in get_args(Policy):
        raise Unsupported.shown_to_tenant(f"the server group's policy {quoted(policy)} is not known")
    # Scheduler RPC API 4.0 may leave the uuid out.
    name = group.uuid or next(iter(spec.scheduler_hints.get("group", ())), None) or spec.instance_uuid
    max_per_host = group.rules.get("max_server_per_host") if policy == "anti-affinity" else None
    return Group(name, cast(Policy, policy), max_per_host)


def _with_instance_hosts(request: Request, spec: RequestSpec, cloud: Cloud) -> Request:
    """Add to the request the hosts of the server group's members, and of the instances named in the hints."""
    group = spec.instance_group if request.group else None
    hints = {hint: spec.scheduler_hints[hint] for hint in _INSTANCE_HINTS if spec.scheduler_hints.get(hint)}
    if not group and not hints:
        return request
    members = {*group.members} if group else set()
    hosts = cloud.hosts_of({request.instances[0], *members, *(uuid for uuids in hints.values() for uuid in uuids)})

    def hosts_of(uuids: Iterable[str]) -> list[str]:
        return sorted(hosts[uuid] for uuid in uuids if uuid in hosts)

    is_affinity_group = request.group is not None and request.group.policy == "affinity"
    current_hosts = tuple(hosts_of(request.instances)) if len(request.instances) == 1 else ()
    return request.with_overrides(
        # A server that already has a host is being moved. If it then breaks a rule such as anti-affinity, the command
        # `shardsched audit` must not blame the scheduler.
        waivers=request.waivers | {Waiver.AUDIT} if current_hosts else request.waivers,
        known_members=dict(Counter(group.hosts if group and is_affinity_group else hosts_of(members))),
        current_hosts=current_hosts,
        plugin_data=request.overrides.plugin_data | {hint: tuple(hosts_of(uuids)) for hint, uuids in hints.items()},
    )
