"""Shows the names of Nova's servers beside their UUIDs, in sentences, tables and JSON."""

from collections.abc import Mapping
from typing import Any

import msgspec


class ServerNames:
    """The names of some servers, by UUID. Outside Nova mode `names` is None, and only the ids are shown."""

    def __init__(self, names: Mapping[str, str] | None = None) -> None:
        self._names = names

    def get(self, instance: str) -> str | None:
        return self._names.get(instance) if self._names else None

    def label(self, instance: str) -> str:
        """Return `NAME (UUID)` for use in a sentence, or only the id if the instance has no other name."""
        name = self.get(instance)
        return f"{name} ({instance})" if name else instance

    @property
    def headings(self) -> list[str]:
        """The headings of the table columns that `table_cells` fills."""
        return ["INSTANCE"] if self._names is None else ["INSTANCE", "NAME"]

    def table_cells(self, instance: str) -> list[str]:
        return [instance] if self._names is None else [instance, self.get(instance) or "-"]

    def add_to_json(self, row: object, instance: str) -> dict[str, Any]:
        """Return the row's JSON object. In Nova mode it gains the field `name`, which is null for an unknown server."""
        fields: dict[str, Any] = msgspec.to_builtins(row)
        return fields if self._names is None else fields | {"name": self.get(instance)}
