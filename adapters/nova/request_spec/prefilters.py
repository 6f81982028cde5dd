"""Nova's request pre-filters. Each adds traits or aggregates to a resource request."""

from collections.abc import Callable
from typing import NamedTuple

import os_traits  # type: ignore[import-untyped, unused-ignore]
from oslo_utils.strutils import bool_from_string

from shardsched.adapters.nova.objects.request_spec import RequestSpec
from shardsched.adapters.nova.refusals import Refusal
from shardsched.adapters.nova.request_spec.cloud import CloudOverview, NetworkServices
from shardsched.adapters.nova.request_spec.features import get_feature, is_feature_enabled, trait_for
from shardsched.adapters.nova.request_spec.resources import MemberOf, ResourceRequest
from shardsched.adapters.nova.request_spec.routed_networks import segment_aggregates
from shardsched.conf.settings import NovaRequestSettings
from shardsched.model.inventory import ZONE_KEY

_STANDARD_TRAITS = frozenset(os_traits.get_traits())
_FIRST_VERSION_WITH_OWNER = 73
_IMAGE_TRAITS = {
    "hw_architecture": "HW_ARCH",
    "hw_cdrom_bus": "COMPUTE_STORAGE_BUS",
    "hw_disk_bus": "COMPUTE_STORAGE_BUS",
    "hw_emulation_architecture": "COMPUTE_ARCH",
    "hw_video_model": "COMPUTE_GRAPHICS_MODEL",
    "hw_vif_model": "COMPUTE_NET_VIF_MODEL",
    "hw_viommu_model": "COMPUTE_VIOMMU",
}
_ENCRYPTION_FORMATS = {name: f"COMPUTE_EPHEMERAL_ENCRYPTION_{name.upper()}" for name in ("luks", "luksv2", "plain")}
_TPM_SECRETS = {name: f"COMPUTE_SECURITY_TPM_SECRET_SECURITY_{name.upper()}" for name in ("user", "host", "deployment")}


class PrefilterContext(NamedTuple):
    spec: RequestSpec
    cloud: CloudOverview
    settings: NovaRequestSettings
    networks: NetworkServices | None


def apply_prefilters(resource_request: ResourceRequest, context: PrefilterContext) -> None:
    """Run every pre-filter. Raises Refusal."""
    for prefilter in _PREFILTERS:
        prefilter(resource_request, context)


def _tenant(resource_request: ResourceRequest, context: PrefilterContext) -> None:
    if not context.settings.limit_tenants_to_placement_aggregate:
        return
    # Nova's database ignores case when it compares values. Unlike AggregateMultiTenancyIsolation, the
    # pre-filter does not accept a comma-separated list of projects.
    project = (context.spec.project_id or "").lower()
    tenant_aggregates = tuple(
        aggregate.uuid
        for aggregate in context.cloud.aggregates
        if any(
            key.startswith("filter_tenant_id") and text.lower() == project for key, text in aggregate.metadata.items()
        )
    )
    if tenant_aggregates:
        resource_request.member_of.append(MemberOf("tenant", tenant_aggregates))
    elif context.settings.placement_aggregate_required_for_tenants:
        raise Refusal("the project has no aggregate, and placement_aggregate_required_for_tenants is set")


def _zone(resource_request: ResourceRequest, context: PrefilterContext) -> None:
    if zone := (context.spec.availability_zone or "").lower():
        aggregates = context.cloud.aggregates
        if uuids := tuple(each.uuid for each in aggregates if each.metadata.get(ZONE_KEY, "").lower() == zone):
            resource_request.member_of.append(MemberOf("zone", uuids))


def _image_type(resource_request: ResourceRequest, context: PrefilterContext) -> None:
    if context.settings.query_placement_for_image_type_support and not context.spec.is_bfv:
        resource_request.root_required |= {
            f"COMPUTE_IMAGE_TYPE_{context.spec.image.disk_format}".upper()
        } & _STANDARD_TRAITS


def _compute_status(resource_request: ResourceRequest, context: PrefilterContext) -> None:
    resource_request.root_forbidden.add("COMPUTE_STATUS_DISABLED")


