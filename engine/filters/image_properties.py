"""A filter that passes the hosts which support the image's architecture, hypervisor type and VM mode.

A "triple" is one combination of these three properties. A host lists the triples that it supports in its
`supported_instances` attribute. A host without that attribute passes.
An image that sets any of the three properties may also require a hypervisor version and a physical address width.
The version and the width are checked only on the hosts that report them.
"""

import functools

from packaging.specifiers import SpecifierSet

from shardsched.engine.columns import Mask
from shardsched.engine.plugins.base import IMAGE_FILTER_WAIVERS, Filter
from shardsched.engine.table.host_attributes import hypervisor_version, value_at
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.fleet import Node
from shardsched.model.plugins import Option
from shardsched.model.requests.request import Request

_DEFAULT_ARCHITECTURE = Option(
    "image_properties_default_architecture", str, None, "The architecture to assume if an image specifies none."
)
_EXTRA_PROPERTIES = ("img_hv_requested_version", "hw_maxphysaddr_bits")
# For each property of a triple, this maps a value's alias to its canonical name.
_ALIASES_BY_PROPERTY = {
    "hw_architecture": dict.fromkeys(("i386", "i486", "i586", "x86_32", "x86_32p"), "i686") | {"amd64": "x86_64"},
    "img_hv_type": {"xapi": "xen"},
    "hw_vm_mode": {"pv": "xen", "hv": "hvm", "baremetal": "hvm"},
}


class ImagePropertiesFilter(Filter):
    options = (_DEFAULT_ARCHITECTURE,)
    reads_use = False  # The filter does not read resource usage, so its result is cached.
    waived_by = IMAGE_FILTER_WAIVERS  # Unlike most filters, this one is not skipped for a rebuild.

    def applies(self, request: Request) -> bool:
        return bool(self._accepted_names(request))

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        required = self._accepted_names(request)
        version_predicate, required_bits = map(request.image.properties.get, _EXTRA_PROPERTIES)
        mask = hosts.where((ImagePropertiesFilter, required), functools.partial(_supports, required))
        if version_predicate:
            is_met = functools.cache(functools.partial(_version_meets, version_predicate))
            mask = mask & hosts.where(
                (_version_meets, version_predicate), lambda node: is_met(hypervisor_version(node))
            )
        if required_bits and required_bits.isdecimal():
            widths = hosts.column(_address_bits, _address_bits)  # The function is also its own cache key.
            # A width of 0 means that the host reports none.
            mask = mask & ((widths == 0) | (widths >= float(required_bits)))
        return mask

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return f"none supports an image that needs {self._describe_needs(request)}"

    def reason_for_host(self, hosts: HostTable, request: Request, row: int) -> str:
        node = hosts.nodes[row]
        supported = f"supported_instances={node.attributes.get('supported_instances')}"
        values = f"{supported}, hypervisor_version={hypervisor_version(node)} and {_address_bits(node)} address bits"
        return f"the image needs {self._describe_needs(request)}, and the host reports {values}"

    def _describe_needs(self, request: Request) -> str:
        properties = request.image.properties
        extra_needs = "".join(
            f" and sets {name}={properties[name]}" for name in _EXTRA_PROPERTIES if name in properties
        )
        return ", ".join(sorted({min(names) for names in self._accepted_names(request)})) + extra_needs

    def _accepted_names(self, request: Request) -> frozenset[frozenset[str]]:
        """Return the names that a host may use for the image's architecture, hypervisor type and VM mode.

        Each of these properties, if specified, gives one set. The set has the property's value and its canonical name.
        """
        properties = {"hw_architecture": self.settings.get(_DEFAULT_ARCHITECTURE.name)} | request.image.properties
        return frozenset(
            frozenset((value.lower(), aliases.get(value.lower(), value.lower())))
            for name, aliases in _ALIASES_BY_PROPERTY.items()
            if (value := properties.get(name))
        )


def _supports(required: frozenset[frozenset[str]], node: Node) -> bool:
    """Return whether one of the node's supported triples has one name from each set in `required`."""
    triples = node.attributes.get("supported_instances")
    if not isinstance(triples, list):
        return True
    supported = ({str(word).lower() for word in triple} for triple in triples if isinstance(triple, list))
    return any(all(names & words for names in required) for words in supported)


def _version_meets(predicate: str, version: int) -> bool:
    try:
        # Each part of a version takes three digits of the number, so 8002000 is 8.2.0.
        return version <= 0 or SpecifierSet(predicate).contains(f"{version:,}".replace(",", "."))
    except ValueError:
        return False


def _address_bits(node: Node) -> float:
    bits = value_at(node, ("cpu_info", "maxphysaddr", "bits"))
    return bits if isinstance(bits, int) else 0
