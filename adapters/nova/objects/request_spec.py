"""Parses the parts of Nova's RequestSpec that scheduling uses.

A spec's `requested_destination` can include a cell with its database and transport URLs. These URLs are dropped.

The scheduler stores a hash of these structs' JSON to recognize a repeated RPC call. So the names and the order of the
fields must not change.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from shardsched.adapters.nova.objects.image_properties import normalize_properties
from shardsched.adapters.nova.objects.original_spec import encode_spec, with_conductor_fields
from shardsched.adapters.nova.refusals import Refusal

_DATA_KEY = "nova_object.data"
# A replay is a dry run of a stored spec. These are the fields that a replay may change.
_REPLAYED_FIELDS = ("num_instances", "project_id", "availability_zone", "ignore_hosts", "force_hosts", "force_nodes")


class NovaFlavor(msgspec.Struct, frozen=True):
    vcpus: int
    memory_mb: int
    root_gb: int = 0
    ephemeral_gb: int = 0
    swap: int = 0
    name: str | None = None
    extra_specs: dict[str, str] = {}


class ImageMeta(msgspec.Struct, frozen=True):
    id: str | None = None
    name: str | None = None
    disk_format: str | None = None
    size: int | None = None
    properties: dict[str, Any] = {}


class DestinationCell(msgspec.Struct, frozen=True):
    uuid: str


class Destination(msgspec.Struct, frozen=True):
    host: str | None = None
    node: str | None = None
    cell: DestinationCell | None = None
    allow_cross_cell_move: bool = False
    aggregates: tuple[str, ...] = ()
    forbidden_aggregates: frozenset[str] = frozenset()


class ServerGroup(msgspec.Struct, frozen=True):
    uuid: str | None = None
    policy: str | None = None
    policies: tuple[str, ...] = ()
    rules: dict[str, int] = msgspec.field(default={}, name="_rules")
    members: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()


class NovaRequestGroup(msgspec.Struct):
    """The resources, traits and aggregates that one part of a server needs, as in Nova's RequestGroup object."""

    requester_id: str = ""
    resources: dict[str, int] = {}
    required_traits: set[str] = set()
    forbidden_traits: set[str] = set()
    aggregates: tuple[tuple[str, ...], ...] = ()
    forbidden_aggregates: frozenset[str] = frozenset()
    in_tree: str | None = None


class RequestLevelParams(msgspec.Struct, frozen=True):
    root_required: frozenset[str] = frozenset()
    root_forbidden: frozenset[str] = frozenset()
    same_subtree: tuple[tuple[str, ...], ...] = ()


class NumaCell(msgspec.Struct, frozen=True):
    memory: int = 0
    cpuset: tuple[int, ...] = ()
    pcpuset: tuple[int, ...] = ()
    pagesize: int | None = None
    cpu_policy: str | None = None
    cpu_thread_policy: str | None = None


class NumaTopology(msgspec.Struct, frozen=True):
    cells: tuple[NumaCell, ...] = ()
    emulator_threads_policy: str | None = None


class NetworkMetadata(msgspec.Struct, frozen=True):
    physnets: frozenset[str] = frozenset()
    tunneled: bool = False


class PciRequest(msgspec.Struct, frozen=True):
    count: int = 1
    spec: tuple[dict[str, str | None], ...] = ()
    alias_name: str | None = None  # None if the request comes from a port.
    request_id: str | None = None
    numa_policy: str | None = None


class PciRequests(msgspec.Struct, frozen=True):
    requests: tuple[PciRequest, ...] = ()


class NetworkRequest(msgspec.Struct, frozen=True):
    network_id: str | None = None
    port_id: str | None = None


class NetworkRequests(msgspec.Struct, frozen=True):
    objects: tuple[NetworkRequest, ...] = ()


