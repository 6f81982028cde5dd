"""A host passes only if every requested image has a build for the host's architecture.

The check skips images with no known builds, and hosts that report no architecture.
"""

from shardsched.constraints.base import SimpleConstraint
from shardsched.engine.columns import Mask
from shardsched.engine.table.host_table import HostTable
from shardsched.model.requests.request import Request


class Architecture(SimpleConstraint):
    name = "architecture"
    reads_use = False

    def applies_to_hosts(self, hosts: HostTable, request: Request) -> bool:
        return bool(hosts.images.known_names(request))

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.images.image_set(hosts.images.known_names(request)).runnable

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        present = sorted({hosts.nodes[row].architecture for row in left.nonzero()[0].tolist()})
        builds = {name: hosts.images.architectures_of(name) for name in hosts.images.known_names(request)}
        lacking = [f"{name} is built for {', '.join(has)}" for name, has in builds.items() if not {*present} <= {*has}]
        return f"each host's architecture is {' or '.join(present)}, and {' and '.join(lacking)}"
