"""What passes between kube-scheduler and an extender, with an instance as a Pod and a host as a Node."""

import uuid
from collections.abc import Collection, Mapping
from typing import Any, Final, TypeVar

import msgspec

from shardsched.model.errors import quoted
from shardsched.model.fleet import Node
from shardsched.model.request import Request

T = TypeVar("T")

# Each class that Kubernetes has too: its name there, and the suffix that gives its amounts their unit.
STANDARD_RESOURCES: Final = {"VCPU": ("cpu", ""), "MEMORY_MB": ("memory", "Mi"), "DISK_GB": ("ephemeral-storage", "Gi")}
_BEST_SCORE: Final = 10
_POD_UIDS: Final = uuid.UUID("3f0c6a52-7d1e-4b8f-9a47-5e2d81c9b6f3")


class Declined(Exception):
    """The extender answered, with an `Error`."""


def pod(request: Request, names: Mapping[str, str]) -> dict[str, Any]:
    """The request's first instance. `names` has Kubernetes' names for further resource classes."""
    amounts = _quantities(request.resources, names)
    container = {
        "name": "instance",
        "image": request.image.name or "",
        "resources": {"requests": amounts, "limits": amounts},
    }
    annotations = {key: value if isinstance(value, str) else ",".join(value) for key, value in request.hints.items()}
    annotations |= {"shardsched/request": request.id, "shardsched/flavor": request.flavor.name or ""}
    name, namespace, uid = _identity(request, request.instances[0])
    metadata = {"name": name, "namespace": namespace, "uid": uid, "labels": request.labels, "annotations": annotations}
    return {"metadata": metadata, "spec": {"containers": [container]}, "status": {"phase": "Pending"}}


def node(host: Node, names: Mapping[str, str]) -> dict[str, Any]:
    status = {
        "capacity": _quantities({name: each.total for name, each in host.resources.items()}, names),
        "allocatable": _quantities({name: each.capacity for name, each in host.resources.items()}, names),
    }
    labels = {"kubernetes.io/hostname": host.host, **host.labels}
    return {"metadata": {"name": host.host, "labels": labels}, "spec": {}, "status": status}


def binding(request: Request, instance: str, host: str) -> dict[str, str]:
    name, namespace, uid = _identity(request, instance)
    return {"PodName": name, "PodNamespace": namespace, "PodUID": uid, "Node": host}


def read_filtered(body: bytes, asked: Collection[str]) -> dict[str, str]:
    """Why each of the hosts that the answer does not keep was left out. Raises Declined and ValueError."""
    result = _read(msgspec.json.decode(body), _Filtered)
    if result.error:
        raise Declined(result.error)
    if result.nodenames is None:
        items = (_read(result.nodes or {}, _NodeList).items) or []
        kept = {_read(_read(item, _Object).metadata, _Metadata).name for item in items}
    else:
        kept = set(result.nodenames)
    if strangers := kept.difference(asked):
        raise ValueError(f"it keeps {quoted(min(strangers))}, which it was not asked about")
    reasons = (result.failednodes or {}) | (result.failedandunresolvablenodes or {})
    return {host: reasons.get(host) or "the extender left it out" for host in asked if host not in kept}


def read_scores(body: bytes) -> dict[str, float]:
    """With the best score that Kubernetes allows as 1. Raises ValueError."""
    listed = [_read(each, _Priority) for each in msgspec.json.decode(body, type=list[Any] | None) or ()]
    return {each.host: each.score / _BEST_SCORE for each in listed}


def read_bound(body: bytes) -> None:
    """Raises Declined and ValueError."""
    if error := _read(msgspec.json.decode(body), _Result).error:
        raise Declined(error)


class _Result(msgspec.Struct):
    error: str | None = None


class _Filtered(_Result):
    nodes: dict[str, Any] | None = None
    nodenames: list[str] | None = None
    failednodes: dict[str, str] | None = None
    failedandunresolvablenodes: dict[str, str] | None = None


class _NodeList(msgspec.Struct):
    items: list[Any] | None = None


class _Object(msgspec.Struct):
    metadata: dict[str, Any]


class _Metadata(msgspec.Struct):
    name: str


class _Priority(msgspec.Struct):
    host: str
    score: float = 0


def _read(raw: object, kind: type[T]) -> T:
    """Go ignores the case of field names, and extenders spell them every way."""
    return msgspec.convert({key.lower(): value for key, value in raw.items()} if isinstance(raw, dict) else raw, kind)


def _identity(request: Request, instance: str) -> tuple[str, str, str]:
    return instance, request.project or "default", str(uuid.uuid5(_POD_UIDS, f"{request.id}/{instance}"))


def _quantities(amounts: Mapping[str, int], names: Mapping[str, str]) -> dict[str, str]:
    found = {}
    for resource_class, amount in amounts.items():
        name, unit = STANDARD_RESOURCES.get(resource_class, (resource_class, ""))
        found[names.get(resource_class, name)] = f"{amount}{unit}"
    return found
