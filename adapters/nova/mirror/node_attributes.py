"""From a row of `compute_nodes` to what a node carries: `attributes` that rarely change, and `gauges` that often do.

Both use the names that Nova's host state has, because extra specs and JSON queries refer to them.
"""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Final

from shardsched.adapters.nova.request_spec.images import current_names
from shardsched.engine.table import gauges as names
from shardsched.model.fleet import CELL_DISABLED, MEMBER_OF

COLUMNS: Final = (
    *("uuid", "host", "hypervisor_hostname", "hypervisor_type", "hypervisor_version", "host_ip"),
    *("vcpus", "vcpus_used", "memory_mb", "free_ram_mb"),
    *("local_gb", "local_gb_used", "free_disk_gb", "disk_available_least"),
    *("cpu_allocation_ratio", "ram_allocation_ratio", "disk_allocation_ratio"),
    *("cpu_info", "supported_instances", "numa_topology", "pci_stats", "metrics", "stats"),
)
"""The columns that a `row` must have."""

METRIC: Final = "metric:"
FREE_PCI_DEVICES: Final = "free_pci_devices"

_SERVICE_FIELDS = ("disabled", "forced_down")
# What Nova assumes while a compute has not yet written its own.
_INITIAL_RATIOS = {"cpu_allocation_ratio": 4.0, "ram_allocation_ratio": 1.0, "disk_allocation_ratio": 1.0}


def attributes(
    row: Mapping[str, Any],
    *,
    member_of: Iterable[str],
    cell_uuid: str = "",
    cell_disabled: bool = False,
    service: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """`Node.attributes`. `member_of` are the uuids of the aggregates that Placement has the root provider in."""
    stats = {key: value for key, value in _json(row["stats"], dict).items() if not names.is_gauge(key)}
    facts = {
        "uuid": row["uuid"],
        "host": row["host"],
        "nodename": row["hypervisor_hostname"],
        "cell_uuid": cell_uuid,
        "total_usable_ram_mb": row["memory_mb"],
        "total_usable_disk_gb": row["local_gb"],
        "vcpus_total": row["vcpus"],
        "supported_instances": _json(row["supported_instances"], list),
        "service": service and {"host": row["host"]} | {name: bool(service.get(name)) for name in _SERVICE_FIELDS},
        "stats": stats,
        MEMBER_OF: sorted(member_of),
        CELL_DISABLED: cell_disabled or None,
    }
    facts |= {name: row[name] for name in ("hypervisor_hostname", "hypervisor_type", "hypervisor_version")}
    facts |= {name: row[name] for name in ("host_ip", "cpu_info")}
    facts |= {name: ratio(row, name) for name in _INITIAL_RATIOS}
    # Ironic reports a node's capabilities as stats, and a flavor names them as if they were attributes.
    return stats | {name: value for name, value in facts.items() if value is not None}


def gauges(row: Mapping[str, Any], *, allocated: Mapping[str, int], consumers: int) -> dict[str, float]:
    """`Usage.gauges`. Work them out anew when the row or the node's mirrored allocations change.

    `allocated` and `consumers` are the part of `Usage.used` and `Usage.instances` that is mirrored from Placement.
    The rest is holds, which the compute cannot know of yet, so the engine adds it to the compute's figures.
    """
    stats = _json(row["stats"], dict)
    free_disk = row["free_disk_gb"] or 0
    if row["disk_available_least"] is not None:
        free_disk = min(free_disk, row["disk_available_least"])
    figures: dict[str, float] = {key: _whole(value) for key, value in stats.items() if names.is_gauge(key)}
    figures |= {
        "free_ram_mb": row["free_ram_mb"] or 0,
        "free_disk_mb": free_disk * 1024,
        "disk_mb_used": (row["local_gb_used"] or 0) * 1024,
        "vcpus_used": row["vcpus_used"] or 0,
        "free_vcpus": (row["vcpus"] or 0) * ratio(row, "cpu_allocation_ratio") - (row["vcpus_used"] or 0),
        "num_instances": _whole(stats.get("num_instances")),
        "num_io_ops": _whole(stats.get("io_workload")),
        "failed_builds": _whole(stats.get("failed_builds")),
    }
    if devices := _free_devices(row["pci_stats"]):
        figures[FREE_PCI_DEVICES] = devices
    return figures | _metrics(row["metrics"]) | names.counted(allocated, consumers)


def image_gauges(system_metadata: Iterable[Mapping[str, str]]) -> dict[str, float]:
    """More gauges, for each node of a host, from the system metadata of each of the host's instances.

    Only ImagePropertiesWeigher reads them, and only if `image_props_weight_multiplier` is not 0.
    """
    counts: Counter[str] = Counter()
    for metadata in system_metadata:
        image = {key.removeprefix("image_"): value for key, value in metadata.items() if key.startswith("image_")}
        counts.update(image_gauge(key, value) for key, value in current_names(image).items())
    return dict(counts)


def image_gauge(key: str, value: object) -> str:
    # Nova compares parsed values, so that `true` is `True` and `X86_64` is `x86_64`.
    return f"image:{key}={str(value).lower()}"


def _json(text: str | None, kind: type) -> Any:
    try:
        value = json.loads(text or "null")
    except ValueError:
        return kind()
    return value if isinstance(value, kind) else kind()


def _whole(value: Any) -> int:
    try:
        return int(value)
    except (TypeError, ValueError):
        return 0


def ratio(row: Mapping[str, Any], name: str) -> float:
    return float(row[name] or _INITIAL_RATIOS[name])


def _free_devices(pci_stats: str | None) -> int:
    pools = _json(pci_stats, dict).get("nova_object.data", {}).get("objects") or _json(pci_stats, list)
    return sum(_whole(pool.get("nova_object.data", pool).get("count")) for pool in pools)


def _metrics(text: str | None) -> dict[str, float]:
    # A percentage is stored as a fraction, and weighed as a whole number of percent.
    return {
        METRIC + metric["name"]: int(metric["value"] * (100 if metric["name"].endswith(".percent") else 1))
        for metric in _json(text, list)
        if metric.get("value") is not None
    }
