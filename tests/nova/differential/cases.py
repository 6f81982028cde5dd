"""Random settings, and random RequestSpecs built with Nova's own objects."""

import json
import uuid

from nova import objects
from oslo_serialization import jsonutils

from differential import machines
from differential.fleets import DISTROS, FLAVORS, MULTIPLIERS, PROJECTS, SEGMENTS, ZONES
from differential.neutron import ADDRESSED_PORT, BARE_PORT, FLAT_NETWORK, REMOTE_PORT, ROUTED_NETWORK
from stack.deployment import describe
from stack.fleet import CELLS, uuid_of
from stack.rpc import primitive_of, request_spec, server_group

_ALWAYS = ("ComputeFilter", "ServerGroupAffinityFilter", "ServerGroupAntiAffinityFilter")
# This is each other filter's chance of being enabled. Those that remove hosts for every request are rarer.
_FILTERS = {
    **dict.fromkeys(("ComputeCapabilitiesFilter", "ImagePropertiesFilter", "JsonFilter"), 0.9),
    **dict.fromkeys(("SameHostFilter", "DifferentHostFilter", "SimpleCIDRAffinityFilter"), 0.9),
    **dict.fromkeys(("AggregateImagePropertiesIsolation", "AggregateInstanceExtraSpecsFilter"), 0.6),
    **dict.fromkeys(("AllHostsFilter", "NUMATopologyFilter", "PciPassthroughFilter"), 0.8),
    **dict.fromkeys(("AggregateMultiTenancyIsolation", "AggregateTypeAffinityFilter", "IsolatedHostsFilter"), 0.25),
    **dict.fromkeys(("IoOpsFilter", "AggregateIoOpsFilter", "MetricsFilter"), 0.25),
    **dict.fromkeys(("NumInstancesFilter", "AggregateNumInstancesFilter"), 0.25),
}
_SWITCHES = {
    "limit_tenants_to_placement_aggregate": 0.25,
    "placement_aggregate_required_for_tenants": 0.3,
    "query_placement_for_image_type_support": 0.4,
    "enable_isolated_aggregate_filtering": 0.3,
    "image_metadata_prefilter": 0.5,
    "query_placement_for_routed_network_aggregates": 0.5,
}
_IMAGES = [uuid_of(f"image{number}") for number in range(6)]
_METAL = {f"resources:{name}": "0" for name in ("VCPU", "MEMORY_MB", "DISK_GB")} | {"resources:CUSTOM_METAL": "1"}
_VULKAN = "HW_GPU_API_VULKAN"

