from shardsched.engine.framework.plugins import Filter
from shardsched.engine.table.columns import Mask
from shardsched.engine.table.host_table import HostTable
from shardsched.model.request import Request


class Architecture(Filter):
    """Each known image was built for the host's architecture. A host that states none takes any."""

    name = "architecture"
    reads_use = False

    def applies_in(self, hosts: HostTable, request: Request) -> bool:
        return bool(hosts.images.known(request))

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.images.bundle(hosts.images.known(request)).runs

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        present = sorted({hosts.nodes[row].architecture for row in left.nonzero()[0].tolist()})
        built = {name: hosts.images.architectures_of(name) for name in hosts.images.known(request)}
        lacking = [f"{name} is built for {', '.join(has)}" for name, has in built.items() if not {*present} <= {*has}]
        return f"each is {' or '.join(present)}, and {' and '.join(lacking)}"
