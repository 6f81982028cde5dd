"""Converts image properties from Glance's form to Nova's form.

Glance's form appears in the requests of old conductors, and in the system metadata of instances.
"""

from collections.abc import Mapping
from typing import Any

_PREFIXES = ("hw_", "img_", "os_")
_OLD_NAMES = {
    "architecture": "hw_architecture",
    "auto_disk_config": "hw_auto_disk_config",
    "hypervisor_type": "img_hv_type",
    "hypervisor_version_requires": "img_hv_requested_version",
    "ipxe_boot": "hw_ipxe_boot",
    "owner_id": "img_owner_id",
    "vm_mode": "hw_vm_mode",
    "vmware_disktype": "hw_disk_type",
    "vmware_image_version": "img_version",
    "vmware_ostype": "os_distro",
}
_BOOLEANS = {"true": True, "false": False}


def normalize_properties(properties: Mapping[str, Any]) -> dict[str, Any]:
    """Return the properties that Nova knows, under their current names and with flags as booleans."""
    values = {new: properties[old] for old, new in _OLD_NAMES.items() if old in properties}
    values |= {key: value for key, value in properties.items() if key.startswith(_PREFIXES)}
    values = {key: _BOOLEANS.get(raw.lower(), raw) if isinstance(raw, str) else raw for key, raw in values.items()}
    traits = [
        key.removeprefix("trait:")
        for key, value in properties.items()
        if key.startswith("trait:") and value == "required"
    ]
    if required_traits := traits or properties.get("traits_required", []):
        values["traits_required"] = required_traits
    return values
