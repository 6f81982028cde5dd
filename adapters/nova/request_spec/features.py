"""Translates guest features of a flavor or an image, such as a TPM, into traits and resources."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from oslo_utils.strutils import bool_from_string

from shardsched.adapters.nova.objects.request_spec import NovaRequestGroup, RequestSpec
from shardsched.adapters.nova.refusals import Refusal
from shardsched.adapters.nova.releases import BehaviorChange, CloudRelease
from shardsched.model.errors import quoted

# Each of these maps a feature's valid values to the trait that the value requires, if any.
_SECURE_BOOT = {"required": "COMPUTE_SECURITY_UEFI_SECURE_BOOT", "optional": None, "disabled": None}
_ADDRESS_SPACE = {"passthrough": "COMPUTE_ADDRESS_SPACE_PASSTHROUGH", "emulate": "COMPUTE_ADDRESS_SPACE_EMULATED"}
_PCI_AFFINITY = {"socket": "COMPUTE_SOCKET_PCI_NUMA_AFFINITY", "required": None, "preferred": None, "legacy": None}
_TPM_VERSION = {"1.2": "COMPUTE_SECURITY_TPM_1_2", "2.0": "COMPUTE_SECURITY_TPM_2_0"}
_TPM_MODEL = {"tpm-tis": "COMPUTE_SECURITY_TPM_TIS", "tpm-crb": "COMPUTE_SECURITY_TPM_CRB"}
_MEMORY_ENCRYPTION = {
    "amd-sev": "HW_CPU_X86_AMD_SEV",
    "amd-sev-es": "HW_CPU_X86_AMD_SEV_ES",
    "amd-sev-snp": "HW_CPU_X86_AMD_SEV_SNP",
    "intel-tdx": "HW_CPU_X86_INTEL_TDX",
}


def get_feature(spec: RequestSpec, key: str) -> Any:
    """Return an extra spec such as `hw:tpm_model`, or the matching image property. Raises Refusal if they differ."""
    flavor_value, image_value = _flavor_and_image_values(spec, key)
    if flavor_value and image_value and flavor_value != image_value:
        raise _conflict_error(key)
    return flavor_value or image_value


def is_feature_enabled(spec: RequestSpec, key: str) -> bool:
    flags = {bool_from_string(value) for value in _flavor_and_image_values(spec, key) if value is not None}
    if len(flags) > 1:
        raise _conflict_error(key)
    return True in flags


def trait_for(spec: RequestSpec, key: str, traits: Mapping[str, str | None], default: str | None = None) -> str | None:
    """Return the trait that `traits` gives for the feature's value, if any. Raises Refusal for an unlisted value."""
    if (value := get_feature(spec, key) or default) is None:
        return None
    if not isinstance(value, str) or value not in traits:
        raise Refusal.shown_to_tenant(f"{key} is {quoted(value)}, which is not one of {', '.join(traits)}")
    return traits[value]


def add_features(group: NovaRequestGroup, spec: RequestSpec, release: CloudRelease) -> None:
    """Extend the request group with the traits and resources that the guest's features need. Raises Refusal."""
    image = spec.image.properties
    traits = [
        trait_for(spec, "os:secure_boot", _SECURE_BOOT),
        trait_for(spec, "hw:maxphysaddr_mode", _ADDRESS_SPACE),
        trait_for(spec, "hw:pci_numa_affinity_policy", _PCI_AFFINITY),
    ]
    if version := trait_for(spec, "hw:tpm_version", _TPM_VERSION):
        traits.append(version)
        if release.has(BehaviorChange.TPM_MODEL_TRAIT):
            traits.append(trait_for(spec, "hw:tpm_model", _TPM_MODEL, "tpm-tis"))
    is_stateless = image.get("hw_firmware_type") == "uefi" and bool_from_string(image.get("hw_firmware_stateless"))
    if is_stateless and release.has(BehaviorChange.STATELESS_FIRMWARE_TRAIT):
        traits.append("COMPUTE_SECURITY_STATELESS_FIRMWARE")
    if is_feature_enabled(spec, "hw:mem_encryption"):
        group.resources["MEM_ENCRYPTION_CONTEXT"] = 1
        if release.has(BehaviorChange.MEMORY_ENCRYPTION_TRAIT):
            traits.append(trait_for(spec, "hw:mem_encryption_model", _MEMORY_ENCRYPTION, "amd-sev"))
    group.required_traits.update(trait for trait in traits if trait)

    labels = filter(None, map(str.strip, spec.flavor.extra_specs.get("hw:pmem", "").split(",")))
    group.resources |= Counter(f"CUSTOM_PMEM_NAMESPACE_{re.sub('[^0-9A-Za-z]+', '_', name).upper()}" for name in labels)


def _flavor_and_image_values(spec: RequestSpec, key: str) -> tuple[Any, Any]:
    return spec.flavor.extra_specs.get(key), spec.image.properties.get(key.replace(":", "_"))


def _conflict_error(key: str) -> Refusal:
    return Refusal.shown_to_tenant(f"the flavor's {key} and the image's {key.replace(':', '_')} disagree")
