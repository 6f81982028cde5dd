"""A filter that passes a host only if every requested container image is built for the host's CPU architecture.

The check skips images with no known builds, and hosts that report no architecture.
"""

from shardsched.constraints.base import SimpleConstraint
from shardsched.engine.columns import Mask
from shardsched.engine.table.host_table import HostTable
from shardsched.model.requests.request import Request


class Architecture(SimpleConstraint):
    name = "architecture"
    reads_use = False  # The filter does not read resource usage, so its result is cached.

    def applies_to_hosts(self, hosts: HostTable, request: Request) -> bool:
        return bool(hosts.images.known_names(request))

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.images.image_set(hosts.images.known_names(request)).runnable

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        """Say why the hosts in `left`, which passed the earlier filters, all fail."""
        host_architectures = sorted({hosts.nodes[row].architecture for row in left.nonzero()[0].tolist()})
        architectures_by_image = {
            name: hosts.images.architectures_of(name) for name in hosts.images.known_names(request)
        }
        mismatches = [
            f"{name} is built for {', '.join(built_for)}"
            for name, built_for in architectures_by_image.items()
            if not set(host_architectures).issubset(built_for)
        ]
        return f"each host's architecture is {' or '.join(host_architectures)}, and {' and '.join(mismatches)}"
