"""Validates the plugin names in the configuration, and collects the options that plugins declare."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Final

from shardsched.conf.parsing.problems import quote_masked
from shardsched.model import plugins
from shardsched.model.errors import join_messages, suggestion
from shardsched.model.plugins import DRIVERS, FILTERS, PLUGINS, WEIGHERS, InstalledPlugins, Option

ALL_WEIGHERS: Final = "all_weighers"

NOVA_WEIGHERS: Final = (
    "RAMWeigher",
    "CPUWeigher",
    "DiskWeigher",
    "IoOpsWeigher",
    "NumInstancesWeigher",
    "HypervisorVersionWeigher",
    "PCIWeigher",
    "ServerGroupSoftAffinityWeigher",
    "ServerGroupSoftAntiAffinityWeigher",
    "BuildFailureWeigher",
    "CrossCellWeigher",
    "ImagePropertiesWeigher",
    "MetricsWeigher",
)
# Nova has removed these filters, but operators' files may still list them.
_RETIRED_FILTERS: Final = ("AvailabilityZoneFilter", "CoreFilter", "DiskFilter", "RamFilter", "RetryFilter")
_NOVA_PATH = re.compile(r"^nova\.scheduler\.(filters|weights)\.(\w+\.)?")
_OPTION_BY_GROUP = {FILTERS: "enabled_filters", WEIGHERS: "weight_classes", PLUGINS: "plugins", DRIVERS: "driver"}
_HOW_TO_NAME_A_CLASS = {
    FILTERS: "an out-of-tree filter has its path in available_filters; put only its class name here",
    WEIGHERS: "an out-of-tree weigher is named by its path; for a fork of Nova, also set `python` in [out_of_tree]",
}
_RESERVED_OPTION_NAMES: Final = (
    *_OPTION_BY_GROUP.values(),
    "profile",
    "host_subset_size",
    "max_report_age",
    "random_seed",
    "shuffle_best_same_weighed_hosts",
    "max_attempts",
)

# Says whether a name could refer to an out-of-tree class: an operator's own filter or weigher for nova-scheduler.
OutOfTreeCheck = Callable[[str], bool]


@dataclass(frozen=True)
class PluginCatalog:
    """The installed plugins, and the options that they declare."""

    plugins_by_group: Mapping[str, InstalledPlugins]  # The key is an entry point group.
    options: Mapping[str, Option]


def catalog() -> PluginCatalog:
    """Build the catalog. A plugin is marked as broken if its options are invalid or conflict with other options."""
    classes = {group: dict(plugins.installed(group).classes) for group in _OPTION_BY_GROUP}
    broken = {group: dict(plugins.installed(group).broken) for group in classes}
    options: dict[str, Option] = {}
    # Built-in plugins come first, so that installing a plugin cannot change the meaning of an option.
    order = sorted((not _is_built_in(cls), group, name) for group in classes for name, cls in classes[group].items())
    for _is_third_party, group, name in order:
        try:
            options |= _validate_declared_options(classes[group][name], options)
        except ValueError as error:
            del classes[group][name]
            broken[group][name] = str(error)
    return PluginCatalog({group: InstalledPlugins(classes[group], broken[group]) for group in classes}, options)


def resolve_filters(names: Iterable[str], may_be_out_of_tree: OutOfTreeCheck | None = None) -> tuple[str, ...]:
    """Return the entry point names of filters. A filter may also be given by the dotted path that it has in Nova.

    `may_be_out_of_tree` says whether a class name could be an out-of-tree filter. It is None outside Nova mode.
    """
    names = [_NOVA_PATH.sub("", name) for name in names]
    out_of_tree_candidates = (name for name in names if name.isidentifier() and not _is_installed_or_retired(name))
    return _validate_names(names, FILTERS, "filter", may_be_out_of_tree, out_of_tree_candidates)


def resolve_weighers(names: Iterable[str], may_be_out_of_tree: OutOfTreeCheck | None = None) -> tuple[str, ...]:
    """Return each weigher's entry point name, or its dotted path if it is out of tree. Expand `all_weighers`."""
    weighers = plugins.installed(WEIGHERS)
    all_names = [name for name in NOVA_WEIGHERS if name in weighers.broken or _is_built_in(weighers.classes.get(name))]
    expanded_names: list[str] = []
    for path in names:
        name = _NOVA_PATH.sub("", path)
        expanded_names += all_names if name == ALL_WEIGHERS else [name if _is_installed_or_retired(name) else path]
    out_of_tree_candidates = filter(is_dotted_path, expanded_names)
    return _validate_names(expanded_names, WEIGHERS, "weigher", may_be_out_of_tree, out_of_tree_candidates)


