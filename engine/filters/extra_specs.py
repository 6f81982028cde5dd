"""A filter that matches a flavor's extra specs against the metadata of the host's aggregates."""

import numpy as np

from shardsched.engine.columns import Mask
from shardsched.engine.filters.extra_specs_ops import parse_spec
from shardsched.engine.plugins.base import Filter
from shardsched.engine.table.aggregate_metadata import describe_metadata, metadata_values
from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import quoted
from shardsched.model.requests.request import Request
from shardsched.model.text.phrases import abbreviate

# The filter checks the extra specs whose key has this prefix, or has no prefix.
_SCOPE = "aggregate_instance_extra_specs:"


class AggregateInstanceExtraSpecsFilter(Filter):
    reads_use = False  # The filter does not read resource usage, so its result is cached.

    def applies(self, request: Request) -> bool:
        return bool(_specs(request))

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        passing = np.ones(len(hosts), bool)
        for key, spec in _specs(request):
            passing &= _matching_hosts(hosts, key, spec)
            if not passing.any():
                break
        return passing

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        """Say why the hosts in `left`, which passed the earlier filters, all fail."""
        for key, spec in _specs(request):
            if not (left & _matching_hosts(hosts, key, spec)).any():
                return f"none has aggregate metadata {quoted(key)} that meets {quoted(spec)}"
        specs = abbreviate([f"{key}={spec}" for key, spec in _specs(request)])
        return f"none has aggregate metadata that meets all of the flavor's extra specs {specs}"

    def reason_for_host(self, hosts: HostTable, request: Request, row: int) -> str:
        metadata = hosts.nodes[row].metadata
        return "; ".join(
            f"its aggregates have {describe_metadata(metadata, key)}, and the flavor needs {key}={spec}"
            for key, spec in _specs(request)
            if not any(map(parse_spec(spec), metadata_values(metadata, key)))
        )


def _specs(request: Request) -> list[tuple[str, str]]:
    specs = request.flavor.extra_specs.items()
    return [(key.removeprefix(_SCOPE), spec) for key, spec in specs if ":" not in key or key.startswith(_SCOPE)]


def _matching_hosts(hosts: HostTable, key: str, spec: str) -> Mask:
    is_met = parse_spec(spec)
    return hosts.where_metadata(
        (AggregateInstanceExtraSpecsFilter, key, spec),
        lambda metadata: any(map(is_met, metadata_values(metadata, key))),
    )
