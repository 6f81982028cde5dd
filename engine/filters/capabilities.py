from collections.abc import Mapping, Sequence

from shardsched.api.fleet import Node
from shardsched.api.request import Request
from shardsched.engine.columns import Mask
from shardsched.engine.plugins import Filter
from shardsched.engine.spec_operators import satisfies
from shardsched.engine.table import HostTable

_SCOPE = "capabilities:"


class ComputeCapabilitiesFilter(Filter):
    """Each `capabilities:a:b` extra spec is met by the value at that path in the host's attributes, or by a label.

    An extra spec with no scope counts only on the hosts that have such an attribute or label.
    """

    reads_use = False

    def applies(self, request: Request) -> bool:
        return bool(_specs(request))

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        specs = _specs(request)
        return hosts.where((ComputeCapabilitiesFilter, specs), lambda node: all(_meets(node, *spec) for spec in specs))

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return f"none has capabilities that meet the extra specs {', '.join(key for key, _ in _specs(request))}"


def _specs(request: Request) -> tuple[tuple[str, str], ...]:
    specs = request.flavor.extra_specs.items()
    return tuple((key, spec) for key, spec in specs if ":" not in key or key.startswith(_SCOPE))


def _meets(node: Node, key: str, spec: str) -> bool:
    value = _follow(node, key.removeprefix(_SCOPE).split(":"))
    return not key.startswith(_SCOPE) if value is None else satisfies(str(value), spec)


def _follow(node: Node, path: Sequence[str]) -> object:
    value = node.attributes.get(path[0], node.labels.get(path[0]))
    for step in path[1:]:
        value = value.get(step) if isinstance(value, Mapping) else None
    return value
