"""Builds the wire format of Nova's versioned objects."""

from typing import Any


def to_primitive(name: str, version: str, /, **fields: Any) -> dict[str, Any]:
    """Serialize an object with every field marked as changed, as Nova does for a new object."""
    return {
        "nova_object.name": name,
        "nova_object.namespace": "nova",
        "nova_object.version": version,
        "nova_object.data": fields,
        "nova_object.changes": list(fields),
    }
