"""The guest features that a flavor or an image can ask for, and the traits and resources that stand for them."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from oslo_utils.strutils import bool_from_string

from shardsched.adapters.nova.objects.request_spec import RequestGroup, RequestSpec
from shardsched.adapters.nova.request_spec.cloud import Refusal
from shardsched.model.errors import quoted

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


def asked(spec: RequestSpec, key: str) -> Any:
    """The value of an extra spec such as `hw:tpm_model`, or of its image property. The two must not disagree."""
    of_flavor, of_image = _both(spec, key)
    if of_flavor and of_image and of_flavor != of_image:
        raise _disagreement(key)
    return of_flavor or of_image


def switched_on(spec: RequestSpec, key: str) -> bool:
    answers = {bool_from_string(value) for value in _both(spec, key) if value is not None}
    if len(answers) > 1:
        raise _disagreement(key)
    return True in answers


def trait_for(spec: RequestSpec, key: str, traits: Mapping[str, str | None], default: str | None = None) -> str | None:
    value = asked(spec, key) or default
    if value is None:
        return None
    if not isinstance(value, str) or value not in traits:
        raise Refusal(f"{key} is {quoted(value)}, which is not one of {', '.join(traits)}")
    return traits[value]


def add_features(group: RequestGroup, spec: RequestSpec) -> None:
    image = spec.image.properties
    traits = [
        trait_for(spec, "os:secure_boot", _SECURE_BOOT),
        trait_for(spec, "hw:maxphysaddr_mode", _ADDRESS_SPACE),
        trait_for(spec, "hw:pci_numa_affinity_policy", _PCI_AFFINITY),
    ]
    if version := trait_for(spec, "hw:tpm_version", _TPM_VERSION):
        traits += [version, trait_for(spec, "hw:tpm_model", _TPM_MODEL, "tpm-tis")]
    if image.get("hw_firmware_type") == "uefi" and bool_from_string(image.get("hw_firmware_stateless", False)):
        traits.append("COMPUTE_SECURITY_STATELESS_FIRMWARE")
    if switched_on(spec, "hw:mem_encryption"):
        group.resources["MEM_ENCRYPTION_CONTEXT"] = 1
        traits.append(trait_for(spec, "hw:mem_encryption_model", _MEMORY_ENCRYPTION, "amd-sev"))
    group.required_traits.update(trait for trait in traits if trait)

    labels = filter(None, map(str.strip, spec.flavor.extra_specs.get("hw:pmem", "").split(",")))
    group.resources |= Counter(f"CUSTOM_PMEM_NAMESPACE_{re.sub('[^0-9A-Za-z]+', '_', name).upper()}" for name in labels)


def _both(spec: RequestSpec, key: str) -> tuple[Any, Any]:
    return spec.flavor.extra_specs.get(key), spec.image.properties.get(key.replace(":", "_"))


def _disagreement(key: str) -> Refusal:
    return Refusal(f"the flavor's {key} and the image's {key.replace(':', '_')} disagree")
