"""Reading a map of kube-scheduler's configuration so that no field can go unmentioned."""

from collections.abc import Iterator
from typing import TypeVar

from shardsched.api.validation.coerce import coerce
from shardsched.model.errors import InvalidInput, Path, suggestion

T = TypeVar("T")


class Fields:
    """Names match in any case, as Go's did when Policy files were written. Each method raises InvalidInput."""

    def __init__(self, raw: object, path: Path = (), *, bare: bool) -> None:
        if not isinstance(raw, dict | None):
            raise InvalidInput("expected a map", path)
        self.path, self._bare = path, bare
        self._raw = {str(key).lower(): (str(key), value) for key, value in (raw or {}).items() if value is not None}
        self._asked: dict[str, str] = {}
        self._children: list[Fields] = []

    def __contains__(self, name: str) -> bool:
        return name.lower() in self._raw

    def at(self, name: str) -> Path:
        return (*self.path, self._raw.get(name.lower(), (name,))[0])

    def take(self, name: str) -> object:
        """The value as it stands, or None. The field then counts as read."""
        self._asked[name.lower()] = name
        return self._raw.get(name.lower(), (name, None))[1]

    def get(self, name: str, kind: type[T], default: T) -> T:
        try:
            return default if (raw := self.take(name)) is None else coerce(raw, kind, bare=self._bare)
        except InvalidInput as fault:
            raise fault.within(*self.at(name)) from None

    def text(self, name: str) -> str:
        if not (found := self.get(name, str, "")):
            raise InvalidInput(f"the field {name!r} is missing", self.path)
        return found

    def map(self, name: str) -> "Fields":
        self._children.append(Fields(self.take(name), self.at(name), bare=self._bare))
        return self._children[-1]

    def maps(self, name: str) -> list["Fields"]:
        if not isinstance(raw := self.take(name), list | None):
            raise InvalidInput("expected a list", self.at(name))
        found = [Fields(item, (*self.at(name), index), bare=self._bare) for index, item in enumerate(raw or ())]
        self._children += found
        return found

    def skip(self) -> None:
        """For a map that has been named as a whole."""
        self._raw, self._children = {}, []

    def unread(self) -> Iterator[tuple[Path, str]]:
        """Each field here or below that nothing asked for, with the end of a message if it looks misspelt."""
        for folded, (name, _) in self._raw.items():
            if folded not in self._asked:
                yield (*self.path, name), suggestion(name, (each for each in self._asked.values() if each not in self))
        for child in self._children:
            yield from child.unread()
