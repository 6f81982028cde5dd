"""Reads the RequestSpecs and flavors that Nova stores, in the form in which the conductor would send them now."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from shardsched.adapters.nova.databases.nova_databases import NovaDatabases
from shardsched.adapters.nova.databases.schemas import API
from shardsched.adapters.nova.databases.servers import FoundServers, Server, list_servers
from shardsched.adapters.nova.objects import request_spec
from shardsched.adapters.nova.objects.original_spec import encode_boot_spec
from shardsched.adapters.nova.objects.request_spec import NovaFlavor, RequestSpec, read_spec
from shardsched.adapters.nova.refusals import Refusal
from shardsched.adapters.nova.request_spec.pci_aliases import with_pci_requests
from shardsched.adapters.nova.request_spec.pinning import topology_of
from shardsched.db.sql.database import chunks, rows_among
from shardsched.model.errors import InvalidInput, quoted, suggestion
from shardsched.model.requests.request import digest_of

_SPECS = API.table("request_specs")
_GROUPS = API.table("instance_groups")
_MEMBERS = API.table("instance_group_member")
_FLAVORS = API.table("flavors")
_EXTRA_SPECS = API.table("flavor_extra_specs")
_GROUP_MEMBERS = sa.select(_GROUPS.c.uuid, _MEMBERS.c.instance_uuid).select_from(
    _GROUPS.outerjoin(_MEMBERS, _MEMBERS.c.group_id == _GROUPS.c.id)
)
_PAGE_SIZE = 500
_NO_SPEC = "Nova has no stored RequestSpec for the server"

SpecOrRefusal = RequestSpec | Refusal


class StoredSpecs:
    def __init__(self, databases: NovaDatabases) -> None:
        self._databases, self._api = databases, databases.api

    def servers(self) -> FoundServers:
        return list_servers(self._databases)

    def specs(self, servers: Sequence[Server]) -> Iterator[tuple[Server, SpecOrRefusal]]:
        """Yield each server with the spec that would evacuate it. A server without a host gets its boot spec."""
        for page in chunks(servers, _PAGE_SIZE):
            specs = self._read_specs([server.uuid for server in page])
            groups = (spec.instance_group for spec in specs.values() if isinstance(spec, RequestSpec))
            members = self._read_group_members(list({group.uuid for group in groups if group and group.uuid}))
            for server in page:
                spec = specs.get(server.uuid) or Refusal(_NO_SPEC)
                yield server, _as_conductor_sends_it(spec, server, members) if isinstance(spec, RequestSpec) else spec

    def shared_specs(self, servers: Sequence[Server]) -> Iterator[tuple[Server, SpecOrRefusal]]:
        """Like `specs`, but leave out the server's UUID, user and host, and the members of its server group.

        Servers whose specs are then equal get the same object. Every spec is kept alive until the iteration ends, so
        until then `id(spec)` is safe to use as a dictionary key.
        """
        groups = self._api.read(lambda connection: connection.scalars(sa.select(_GROUPS.c.uuid)).all())
        no_members: dict[str, list[str]] = {group: [] for group in groups}
        by_text: dict[tuple[bytes, str, bool], SpecOrRefusal] = {}
        by_value: dict[str, RequestSpec] = {}

        def parse(text: str, server: Server) -> SpecOrRefusal:
            if isinstance(spec := _parse(text), Refusal):
                return spec
            spec = _as_conductor_sends_it(spec, server, no_members)
            spec = replace(spec, instance_uuid="", user_id=None, ignore_hosts=(), original=msgspec.UNSET)
            return by_value.setdefault(digest_of(spec), spec)

        for page in chunks(servers, _PAGE_SIZE):
            texts = self._read_spec_texts([server.uuid for server in page])
            for server in page:
                if (text := texts.get(server.uuid)) is None:
                    yield server, Refusal(_NO_SPEC)
                    continue
                # Parsing is slow, and many texts differ only in the server's UUID.
                digest = hashlib.sha256(text.replace(server.uuid, "UUID").encode()).digest()
                if (key := (digest, server.cell, server.host is None)) not in by_text:
                    by_text[key] = parse(text, server)
                yield server, by_text[key]

    def spec_for(self, server: Server, shared: RequestSpec) -> RequestSpec:
        """Complete a spec from `shared_specs` with the server's UUID and host, and the members of its server group."""
        group = shared.instance_group
        return _as_conductor_sends_it(
            shared, server, self._read_group_members([group.uuid]) if group and group.uuid else {}
        )

    def flavor_of(self, instance: str) -> NovaFlavor | None:
        """Return the instance's current flavor.

        While a resize is being scheduled, this is the old flavor, because Nova saves the new one only afterwards.
        """
        spec = self._read_specs([instance]).get(instance)
        return spec.flavor if isinstance(spec, RequestSpec) else None

    def boot_spec(self, flavor: str) -> RequestSpec:
        """Return a boot spec for the flavor with this name or id, with no image properties. Raises InvalidInput."""
        rows = self._api.snapshot(lambda connection: connection.execute(sa.select(_FLAVORS)).all())
        matches = [row for row in rows if row.flavorid == flavor] or [row for row in rows if row.name == flavor]
        if not matches:
            raise InvalidInput(f"Nova has no flavor {quoted(flavor)}{suggestion(flavor, (row.name for row in rows))}")
        row = matches[0]
        pairs = sa.select(_EXTRA_SPECS.c["key"], _EXTRA_SPECS.c.value).where(_EXTRA_SPECS.c.flavor_id == row.id)
        extra_specs = {key: value for key, value in self._api.read(lambda connection: connection.execute(pairs).all())}  # noqa: C416
        try:
            spec = read_spec({"flavor": row._asdict() | {"extra_specs": extra_specs}, "instance_uuid": row.name})
            original = encode_boot_spec(row._asdict() | {"extra_specs": extra_specs})
            spec = with_pci_requests(spec, self._databases.settings.requests)
            return replace(spec, numa_topology=topology_of(spec), original=original)
        except Refusal as refusal:
            raise InvalidInput(str(refusal)) from None

    def flavor_specs(self) -> dict[str, RequestSpec]:
        """Return, by flavor id, a spec that has only the flavor. A flavor that cannot be read is left out."""

        def read(connection: sa.Connection) -> dict[str, RequestSpec]:
            extra_specs: dict[int, dict[str, str]] = defaultdict(dict)
            for row in connection.execute(sa.select(_EXTRA_SPECS)).all():
                extra_specs[row.flavor_id][row.key] = row.value
            specs = {}
            for row in connection.execute(sa.select(_FLAVORS)).all():
                with suppress(Refusal):
                    specs[row.flavorid] = read_spec({"flavor": row._asdict() | {"extra_specs": extra_specs[row.id]}})
            return specs

        return self._api.snapshot(read)

    def _read_specs(self, instances: Sequence[str]) -> dict[str, SpecOrRefusal]:
        return {instance: _parse(text) for instance, text in self._read_spec_texts(instances).items()}

    def _read_spec_texts(self, instances: Sequence[str]) -> dict[str, str]:
        query = sa.select(_SPECS.c.instance_uuid, _SPECS.c.spec)
        rows = self._api.read(lambda connection: rows_among(connection, query, _SPECS.c.instance_uuid, instances))
        return {row.instance_uuid: row.spec for row in rows}

    def _read_group_members(self, groups: Sequence[str]) -> dict[str, list[str]]:
        members: dict[str, list[str]] = defaultdict(list)
        for group, member in self._api.read(lambda conn: rows_among(conn, _GROUP_MEMBERS, _GROUPS.c.uuid, groups)):
            members[group] += [member] if member else []
        return dict(members)


def _parse(text: str) -> SpecOrRefusal:
    try:
        return read_spec(msgspec.json.decode(text))
    except msgspec.DecodeError:
        return Refusal("its stored RequestSpec is not JSON")
    except Refusal as refusal:
        return refusal


def _as_conductor_sends_it(spec: RequestSpec, server: Server, members: dict[str, list[str]]) -> RequestSpec:
    group = spec.instance_group
    # Nova ignores a group that has been deleted.
    group = replace(group, members=tuple(members[group.uuid])) if group and group.uuid in members else None
    spec = replace(spec, instance_uuid=server.uuid, num_instances=1, instance_group=group)
    if server.host is None:
        return spec
    destination = request_spec.Destination(cell=request_spec.DestinationCell(server.cell))
    return replace(spec, ignore_hosts=(server.host,), force_hosts=(), force_nodes=(), requested_destination=destination)
