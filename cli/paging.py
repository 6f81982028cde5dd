"""Reading a paged listing to its end."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from shardsched.api.listings import Page

Row = TypeVar("Row")


def all_rows(fetch: Callable[[str | None], Page[Row]]) -> Iterator[Row]:
    page = fetch(None)
    yield from page.items
    while page.marker is not None:
        page = fetch(page.marker)
        yield from page.items
