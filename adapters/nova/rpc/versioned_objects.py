"""Nova's versioned objects, as we send them."""

from typing import Any


def primitive(name: str, version: str, /, **fields: Any) -> dict[str, Any]:
    """Every field is marked as changed, as in an object that Nova has just made."""
    return {
        "nova_object.name": name,
        "nova_object.namespace": "nova",
        "nova_object.version": version,
        "nova_object.data": fields,
        "nova_object.changes": list(fields),
    }
