from shardsched.api.fleet import Node
from shardsched.api.request import Request
from shardsched.engine.columns import Mask
from shardsched.engine.plugins import Filter
from shardsched.engine.table import HostTable

_PROPERTIES = ("hw_architecture", "img_hv_type", "hw_vm_mode")


class ImagePropertiesFilter(Filter):
    """One of the host's `supported_instances` covers the image's architecture, hypervisor type and VM mode.

    That attribute is a list of such triples. A host that does not report it takes any image.
    """

    reads_use = False

    def applies(self, request: Request) -> bool:
        return bool(_wanted(request))

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        wanted = _wanted(request)

        def supports(node: Node) -> bool:
            triples = node.attributes.get("supported_instances")
            if not isinstance(triples, list):
                return True
            return any(
                isinstance(triple, list) and wanted <= {str(word).lower() for word in triple} for triple in triples
            )

        return hosts.where((ImagePropertiesFilter, wanted), supports)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return f"none supports an image for {', '.join(sorted(_wanted(request)))}"


def _wanted(request: Request) -> frozenset[str]:
    return frozenset(value.lower() for name in _PROPERTIES if (value := request.image.properties.get(name)))
