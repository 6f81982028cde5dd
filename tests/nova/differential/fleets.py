"""Generates small random fleets in which every rule has hosts to distinguish."""

import json

from differential import machines
from stack.deployment import describe
from stack.fleet import CELLS, Aggregate, Host, Instance, uuid_of

PROJECTS = ("a" * 32, "b" * 32, "c" * 32)
ZONES = ("east", "west")
FLAVORS = ("small", "large", "special")
SEGMENTS = ("segment1", "segment2")
DISTROS = ("debian", "fedora", "ubuntu")
MULTIPLIERS = (
    *("ram", "cpu", "disk", "io_ops", "num_instances", "hypervisor_version", "pci", "soft_affinity"),
    *("soft_anti_affinity", "build_failure", "cross_cell_move", "image_props", "metrics"),
)
_LIKELY_TRAITS = (
    *("CUSTOM_GOLD", "HW_CPU_X86_AVX2", "COMPUTE_IMAGE_TYPE_QCOW2", "COMPUTE_ACCELERATORS", "HW_ARCH_X86_64"),
    *("COMPUTE_NET_VIRTIO_PACKED", "COMPUTE_STORAGE_BUS_SCSI", "COMPUTE_NET_VIF_MODEL_E1000"),
    *("COMPUTE_EPHEMERAL_ENCRYPTION", "COMPUTE_EPHEMERAL_ENCRYPTION_LUKS", "COMPUTE_SOUND_MODEL_VIRTIO"),
    *("COMPUTE_SECURITY_TPM_2_0", "COMPUTE_SECURITY_TPM_TIS", "COMPUTE_SECURITY_TPM_CRB"),
    *("COMPUTE_SECURITY_TPM_SECRET_SECURITY_USER", "COMPUTE_SECURITY_TPM_SECRET_SECURITY_HOST"),
    *("COMPUTE_SECURITY_UEFI_SECURE_BOOT", "COMPUTE_SECURITY_STATELESS_FIRMWARE", "HW_CPU_X86_AMD_SEV"),
    *("COMPUTE_ADDRESS_SPACE_EMULATED", "COMPUTE_SOCKET_PCI_NUMA_AFFINITY", "COMPUTE_REMOTE_MANAGED_PORTS"),
)
_HOSTS = 26


def seed(fleet, rng, number):
    """Replace the fleet, and return its hosts. The fleet's number selects a special feature, such as shared storage."""
    shared_disk, old_compute, closed_cell = (number % 5 == turn for turn in (1, 2, 3))
    hosts = [_host(rng, index, shared_disk) for index in range(_HOSTS)]
    for host in hosts:
        _add_parts(rng, host, [None, "shared", *["split"] * 4, *["legacy"] * 2 * has_legacy_pinning(number)])
    hosts[0].service["disabled"] = True
    hosts[1].service["forced_down"] = True
    hosts[2].service["last_seen_up"] = "2001-01-01 00:00:00"
    if old_compute:
        hosts[3].service["version"] = describe().service_version - 2
    hosts.append(_ironic())
    fleet.seed(hosts, _aggregates(rng, hosts))
    with fleet.connect("api") as connection:
        connection.exec_driver_sql("UPDATE cell_mappings SET disabled = %s WHERE name = %s", (closed_cell, CELLS[1]))
    _add_images(fleet, rng, hosts)
    _add_providers(fleet, rng, hosts, shared_disk)
    return hosts


