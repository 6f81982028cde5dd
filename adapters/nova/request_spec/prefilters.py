"""Reimplements Nova's request pre-filters, which add traits and aggregates to a resource request."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import os_traits  # type: ignore[import-untyped, unused-ignore]
from oslo_utils.strutils import bool_from_string

from shardsched.adapters.nova.objects.request_spec import RequestSpec
from shardsched.adapters.nova.refusals import Refusal
from shardsched.adapters.nova.releases import FIRST_COMPUTE_VERSION_WITH_OWNER, BehaviorChange, CloudRelease
from shardsched.adapters.nova.request_spec.cloud import CloudOverview, NetworkServices
from shardsched.adapters.nova.request_spec.features import get_feature, is_feature_enabled, trait_for
from shardsched.adapters.nova.request_spec.resources import MemberOf, ResourceRequest
from shardsched.adapters.nova.request_spec.routed_networks import segment_aggregates
from shardsched.conf.settings import NovaRequestSettings
from shardsched.model.errors import quoted
from shardsched.model.hosts.inventory import ZONE_KEY
from shardsched.model.text.phrases import abbreviate

_STANDARD_TRAITS = frozenset(os_traits.get_traits())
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


def apply_prefilters(request: ResourceRequest, context: PrefilterContext) -> None:
    """Run every pre-filter. Raises Refusal."""
    spec, cloud, settings, networks = context
    request.member_of += _aggregate_rules(context, request.group_traits)
    request.root_forbidden.add("COMPUTE_STATUS_DISABLED")
    request.root_required.update(_image_and_device_traits(spec, settings))
    if settings.query_placement_for_routed_network_aggregates:
        for network in spec.requested_networks.objects:
            if uuids := segment_aggregates(network, networks):
                subject = f"port {network.port_id}" if network.port_id else f"network {network.network_id}"
                request.member_of.append(MemberOf("routed network", uuids, description=f"a segment of the {subject}"))
    if _has_remote_managed_port(spec):
        request.root_required.add("COMPUTE_REMOTE_MANAGED_PORTS")
    request.root_required.update(filter(None, _feature_traits(spec, cloud.release)))
    if (
        cloud.release.has(BehaviorChange.OWNER_TRAIT)
        and cloud.oldest_compute_version >= FIRST_COMPUTE_VERSION_WITH_OWNER
    ):
        request.root_required.add("OWNER_NOVA")
        # The suffix of a PCI alias's request group starts with the id of its PCI request.
        alias_request_ids = tuple(
            pci.request_id for pci in spec.pci_requests.requests if pci.alias_name and pci.request_id
        )
        for suffix, group in request.suffixed.items():
            if suffix.startswith(alias_request_ids):
                group.required_traits.add("OWNER_NOVA")


def reads_project(settings: NovaRequestSettings) -> bool:
    """Return whether the pre-filters' result depends on the request's project."""
    return settings.limit_tenants_to_placement_aggregate


def _aggregate_rules(context: PrefilterContext, traits: set[str]) -> Iterator[MemberOf]:
    spec, aggregates, settings = context.spec, context.cloud.aggregates, context.settings
    if reads_project(settings):
        project = (spec.project_id or "").lower()
        if uuids := tuple(uuid for uuid, metadata in aggregates if _lists_project(metadata, project)):
            description = f"an aggregate whose filter_tenant_id is the project {quoted(spec.project_id)}"
            yield MemberOf("tenant", uuids, description=description)
        elif settings.placement_aggregate_required_for_tenants:
            reason = (
                f"no aggregate has the project {quoted(spec.project_id)} as its filter_tenant_id, "
                "which [scheduler] placement_aggregate_required_for_tenants requires"
            )
            raise Refusal(reason, "no suitable host is open to this project")
    zone = (spec.availability_zone or "").lower()
    if zone and (uuids := tuple(uuid for uuid, metadata in aggregates if metadata.get(ZONE_KEY, "").lower() == zone)):
        yield MemberOf("zone", uuids, description=f"the zone {quoted(spec.availability_zone)}")
    if settings.enable_isolated_aggregate_filtering:
        requested = {f"trait:{trait}".lower() for trait in traits}
        missing_by_aggregate = {
            uuid: unrequested
            for uuid, metadata in aggregates
            if (unrequested := _unrequested_traits(metadata, requested))
        }
        if missing_by_aggregate:
            names = abbreviate(sorted(set[str]().union(*missing_by_aggregate.values())))
            description = f"an isolated aggregate whose traits the request does not require ({names})"
            yield MemberOf(
                "isolated aggregates", tuple(missing_by_aggregate), is_forbidden=True, description=description
            )


def _lists_project(metadata: Mapping[str, str], project: str) -> bool:
    # Ignore case, as Nova's database does. Unlike in AggregateMultiTenancyIsolation, a value cannot be a list.
    return any(key.startswith("filter_tenant_id") and text.lower() == project for key, text in metadata.items())


def _unrequested_traits(metadata: Mapping[str, str], requested: set[str]) -> set[str]:
    """Return the traits that an aggregate requires and the request does not."""
    required = (key.lower() for key, text in metadata.items() if text.lower() == "required")
    return {key.removeprefix("trait:").upper() for key in required if key.startswith("trait:") and key not in requested}


def _image_and_device_traits(spec: RequestSpec, settings: NovaRequestSettings) -> Iterator[str]:
    if settings.query_placement_for_image_type_support and not spec.is_bfv:
        # If the disk format has no standard trait, no trait is required.
        yield from {f"COMPUTE_IMAGE_TYPE_{spec.image.disk_format}".upper()} & _STANDARD_TRAITS
    if settings.image_metadata_prefilter:
        image = spec.image.properties
        names = (f"{stem}_{image[key]}" for key, stem in _IMAGE_TRAITS.items() if key in image)
        # As in Nova, the traits are required only if every one of them is a standard trait.
        if (traits := {name.replace("-", "_").upper() for name in names}) <= _STANDARD_TRAITS:
            yield from traits
    if spec.flavor.extra_specs.get("accel:device_profile"):
        yield "COMPUTE_ACCELERATORS"
    if is_feature_enabled(spec, "hw:virtio_packed_ring"):
        yield "COMPUTE_NET_VIRTIO_PACKED"


def _has_remote_managed_port(spec: RequestSpec) -> bool:
    """Return whether any of the server's ports is remote-managed.

    Nova's pre-filter asks Neutron. That call is not needed, because nova-api has already copied `remote_managed` to the
    ports' PCI requests.
    """
    has_port = any(network.port_id for network in spec.requested_networks.objects)
    port_tags = (tags for request in spec.pci_requests.requests if not request.alias_name for tags in request.spec)
    return has_port and any(bool_from_string(tags.get("remote_managed")) for tags in port_tags)


def _feature_traits(spec: RequestSpec, release: CloudRelease) -> Iterator[str | None]:
    if is_feature_enabled(spec, "hw:ephemeral_encryption"):
        yield "COMPUTE_EPHEMERAL_ENCRYPTION"
        yield trait_for(spec, "hw:ephemeral_encryption_format", _ENCRYPTION_FORMATS)
    if release.has(BehaviorChange.VIRTIO_SOUND_TRAIT) and get_feature(spec, "hw:sound_model") == "virtio":
        yield "COMPUTE_SOUND_MODEL_VIRTIO"
    if release.has(BehaviorChange.TPM_SECRET_TRAIT) and get_feature(spec, "hw:tpm_version"):
        yield trait_for(spec, "hw:tpm_secret_security", _TPM_SECRETS, "user")
