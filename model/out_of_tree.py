"""The settings of out-of-tree classes, which are filters and weighers that were written for nova-scheduler."""

from dataclasses import dataclass
from typing import Final

# The entry point of the plugin that runs the classes.
PLUGIN_NAME: Final = "OutOfTreeClasses"
ALL_NOVA_FILTERS: Final = "nova.scheduler.filters.all_filters"


@dataclass(frozen=True)
class OutOfTreeSettings:
    """Where the classes come from. No shard can override these settings."""

    python: str | None = None  # None stands for this process's own Python.
    timeout: float = 20.0
    available_filters: tuple[str, ...] = (ALL_NOVA_FILTERS,)
    config_files: tuple[str, ...] = ()
    # A hash of the options in `config_files`. The classes read their own options from those files, so a configuration
    # reload restarts the classes if the hash has changed.
    config_digest: str = ""

    def lists_filter(self, name: str) -> bool:
        """Return whether `available_filters` lists a class with this name from outside the `nova` package."""
        return any(path.endswith(f".{name}") and not path.startswith("nova.") for path in self.available_filters)

    def may_provide(self, name: str) -> bool:
        """Return whether a filter's name or a weigher's path could refer to an out-of-tree class.

        False means that the name is certainly a mistake. True is not certain, because only loading the classes shows
        what a function in `available_filters` returns, or what a fork of Nova has added.
        """
        if self.python:  # That Python may have a fork of Nova, with any classes.
            return True
        if "." in name:
            return not name.startswith("nova.")
        last_parts = [path.rpartition(".")[2] for path in self.available_filters if path != ALL_NOVA_FILTERS]
        # A last part in lower case names a function, which may return any class.
        return any(part == name or part.islower() for part in last_parts)


@dataclass(frozen=True)
class EnabledClasses:
    """The classes that one shard enables."""

    settings: OutOfTreeSettings
    filters: tuple[str, ...]  # Class names.
    weighers: tuple[str, ...]  # Dotted paths.
    built_in: tuple[str, ...]  # The shard's other enabled filters, which shardsched runs itself.
    # True if `weighers` comes from aggregate metadata. Each path must then name a class and not a function, because
    # otherwise the metadata could make shardsched call any function.
    has_weighers_from_metadata: bool