def _host(rng, index, shared_disk):
    name = f"Host{index}" if index % 7 == 0 else f"host{index}"
    resources = {
        "VCPU": {"total": rng.choice([8, 16, 32]), "allocation_ratio": rng.choice([1.0, 1.5, 4.0])},
        "MEMORY_MB": {
            "total": rng.choice([16384, 32768, 65536]),
            "reserved": rng.choice([0, 512]),
            "allocation_ratio": rng.choice([1.0, 1.5]),
        },
        "DISK_GB": {"total": rng.choice([200, 400, 1000]), "step_size": rng.choice([1] * 9 + [10])},
    }
    if shared_disk and index % 3 == 0:
        del resources["DISK_GB"]
    if rng.random() < 0.7:
        resources["MEM_ENCRYPTION_CONTEXT"] = 4
    if rng.random() < 0.5:
        resources["CUSTOM_LICENCE"] = {"total": 8, "min_unit": rng.choice([1, 2]), "max_unit": rng.choice([2, 8])}
    children = {f"gpu{n}": {"VGPU": rng.choice([1, 2])} for n in range(rng.choice([0, 1, 2]))}
    instances = []
    for count in range(rng.randint(0, 6)):
        size = {"VCPU": rng.choice([1, 2]), "MEMORY_MB": rng.choice([1024, 4096]), "DISK_GB": 20, "VGPU": 1}
        has = {*resources, *(["VGPU"] if children and not count and rng.random() < 0.4 else [])}
        instances.append(Instance(uuid_of(f"{name}.{count}"), {key: size[key] for key in size if key in has}))
    known_traits = {"CUSTOM_GOLD", *describe().traits}
    traits = tuple(trait for trait in _LIKELY_TRAITS if rng.random() < 0.75 and trait in known_traits)
    reported = _reported(rng, index, len(instances))
    return Host(name, CELLS[index % 2], (), resources, traits, children, instances, compute_node=reported)


def _reported(rng, index, instances):
    """Return what the compute reports, which need not agree with Placement."""
    stats = {
        "num_instances": max(0, instances + rng.choice([0, 0, 0, 1, -1])),
        "io_workload": rng.choice([0, 0, 1, 2, 3, 5]),
        "failed_builds": rng.choice([0, 0, 0, 1, 2]),
        f"num_proj_{PROJECTS[0]}": instances,
        "rack": rng.choice(["r1", "r2"]),
    }
    cpu = {
        "vendor": rng.choice(["Intel", "AMD"]),
        "features": rng.sample(["aes", "avx", "sse4"], 2),
        "topology": {"cores": rng.choice([4, 8])},
        "maxphysaddr": {"bits": rng.choice([40, 46])},
    }
    metrics = [("cpu.percent", round(rng.random(), 3)), ("cpu.frequency", rng.choice([20, 24, 32]))]
    metrics = [
        {"name": name, "value": value, "timestamp": "2025-01-01T00:00:00", "source": "x"} for name, value in metrics
    ]
    x86, arm = ["x86_64", "kvm", "hvm"], ["aarch64", "qemu", "hvm"]
    columns = {
        "stats": json.dumps({key: str(value) for key, value in stats.items()}),
        "cpu_info": json.dumps(cpu),
        "metrics": json.dumps(metrics[: rng.choice([2] * 8 + [1, 0])]),
        "supported_instances": json.dumps(rng.choice([[x86]] * 4 + [[x86, arm]] * 3 + [[arm], []])),
        "hypervisor_version": rng.choice([6002000, 8000000, 9001000]),
        "host_ip": f"127.0.{index % 2}.{index + 1}",
    }
    if rng.random() < 0.3:
        columns["disk_available_least"] = rng.choice([None, -5, 50, 5000])
    if rng.random() < 0.2:
        columns["free_ram_mb"] = rng.randint(-4096, 40000)
    return columns


def _add_parts(rng, host, kinds):
    """Add NUMA cells and PCI pools, with the inventories and the trait that a compute would report for them."""
    kind = rng.choice(kinds)
    cells = machines.topology(rng, kind) if kind else None
    cards = {f"card{number}": {machines.CARD_CLASS: 2} for number in range(rng.choice([0, 0, 2, 3]))}
    pools = machines.pools(rng, len(cells or ()), [uuid_of(f"{host.name}_{card}") for card in cards])
    host.children |= cards
    host.compute_node |= machines.columns(cells, pools)
    if kind == "split":
        host.resources["PCPU"] = sum(len(cell.pcpuset) for cell in cells.cells)
    if cells and cells.has_threads:
        host.traits += ("HW_CPU_HYPERTHREADING",)


def has_legacy_pinning(number):
    """Whether this fleet has computes that pin CPUs with no PCPU inventory."""
    return number % 2 == 1


