"""The configuration, parsed once. Everything else is handed these values and reads no file or global."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class DatabaseSettings:
    """`url` is a SQLAlchemy URL. It may hold a password, so it stays out of `repr`."""

    url: str = field(repr=False)
    max_pool_size: int = 5
    max_overflow: int = 50
    connection_recycle_time: int = 3600


@dataclass(frozen=True)
class Route:
    """`match` maps a matcher's entry point name to the values listed for it."""

    name: str
    match: Mapping[str, tuple[str, ...]]
    shards: tuple[str, ...]
    fallback: tuple[str, ...] = ()


@dataclass(frozen=True)
class RouterSettings:
    topic: str = "scheduler"
    timeout: float = 50.0
    routes: tuple[Route, ...] = ()
    max_calls_per_shard: int = 128
    max_requests_per_shard: int = 16_000


@dataclass(frozen=True)
class Setting:
    """The value of one filter or weigher option, and where it was set, in words for an operator."""

    value: Any
    source: str


@dataclass(frozen=True)
class RuleSettings:
    """`base` has every filter and weigher option, and `shards` what each `[shard:NAME]` overrides."""

    base: Mapping[str, Setting]
    shards: Mapping[str, Mapping[str, Setting]]


@dataclass(frozen=True)
class Settings:
    """`transport_url` is None when the router and the workers run inside the command's own process."""

    host: str
    transport_url: str | None = field(repr=False)
    database: DatabaseSettings
    router: RouterSettings
    rules: RuleSettings
