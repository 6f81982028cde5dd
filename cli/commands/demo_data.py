"""The demo's configuration, fleet and requests. They are code so that every install has them."""

from typing import Any

from shardsched.api.validation.requests import parse_inventory, parse_request
from shardsched.model.inventory import Inventory
from shardsched.model.request import Request

CONFIGURATION = """
[router]
routes = gpu, ssd

[route:gpu]
resources = VGPU
shard = gpu

[route:ssd]
flavor = ssd.*
shard = ssd
fallback = default

[filter_scheduler]
random_seed = 1

[shard:ssd]
ram_weight_multiplier = -1.0
cpu_weight_multiplier = -1.0
disk_weight_multiplier = -1.0
"""

RULES = (
    ("gpu", "requests for VGPU", "spreads"),
    ("ssd", "flavors named ssd.*", "stacks, to keep whole hosts free"),
    ("default", "all others, and what ssd refuses", "spreads"),
)


def fleet() -> Inventory:
    kinds = {
        "hdd": (6, {"VCPU": 32, "MEMORY_MB": 131_072, "DISK_GB": 8_000}),
        "ssd": (4, {"VCPU": 64, "MEMORY_MB": 262_144, "DISK_GB": 2_000}),
        "gpu": (3, {"VCPU": 48, "MEMORY_MB": 393_216, "DISK_GB": 4_000, "VGPU": 4}),
    }
    names = {kind: [f"{kind}-{number:02}" for number in range(1, size + 1)] for kind, (size, _) in kinds.items()}
    hosts: list[dict[str, Any]] = [
        {"name": name, "resources": resources, "enabled": name != "gpu-03"}
        for kind, (_, resources) in kinds.items()
        for name in names[kind]
    ]
    aggregates = [{"name": kind, "hosts": names[kind], "metadata": {"shard": kind}} for kind in ("ssd", "gpu")]
    return parse_inventory({"hosts": hosts, "aggregates": aggregates})


def requests() -> list[Request]:
    """The last is refused: by then no enabled host has four free GPUs."""
    apart = {"name": "web", "policy": "anti-affinity"}
    return [
        _request("web", 3, "general.small", {"VCPU": 2, "MEMORY_MB": 4_096, "DISK_GB": 40}, group=apart),
        _request("db", 3, "ssd.large", {"VCPU": 16, "MEMORY_MB": 65_536, "DISK_GB": 400}),
        _request("archive", 1, "ssd.huge-disk", {"VCPU": 4, "MEMORY_MB": 16_384, "DISK_GB": 6_000}),
        _request("infer", 2, "gpu.small", {"VCPU": 8, "MEMORY_MB": 65_536, "VGPU": 1}),
        _request("train", 1, "gpu.whole", {"VCPU": 32, "MEMORY_MB": 262_144, "VGPU": 4}),
    ]


def _request(name: str, size: int, flavor: str, resources: dict[str, int], **others: object) -> Request:
    instances = [f"{name}-{number}" for number in range(1, size + 1)]
    return parse_request({"instances": instances, "flavor": {"name": flavor}, "resources": resources, **others})