def _ironic():
    metrics = [
        {"name": name, "value": 0, "timestamp": "2025-01-01T00:00:00", "source": "x"}
        for name in ("cpu.percent", "cpu.frequency")
    ]
    reported = {"hypervisor_type": "ironic", "stats": '{"boot_mode": "uefi"}', "metrics": json.dumps(metrics)}
    tenant = Instance(uuid_of("metal tenant"), {"CUSTOM_METAL": 1})
    nodes = tuple(f"metal{number}" for number in range(4))
    return Host("ironic", nodes=nodes, resources={"CUSTOM_METAL": 1}, instances=[tenant], compute_node=reported)


def _aggregates(rng, hosts):
    names = [host.name for host in hosts]

    def some(name, count, **metadata):
        return Aggregate(name, rng.sample(names, count), metadata)

    shuffled = rng.sample(names, len(names))
    return [
        Aggregate("east1", shuffled[:8], {"availability_zone": ZONES[0]}),
        Aggregate("east2", shuffled[8:14], {"availability_zone": ZONES[0]}),
        Aggregate("west", shuffled[14:24], {"availability_zone": ZONES[1]}),
        some("tenant a", 14, filter_tenant_id=PROJECTS[0]),
        some("tenant b", 12, filter_tenant_id_2=PROJECTS[1]),
        some("tenants", 4, filter_tenant_id=f"{PROJECTS[1]}, {PROJECTS[2]}"),
        some("gold", 5, **{"trait:CUSTOM_GOLD": "required"}),
        some("gold avx", 3, **{"trait:CUSTOM_GOLD": "required", "trait:HW_CPU_X86_AVX2": "required"}),
        some("ssd", 16, disk="ssd, nvme", speed="10"),
        some("hdd", 10, disk="hdd", speed="2"),
        some("flavors", 6, instance_type="small, special"),
        some("distros", 8, os_distro="debian,fedora"),
        some("no menu", 5, hw_boot_menu="False"),
        some("tight", 8, max_io_ops_per_host="2", max_instances_per_host="3"),
        some("loose", 8, max_io_ops_per_host="9", max_instances_per_host="20"),
        some("garbled", 2, max_io_ops_per_host="1.5", max_instances_per_host="few", ram_weight_multiplier="x"),
        *(
            some(f"weights{n}", 6, **{f"{stem}_weight_multiplier": rng.choice(["0", "-1.5", "3"]) for stem in stems})
            for n, stems in enumerate(rng.sample(MULTIPLIERS, 5) for _ in range(3))
        ),
        *(some(segment, 12) for segment in SEGMENTS),
        Aggregate("storage", names[:20]),
    ]


def _add_images(fleet, rng, hosts):
    for cell in CELLS:
        rows = [
            (instance.uuid, key, rng.choice(values))
            for host in hosts
            if host.cell == cell
            for instance in host.instances
            for key, values in (("image_os_distro", DISTROS), ("image_hw_boot_menu", ("true", "False")))
        ]
        with fleet.connect(cell) as connection:
            connection.exec_driver_sql("DELETE FROM instance_system_metadata")
            columns = "instance_uuid, `key`, value, deleted"
            connection.exec_driver_sql(f"INSERT INTO instance_system_metadata ({columns}) VALUES (%s, %s, %s, 0)", rows)


def _add_providers(fleet, rng, hosts, shared_disk):
    """Add the providers that services other than nova-compute create in Placement."""

    def put(name, part, value):
        path = f"/resource_providers/{uuid_of(name)}"
        generation = fleet.placement.get(path)["generation"]
        fleet.placement.call("PUT", f"{path}/{part}", {part: value, "resource_provider_generation": generation})

    for name in (*SEGMENTS, *(["storage"] if shared_disk else [])):
        fleet.placement.call("POST", "/resource_providers", {"name": name, "uuid": uuid_of(name)})
        put(name, "aggregates", [uuid_of(name)])
    if shared_disk:
        put("storage", "inventories", {"DISK_GB": {"total": 5000}})
        put("storage", "traits", ["MISC_SHARES_VIA_AGGREGATE"])
    for host in rng.sample(hosts[4:-1], 2):
        put(host.name, "traits", list(host.traits))  # This provider lacks OWNER_NOVA.
    for host in hosts[::2]:
        if "gpu0" in host.children:
            put(f"{host.name}_gpu0", "traits", ["HW_GPU_API_VULKAN"])
