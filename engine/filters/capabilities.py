"""A filter that matches each `capabilities:a:b` extra spec against the host attribute or label at that path.

An extra spec with no scope (no `prefix:`) is checked only on hosts that have an attribute or label of that name.
"""

import functools
import itertools
from collections.abc import Callable

from shardsched.engine.columns import Mask
from shardsched.engine.filters.extra_specs_ops import parse_spec
from shardsched.engine.plugins.base import Filter
from shardsched.engine.table.host_attributes import is_gauge_path, split_path, value_at
from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import quoted
from shardsched.model.hosts.fleet import Node, NodeUsage
from shardsched.model.requests.request import Request
from shardsched.model.text.phrases import abbreviate

_SCOPE = "capabilities:"
_ADDRESS_BITS = "hw:maxphysaddr_bits"


class ComputeCapabilitiesFilter(Filter):
    reads_use = False  # The result is cached, unless `reads_use_for` says that it depends on the hosts' usage.

    def applies(self, request: Request) -> bool:
        return bool(_specs(request))

    def reads_use_for(self, request: Request) -> bool:
        """Return whether a spec names a value that changes with the host's usage, such as `free_ram_mb`."""
        return any(is_gauge_path(_path(key)) for key, _ in _specs(request))

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        # The table caches the resulting column, and calls `meets_all` only to build or update it. The specs are
        # therefore parsed lazily, and not at all when the cached column is used.
        specs = _specs(request)
        get_test = functools.cache(lambda: _parse_specs(specs))

        def meets_all(node: Node, usage: NodeUsage | None = None) -> bool:
            return get_test()(node, usage)

        cache_key = (ComputeCapabilitiesFilter, specs)
        if self.reads_use_for(request):
            return hosts.by_state(cache_key, meets_all) > 0
        return hosts.where(cache_key, meets_all)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        specs = abbreviate([f"{key}={spec}" for key, spec in _specs(request)])
        return f"none has capabilities that meet the extra specs {specs}"

    def reason_for_host(self, hosts: HostTable, request: Request, row: int) -> str:
        node, usage = hosts.nodes[row], hosts.usage(row)
        unmet = [(key, spec) for key, spec in _specs(request) if not _parse_specs(((key, spec),))(node, usage)]
        values = [value_at(node, _path(key), usage) for key, _ in unmet]
        return "; ".join(
            f"the flavor needs {key}={spec}, and the host reports {'nothing' if value is None else quoted(value)}"
            for (key, spec), value in zip(unmet, values, strict=True)
        )


def _specs(request: Request) -> tuple[tuple[str, str], ...]:
    extra_specs = request.flavor.extra_specs
    specs = {key: spec for key, spec in extra_specs.items() if ":" not in key or key.startswith(_SCOPE)}
    if _ADDRESS_BITS in extra_specs:
        specs[f"{_SCOPE}cpu_info:maxphysaddr:bits"] = f">= {extra_specs[_ADDRESS_BITS]}"
    return tuple(specs.items())


def _path(key: str) -> list[str]:
    return split_path(key.removeprefix(_SCOPE), ":")


def _parse_specs(specs: tuple[tuple[str, str], ...]) -> Callable[[Node, NodeUsage | None], bool]:
    """Return a function that tests a node. It checks an unscoped spec only if the node has a value for it."""
    tests = {key: (_path(key), parse_spec(spec)) for key, spec in specs}
    always_checked = [key for key, (path, _) in tests.items() if key.startswith(_SCOPE) or is_gauge_path(path)]
    unscoped = tests.keys() - always_checked

    def meets(node: Node, usage: NodeUsage | None, key: str) -> bool:
        path, is_met = tests[key]
        value = value_at(node, path, usage)
        if value is None:
            return not key.startswith(_SCOPE)  # A missing value fails only a `capabilities:` spec.
        return is_met(str(value))

    def meets_all(node: Node, usage: NodeUsage | None) -> bool:
        present = unscoped.intersection(itertools.chain(node.attributes, node.labels)) if unscoped else ()
        return all(meets(node, usage, key) for key in itertools.chain(always_checked, present))

    return meets_all
