"""Converts a `compute_nodes` row to a node's attributes (mostly static) and gauges (numbers that change often).

Attributes and gauges use the field names of Nova's HostState, which extra specs and JsonFilter queries refer to.
"""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Final

from shardsched.adapters.nova.objects.image_properties import normalize_properties
from shardsched.engine.table import gauges as gauge_names

METRIC: Final = "metric:"  # The prefix of the gauges that hold the node's metrics.
FREE_PCI_DEVICES: Final = "free_pci_devices"

# Nova uses these ratios until a compute node has reported its own.
_DEFAULT_RATIOS = {"cpu_allocation_ratio": 4.0, "ram_allocation_ratio": 1.0, "disk_allocation_ratio": 1.0}


def build_attributes(row: Mapping[str, Any]) -> dict[str, Any]:
    """Build the part of `Node.attributes` that comes from the row."""
    stats = {key: value for key, value in _parse_json(row["stats"], dict).items() if not gauge_names.is_gauge(key)}
    attributes = {
        "uuid": row["uuid"],
        "host": row["host"],
        "nodename": row["hypervisor_hostname"],
        "total_usable_ram_mb": row["memory_mb"],
        "total_usable_disk_gb": row["local_gb"],
        "vcpus_total": row["vcpus"],
        "supported_instances": _parse_json(row["supported_instances"], list),
        "stats": stats,
    }
    attributes |= {name: row[name] for name in ("hypervisor_hostname", "hypervisor_type", "hypervisor_version")}
    attributes |= {name: row[name] for name in ("host_ip", "cpu_info")}
    attributes |= {name: allocation_ratio(row, name) for name in _DEFAULT_RATIOS}
    # Ironic reports a node's capabilities as stats, and flavors refer to them as attributes.
    return stats | {name: value for name, value in attributes.items() if value is not None}


def build_gauges(row: Mapping[str, Any]) -> dict[str, float]:
    """Build the part of `NodeUsage.gauges` that comes from the row."""
    stats = _parse_json(row["stats"], dict)
    free_disk = row["free_disk_gb"] or 0
    if row["disk_available_least"] is not None:
        free_disk = min(free_disk, row["disk_available_least"])
    gauges: dict[str, float] = {key: _to_int(value) for key, value in stats.items() if gauge_names.is_gauge(key)}
    gauges |= {
        "free_ram_mb": row["free_ram_mb"] or 0,
        "free_disk_mb": free_disk * 1024,
        "disk_mb_used": (row["local_gb_used"] or 0) * 1024,
        "vcpus_used": row["vcpus_used"] or 0,
        "free_vcpus": (row["vcpus"] or 0) * allocation_ratio(row, "cpu_allocation_ratio") - (row["vcpus_used"] or 0),
        "num_instances": _to_int(stats.get("num_instances")),
        "num_io_ops": _to_int(stats.get("io_workload")),
        "failed_builds": _to_int(stats.get("failed_builds")),
    }
    if devices := _count_free_devices(row["pci_stats"]):
        gauges[FREE_PCI_DEVICES] = devices
    return gauges | _parse_metrics(row["metrics"])


def build_image_gauges(system_metadata: Iterable[Mapping[str, str]]) -> dict[str, float]:
    """Count the image properties in the system metadata of a host's instances.

    Only ImagePropertiesWeigher reads these gauges, and only if `image_props_weight_multiplier` is not 0.
    """
    counts: Counter[str] = Counter()
    for metadata in system_metadata:
        image = {key.removeprefix("image_"): value for key, value in metadata.items() if key.startswith("image_")}
        counts.update(image_gauge(key, value) for key, value in normalize_properties(image).items())
    return dict(counts)


def image_gauge(key: str, value: object) -> str:
    # The value is lowercased because Nova compares parsed values: `true` equals `True`, and `X86_64` equals `x86_64`.
    return f"image:{key}={str(value).lower()}"


def _parse_json(text: str | None, expected_type: type) -> Any:
    try:
        value = json.loads(text) if text else None
    except ValueError:
        return expected_type()
    return value if isinstance(value, expected_type) else expected_type()


def _to_int(value: Any) -> int:
    try:
        return int(value)
    except (TypeError, ValueError):
        return 0


def allocation_ratio(row: Mapping[str, Any], name: str) -> float:
    return float(row[name] or _DEFAULT_RATIOS[name])


def _count_free_devices(pci_stats: str | None) -> int:
    pools = _parse_json(pci_stats, dict).get("nova_object.data", {}).get("objects") or _parse_json(pci_stats, list)
    return sum(_to_int(pool.get("nova_object.data", pool).get("count")) for pool in pools)


def _parse_metrics(text: str | None) -> dict[str, float]:
    # Nova stores a percentage as a fraction, but weighs it as an integer from 0 to 100.
    return {
        METRIC + metric["name"]: int(metric["value"] * (100 if metric["name"].endswith(".percent") else 1))
        for metric in _parse_json(text, list)
        if metric.get("value") is not None
    }
