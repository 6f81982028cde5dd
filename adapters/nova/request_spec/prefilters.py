"""Nova's pre-filters: each adds traits or aggregates to what a request demands."""

from collections.abc import Callable
from typing import NamedTuple

import os_traits  # type: ignore[import-untyped, unused-ignore]
from oslo_utils.strutils import bool_from_string

from shardsched.adapters.nova.objects.request_spec import RequestSpec
from shardsched.adapters.nova.request_spec.cloud import Networks, Overview, Refusal
from shardsched.adapters.nova.request_spec.features import asked, switched_on, trait_for
from shardsched.adapters.nova.request_spec.resources import Demand
from shardsched.adapters.nova.request_spec.routed_networks import segment_aggregates
from shardsched.conf.settings import NovaRequestSettings
from shardsched.model.inventory import ZONE_KEY
from shardsched.model.overrides import Within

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


class Scene(NamedTuple):
    spec: RequestSpec
    cloud: Overview
    switches: NovaRequestSettings
    networks: Networks | None


def apply_prefilters(demand: Demand, scene: Scene) -> None:
    """Raises Refusal."""
    for prefilter in _PREFILTERS:
        prefilter(demand, scene)


def _tenant(demand: Demand, scene: Scene) -> None:
    if not scene.switches.limit_tenants_to_placement_aggregate:
        return
    # Nova's database compares values without regard to case. Unlike the filter, this takes no list of projects.
    project = (scene.spec.project_id or "").lower()
    own = tuple(
        aggregate.uuid
        for aggregate in scene.cloud.aggregates
        if any(
            key.startswith("filter_tenant_id") and text.lower() == project for key, text in aggregate.metadata.items()
        )
    )
    if own:
        demand.within.append(Within("tenant", own))
    elif scene.switches.placement_aggregate_required_for_tenants:
        raise Refusal("the project has no aggregate, and placement_aggregate_required_for_tenants is set")


def _zone(demand: Demand, scene: Scene) -> None:
    if zone := (scene.spec.availability_zone or "").lower():
        aggregates = scene.cloud.aggregates
        if uuids := tuple(each.uuid for each in aggregates if each.metadata.get(ZONE_KEY, "").lower() == zone):
            demand.within.append(Within("zone", uuids))


def _image_type(demand: Demand, scene: Scene) -> None:
    if scene.switches.query_placement_for_image_type_support and not scene.spec.is_bfv:
        demand.root_required |= {f"COMPUTE_IMAGE_TYPE_{scene.spec.image.disk_format}".upper()} & _STANDARD_TRAITS


def _compute_status(demand: Demand, scene: Scene) -> None:
    demand.root_forbidden.add("COMPUTE_STATUS_DISABLED")


def _isolated_aggregates(demand: Demand, scene: Scene) -> None:
    if not scene.switches.enable_isolated_aggregate_filtering:
        return
    met = {f"trait:{trait}".lower() for trait in demand.group_traits}
    barred = tuple(
        aggregate.uuid
        for aggregate in scene.cloud.aggregates
        if any(
            text.lower() == "required" and key.lower().startswith("trait:") and key.lower() not in met
            for key, text in aggregate.metadata.items()
        )
    )
    if barred:
        demand.within.append(Within("isolated aggregates", barred, barred=True))


def _image_metadata(demand: Demand, scene: Scene) -> None:
    if not scene.switches.image_metadata_prefilter:
        return
    image = scene.spec.image.properties
    traits = {f"{stem}_{image[key]}".replace("-", "_").upper() for key, stem in _IMAGE_TRAITS.items() if key in image}
    # As in Nova, one value that has no trait cancels them all.
    if traits <= _STANDARD_TRAITS:
        demand.root_required |= traits


def _accelerators(demand: Demand, scene: Scene) -> None:
    if scene.spec.flavor.extra_specs.get("accel:device_profile"):
        demand.root_required.add("COMPUTE_ACCELERATORS")


def _packed_virtqueue(demand: Demand, scene: Scene) -> None:
    if switched_on(scene.spec, "hw:virtio_packed_ring"):
        demand.root_required.add("COMPUTE_NET_VIRTIO_PACKED")


def _routed_networks(demand: Demand, scene: Scene) -> None:
    if scene.switches.query_placement_for_routed_network_aggregates:
        for wanted in scene.spec.requested_networks.objects:
            if uuids := segment_aggregates(wanted, scene.networks):
                demand.within.append(Within("routed network", uuids))


def _remote_managed_ports(demand: Demand, scene: Scene) -> None:
    """Nova asks Neutron about each port. nova-api has done so already, and put the answer in the port's PCI request."""
    spec = scene.spec
    if any(wanted.port_id for wanted in spec.requested_networks.objects):
        of_ports = (tags for request in spec.pci_requests.requests if not request.alias_name for tags in request.spec)
        if any(bool_from_string(tags.get("remote_managed")) for tags in of_ports):
            demand.root_required.add("COMPUTE_REMOTE_MANAGED_PORTS")


def _ephemeral_encryption(demand: Demand, scene: Scene) -> None:
    if switched_on(scene.spec, "hw:ephemeral_encryption"):
        demand.root_required.add("COMPUTE_EPHEMERAL_ENCRYPTION")
        if trait := trait_for(scene.spec, "hw:ephemeral_encryption_format", _ENCRYPTION_FORMATS):
            demand.root_required.add(trait)


def _virtio_sound(demand: Demand, scene: Scene) -> None:
    if asked(scene.spec, "hw:sound_model") == "virtio":
        demand.root_required.add("COMPUTE_SOUND_MODEL_VIRTIO")


def _tpm_secret_security(demand: Demand, scene: Scene) -> None:
    spec = scene.spec
    if asked(spec, "hw:tpm_version") and (trait := trait_for(spec, "hw:tpm_secret_security", _TPM_SECRETS, "user")):
        demand.root_required.add(trait)


def _owner(demand: Demand, scene: Scene) -> None:
    if scene.cloud.oldest_compute_version >= _FIRST_VERSION_WITH_OWNER:
        demand.root_required.add("OWNER_NOVA")
        aliases = tuple(it.request_id for it in scene.spec.pci_requests.requests if it.alias_name and it.request_id)
        for suffix, group in demand.suffixed.items():
            if suffix.startswith(aliases):
                group.required_traits.add("OWNER_NOVA")


_PREFILTERS: tuple[Callable[[Demand, Scene], None], ...] = (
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
