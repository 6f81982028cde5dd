"""Adds to a RequestSpec the PCI requests that nova-api would make from the flavor's PCI aliases.

Only commands that take `--flavor` need this. A spec that comes from Nova already has its PCI requests.
"""

from collections.abc import Iterator, Sequence

import msgspec
import os_resource_classes  # type: ignore[import-untyped, unused-ignore]
import os_traits  # type: ignore[import-untyped, unused-ignore]
from msgspec.structs import replace
from oslo_utils.strutils import bool_from_string

from shardsched.adapters.nova.objects.request_spec import NovaRequestGroup, PciRequest, PciRequests, RequestSpec
from shardsched.adapters.nova.refusals import Refusal
from shardsched.conf.settings import NovaRequestSettings
from shardsched.model.errors import quoted

_ALIAS_KEY = "pci_passthrough:alias"
_POLICY_KEY = "hw:pci_numa_affinity_policy"
_MAX_DEVICES = 256

# One `[pci] alias` line.
_Definition = dict[str, str]


def with_pci_requests(spec: RequestSpec, settings: NovaRequestSettings) -> RequestSpec:
    """Add the PCI requests. Raises Refusal if the flavor's aliases are malformed or are not defined in nova.conf."""
    extra_specs = spec.flavor.extra_specs
    if _ALIAS_KEY not in extra_specs:
        return spec
    definitions = [_parse_definition(text) for text in settings.pci_aliases]
    requests = tuple(
        _build_request(position, entry, definitions, extra_specs.get(_POLICY_KEY))
        for position, entry in enumerate(extra_specs[_ALIAS_KEY].split(","))
    )
    groups = [group for request in requests for group in _request_groups(request)] if settings.pci_in_placement else []
    return replace(spec, pci_requests=PciRequests(requests), requested_resources=tuple(groups))


def _parse_definition(text: str) -> _Definition:
    try:
        return msgspec.json.decode(text, type=_Definition)
    except msgspec.DecodeError as error:
        raise Refusal(f"[pci] alias {quoted(text)} is not a JSON object of strings: {error}") from None


def _build_request(position: int, entry: str, definitions: Sequence[_Definition], policy: str | None) -> PciRequest:
    name, _, count = (part.strip() for part in entry.partition(":"))
    if not (count.isdecimal() and int(count) <= _MAX_DEVICES):
        raise Refusal(f"{_ALIAS_KEY} has {quoted(entry)}; expected 'NAME:COUNT' with a count of at most {_MAX_DEVICES}")
    if not (matching := [definition for definition in definitions if definition.get("name", "").strip() == name]):
        raise Refusal(f"no [pci] alias is named {quoted(name)}; pass the nova.conf of nova-api, which defines it")
    policy = policy or matching[0].get("numa_policy")
    # A request group belongs to the PCI request whose id is a prefix of the group's id. Without the dot at the
    # end of the PCI request's id, "pci1" would also get the groups of "pci10".
    return PciRequest(int(count), tuple(map(_device_spec, matching)), name, f"pci{position}.", policy)


def _device_spec(definition: _Definition) -> dict[str, str | None]:
    spec: dict[str, str | None] = {
        key: value for key, value in definition.items() if key not in ("name", "numa_policy")
    }
    if "device_type" in spec:
        spec["dev_type"] = spec.pop("device_type")
    if "live_migratable" in spec:
        spec["live_migratable"] = str(bool_from_string(spec["live_migratable"])).lower()
    return spec


def _request_groups(request: PciRequest) -> Iterator[NovaRequestGroup]:
    """Yield one request group for each device, because the devices may come from different providers."""
    device, *other_devices = request.spec
    if other_devices:
        raise Refusal(f"[pci] alias defines {quoted(request.alias_name)} twice, which pci_in_placement does not allow")
    resource_class = device.get("resource_class") or f"CUSTOM_PCI_{device.get('vendor_id')}_{device.get('product_id')}"
    traits = {_trait_name(trait) for trait in (device.get("traits") or "").split(",") if trait}
    for number in range(request.count):
        yield NovaRequestGroup(f"{request.request_id}{number}", {_class_name(resource_class.upper()): 1}, set(traits))


def _class_name(name: str) -> str:
    is_valid = name in os_resource_classes.STANDARDS or os_resource_classes.is_custom(name)
    return name if is_valid else str(os_resource_classes.normalize_name(name))


def _trait_name(name: str) -> str:
    standard, _ = os_traits.check_traits([name])
    if standard:
        return name
    return name.upper() if os_traits.is_custom(name.upper()) else str(os_traits.normalize_name(name))
