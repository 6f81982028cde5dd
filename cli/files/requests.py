"""Requests from JSON Lines, JSON or YAML."""

from collections.abc import Callable
from typing import TypeVar

from shardsched.api.validation.requests import parse_request
from shardsched.cli.files.formats.documents import read_documents
from shardsched.cli.files.formats.input_file import InputFile, read_input_file
from shardsched.model.errors import InvalidInput
from shardsched.model.request import Request

T = TypeVar("T")


def read_requests(
    path: str, check: Callable[[Request], None] | None = None, *, adopting: bool = False
) -> list[Request]:
    """Every request of a file, in order, or the first fault. `check` may raise `InvalidInput` for a request too."""

    def read(raw: object, bare: bool) -> Request:
        request = parse_request(raw, unquoted=bare, adopting=adopting)
        if check:
            check(request)
        return request

    return read_entries(read_input_file(path), read)


def read_entries(source: InputFile, read: Callable[[object, bool], T]) -> list[T]:
    """Each document, or each item of one that is a list. `read` is told whether its scalars are bare, as in YAML."""
    documents = read_documents(source)
    if not documents:
        raise InvalidInput(f"{source.name} holds no requests")
    entries = []
    for document in documents:
        is_list = isinstance(document.value, list)
        for index, raw in enumerate(document.value if is_list else [document.value]):
            try:
                entries.append(read(raw, document.bare))
            except InvalidInput as fault:
                raise source.fault(document.line_of((index, *fault.path) if is_list else fault.path), fault) from None
    return entries
