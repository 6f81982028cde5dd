"""Nova's tenant isolation filter. A host with `filter_tenant_id*` metadata takes only the projects listed there."""

from shardsched.engine.columns import Mask
from shardsched.engine.plugins.base import Filter
from shardsched.engine.table.aggregate_metadata import describe_metadata, metadata_values
from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import quoted
from shardsched.model.hosts.fleet import Metadata
from shardsched.model.requests.overrides import TenantKeyMatch
from shardsched.model.requests.request import Request

_KEY = "filter_tenant_id"


class AggregateMultiTenancyIsolation(Filter):
    reads_use = False  # The filter does not read resource usage, so its result is cached.

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        # Depending on its release, Nova reads either the key `filter_tenant_id` alone ("exact") or every key that
        # starts with it ("prefix"). The request lists the mode to use, or both modes if the release is uncertain. The
        # host must accept the project in each listed mode.
        key_matches = request.overrides.tenant_key_matches

        def accepts_project(metadata: Metadata, match: TenantKeyMatch) -> bool:
            keys = [key for key in metadata if (key == _KEY if match == "exact" else key.startswith(_KEY))]
            return not keys or any(request.project in metadata_values(metadata, key) for key in keys)

        def accepts(metadata: Metadata) -> bool:
            return all(accepts_project(metadata, match) for match in key_matches)

        return hosts.where_metadata((AggregateMultiTenancyIsolation, request.project, key_matches), accepts)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return f"each has a {_KEY} that does not list {_name_project(request)}"

    def reason_for_host(self, hosts: HostTable, request: Request, row: int) -> str:
        projects = describe_metadata(hosts.nodes[row].metadata, _KEY, is_prefix=True)
        return f"its aggregates have {projects}, which does not list {_name_project(request)}"


def _name_project(request: Request) -> str:
    return f"the project {quoted(request.project)}" if request.project else "a request with no project"