# Each row has a probability, and alternative sets of extra specs of which one is chosen.
_EXTRA_SPECS = [
    (0.12, [{"trait:CUSTOM_GOLD": "required"}, {"trait:CUSTOM_GOLD": "forbidden"}, {"trait:CUSTOM_GOLD": "maybe"}]),
    (0.05, [{"trait:HW_CPU_X86_AVX2": "required", "trait:CUSTOM_GOLD": "required"}]),
    (0.06, [{"resources:CUSTOM_LICENCE": amount} for amount in ("1", "4", "0", "some")] + [{"resources:FOO": "1"}]),
    (0.05, [{"resources:VCPU": "12"}, {"resources:DISK_GB": "0"}, {"resources:MEMORY_MB": "20000"}]),
    (
        0.10,
        [
            {"resources:VGPU": "1"},
            {"resources:VGPU": "2"},
            {"resources:VGPU": "1", f"trait:{_VULKAN}": "required"},
            {"resources_gpu:VGPU": "1", f"trait_gpu:{_VULKAN}": "forbidden"},
            {"resources1:VGPU": "1", "resources2:VGPU": "1", "group_policy": "isolate"},
            {"resources1:VGPU": "1", "resources2:VGPU": "1", "group_policy": "none"},
            {"resources1:VGPU": "1", "resources2:VGPU": "1"},
            {"resources1:VCPU": "2"},
        ],
    ),
    (0.04, [{"accel:device_profile": "fpga"}]),
    (0.05, [{"hw:virtio_packed_ring": "true"}] * 3 + [{"hw:virtio_packed_ring": "no"}]),
    (0.06, [{"hw:ephemeral_encryption": "True"} | more for more in ({}, {"hw:ephemeral_encryption_format": "luks"})]),
    (0.05, [{"hw:sound_model": "virtio"}] * 3 + [{"hw:sound_model": "ac97"}]),
    (
        0.05,
        [
            {"hw:tpm_version": "2.0"} | more
            for more in ({}, {"hw:tpm_model": "tpm-crb"}, {"hw:tpm_secret_security": "host"})
        ],
    ),
    (
        0.05,
        [{"os:secure_boot": "required"}, {"hw:maxphysaddr_mode": "emulate"}, {"hw:pci_numa_affinity_policy": "socket"}],
    ),
    (
        0.14,
        [
            {"capabilities:cpu_info:vendor": "Intel"},
            {"capabilities:cpu_info:features": "<all-in> aes avx"},
            {"capabilities:cpu_info:topology:cores": "= 8"},
            {"capabilities:hypervisor_version": ">= 8000000"},
            {"capabilities:free_ram_mb": ">= 20000"},
            {"capabilities:free_disk_mb": "<= 400000"},
            {"capabilities:stats:io_workload": "<or> 0 <or> 2"},
            {f"capabilities:num_proj_{PROJECTS[0]}": "<= 3"},
            {"capabilities:rack": "s!= r1"},
            {"capabilities:boot_mode": "uefi"},
            {"hw:maxphysaddr_bits": "42"},
            {"num_instances": "<= 3"},
            {"rack": "r2"},
        ],
    ),
    (
        0.08,
        [
            {"disk": "ssd"},
            *({f"aggregate_instance_extra_specs:{k}": v} for k, v in (("speed", ">= 5"), ("disk", "<in> d"))),
        ],
    ),
]
_IMAGE_PROPERTIES = [
    (0.6, [{"os_distro": distro} for distro in DISTROS]),
    (0.15, [{"hw_boot_menu": "true"}, {"hw_boot_menu": "false"}]),
    (0.12, [{"hw_disk_bus": "scsi"}, {"hw_vif_model": "e1000"}, {"hw_disk_bus": "scsi", "hw_vif_model": "rtl8139"}]),
    (0.04, [{"trait:HW_CPU_X86_AVX2": "required"}]),
    (0.04, [{"hw_firmware_type": "uefi", name: "true"} for name in ("hw_firmware_stateless", "hw_mem_encryption")]),
    (
        0.14,
        [
            {"hw_architecture": "x86_64"},
            {"architecture": "amd64", "hypervisor_type": "kvm"},
            {"img_hv_type": "qemu"},
            {"hw_vm_mode": "hvm", "img_hv_requested_version": ">=8.0"},
            {"img_hv_requested_version": ">=9.0"},
        ],
    ),
]
_QUERIES = [
    [">=", "$free_ram_mb", 16000],
    ["and", ["<", "$num_io_ops", 3], [">", "$vcpus_total", 8]],
    ["or", ["=", "$stats.rack", "r1"], ["in", "$host", "host4", "host5", "host6"]],
    ["not", ["<=", "$free_disk_mb", 300000]],
    ["and", ["not", ["=", "$num_instances", 2]], ["=", "$service.disabled", False], [">", "$vcpus_used", 2]],
    ["=", "$nothing", 1, 1],
]


def settings(rng, hosts, has_legacy_pinning):
    """Return random settings, as {section: {option: value}}."""
    filters = [*_ALWAYS, *(name for name, chance in _FILTERS.items() if rng.random() < chance)]
    multipliers = {
        f"{stem}_weight_multiplier": rng.choice(
            [0.0, 4.0, 8.0, 8.0] if "aff" in stem else [0.0, 0.5, 2.0, 4.0, *([] if stem == "pci" else [-2.0])]
        )
        for stem in MULTIPLIERS
        if rng.random() < 0.6
    }
    if "cross_cell_move_weight_multiplier" in multipliers:
        multipliers["cross_cell_move_weight_multiplier"] *= 4  # Few requests may leave their cell.
    # Nova's weigher makes two queries for each host, so it is enabled rarely, and then with a large multiplier.
    multipliers["image_props_weight_multiplier"] = rng.choice([8.0, -8.0, *[0.0] * 10])
    rules = {
        "enabled_filters": filters,
        "max_io_ops_per_host": rng.choice([3, 5]),
        "max_instances_per_host": rng.choice([5, 6]),
        "isolated_hosts": [host.name for host in rng.sample(hosts, 7)],
        "isolated_images": _IMAGES[: rng.choice([0, 1, 2])],
        "restrict_isolated_hosts_to_isolated_images": rng.random() < 0.7,
        "image_props_weight_setting": rng.choice([[], ["os_distro=2", "hw_boot_menu=-1"]]),
    }
    if rng.random() < 0.1:
        rules["image_properties_default_architecture"] = "x86_64"
    if rng.random() < 0.1:
        rules["aggregate_image_properties_isolation_namespace"] = "os"
        rules["aggregate_image_properties_isolation_separator"] = "_"
    metrics = {
        "weight_multiplier": multipliers.pop("metrics_weight_multiplier", 1.0),
        "weight_setting": rng.choice([[], ["cpu.percent=-1.0"], ["cpu.percent=1", "cpu.frequency=2.5", "garbled"]]),
        # Stock fails a request outright if a host that passed lacks a required metric.
        "required": "MetricsFilter" in filters,
        "weight_of_unavailable": rng.choice([-10000.0, -20.0]),
    }
    switches = {name: rng.random() < chance for name, chance in _SWITCHES.items()}
    # With the filter off, Nova's second query sends pinned guests to hosts that cannot pin. shardsched makes no such
    # query.
    no_fallback = rng.random() < 0.3 or not (has_legacy_pinning or "NUMATopologyFilter" in filters)
    known = describe().filter_options
    return {
        "filter_scheduler": {name: value for name, value in (rules | multipliers).items() if name in known},
        "metrics": metrics,
        "scheduler": switches,
        "workarounds": {"disable_fallback_pcpu_query": no_fallback},
    }


