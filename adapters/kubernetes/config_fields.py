"""Reads the maps in a kube-scheduler configuration, and tracks which fields were never read."""

from collections.abc import Iterator
from typing import TypeVar

from shardsched.api.validation.coerce import coerce
from shardsched.model.errors import InvalidInput, Path, suggestion

T = TypeVar("T")


class FieldReader:
    """Reads the fields of one YAML or JSON map. Field names ignore case, as in a kube-scheduler Policy.

    The methods raise InvalidInput for a value of the wrong type.
    """

    def __init__(self, raw: object, path: Path = (), *, from_yaml: bool) -> None:
        if not isinstance(raw, dict | None):
            raise InvalidInput("expected a map", path)
        self.path, self._from_yaml = path, from_yaml
        # Both dicts are keyed by the lowercase name. `_raw` has the file's spelling and the value of each field, and
        # `_read_names` has the caller's spelling.
        self._raw = {str(key).lower(): (str(key), value) for key, value in (raw or {}).items() if value is not None}
        self._read_names: dict[str, str] = {}
        self._children: list[FieldReader] = []

    def __contains__(self, name: str) -> bool:
        return name.lower() in self._raw

    def path_of(self, name: str) -> Path:
        return (*self.path, self._raw.get(name.lower(), (name,))[0])

    def get_raw(self, name: str) -> object:
        """Return the unconverted value, or None, and mark the field as read."""
        self._read_names[name.lower()] = name
        return self._raw.get(name.lower(), (name, None))[1]

    def get(self, name: str, value_type: type[T], default: T) -> T:
        try:
            raw = self.get_raw(name)
            return default if raw is None else coerce(raw, value_type, from_yaml=self._from_yaml)
        except InvalidInput as error:
            raise error.under_path(*self.path_of(name)) from None

    def require_text(self, name: str) -> str:
        if not (value := self.get(name, str, "")):
            raise InvalidInput(f"the field {name!r} is missing", self.path)
        return value

    def get_map(self, name: str) -> "FieldReader":
        self._children.append(FieldReader(self.get_raw(name), self.path_of(name), from_yaml=self._from_yaml))
        return self._children[-1]

    def get_maps(self, name: str) -> list["FieldReader"]:
        if not isinstance(raw := self.get_raw(name), list | None):
            raise InvalidInput("expected a list", self.path_of(name))
        path = self.path_of(name)
        readers = [FieldReader(item, (*path, index), from_yaml=self._from_yaml) for index, item in enumerate(raw or ())]
        self._children += readers
        return readers

    def ignore_all(self) -> None:
        """Stop reporting this map's fields as unread. Call this once the whole map is reported as unsupported."""
        self._raw, self._children = {}, []

    def unread_fields(self) -> Iterator[tuple[Path, str]]:
        """Yield the path of each unread field at any depth, with a spelling suggestion or an empty string."""
        for lowercase, (name, _) in self._raw.items():
            if lowercase not in self._read_names:
                absent_fields = (field for field in self._read_names.values() if field not in self)
                yield (*self.path, name), suggestion(name, absent_fields)
        for child in self._children:
            yield from child.unread_fields()
