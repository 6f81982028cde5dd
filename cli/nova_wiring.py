"""What Nova's protocol and Nova mode add to the services."""

from collections.abc import Callable
from typing import Any

from shardsched.conf.loading import Loaded
from shardsched.conf.settings import Settings
from shardsched.db.ledger import Ledger
from shardsched.router.service import RouterService


def check_before_routing(loaded: Loaded) -> None:
    """Raises if no router may start. It leaves no connection open, so the process can fork afterwards."""


def start_router(transport: Any, ledger: Ledger, settings: Settings) -> RouterService:
    """In Nova mode this waits, taking nothing from the queue, until there is a mirror and there are workers."""
    return RouterService(transport, ledger, settings, lambda _router: _NoFront())


class _NoFront:
    @property
    def endpoints(self) -> list[object]:
        return []

    def close(self) -> None:
        pass


def companions(settings: Settings) -> dict[str, Callable[[Any, Ledger, Settings], Any]]:
    """The further services that `serve` runs, by name. The router needs them until it has stopped."""
    return {}


def declared_shards(settings: Settings) -> set[str]:
    """The shards that Nova's aggregates name, which the ledger knows only after the mirror's first pass."""
    return set()
