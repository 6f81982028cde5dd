"""Keeps a RequestSpec as JSON in Nova's wire format, so that out-of-tree filters and weighers get the real object."""

from collections.abc import Mapping
from typing import Any

import msgspec

from shardsched.adapters.nova.objects.primitives import to_primitive

_DATA_KEY = "nova_object.data"
_CELL_URLS = ("transport_url", "database_connection")
_NULL_BOOT_FIELDS = ("ignore_hosts", "force_hosts", "force_nodes", "instance_group", "retry", "limits", "user_id")


def encode_spec(primitive: Any) -> str:
    """Return a serialized RequestSpec as JSON, without its cell's URLs. Return "" if `primitive` has no fields."""
    if not (fields := _fields_of(primitive)):
        return ""
    destination = fields.get("requested_destination")
    cell: Any = _fields_of(destination).get("cell")
    if cell_fields := _fields_of(cell):
        cell = cell | {_DATA_KEY: {name: value for name, value in cell_fields.items() if name not in _CELL_URLS}}
        primitive = _with_fields(primitive, requested_destination=_with_fields(destination, cell=cell))
    return msgspec.json.encode(primitive).decode()


def encode_boot_spec(flavor: Mapping[str, Any]) -> str:
    """Return, as JSON, a RequestSpec that boots a server with this flavor and an image that has no properties."""
    return encode_spec(
        to_primitive(
            "RequestSpec",
            "1.14",
            flavor=to_primitive("Flavor", "1.2", **flavor),
            image=to_primitive("ImageMeta", "1.8", properties=to_primitive("ImageMetaProps", "1.0")),
            pci_requests=to_primitive("InstancePCIRequests", "1.1", requests=[]),
            scheduler_hints={},
            requested_resources=[],
            is_bfv=False,
            **dict.fromkeys(_NULL_BOOT_FIELDS),
        )
    )


def with_conductor_fields(
    text: str, fields: Mapping[str, Any], group_fields: Mapping[str, Any] | None, cell: str | None
) -> str:
    """Complete a stored spec with the fields that the conductor would add.

    `group_fields` are set on the spec's server group. If `cell` is given, the spec allows a move only within that cell.
    """
    primitive = msgspec.json.decode(text)
    stored_group = _fields_of(primitive).get("instance_group")
    group = _with_fields(stored_group, **group_fields) if stored_group and group_fields else None
    destination = None
    if cell:
        mapping = to_primitive("CellMapping", "1.1", uuid=cell)
        destination = to_primitive("Destination", "1.4", cell=mapping, allow_cross_cell_move=False)
    return encode_spec(_with_fields(primitive, **fields, instance_group=group, requested_destination=destination))


def _fields_of(primitive: object) -> dict[str, Any]:
    fields = primitive.get(_DATA_KEY) if isinstance(primitive, dict) else None
    return fields if isinstance(fields, dict) else {}


def _with_fields(primitive: Any, /, **fields: Any) -> dict[str, Any]:
    return {**primitive, _DATA_KEY: _fields_of(primitive) | fields}
