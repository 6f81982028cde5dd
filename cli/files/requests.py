"""Reads requests from JSON Lines, JSON or YAML."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from shardsched.api.validation.requests import names_in, parse_request
from shardsched.cli.files.formats.documents import read_documents
from shardsched.cli.files.formats.input_file import InputFile, read_input_file
from shardsched.cli.views.messages import warn
from shardsched.model.errors import InvalidInput
from shardsched.model.requests.request import Request
from shardsched.model.text.names import padding_warnings

T = TypeVar("T")
RequestCheck = Callable[[Request], None]  # Raises InvalidInput to reject a request.


def read_requests(path: str, check: RequestCheck | None = None, *, already_running: bool = False) -> list[Request]:
    """Validate the file's requests, call `check` on each request, and return them in order.

    Pass `already_running` for the `adopt` command, whose requests describe existing instances.
    """

    def read(raw: object, from_yaml: bool) -> Request:
        request = parse_request(raw, from_yaml=from_yaml, already_running=already_running)
        if check:
            check(request)
        return request

    requests = read_entries(read_input_file(path), read)
    warn_of_padded_names(requests)
    return requests


def warn_of_padded_names(requests: Iterable[Request]) -> None:
    """Warn of the names that start or end with white space."""
    for warning in padding_warnings(name for request in requests for name in names_in(request)):
        warn(warning)


def read_entries(source: InputFile, read: Callable[[object, bool], T]) -> list[T]:
    """Call `read(value, from_yaml)` for each document, or for each item if the document is a list."""
    entries, document = [], None
    for document in read_documents(source):
        is_list = isinstance(document.value, list)
        for index, raw in enumerate(document.value if is_list else [document.value], document.first_index):
            try:
                entries.append(read(raw, document.from_yaml))
            except InvalidInput as error:
                path = (index, *error.path) if is_list else error.path
                raise source.error_at(document.line_of(path), error) from None
    if document is None:
        raise InvalidInput(f"{source.name} holds no requests")
    return entries
