"""Builds the payloads of the `scheduler.select_destinations` notifications from a RequestSpec as it was received.

A RequestSpec may contain a cell's database and transport URLs. They are never sent, as only listed fields are copied.
"""

from collections.abc import Mapping
from typing import Any, Final

# A versioned object in Nova's wire format.
Primitive = Mapping[str, Any]

_DATA: Final = "nova_object.data"
_TIMES: Final = ("created_at", "updated_at", "deleted_at")
_FLAVOR_FIELDS: Final = (
    "flavorid name description memory_mb vcpus root_gb ephemeral_gb swap rxtx_factor vcpu_weight disabled is_public "
    "extra_specs projects"
)
_IMAGE_FIELDS: Final = (
    "id name status visibility protected checksum owner size virtual_size container_format disk_format created_at "
    "updated_at tags direct_url min_ram min_disk"
)
_NUMA_CELL_FIELDS: Final = (
    "id cpuset pcpuset cpuset_reserved memory pagesize cpu_pinning_raw cpu_policy cpu_thread_policy"
)
_SECRET_IMAGE_PROPERTY: Final = "hw_ephemeral_encryption_secret_uuid"
# Nova raises the minor versions of ImageMetaProps and of its payload together, so they always differ by this much.
_IMAGE_PROPERTIES_VERSION_OFFSET: Final = 24


def legacy_payload(spec: Primitive) -> dict[str, Any]:
    fields = spec[_DATA]
    flavor = _without_versions(fields.get("flavor")) or {}
    copied = ("numa_topology", "pci_requests", "project_id", "user_id", "availability_zone")
    instance = {name: _without_versions(fields[name]) for name in copied if name in fields}
    instance |= {name: flavor.get(name) for name in ("root_gb", "ephemeral_gb", "memory_mb", "vcpus")}
    request_spec = {
        "num_instances": fields.get("num_instances", 1),
        "image": _without_versions(fields.get("image")) or {},
        "instance_properties": instance | {"uuid": fields.get("instance_uuid")},
        "instance_type": flavor,
    }
    return {"request_spec": request_spec}


def versioned_payload(spec: Primitive) -> dict[str, Any]:
    fields = spec[_DATA]
    instance = fields.get("instance_uuid")
    security_groups = (group[_DATA] for group in _objects_in(fields.get("security_groups")))
    return _payload(
        "RequestSpec",
        "1.1",
        spec,
        "instance_uuid project_id user_id availability_zone num_instances scheduler_hints ignore_hosts",
        flavor=_payload("Flavor", "1.4", fields["flavor"], _FLAVOR_FIELDS),
        image=fields.get("image") and _image(fields["image"]),
        numa_topology=fields.get("numa_topology") and _numa_topology(fields["numa_topology"], instance),
        pci_requests=fields.get("pci_requests") and _pci_requests(fields["pci_requests"], instance),
        requested_destination=fields.get("requested_destination") and _destination(fields["requested_destination"]),
        retry=fields.get("retry") and _retry(fields["retry"]),
        instance_group=fields.get("instance_group") and _server_group(fields["instance_group"]),
        security_groups=[group.get("uuid") or group.get("name") for group in security_groups],
        force_hosts=(fields.get("force_hosts") or [None])[0],
        force_nodes=(fields.get("force_nodes") or [None])[0],
    )


def with_instance_uuid(spec: Primitive, instance: str) -> Primitive:
    """Return the spec with another `instance_uuid`. Its NUMA topology and PCI requests keep the original UUID."""
    fields = dict(spec[_DATA])
    for name in ("numa_topology", "pci_requests"):
        if part := fields.get(name):
            fields[name] = part | {_DATA: {"instance_uuid": fields.get("instance_uuid")} | part[_DATA]}
    return {**spec, _DATA: fields | {"instance_uuid": instance}}


def _payload(name: str, version: str, source: Primitive, copied: str, /, **fields: Any) -> dict[str, Any]:
    """Return a versioned object with `fields` and the fields of `source` named in `copied` (space-separated)."""
    return {
        "nova_object.name": f"{name}Payload",
        "nova_object.namespace": "nova",
        "nova_object.version": version,
        _DATA: {field: source[_DATA].get(field) for field in copied.split()} | fields,
    }


def _image(image: Primitive) -> dict[str, Any]:
    source = image[_DATA]["properties"]
    minor = int(source["nova_object.version"].partition(".")[2]) - _IMAGE_PROPERTIES_VERSION_OFFSET
    names = " ".join(source[_DATA].keys() - {_SECRET_IMAGE_PROPERTY})
    properties = _payload("ImageMetaProps", f"1.{minor}", source, names)
    return _payload("ImageMeta", "1.0", image, _IMAGE_FIELDS, properties=properties)


def _numa_topology(topology: Primitive, instance: str | None) -> dict[str, Any]:
    cells = []
    for cell in topology[_DATA]["cells"]:
        cpus = cell[_DATA].get("cpu_topology")
        cpu_topology = cpus and _payload("VirtCPUTopology", "1.0", cpus, "sockets cores threads")
        cells.append(_payload("InstanceNUMACell", "1.2", cell, _NUMA_CELL_FIELDS, cpu_topology=cpu_topology))
    fields = {"instance_uuid": topology[_DATA].get("instance_uuid", instance), "cells": cells}
    return _payload("InstanceNUMATopology", "1.0", topology, "emulator_threads_policy", **fields)


def _pci_requests(source: Primitive, instance: str | None) -> dict[str, Any]:
    copied = "count spec alias_name request_id numa_policy"
    requests = [_payload("InstancePCIRequest", "1.1", request, copied) for request in source[_DATA]["requests"]]
    fields = {"instance_uuid": source[_DATA].get("instance_uuid", instance), "requests": requests}
    return _payload("InstancePCIRequests", "1.0", source, "", **fields)


def _destination(destination: Primitive) -> dict[str, Any]:
    source = destination[_DATA]
    fields = {name: source[name] for name in ("host", "node") if source.get(name) is not None}
    if cell := source.get("cell"):
        fields["cell"] = _payload("CellMapping", "2.0", cell, "uuid name", disabled=cell[_DATA].get("disabled", False))
    return _payload("Destination", "1.0", destination, "aggregates", **fields)


def _retry(retry: Primitive) -> dict[str, Any]:
    hosts = [node[_DATA].get("hypervisor_hostname") for node in _objects_in(retry[_DATA].get("hosts"))]
    return _payload("SchedulerRetries", "1.0", retry, "num_attempts", hosts=hosts)


def _server_group(group: Primitive) -> dict[str, Any]:
    copied = "uuid name user_id project_id policies policy members hosts"
    return _payload("ServerGroup", "1.1", group, copied, rules=group[_DATA].get("_rules") or {})


def _objects_in(object_list: Primitive | None) -> list[Primitive]:
    return list(object_list[_DATA]["objects"]) if object_list else []


def _without_versions(value: Any) -> Any:
    """Replace each versioned object with a dict of its fields, with times in the legacy format."""
    if isinstance(value, list):
        return [_without_versions(item) for item in value]
    if not (isinstance(value, dict) and _DATA in value):
        return value
    fields = {name: _without_versions(item) for name, item in value[_DATA].items()}
    return fields | {name: fields[name].replace("Z", ".000000") for name in _TIMES if fields.get(name)}
