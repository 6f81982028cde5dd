"""Random NUMA cells and PCI pools, and random guests for them, all built with Nova's own objects."""

import uuid

from nova import objects
from oslo_serialization import jsonutils

CARD_CLASS = "CUSTOM_PCI_10DE_20B0"
_CARD = {"vendor_id": "10de", "product_id": "20B0"}
_NIC = {"vendor_id": "8086", "product_id": "1520"}
_POOLS = [
    _CARD | {"dev_type": "type-PCI"},
    _CARD | {"dev_type": "type-PCI", "live_migratable": "true"},
    _NIC | {"dev_type": "type-VF", "physical_network": "blue"},
    _NIC | {"dev_type": "type-VF", "physical_network": "blue", "parent_ifname": "eth1"},
    _NIC | {"dev_type": "type-PF", "physical_network": "blue"},
    _NIC | {"dev_type": "vdpa", "physical_network": "blue"},
    _NIC | {"dev_type": "type-VF", "physical_network": None, "remote_managed": "true"},
    _NIC | {"dev_type": "type-VF", "physical_network": "blue", "remote_managed": "true"},
]
_ALIASES = [
    *[[_CARD | {"product_id": "20b0", "resource_class": CARD_CLASS}]] * 3,
    [_CARD | {"live_migratable": "true"}],
    [_NIC],
    [_CARD, _NIC | {"dev_type": "type-PF"}],
]
_PORTS = [{"physical_network": "blue"} | more for more in ({}, {}, {"dev_type": "type-PF"}, {"dev_type": "vdpa"})]


def topology(rng, kind):
    """A "split" host has dedicated and shared CPUs, a "legacy" one uses all for both, and a "shared" one pins none."""
    count, cores, threads = rng.choice([1, 2, 2, 2, 4]), rng.choice([4, 6, 8]), rng.choice([1, 2, 2, 2, 4])
    sockets = rng.choice([[None] * 4, [0, 1, 2, 3], [0, 0, 1, 1], [0, 0, 1, 1]])
    cells = []
    for number in range(count):
        siblings = [{(number + count * turn) * cores + core for turn in range(threads)} for core in range(cores)]
        shared = set().union(*(siblings[: rng.choice([0, 1, 2, 2])] if kind == "split" else siblings))
        if kind != "legacy":
            siblings = [core for core in siblings if not core & shared]
        dedicated, busy = set().union(*siblings), rng.choice([0, 0.2, 0.5])
        memory = rng.choice([8192, 16384])
        cell = objects.NUMACell(
            id=number,
            cpuset=shared,
            pcpuset=dedicated,
            siblings=siblings,
            pinned_cpus={cpu for cpu in sorted(dedicated) if rng.random() < busy},
            cpu_usage=rng.randint(0, 2 * len(shared)),
            memory=memory,
            memory_usage=rng.choice([0, 2048, 6144, memory]),
            mempages=_pages(rng, memory),
            socket=sockets[number],
        )
        near = {name for name in ("blue", "red") if rng.random() < 0.3}
        cell.network_metadata = objects.NetworkMetadata(physnets=near, tunneled=rng.random() < 0.3)
        cells.append(cell)
    return objects.NUMATopology(cells=cells)


def _pages(rng, megabytes):
    huge = {2048: rng.choice([0, 1024, 2048]), 1048576: rng.choice([0, 2, 2])}
    totals = {4: (megabytes * 1024 - sum(size * count for size, count in huge.items())) // 4} | huge
    return [
        objects.NUMAPagesTopology(
            size_kb=size, total=total, used=int(total * rng.choice([0, 0, 0.5])), reserved=rng.choice([0, 0, 0, 1])
        )
        for size, total in totals.items()
    ]


def pools(rng, cells, providers=()):
    """Return random PCI pools. Each of `providers` has a pool of two cards, as when Placement tracks them."""
    places = [*range(cells), *range(cells), None]
    kinds = [pool for pool in _POOLS if not providers or pool["vendor_id"] != _CARD["vendor_id"]]
    listed = [
        pool | {"count": rng.choice([1, 2, 3, 30]), "numa_node": rng.choice(places)}
        for pool in rng.choices(kinds, k=rng.choice([0, 3, 6, 9]))
    ]
    listed += [
        _POOLS[0] | {"count": rng.choice([0, 1, 2, 2]), "numa_node": rng.choice(places), "rp_uuid": provider}
        for provider in providers
    ]
    return objects.PciDevicePoolList(objects=list(map(objects.PciDevicePool.from_dict, listed)))


def columns(cells, devices):
    """Return the matching columns of `compute_nodes`."""
    stored = {"numa_topology": cells, "pci_stats": devices}
    return {name: None if it is None else jsonutils.dumps(it.obj_to_primitive()) for name, it in stored.items()}


def extra_specs(rng, vcpus, ram):
    """Return the extra specs of a flavor that has a NUMA topology."""
    policy = rng.choice(["shared", "dedicated", "dedicated", *["mixed"] * (vcpus > 2)])
    nodes = rng.choice([1, 1, 2]) if vcpus > 1 else 1
    specs = {"hw:cpu_policy": policy, "hw:numa_nodes": str(nodes)}
    if nodes == 2 and policy != "mixed" and rng.random() < 0.3:
        specs |= {"hw:numa_cpus.0": "0", "hw:numa_cpus.1": f"1-{vcpus - 1}"}
        specs |= {"hw:numa_mem.0": str(ram // 4), "hw:numa_mem.1": str(ram - ram // 4)}
    if policy == "mixed":
        realtime = {"hw:cpu_realtime": "yes", "hw:cpu_realtime_mask": "^1"}
        specs |= rng.choice([{"hw:cpu_dedicated_mask": "0-3,^1-2"}, {"hw:cpu_dedicated_mask": "^1"}, realtime])
    if policy != "shared" and rng.random() < 0.5:
        specs["hw:cpu_thread_policy"] = rng.choice(["require", "isolate", "prefer"])
    if policy == "dedicated" and rng.random() < 0.3:
        specs["hw:emulator_threads_policy"] = rng.choice(["isolate", "isolate", "share"])
    if rng.random() < 0.4:
        specs["hw:mem_page_size"] = rng.choice(["small", "large", "any", "2MB", "1GB", "2048", "16MB"])
    return specs


def add_devices(rng, spec, *, in_placement=False):
    """Add PCI requests for an alias, a port, or both."""
    policy = rng.choice([None, "required", "preferred", "legacy", "socket"])
    ways = rng.choice([["alias"], ["alias"], ["port"], ["alias", "port"]])
    if "alias" in ways:
        specs = _ALIASES[0] if in_placement else rng.choice(_ALIASES)
        request = add_request(rng, spec, specs, alias_name="card", count=rng.choice([1, 1, 2, 3]), numa_policy=policy)
        if in_placement:
            spec.requested_resources = [
                objects.RequestGroup(requester_id=f"{request.request_id}-{number}", resources={CARD_CLASS: 1})
                for number in range(request.count)
            ]
    if "port" in ways:
        add_request(rng, spec, [rng.choice(_PORTS)], numa_policy=policy)


def add_request(rng, spec, specs, *, count=1, alias_name=None, **fields):
    name = str(uuid.UUID(int=rng.getrandbits(128)))
    request = objects.InstancePCIRequest(count=count, spec=specs, request_id=name, alias_name=alias_name, **fields)
    spec.pci_requests.requests.append(request)
    return request


def add_networks(rng, spec):
    physical = set(rng.choice([[], ["blue"], ["blue", "red"]]))
    spec.network_metadata = objects.NetworkMetadata(physnets=physical, tunneled=rng.random() < 0.5)
