"""Requests from JSON Lines, JSON or YAML."""

from collections.abc import Callable

from shardsched.api.errors import InvalidInput
from shardsched.api.request import Request
from shardsched.api.validation import parse_request
from shardsched.cli.files.documents import read_documents
from shardsched.cli.files.source import read_source


def read_requests(
    path: str, check: Callable[[Request], None] | None = None, *, adopting: bool = False
) -> list[Request]:
    """Every request of a file, in order, or the first fault. `check` may raise `InvalidInput` for a request too."""
    source = read_source(path)
    documents = read_documents(source)
    if not documents:
        raise InvalidInput(f"{source.name} holds no requests")
    requests = []
    for document in documents:
        is_list = isinstance(document.value, list)
        for index, raw in enumerate(document.value if is_list else [document.value]):
            try:
                request = parse_request(raw, bare=document.bare, adopting=adopting)
                if check:
                    check(request)
            except InvalidInput as fault:
                raise source.fault(document.line_of((index, *fault.path) if is_list else fault.path), fault) from None
            requests.append(request)
    return requests
