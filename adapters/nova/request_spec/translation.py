"""From a RequestSpec to a request for the router, and from the nodes that it gets back to allocations."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast, get_args

from msgspec.structs import replace

from shardsched.adapters.nova.objects.request_spec import RequestGroup, RequestSpec
from shardsched.adapters.nova.placement.candidates import AllocationRequest, Candidates
from shardsched.adapters.nova.request_spec.cloud import Cloud, NamedNode, Networks, Refusal, Unsupported
from shardsched.adapters.nova.request_spec.extensions import extended, overhead
from shardsched.adapters.nova.request_spec.guest import guest_of
from shardsched.adapters.nova.request_spec.pinning import cpu_policy
from shardsched.adapters.nova.request_spec.prefilters import Scene, apply_prefilters
from shardsched.adapters.nova.request_spec.resources import Demand, demand_of
from shardsched.api.validation.runtime_classes import RuntimeClasses
from shardsched.conf.settings import NovaRequestSettings
from shardsched.model import limits
from shardsched.model.errors import quoted
from shardsched.model.numa.guest import Guest
from shardsched.model.overrides import Terms
from shardsched.model.request import Flavor, Group, Image, Policy, Request, Traits, digest_of

_CHECK_HINT = "_nova_check_type"
_INSTANCE_HINTS = ("same_host", "different_host")


@dataclass(frozen=True)
class Translation:
    """If there are `queries`, GET /allocation_candidates?QUERY for each, and pass the bodies to `offered`."""

    request: Request
    spec: RequestSpec
    queries: tuple[str, ...] = ()
    candidates: Candidates | None = None

    @property
    def terms(self) -> Terms:
        return cast(Terms, self.request.terms)

    def offered(self, bodies: Sequence[Mapping[str, Any]]) -> "Translation":
        candidates = Candidates(bodies, self.spec.pci_requests.requests)
        offers = candidates.offers(len(self.request.instances))
        request = self._with(offers=offers, device_offers=candidates.device_offers())
        return dataclasses.replace(self, request=request, candidates=candidates)

    def without(self, nodes: Iterable[str]) -> "Translation":
        """For another try, after Placement refused the claim on the nodes with these uuids."""
        return dataclasses.replace(self, request=self._with(lost_nodes=tuple(sorted({*self.terms.lost_nodes, *nodes}))))

    def allocations(
        self, nodes: Sequence[str], guests: Sequence[Guest | None] = ()
    ) -> Sequence[AllocationRequest | None]:
        """The allocation request, with its mappings, of an instance on each of these nodes. A rebuild has none.

        Pass the chosen nodes' uuids together and in order, and each alternate's by itself. `guests` are as
        they were fitted to those nodes.
        """
        if self.terms.rebuild:
            return [None] * len(nodes)
        if self.candidates:
            return self.candidates.allocations(nodes, [guest.providers if guest else () for guest in guests])
        resources = self.request.resources
        return [{"allocations": {node: {"resources": dict(resources)}}, "mappings": {"": [node]}} for node in nodes]

    def _with(self, **changes: Any) -> Request:
        return replace(self.request, terms=replace(self.terms, **changes))


def translate(
    spec: RequestSpec,
    instance_uuids: Sequence[str] | None,
    *,
    request_id: str,
    cloud: Cloud,
    switches: NovaRequestSettings,
    networks: Networks | None = None,
    runtime_classes: RuntimeClasses | None = None,
) -> Translation:
    """Raises Refusal, or its subclass Unsupported. It reads `cloud`, so translate anew once the mirror is fresher."""
    rebuild = spec.scheduler_hints.get(_CHECK_HINT) == ("rebuild",)
    overview = cloud.overview()
    if rebuild:
        demands = [Demand(RequestGroup(resources=demand_of(spec, rebuild=True).resources))]
    else:
        demands = _demands(Scene(spec, overview, switches, networks), runtime_classes or {})
    demand = demands[0]
    if not (resources := demand.resources) and not rebuild:
        raise Refusal("the flavor asks for no resources")

    # The mirror has only each node's own inventory. Placement judges whatever another provider might supply.
    others = {*overview.off_root_classes, *(name for group in demand.suffixed.values() for name in group.resources)}
    others |= {"PCPU"} if len(demands) > 1 else set()
    plain = rebuild or (not demand.suffixed and others.isdisjoint(resources))
    required, forbidden = demand.root_required, demand.root_forbidden
    if plain:
        required, forbidden = required | demand.main.required_traits, forbidden | demand.main.forbidden_traits

    named = _named_nodes(spec, cloud)
    destination = spec.requested_destination
    cell = destination.cell.uuid if destination.cell else None
    terms = Terms(
        claim="hold" if instance_uuids and not rebuild else "none",
        digest=digest_of(spec),
        forced=bool(spec.force_hosts or spec.force_nodes) and not spec.scheduler_hints.get(_CHECK_HINT),
        rebuild=rebuild,
        cell=None if destination.allow_cross_cell_move else cell,
        dead_cells=overview.dead_cells,
        preferred_cell=cell if destination.allow_cross_cell_move else None,
        nodes=tuple(node.name for node in named) if destination.node or spec.force_nodes else (),
        within=tuple(demand.within),
        offers=None if plain else {},
        other_resources={name: amount for name, amount in resources.items() if name in others},
        other_traits=() if plain else tuple(sorted(demand.group_traits)),
        guest=None if rebuild else guest_of(spec, packs=switches.packing_host_numa_cells_allocation_strategy),
        image_id=spec.image.id,
        image_bytes=max(spec.image.size or 0, 0) if spec.image.id else 0,
    )
    request = Request(
        instances=_instances(spec, instance_uuids),
        resources={name: amount for name, amount in resources.items() if name not in others},
        id=request_id,
        flavor=Flavor(spec.flavor.name, spec.flavor.extra_specs),
        image=Image(spec.image.name or None, {key: str(value) for key, value in spec.image.properties.items()}),
        project=spec.project_id,
        zone=spec.availability_zone or None,
        traits=Traits(tuple(sorted(required)), tuple(sorted(forbidden))),
        hints={key: values[0] if len(values) == 1 else values for key, values in spec.scheduler_hints.items()},
        host=named[0].host if named else None,
        exclude=spec.ignore_hosts,
        group=_group(spec),
        terms=terms,
    )
    queries = () if plain else tuple(each.query(in_tree=named[0].uuid if len(named) == 1 else None) for each in demands)
    return Translation(extended(_with_whereabouts(request, terms, spec, cloud)), spec, queries)


def _demands(scene: Scene, runtime_classes: RuntimeClasses) -> list[Demand]:
    """Any one of them will do. A compute that has no `cpu_dedicated_set` pins CPUs, but counts them as VCPU."""
    spec = scene.spec
    demands = [demand_of(spec)]
    may_matter = scene.cloud.pins_on_vcpu or spec.force_hosts or spec.force_nodes
    if may_matter and cpu_policy(spec) == "dedicated" and not scene.switches.disable_fallback_pcpu_query:
        demands.append(demand_of(spec, pinning=False))
    if added := overhead(spec.flavor.extra_specs, runtime_classes):
        for demand in demands:
            demand.main.resources = Counter(demand.main.resources) + Counter(added)
    first = demands[0]
    apply_prefilters(first, scene)
    return [first, *(dataclasses.replace(first, main=other.main) for other in demands[1:])]


def _instances(spec: RequestSpec, uuids: Sequence[str] | None) -> tuple[str, ...]:
    count = len(uuids) if uuids else spec.num_instances
    if not 1 <= count <= limits.INSTANCES_PER_REQUEST:
        raise Refusal(f"a request takes 1 to {limits.INSTANCES_PER_REQUEST:,} instances, not {count:,}")
    if not uuids:
        first = spec.instance_uuid or "instance"
        return (first, *(f"{first}+{number}" for number in range(1, count)))
    if not isinstance(uuids, list | tuple) or not all(isinstance(uuid, str) for uuid in uuids) or len({*uuids}) < count:
        raise Refusal("instance_uuids must be a list of different uuids")
    return tuple(uuids)


def _named_nodes(spec: RequestSpec, cloud: Cloud) -> list[NamedNode]:
    """The nodes, all of one host, that a requested or forced destination allows. None if there is no such thing."""
    host = spec.requested_destination.host or next(iter(spec.force_hosts), None)
    node = spec.requested_destination.node or next(iter(spec.force_nodes), None)
    if not host and not node:
        return []
    forced_hosts = {name.lower() for name in spec.force_hosts}
    found = [
        each
        for each in cloud.nodes_named(host, node)
        if (not forced_hosts or each.host.lower() in forced_hosts)
        and (not spec.force_nodes or each.name in spec.force_nodes)
    ]
    if not found:
        raise Refusal(f"No such host - host: {host} node: {node} ")
    return [each for each in found if each.host == found[0].host]


def _group(spec: RequestSpec) -> Group | None:
    group = spec.instance_group
    if group is None or not (policy := group.policy or next(iter(group.policies), None)):
        return None
    if policy not in get_args(Policy):
        raise Unsupported(f"the server group's policy {quoted(policy)} is not known")
    # Version 4.0 may leave the uuid out.
    name = group.uuid or next(iter(spec.scheduler_hints.get("group", ())), None) or spec.instance_uuid
    most = group.rules.get("max_server_per_host") if policy == "anti-affinity" else None
    return Group(name, cast(Policy, policy), most)


def _with_whereabouts(request: Request, terms: Terms, spec: RequestSpec, cloud: Cloud) -> Request:
    """Say where the instances are that the group and the hints name."""
    group = spec.instance_group if request.group else None
    hinted = {hint: spec.scheduler_hints[hint] for hint in _INSTANCE_HINTS if spec.scheduler_hints.get(hint)}
    if not group and not hinted:
        return request
    members = {*group.members} if group else set()
    hosts = cloud.hosts_of({request.instances[0], *members, *(uuid for uuids in hinted.values() for uuid in uuids)})

    def hosts_of(uuids: Iterable[str]) -> list[str]:
        return sorted(hosts[uuid] for uuid in uuids if uuid in hosts)

    affinity = group and request.group and request.group.policy == "affinity"
    terms = replace(
        terms,
        group_hosts=dict(Counter(group.hosts if group and affinity else hosts_of(members))),
        own_hosts=tuple(hosts_of(request.instances[:1])) if len(request.instances) == 1 else (),
        hinted_hosts={hint: tuple(hosts_of(uuids)) for hint, uuids in hinted.items()},
    )
    return replace(request, terms=terms)