def call(rng, hosts):
    """Return the serialized arguments of a random select_destinations call."""
    vcpus, ram = rng.choice([1, 2, 4, 8]), rng.choice([512, 2048, 8192])
    cells = machines.extra_specs(rng, vcpus, ram) if rng.random() < 0.14 else {}
    # nova-api rejects a flavor that specifies its CPUs in two ways.
    others = {key: value for key, value in _draw(rng, _EXTRA_SPECS).items() if not (cells and key.endswith(":VCPU"))}
    spec = request_spec(
        vcpus=vcpus,
        ram=ram,
        disk=rng.choice([0, 20, 20, 20, 25, 150]),
        flavor=rng.choice(FLAVORS),
        extra_specs=_METAL if rng.random() < 0.04 else others | cells,
        image_properties=(properties := _draw(rng, _IMAGE_PROPERTIES)),
        instance_uuid=str(uuid.UUID(int=rng.getrandbits(128))),
        project_id=rng.choice(PROJECTS),
        availability_zone=rng.choice([*ZONES, "nova", *[None] * 20]),
        is_bfv=rng.random() < 0.15,
        scheduler_hints={},
    )
    spec.flavor.ephemeral_gb, spec.flavor.swap = rng.choice([(0, 0), (0, 0), (10, 0), (0, 1500)])
    spec.image.id, spec.image.disk_format = rng.choice(_IMAGES), rng.choice(["raw", "qcow2", "qcow2"])
    placed = [(instance.uuid, host) for host in hosts for instance in host.instances]
    _add_hints(rng, spec, placed)
    if rng.random() < 0.35:
        _add_group(rng, spec, placed)
    if rng.random() < 0.05:
        return _wire(_as_legacy(spec, properties))
    _add_destination(rng, spec, hosts)
    _add_ports(rng, spec)
    if rng.random() < (0.4 if cells else 0.05):
        machines.add_devices(rng, spec, in_placement=rng.random() < 0.3)
    if cells and rng.random() < 0.3:
        machines.add_networks(rng, spec)
    return _wire({"spec_obj": primitive_of(spec), "instance_uuids": [spec.instance_uuid]})


def plain_call(rng):
    """Return a boot that requests only resources, as most do. Many hosts pass, so it exercises the weighers."""
    sizes = {"vcpus": rng.choice([1, 2]), "ram": rng.choice([512, 2048]), "flavor": rng.choice(FLAVORS)}
    instance = str(uuid.UUID(int=rng.getrandbits(128)))
    spec = request_spec(**sizes, instance_uuid=instance, project_id=rng.choice(PROJECTS), scheduler_hints={})
    return _wire({"spec_obj": primitive_of(spec), "instance_uuids": [instance]})


def _draw(rng, table):
    return {key: value for chance, rows in table if rng.random() < chance for key, value in rng.choice(rows).items()}


def _add_hints(rng, spec, placed):
    for hint, count in (("same_host", 10), ("different_host", 16)):
        if rng.random() < 0.06:
            spec.scheduler_hints[hint] = [instance for instance, _ in rng.sample(placed, rng.choice([1, count, count]))]
    if rng.random() < 0.06:
        spec.scheduler_hints |= {"build_near_host_ip": ["127.0.1.9"]} | rng.choice([{}, {"cidr": ["/28"]}])
    if rng.random() < 0.08:
        spec.scheduler_hints["query"] = [json.dumps(rng.choice(_QUERIES))]