def is_dotted_path(name: str) -> bool:
    return "." in name and all(part.isidentifier() for part in name.split("."))


def resolve_plugins(names: Iterable[str]) -> tuple[str, ...]:
    return _validate_names(names, PLUGINS, "plugin")


def resolve_driver(name: str) -> str:
    return _validate_names([name], DRIVERS, "driver")[0]


def resolve_queue_order(name: str) -> str:
    resolve_plugins([name])
    if not hasattr(plugins.installed(PLUGINS).classes[name], "queue_key"):
        advice = "use Priority, FairShare or another plugin that has a queue_key() method"
        raise ValueError(f"the plugin {name} cannot order the queue; {advice}")
    return name


def _is_installed_or_retired(name: str) -> bool:
    groups = map(plugins.installed, _OPTION_BY_GROUP)
    return name in _RETIRED_FILTERS or any(name in group.classes or name in group.broken for group in groups)


def _validate_names(
    names: Iterable[str],
    group: str,
    noun: str,
    may_be_out_of_tree: OutOfTreeCheck | None = None,
    out_of_tree_candidates: Iterable[str] = (),
) -> tuple[str, ...]:
    """Return the names without duplicates, or raise ValueError.

    Each name must be a usable plugin in the entry point group, or a candidate that `may_be_out_of_tree` accepts.
    """
    installed = catalog().plugins_by_group
    names = tuple(dict.fromkeys(names))
    usable_names = set(installed[group].classes)
    if may_be_out_of_tree:
        usable_names.update(filter(may_be_out_of_tree, out_of_tree_candidates))
    if unusable_names := [name for name in names if name not in usable_names]:
        in_nova_mode = may_be_out_of_tree is not None
        causes = (_explain_unusable(name, installed, group, noun, in_nova_mode) for name in unusable_names)
        raise ValueError(join_messages(causes))
    return names


def _explain_unusable(
    name: str, installed: Mapping[str, InstalledPlugins], group: str, noun: str, in_nova_mode: bool
) -> str:
    if name in installed[group].broken:
        return f"the {noun} {name} failed to load ({' '.join(installed[group].broken[name].split())}); fix or remove it"
    if group == FILTERS and name in _RETIRED_FILTERS:
        return f"{name} is not needed, because resources and zones are always enforced; remove it"
    for other_group, option in _OPTION_BY_GROUP.items():
        if name in installed[other_group].classes:
            return f"{name} is not a {noun}; move it to {option}"
    if " " in name:
        return f"separate the names in {quote_masked(name)} with commas"
    choices = sorted(installed[group].classes) + ([ALL_WEIGHERS] if group == WEIGHERS else [])
    hint = suggestion(name.rpartition(".")[2], choices) or f"; the installed ones are {', '.join(choices) or 'none'}"
    if in_nova_mode:
        hint = f" ({_HOW_TO_NAME_A_CLASS[group]}){hint}"
    elif "." in name.strip("."):
        hint = f" (an out-of-tree class for Nova runs only in Nova mode){hint}"
    return f"no {noun} named {quote_masked(name)} is installed{hint}"


def _is_built_in(cls: object) -> bool:
    return getattr(cls, "__module__", "").startswith("shardsched.")


def _validate_declared_options(cls: Any, existing_options: Mapping[str, Option]) -> dict[str, Option]:
    options = getattr(cls, "options", ())
    if not isinstance(options, tuple | list) or not all(isinstance(option, Option) for option in options):
        raise ValueError("its `options` must be a tuple of Option")
    for option in options:
        if not re.fullmatch(r"[a-z][a-z0-9_]*", option.name):
            raise ValueError(f"its option {option.name!r} must be named in lower-case letters, digits and _")
        if option.kind not in (bool, int, float, str, list):
            raise ValueError(f"its option {option.name} must be of kind bool, int, float, str or list")
        default_types = {float: (int, float), list: (list, tuple)}.get(option.kind, (option.kind,))
        if option.default is not None and not isinstance(option.default, default_types):
            raise ValueError(f"the default of its option {option.name} is not of type {option.kind.__name__}")
        if option.name in _RESERVED_OPTION_NAMES or existing_options.get(option.name, option) != option:
            raise ValueError(f"its option {option.name} is already declared differently")
    return {option.name: option for option in options}
