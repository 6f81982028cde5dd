"""Messages of the scheduler extender protocol, in which an instance is a Pod and a host is a Node."""

import uuid
from collections.abc import Collection, Mapping
from typing import Any, Final, TypeVar

import msgspec

from shardsched.model.errors import quoted
from shardsched.model.hosts.fleet import Node
from shardsched.model.requests.request import Request

T = TypeVar("T")

# The Kubernetes name and unit suffix of each resource class that Kubernetes also has.
STANDARD_RESOURCES: Final = {"VCPU": ("cpu", ""), "MEMORY_MB": ("memory", "Mi"), "DISK_GB": ("ephemeral-storage", "Gi")}
_MAX_PRIORITY: Final = 10
_POD_UID_NAMESPACE: Final = uuid.UUID("3f0c6a52-7d1e-4b8f-9a47-5e2d81c9b6f3")


class ErrorResponse(Exception):
    """Raised when the extender's response has its `Error` field set."""


def build_pod(request: Request, resource_names: Mapping[str, str]) -> dict[str, Any]:
    """Return a Pod for the request's first instance. `resource_names` maps resource classes to Kubernetes names."""
    amounts = _to_quantities(request.resources, resource_names)
    resources = {"requests": amounts, "limits": amounts}
    container = {"name": "instance", "image": request.image.name or "", "resources": resources}
    annotations = {key: value if isinstance(value, str) else ",".join(value) for key, value in request.hints.items()}
    annotations |= {"shardsched/request": request.id, "shardsched/flavor": request.flavor.name or ""}
    name, namespace, uid = _pod_identity(request, request.instances[0])
    metadata = {"name": name, "namespace": namespace, "uid": uid, "labels": request.labels, "annotations": annotations}
    return {"metadata": metadata, "spec": {"containers": [container]}, "status": {"phase": "Pending"}}


def build_node(host: Node, resource_names: Mapping[str, str]) -> dict[str, Any]:
    capacity = _to_quantities({name: resource.total for name, resource in host.resources.items()}, resource_names)
    allocatable = _to_quantities({name: resource.capacity for name, resource in host.resources.items()}, resource_names)
    status = {"capacity": capacity, "allocatable": allocatable}
    labels = {"kubernetes.io/hostname": host.host, **host.labels}
    return {"metadata": {"name": host.host, "labels": labels}, "spec": {}, "status": status}


def build_binding_args(request: Request, instance: str, host: str) -> dict[str, str]:
    name, namespace, uid = _pod_identity(request, instance)
    return {"PodName": name, "PodNamespace": namespace, "PodUID": uid, "Node": host}


def parse_filter_result(body: bytes, hosts: Collection[str], *, was_sent_only_names: bool) -> dict[str, str]:
    """Return the reason for each host that the extender rejected. Raises ErrorResponse or ValueError.

    `was_sent_only_names` is true if the extender was sent the hosts' names rather than whole Node objects.
    """
    result = _convert(msgspec.json.decode(body), _FilterResult)
    if result.error:
        raise ErrorResponse(result.error)
    # If the extender was sent whole Node objects, its answer is in `Nodes`. Ignore `NodeNames`, which may be wrong.
    if result.nodenames is None or (result.nodes is not None and not was_sent_only_names):
        items = _convert(result.nodes or {}, _NodeList).items or []
        passing_hosts = {_convert(_convert(item, _NodeObject).metadata, _Metadata).name for item in items}
    else:
        passing_hosts = set(result.nodenames) - {""}
    if unknown_hosts := passing_hosts.difference(hosts):
        raise ValueError(f"the host {quoted(min(unknown_hosts))} was not in the request")
    reasons = (result.failednodes or {}) | (result.failedandunresolvablenodes or {})
    return {host: reasons.get(host) or "rejected by the extender" for host in hosts if host not in passing_hosts}


def parse_priorities(body: bytes) -> dict[str, float]:
    """Return each host's score, scaled so that Kubernetes' maximum is 1. Raises ValueError."""
    priorities = [_convert(entry, _HostPriority) for entry in msgspec.json.decode(body, type=list[Any] | None) or ()]
    return {entry.host: entry.score / _MAX_PRIORITY for entry in priorities}


def parse_bind_error(body: bytes) -> str | None:
    """Return the reason if the extender rejected the bind. Raises ValueError."""
    return _convert(msgspec.json.decode(body), _ExtenderResult).error


class _ExtenderResult(msgspec.Struct):
    error: str | None = None


class _FilterResult(_ExtenderResult):
    nodes: dict[str, Any] | None = None
    nodenames: list[str] | None = None
    failednodes: dict[str, str] | None = None
    failedandunresolvablenodes: dict[str, str] | None = None


class _NodeList(msgspec.Struct):
    items: list[Any] | None = None


class _NodeObject(msgspec.Struct):
    metadata: dict[str, Any]


class _Metadata(msgspec.Struct):
    name: str


class _HostPriority(msgspec.Struct):
    host: str
    score: float = 0


def _convert(raw: object, struct_type: type[T]) -> T:
    """Convert JSON to a struct. As in Go, field names match in any case, because extenders vary in capitalization."""
    fields = {key.lower(): value for key, value in raw.items()} if isinstance(raw, dict) else raw
    return msgspec.convert(fields, struct_type)


def _pod_identity(request: Request, instance: str) -> tuple[str, str, str]:
    """Return the name, the namespace and the UID of the Pod that stands for the instance."""
    return instance, request.project or "default", str(uuid.uuid5(_POD_UID_NAMESPACE, f"{request.id}/{instance}"))


def _to_quantities(amounts: Mapping[str, int], resource_names: Mapping[str, str]) -> dict[str, str]:
    quantities = {}
    for resource_class, amount in amounts.items():
        name, unit = STANDARD_RESOURCES.get(resource_class, (resource_class, ""))
        quantities[resource_names.get(resource_class, name)] = f"{amount}{unit}"
    return quantities