def _add_group(rng, spec, placed):
    policy = rng.choice(["affinity", "anti-affinity", *["soft-affinity", "soft-anti-affinity"] * 2])
    members = rng.sample(placed, rng.choice([0, 1, 4, 8] if policy == "affinity" else [8, 25]))
    if members and rng.random() < 0.3:
        spec.instance_uuid = members[0][0]  # Make the request a move.
    rules = {"max_server_per_host": 2} if policy == "anti-affinity" and rng.random() < 0.3 else {}
    uuids, hosts = [spec.instance_uuid, *(each for each, _ in members)], sorted({host.name for _, host in members})
    spec.instance_group = server_group(policy, members=uuids, hosts=hosts, **rules)


def _add_destination(rng, spec, hosts):
    host = hosts[-1] if "resources:CUSTOM_METAL" in spec.flavor.extra_specs else rng.choice(hosts[:-1])
    node = rng.choice(host.nodes)

    def cell(name):
        return objects.CellMapping(uuid=uuid_of(name))

    match rng.choice(["move", "cross-cell", "cross-cell", "forced", "requested", "rebuild", *["boot"] * 16]):
        case "move" | "cross-cell" as kind:
            spec.ignore_hosts = [each.name.lower() for each in rng.sample(hosts, 3)]
            spec.requested_destination = objects.Destination(
                cell=cell(rng.choice(CELLS)), allow_cross_cell_move=kind == "cross-cell"
            )
        case "forced":
            ways = [([host.name], None), ([host.name], [node]), (None, [node]), (["nowhere"], None)]
            spec.force_hosts, spec.force_nodes = rng.choice(ways)
        case "requested":
            spec.requested_destination = objects.Destination(host=host.name, node=rng.choice([node, None]))
        case "rebuild":
            spec.force_hosts, spec.force_nodes = [host.name], [node]
            spec.requested_destination = objects.Destination(cell=cell(host.cell))
            spec.scheduler_hints["_nova_check_type"] = ["rebuild"]
        case _ if rng.random() < 0.04:
            either = ",".join(map(uuid_of, SEGMENTS))
            spec.requested_destination = objects.Destination(aggregates=[either], forbidden_aggregates={uuid_of("hdd")})


def _add_ports(rng, spec):
    if rng.random() < 0.12:
        ways = [{"network_id": ROUTED_NETWORK}, {"network_id": FLAT_NETWORK}]
        ways += [{"port_id": ADDRESSED_PORT}, {"port_id": BARE_PORT}]
        spec.requested_networks = objects.NetworkRequestList(objects=[objects.NetworkRequest(**rng.choice(ways))])
    elif rng.random() < 0.04:
        spec.requested_networks = objects.NetworkRequestList(objects=[objects.NetworkRequest(port_id=REMOTE_PORT)])
        machines.add_request(rng, spec, [{"physical_network": rng.choice(["blue", None]), "remote_managed": "True"}])
    if rng.random() < 0.04:
        traits = set(rng.choice([[], [_VULKAN]]))
        spec.requested_resources = [
            objects.RequestGroup(requester_id=f"port{number}", resources={"VGPU": 1}, required_traits=traits)
            for number in range(rng.choice([1, 2]))
        ]
        if len(spec.requested_resources) == 2 and rng.random() < 0.5:
            spec.request_level_params = objects.RequestLevelParams(same_subtree=[["port0", "port1"]])


def _as_legacy(spec, image_properties):
    sizes = ("name", "vcpus", "memory_mb", "root_gb", "ephemeral_gb", "swap", "extra_specs")
    owner = {name: getattr(spec, name) for name in ("project_id", "user_id", "availability_zone")}
    cells = spec.numa_topology and jsonutils.dumps(spec.numa_topology.obj_to_primitive())
    request = {
        "image": {"id": spec.image.id, "disk_format": spec.image.disk_format, "properties": image_properties},
        "instance_properties": {"uuid": spec.instance_uuid, "numa_topology": cells, **owner},
        "instance_type": {name: getattr(spec.flavor, name) for name in sizes},
    }
    # Nova cannot read a group from the legacy dicts, because its affinity filter needs a field that they do not fill.
    return {"request_spec": request, "filter_properties": {"scheduler_hints": spec.scheduler_hints}}


def _wire(arguments):
    return json.loads(jsonutils.dumps(arguments))
