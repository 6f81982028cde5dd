"""Finds installed plugins, and defines how they declare and receive their settings."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import EntryPoint
from typing import Any, Final

from stevedore import ExtensionManager

from shardsched.model.numa.topology import PoolSizes
from shardsched.model.out_of_tree import EnabledClasses

FILTERS: Final = "shardsched.filters"
WEIGHERS: Final = "shardsched.weighers"
MATCHERS: Final = "shardsched.matchers"
PLUGINS: Final = "shardsched.plugins"  # The entry point group for the remaining plugins, such as `Preemption`.
DRIVERS: Final = "shardsched.drivers"


@dataclass(frozen=True)
class Option:
    """A plugin's setting, which is set in `[filter_scheduler]`, `[shard:NAME]` or an aggregate's `conf:` metadata.

    `kind` is bool, int, float, str, or list for comma-separated text. `check` raises ValueError for an invalid value.
    """

    name: str
    kind: type
    default: Any
    help: str
    minimum: float | None = None
    check: Callable[[Any], object] | None = None


@dataclass(frozen=True)
class Rules:
    """One shard's scheduling settings: the entry point names of its plugins, and the value of every plugin option."""

    filters: tuple[str, ...]
    weighers: tuple[str, ...]
    options: Mapping[str, Any]
    max_alternates: int = 2
    host_subset_size: int = 1
    random_seed: int | None = None
    max_report_age: int = 0
    plugins: tuple[str, ...] = ()  # The enabled plugins that are not filters or weighers, such as `Preemption`.
    driver: str | None = None
    profile: str | None = None
    pool_sizes: PoolSizes | None = None  # How many CPUs of each host are for exclusive and for shared use.
    is_dry_run: bool = False
    """True when decisions are only predictions, made on a copy of the database."""
    out_of_tree: EnabledClasses | None = None


@dataclass(frozen=True)
class InstalledPlugins:
    """The plugins of one entry point group: the classes that loaded, and the error of each that did not."""

    classes: Mapping[str, Any]
    broken: Mapping[str, str]


@functools.cache
def installed(group: str) -> InstalledPlugins:
    """Load the plugins of one entry point group. A broken plugin causes an error only in settings that name it."""
    broken: dict[str, str] = {}

    def record_failure(_manager: object, entry_point: EntryPoint, error: BaseException) -> None:
        broken[entry_point.name] = f"{type(error).__name__}: {error}"

    manager: ExtensionManager[Any] = ExtensionManager(group, on_load_failure_callback=record_failure)
    return InstalledPlugins({extension.name: extension.plugin for extension in manager}, broken)
