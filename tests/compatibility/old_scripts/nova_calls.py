"""Calls of `select_destinations` as nova-conductor sends them. Together they set every field that the release reads."""

import uuid


def uuid_of(name):
    return str(uuid.uuid5(uuid.NAMESPACE_DNS, name))


def _object(kind, **fields):
    return {"nova_object.name": kind, "nova_object.namespace": "nova", "nova_object.data": fields}


def _call(name, *, count=1, extra_specs=None, vcpus=2, candidates=None, instance=None, **fields):
    """`candidates` is Placement's answer to GET /allocation_candidates, for a call that needs one."""
    instances = [uuid_of(instance or name), *(uuid_of(f"{name}-{number}") for number in range(1, count))]
    sizes = {"vcpus": vcpus, "memory_mb": 1024, "root_gb": 0, "ephemeral_gb": 0, "swap": 0}
    flavor = _object("Flavor", name="m1.small", extra_specs=extra_specs or {}, **sizes)
    owner = {"project_id": "shop", "user_id": "alice"}
    spec = _object("RequestSpec", flavor=flavor, instance_uuid=instances[0], num_instances=count, **owner, **fields)
    arguments = {"spec_obj": spec, "instance_uuids": instances, "return_objects": True, "return_alternates": True}
    return {"name": name, "context": {"request_id": f"req-{name}"}, "arguments": arguments, "candidates": candidates}


def _group(name, policy, members=(), **fields):
    return _object("InstanceGroup", uuid=uuid_of(name), policy=policy, members=list(map(uuid_of, members)), **fields)


def _destination(cell=None, **fields):
    return _object("Destination", cell=cell and _object("CellMapping", uuid=uuid_of(cell)), **fields)


def _topology(*cells, **fields):
    return _object("InstanceNUMATopology", cells=[_object("InstanceNUMACell", **cell) for cell in cells], **fields)


def _devices(**fields):
    wanted = _object("InstancePCIRequest", count=1, spec=[{"vendor_id": "8086", "product_id": "1520"}], **fields)
    return _object("InstancePCIRequests", requests=[wanted])


def _candidates(node, group):
    """One candidate, in which a child provider of `node` supplies a device to the request group."""
    root, child = uuid_of(node), uuid_of(f"{node} device")
    allocations = {root: {"resources": {"VCPU": 2, "MEMORY_MB": 1024}}, child: {"resources": {"CUSTOM_NIC": 1}}}
    summaries = {root: {"traits": []}, child: {"traits": ["CUSTOM_FAST"], "parent_provider_uuid": root}}
    request = {"allocations": allocations, "mappings": {"": [root], group: [child]}}
    return {"allocation_requests": [request], "provider_summaries": summaries}


_IMAGE = _object(
    "ImageMeta",
    id=uuid_of("image"),
    name="debian-13",
    disk_format="qcow2",
    size=500_000_000,
    properties=_object("ImageMetaProps", os_distro="debian", hw_rng_model="virtio"),
)
_PINNED = {"hw:cpu_policy": "dedicated"}
_PINNED_CELL = {"memory": 1024, "pcpuset": [0, 1], "cpu_policy": "dedicated", "cpu_thread_policy": "prefer"}
_DEVICE_GROUP = f"{uuid_of('device request')}-0"

# For `[router] nova_protocol`, outside Nova mode.
TRIAL_CALLS = [
    _call("nova-placed", image=_IMAGE, availability_zone="east", instance_group=_group("trial", "anti-affinity")),
    _call(
        "nova-held",
        availability_zone="east",
        extra_specs={"shardsched:labels": "app=held"},
        ignore_hosts=["c1"],
        scheduler_hints={"purpose": ["test"]},
    ),
]

CALLS = [
    _call("running", image=_IMAGE, availability_zone="east", is_bfv=True),
    _call("building", extra_specs={"shardsched:labels": "app=web", "shardsched:anti_affinity": "app=db over rack"}),
    _call("confirmed", count=2, scheduler_hints={"different_host": [uuid_of("old")]}, ignore_hosts=["compute-3"]),
    _call("forced", force_hosts=["compute-2"], force_nodes=["compute-2.example"]),
    _call(
        "grouped",
        instance_group=_group(
            "web",
            "anti-affinity",
            ["old"],
            policies=["anti-affinity"],
            hosts=["compute-1"],
            _rules={"max_server_per_host": "1"},
        ),
    ),
    _call(
        "migrating",
        instance="member",
        instance_group=_group("pair", "soft-affinity", ["member"]),
        ignore_hosts=["compute-2"],
        requested_destination=_destination(
            "cell-1", aggregates=[uuid_of("east")], forbidden_aggregates=[uuid_of("ironic")]
        ),
    ),
    _call(
        "crossing",
        requested_destination=_destination(
            "cell-1", allow_cross_cell_move=True, host="compute-3", node="compute-3.example"
        ),
    ),
    _call("retried"),
    _call("rebuilt", instance="old", force_hosts=["compute-1"], scheduler_hints={"_nova_check_type": ["rebuild"]}),
    _call(
        "huge-pages",
        numa_topology=_topology({"memory": 1024, "cpuset": [0, 1], "pagesize": 2048}),
        network_metadata=_object("NetworkMetadata", physnets=["physnet1"], tunneled=True),
        pci_requests=_devices(numa_policy="required"),
        requested_networks=_object(
            "NetworkRequestList",
            objects=[_object("NetworkRequest", network_id=uuid_of("network"), port_id=uuid_of("port"))],
        ),
    ),
    _call(
        "pinned",
        extra_specs=_PINNED | {"hw:emulator_threads_policy": "isolate"},
        numa_topology=_topology(_PINNED_CELL, emulator_threads_policy="isolate"),
        candidates=_candidates("compute-1", "unused"),
    ),
    _call(
        "nested",
        pci_requests=_devices(alias_name="nic", request_id=uuid_of("device request")),
        requested_resources=[
            _object(
                "RequestGroup",
                requester_id=_DEVICE_GROUP,
                resources={"CUSTOM_NIC": 1},
                required_traits=["CUSTOM_FAST", "CUSTOM_ALIAS"],
                forbidden_traits=["CUSTOM_SLOW"],
                aggregates=[[uuid_of("east")]],
                forbidden_aggregates=[uuid_of("ironic")],
                in_tree=uuid_of("compute-1"),
            )
        ],
        request_level_params=_object(
            "RequestLevelParams",
            root_required=["HW_CPU_X86_AVX2"],
            root_forbidden=["CUSTOM_BROKEN"],
            same_subtree=[[_DEVICE_GROUP]],
        ),
        candidates=_candidates("compute-1", _DEVICE_GROUP),
    ),
]