class RequestSpec(msgspec.Struct, frozen=True):
    flavor: NovaFlavor
    image: ImageMeta = msgspec.field(default_factory=ImageMeta)
    instance_uuid: str = ""
    num_instances: int = 1
    project_id: str | None = None
    user_id: str | None = None
    availability_zone: str | None = None
    is_bfv: bool = False
    instance_group: ServerGroup | None = None
    scheduler_hints: dict[str, tuple[str, ...]] = {}
    ignore_hosts: tuple[str, ...] = ()
    force_hosts: tuple[str, ...] = ()
    force_nodes: tuple[str, ...] = ()
    requested_destination: Destination = Destination()
    requested_resources: tuple[NovaRequestGroup, ...] = ()
    request_level_params: RequestLevelParams = RequestLevelParams()
    requested_networks: NetworkRequests = NetworkRequests()
    numa_topology: NumaTopology = NumaTopology()
    network_metadata: NetworkMetadata = NetworkMetadata()
    pci_requests: PciRequests = PciRequests()
    # The whole spec as JSON, for out-of-tree filters and weighers. It is set to UNSET before the spec is hashed, which
    # leaves it out of the hash.
    original: str | msgspec.UnsetType = msgspec.UNSET

    @property
    def is_rebuild(self) -> bool:
        return self.scheduler_hints.get("_nova_check_type") == ("rebuild",)


def read_spec(spec_obj: object) -> RequestSpec:
    """Parse a RequestSpec from an RPC call or from the `request_specs` table. Raises Refusal."""
    try:
        return replace(msgspec.convert(unwrap(spec_obj), RequestSpec, strict=False), original=encode_spec(spec_obj))
    except (msgspec.ValidationError, RecursionError) as error:
        raise Refusal(f"the RequestSpec is malformed: {error}") from None


def read_legacy_spec(request_spec: object, filter_properties: object) -> RequestSpec:
    """Parse the two dicts that RPC version 4.0 sends instead of a RequestSpec. Raises Refusal."""
    try:
        return read_spec(_convert_legacy_dicts(unwrap(request_spec), unwrap(filter_properties) or {}))
    except (AttributeError, TypeError, ValueError, RecursionError):
        raise Refusal("request_spec and filter_properties are not the dicts of version 4.0") from None


def with_updated_original(spec: RequestSpec) -> RequestSpec:
    """Update the JSON in `spec.original` with the current value of each field that a replay may have changed."""
    if not spec.original:
        return spec
    fields = {name: getattr(spec, name) for name in _REPLAYED_FIELDS}
    group, cell = spec.instance_group, spec.requested_destination.cell
    group_fields = {"members": group.members, "hosts": group.hosts} if group else None
    original = with_conductor_fields(spec.original, fields, group_fields, cell.uuid if cell else None)
    return replace(spec, original=original)


def unwrap(value: Any) -> Any:
    """Convert versioned objects to plain data. Nulls are dropped as if unset, except in a PCI request's `spec`."""
    if isinstance(value, dict):
        fields = value.get(_DATA_KEY, value)
        if not isinstance(fields, dict):
            return fields
        return {
            key: unwrap(item) if isinstance(item, (dict, list, tuple)) and key != "spec" else item
            for key, item in fields.items()
            if item is not None
        }
    return [unwrap(item) for item in value] if isinstance(value, (list, tuple)) else value


def _convert_legacy_dicts(spec: Mapping[str, Any], properties: Mapping[str, Any]) -> dict[str, Any]:
    instance, image = spec.get("instance_properties", {}), spec.get("image", {})
    pci_requests = instance.get("pci_requests", [])
    pci_requests = msgspec.json.decode(pci_requests) if isinstance(pci_requests, str) else pci_requests
    hints = properties.get("scheduler_hints", {}).items()
    fields = {
        "flavor": spec.get("instance_type"),
        "image": image | {"properties": normalize_properties(image.get("properties", {}))},
        "num_instances": spec.get("num_instances"),
        "instance_uuid": instance.get("uuid"),
        "pci_requests": {"requests": pci_requests} if isinstance(pci_requests, list) else pci_requests,
        "scheduler_hints": {key: value if isinstance(value, list) else [value] for key, value in hints},
    }
    fields |= {name: instance.get(name) for name in ("project_id", "user_id", "availability_zone")}
    numa_topology = instance.get("numa_topology")
    fields["numa_topology"] = msgspec.json.decode(numa_topology) if isinstance(numa_topology, str) else numa_topology
    copied_names = ("ignore_hosts", "force_hosts", "force_nodes", "requested_destination", "instance_group")
    fields |= {name: properties.get(name) for name in copied_names}
    if not fields["instance_group"] and properties.get("group_updated") is True:
        parts = ("uuid", "policies", "hosts", "members")
        fields["instance_group"] = {part: properties.get(f"group_{part}") for part in parts}
    return fields
