"""The plugins that settings may name, and the options that they declare."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Final

from shardsched.conf.parsing.problems import shown
from shardsched.model import plugins
from shardsched.model.errors import in_one_message, suggestion
from shardsched.model.plugins import DRIVERS, FILTERS, PLUGINS, WEIGHERS, InstalledPlugins, Option

ALL_WEIGHERS: Final = "all_weighers"

_NOVA_WEIGHERS: Final = (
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
# Older Nova had these, and their names live on in operators' files.
_RETIRED_FILTERS: Final = ("AvailabilityZoneFilter", "CoreFilter", "DiskFilter", "RamFilter", "RetryFilter")
_NOVA_PATH = re.compile(r"^nova\.scheduler\.(filters|weights)\.(\w+\.)?")
_OPTION_NAME = re.compile(r"[a-z][a-z0-9_]*")
_LISTED_IN: Final = {FILTERS: "enabled_filters", WEIGHERS: "weight_classes", PLUGINS: "plugins", DRIVERS: "driver"}
_CORE_OPTIONS: Final = (
    *_LISTED_IN.values(),
    "profile",
    "host_subset_size",
    "max_report_age",
    "random_seed",
    "shuffle_best_same_weighed_hosts",
    "max_attempts",
)


@dataclass(frozen=True)
class Catalog:
    """A plugin whose options are malformed or contradict another's counts as broken, and harms nothing else."""

    usable: Mapping[str, InstalledPlugins]
    options: Mapping[str, Option]


def catalog() -> Catalog:
    classes = {kind: dict(plugins.installed(kind).classes) for kind in _LISTED_IN}
    broken = {kind: dict(plugins.installed(kind).broken) for kind in classes}
    options: dict[str, Option] = {}
    # Ours declare first, so that installing a plugin cannot change what an option means.
    ours_first = sorted((not _is_ours(cls), kind, name) for kind in classes for name, cls in classes[kind].items())
    for _, kind, name in ours_first:
        try:
            options |= _declared_options(classes[kind][name], options)
        except ValueError as fault:
            del classes[kind][name]
            broken[kind][name] = str(fault)
    return Catalog({kind: InstalledPlugins(classes[kind], broken[kind]) for kind in classes}, options)


def filter_names(written: Iterable[str]) -> tuple[str, ...]:
    return _entry_point_names([_NOVA_PATH.sub("", name) for name in written], FILTERS, "filter")


def weigher_names(written: Iterable[str]) -> tuple[str, ...]:
    weighers = plugins.installed(WEIGHERS)
    novas = [name for name in _NOVA_WEIGHERS if name in weighers.broken or _is_ours(weighers.classes.get(name))]
    names: list[str] = []
    for name in (_NOVA_PATH.sub("", name) for name in written):
        names += novas if name == ALL_WEIGHERS else [name]
    return _entry_point_names(names, WEIGHERS, "weigher")


def is_novas_weigher(name: str) -> bool:
    return name in _NOVA_WEIGHERS


def plugin_names(written: Iterable[str]) -> tuple[str, ...]:
    return _entry_point_names(list(written), PLUGINS, "plugin")


def driver_name(written: str) -> str:
    return _entry_point_names([written], DRIVERS, "driver")[0]


def _entry_point_names(names: list[str], kind: str, noun: str) -> tuple[str, ...]:
    usable = catalog().usable
    unique = tuple(dict.fromkeys(names))
    if faults := [_why_unusable(name, usable, kind, noun) for name in unique if name not in usable[kind].classes]:
        raise ValueError(in_one_message(faults))
    return unique


def _why_unusable(name: str, usable: Mapping[str, InstalledPlugins], kind: str, noun: str) -> str:
    if name in usable[kind].broken:
        return f"the {noun} {name} failed to load ({' '.join(usable[kind].broken[name].split())}); mend or remove it"
    if kind == FILTERS and name in _RETIRED_FILTERS:
        return f"{name} is not needed, because resources and zones are always enforced; remove it"
    if other := next((other for other in usable if name in usable[other].classes), None):
        return f"{name} is no {noun}; move it to {_LISTED_IN[other]}"
    if " " in name:
        return f"separate the names in {shown(name)} with commas"
    known = sorted(usable[kind].classes) + ([ALL_WEIGHERS] if kind == WEIGHERS else [])
    hint = suggestion(name.rpartition(".")[2], known) or f"; those installed are {', '.join(known) or 'none'}"
    if "." in name.strip("."):
        hint = f" (an out-of-tree class for Nova must be ported to a {kind} plugin){hint}"
    return f"no {noun} named {shown(name)} is installed{hint}"


def _is_ours(cls: object) -> bool:
    return getattr(cls, "__module__", "").startswith("shardsched.")


def _declared_options(cls: Any, taken: Mapping[str, Option]) -> dict[str, Option]:
    declared = getattr(cls, "options", ())
    if not isinstance(declared, tuple | list) or not all(isinstance(option, Option) for option in declared):
        raise ValueError("its `options` must be a tuple of Option")
    for option in declared:
        if not _OPTION_NAME.fullmatch(option.name):
            raise ValueError(f"its option {option.name!r} must be named in lower-case letters, digits and _")
        if option.kind not in (bool, int, float, str, list):
            raise ValueError(f"its option {option.name} must be of kind bool, int, float, str or list")
        fitting = {float: (int, float), list: (list, tuple)}.get(option.kind, (option.kind,))
        if option.default is not None and not isinstance(option.default, fitting):
            raise ValueError(f"the default of its option {option.name} is no {option.kind.__name__}")
        if option.name in _CORE_OPTIONS or taken.get(option.name, option) != option:
            raise ValueError(f"its option {option.name} is already declared differently")
    return {option.name: option for option in declared}
