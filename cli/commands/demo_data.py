"""The demo's configuration, fleet and requests. They are defined in code so that every installation has them."""

from typing import Any

from shardsched.api.validation.inventory import parse_inventory
from shardsched.api.validation.requests import parse_request
from shardsched.model.hosts.inventory import Inventory
from shardsched.model.requests.request import Request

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

# Each row has a shard's name, the requests that it receives, and its placement strategy.
SHARD_DESCRIPTIONS = (
    ("gpu", "requests for VGPU", "spreads"),
    ("ssd", "flavors named ssd.*", "stacks, to keep whole hosts free"),
    ("default", "other requests, and those that ssd refuses", "spreads"),
)


def build_fleet() -> Inventory:
    # Each type has a number of hosts, and the resources of one host.
    host_types = {
        "hdd": (6, {"VCPU": 32, "MEMORY_MB": 131_072, "DISK_GB": 8_000}),
        "ssd": (4, {"VCPU": 64, "MEMORY_MB": 262_144, "DISK_GB": 2_000}),
        "gpu": (3, {"VCPU": 48, "MEMORY_MB": 393_216, "DISK_GB": 4_000, "VGPU": 4}),
    }
    hosts: list[dict[str, Any]] = []
    aggregates = []
    for host_type, (count, resources) in host_types.items():
        names = [f"{host_type}-{number:02}" for number in range(1, count + 1)]
        hosts += [{"name": name, "resources": resources, "enabled": name != "gpu-03"} for name in names]
        if host_type != "hdd":
            aggregates.append({"name": host_type, "hosts": names, "metadata": {"shard": host_type}})
    return parse_inventory({"hosts": hosts, "aggregates": aggregates})


def build_requests() -> list[Request]:
    """Return the sample requests. The last one is refused, because by then no enabled host has four free GPUs."""
    web_group = {"name": "web", "policy": "anti-affinity"}
    return [
        _build_request("web", 3, "general.small", {"VCPU": 2, "MEMORY_MB": 4_096, "DISK_GB": 40}, group=web_group),
        _build_request("db", 3, "ssd.large", {"VCPU": 16, "MEMORY_MB": 65_536, "DISK_GB": 400}),
        _build_request("archive", 1, "ssd.huge-disk", {"VCPU": 4, "MEMORY_MB": 16_384, "DISK_GB": 6_000}),
        _build_request("infer", 2, "gpu.small", {"VCPU": 8, "MEMORY_MB": 65_536, "VGPU": 1}),
        _build_request("train", 1, "gpu.whole", {"VCPU": 32, "MEMORY_MB": 262_144, "VGPU": 4}),
    ]


def _build_request(name: str, count: int, flavor: str, resources: dict[str, int], **fields: object) -> Request:
    instances = [f"{name}-{number}" for number in range(1, count + 1)]
    return parse_request({"instances": instances, "flavor": {"name": flavor}, "resources": resources, **fields})