def _isolated_aggregates(resource_request: ResourceRequest, context: PrefilterContext) -> None:
    if not context.settings.enable_isolated_aggregate_filtering:
        return
    requested = {f"trait:{trait}".lower() for trait in resource_request.group_traits}
    forbidden = tuple(
        aggregate.uuid
        for aggregate in context.cloud.aggregates
        if any(
            text.lower() == "required" and key.lower().startswith("trait:") and key.lower() not in requested
            for key, text in aggregate.metadata.items()
        )
    )
    if forbidden:
        resource_request.member_of.append(MemberOf("isolated aggregates", forbidden, is_forbidden=True))


def _image_metadata(resource_request: ResourceRequest, context: PrefilterContext) -> None:
    if not context.settings.image_metadata_prefilter:
        return
    image = context.spec.image.properties
    traits = {f"{stem}_{image[key]}".replace("-", "_").upper() for key, stem in _IMAGE_TRAITS.items() if key in image}
    # As in Nova, if any value has no standard trait, none of these traits is required.
    if traits <= _STANDARD_TRAITS:
        resource_request.root_required |= traits


def _accelerators(resource_request: ResourceRequest, context: PrefilterContext) -> None:
    if context.spec.flavor.extra_specs.get("accel:device_profile"):
        resource_request.root_required.add("COMPUTE_ACCELERATORS")


def _packed_virtqueue(resource_request: ResourceRequest, context: PrefilterContext) -> None:
    if is_feature_enabled(context.spec, "hw:virtio_packed_ring"):
        resource_request.root_required.add("COMPUTE_NET_VIRTIO_PACKED")


def _routed_networks(resource_request: ResourceRequest, context: PrefilterContext) -> None:
    if context.settings.query_placement_for_routed_network_aggregates:
        for network in context.spec.requested_networks.objects:
            if uuids := segment_aggregates(network, context.networks):
                resource_request.member_of.append(MemberOf("routed network", uuids))


def _remote_managed_ports(resource_request: ResourceRequest, context: PrefilterContext) -> None:
    """Read `remote_managed` from the ports' PCI requests.

    Nova asks Neutron, but nova-api has put the answer in the PCI requests.
    """
    spec = context.spec
    if any(network.port_id for network in spec.requested_networks.objects):
        of_ports = (tags for request in spec.pci_requests.requests if not request.alias_name for tags in request.spec)
        if any(bool_from_string(tags.get("remote_managed")) for tags in of_ports):
            resource_request.root_required.add("COMPUTE_REMOTE_MANAGED_PORTS")


def _ephemeral_encryption(resource_request: ResourceRequest, context: PrefilterContext) -> None:
    if is_feature_enabled(context.spec, "hw:ephemeral_encryption"):
        resource_request.root_required.add("COMPUTE_EPHEMERAL_ENCRYPTION")
        if trait := trait_for(context.spec, "hw:ephemeral_encryption_format", _ENCRYPTION_FORMATS):
            resource_request.root_required.add(trait)


def _virtio_sound(resource_request: ResourceRequest, context: PrefilterContext) -> None:
    if get_feature(context.spec, "hw:sound_model") == "virtio":
        resource_request.root_required.add("COMPUTE_SOUND_MODEL_VIRTIO")


def _tpm_secret_security(resource_request: ResourceRequest, context: PrefilterContext) -> None:
    spec = context.spec
    if get_feature(spec, "hw:tpm_version") and (
        trait := trait_for(spec, "hw:tpm_secret_security", _TPM_SECRETS, "user")
    ):
        resource_request.root_required.add(trait)


def _owner(resource_request: ResourceRequest, context: PrefilterContext) -> None:
    if context.cloud.oldest_compute_version >= _FIRST_VERSION_WITH_OWNER:
        resource_request.root_required.add("OWNER_NOVA")
        aliases = tuple(it.request_id for it in context.spec.pci_requests.requests if it.alias_name and it.request_id)
        for suffix, group in resource_request.suffixed.items():
            if suffix.startswith(aliases):
                group.required_traits.add("OWNER_NOVA")


_PREFILTERS: tuple[Callable[[ResourceRequest, PrefilterContext], None], ...] = (
    _tenant,
    _zone,
    _image_type,
    _compute_status,
    _isolated_aggregates,
    _image_metadata,
    _accelerators,
    _packed_virtqueue,
    _routed_networks,
    _remote_managed_ports,
    _ephemeral_encryption,
    _virtio_sound,
    _tpm_secret_security,
    _owner,
)
