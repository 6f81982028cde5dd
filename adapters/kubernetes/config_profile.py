"""Converts one profile of a KubeSchedulerConfiguration to a shardsched profile.

The conversion starts from kube-scheduler's default plugins, and applies the profile's changes to them.
"""

from typing import Final, NamedTuple

from shardsched.adapters.kubernetes.config_builder import ProfileBuilder
from shardsched.adapters.kubernetes.config_fields import FieldReader
from shardsched.model.errors import InvalidInput, Path, quoted

_FIT: Final = "NodeResourcesFit"
_BALANCED: Final = "NodeResourcesBalancedAllocation"
_WEIGHERS: Final = {
    "TaintToleration": "TaintTolerationWeigher",
    "NodeAffinity": "HostPreferenceWeigher",
    "PodTopologySpread": "SpreadWeigher",
    "InterPodAffinity": "InstanceAffinityWeigher",
    _BALANCED: "BalancedAllocationWeigher",
    "ImageLocality": "ImageLocalityWeigher",
}
_STRATEGIES: Final = {
    "LeastAllocated": "LeastAllocatedWeigher",
    "MostAllocated": "MostAllocatedWeigher",
    "RequestedToCapacityRatio": "UtilizationCurveWeigher",
}
# Before v1beta2, each scoring strategy was a separate plugin.
_LEGACY_STRATEGY_PLUGINS: Final = {
    "NodeResourcesLeastAllocated": "LeastAllocated",
    "NodeResourcesMostAllocated": "MostAllocated",
    "RequestedToCapacityRatio": "RequestedToCapacityRatio",
}
_WEIGHTS_BEFORE_V1BETA3: Final = dict.fromkeys(_WEIGHERS, 1) | {"PodTopologySpread": 2}
_RAISED_IN_V1BETA3: Final = {"TaintToleration": 3, "NodeAffinity": 2, "InterPodAffinity": 2}
_WEIGHTS_SINCE_V1BETA3: Final = _WEIGHTS_BEFORE_V1BETA3 | _RAISED_IN_V1BETA3 | {_FIT: 1}
# The weights of kube-scheduler's default score plugins, by API version.
DEFAULT_WEIGHTS: Final = {
    "v1": _WEIGHTS_SINCE_V1BETA3,
    "v1beta3": _WEIGHTS_SINCE_V1BETA3,
    "v1beta2": _WEIGHTS_BEFORE_V1BETA3 | {_FIT: 1},
    "v1beta1": _WEIGHTS_BEFORE_V1BETA3 | {"NodeResourcesLeastAllocated": 1},
}
_CONSTRAINT_PLUGINS: Final = ("TaintToleration", "NodeAffinity", "PodTopologySpread", "InterPodAffinity")
_ALWAYS_ENFORCED: Final = (_FIT, "NodeName", "NodeUnschedulable", *_CONSTRAINT_PLUGINS)
_SUPPORTED_PLUGINS: Final = {*_ALWAYS_ENFORCED, *_WEIGHERS, *_LEGACY_STRATEGY_PLUGINS, "PrioritySort", "DefaultBinder"}
_EXTENSION_POINTS: Final = (
    *("multiPoint", "preEnqueue", "queueSort", "preFilter", "filter", "postFilter"),
    *("preScore", "score", "reserve", "permit", "preBind", "bind", "postBind"),
)


class _EnabledPlugin(NamedTuple):
    weight: int
    path: Path


class _PluginSet(NamedTuple):
    """The plugins that a profile enables and disables at one extension point."""

    enabled: dict[str, _EnabledPlugin]
    disabled: set[str]

    def keeps(self, name: str) -> bool:
        """Return whether an inherited plugin, such as a default one, stays enabled under this set."""
        return name in self.enabled or self.disabled.isdisjoint(("*", name))

    def apply_to(self, inherited: dict[str, _EnabledPlugin]) -> dict[str, _EnabledPlugin]:
        return {name: plugin for name, plugin in inherited.items() if self.keeps(name)} | self.enabled


def translate(profile: FieldReader, version: str, builder: ProfileBuilder) -> None:
    plugins = profile.get_map("plugins")
    plugin_sets = {name: _read_plugin_set(plugins.get_map(name)) for name in _EXTENSION_POINTS}
    multi_point = plugin_sets["multiPoint"]
    enabled = {name: plugin for plugin_set in plugin_sets.values() for name, plugin in plugin_set.enabled.items()}
    for name, plugin in enabled.items():
        if name not in _SUPPORTED_PLUGINS and name != "DefaultPreemption":
            builder.report_omission(plugin.path, f"the plugin {quoted(name)} has no equivalent")
    filters = plugin_sets["filter"]
    if disabled := [name for name in _ALWAYS_ENFORCED if not _is_enabled(name, multi_point, filters)]:
        names = ", ".join(disabled)
        builder.report_omission(
            plugins.path, f"constraints are always enforced, so these filters cannot be disabled: {names}"
        )
    if "*" not in multi_point.disabled | filters.disabled:
        builder.report_omission(
            (), "the default plugins for ports, volumes, claims and scheduling gates have no equivalent"
        )
    if _is_enabled("DefaultPreemption", multi_point, plugin_sets["postFilter"]):
        builder.report_omission((), "DefaultPreemption is enabled, but shardsched enables preemption per shard")
    defaults = {name: _EnabledPlugin(weight, profile.path) for name, weight in DEFAULT_WEIGHTS[version].items()}
    scoring = plugin_sets["score"].apply_to(multi_point.apply_to(defaults))
    arguments: dict[str, FieldReader] = {}
    for entry in profile.get_maps("pluginConfig"):
        args = entry.get_map("args")
        name = entry.require_text("name")
        arguments[name] = args
        args.get_raw("apiVersion")  # Mark the field as read.
        args.get_raw("kind")  # Mark the field as read.
        if name not in _SUPPORTED_PLUGINS:
            builder.report_omission(entry.path, f"the arguments of {quoted(name)} have no equivalent")
            entry.ignore_all()
    for name, plugin in scoring.items():
        _add_score_plugin(name, plugin, arguments.get(name) or FieldReader(None, plugin.path, from_yaml=False), builder)
    if "PodTopologySpread" in scoring:
        builder.report_omission(
            (), "PodTopologySpread's default constraints do not apply; a request states its own spread"
        )


def _read_plugin_set(plugin_set: FieldReader) -> _PluginSet:
    enabled = {
        plugin.require_text("name"): _EnabledPlugin(plugin.get("weight", int, 0) or 1, plugin.path)
        for plugin in plugin_set.get_maps("enabled")
    }
    disabled = plugin_set.get_maps("disabled")
    for plugin in disabled:
        plugin.get_raw("weight")  # Mark the field as read.
    return _PluginSet(enabled, {plugin.require_text("name") for plugin in disabled})


def _is_enabled(name: str, multi_point: _PluginSet, plugin_set: _PluginSet) -> bool:
    """Return whether a default plugin is still enabled at an extension point."""
    return name in plugin_set.enabled or (multi_point.keeps(name) and plugin_set.keeps(name))


def _add_score_plugin(name: str, plugin: _EnabledPlugin, arguments: FieldReader, builder: ProfileBuilder) -> None:
    if name == _FIT:
        strategy_fields = arguments.get_map("scoringStrategy")
        if (strategy := strategy_fields.get("type", str, "LeastAllocated")) not in _STRATEGIES:
            raise InvalidInput(
                f"{quoted(strategy)} is not one of {', '.join(_STRATEGIES)}", strategy_fields.path_of("type")
            )
    else:
        strategy_fields, strategy = arguments, _LEGACY_STRATEGY_PLUGINS.get(name, "")
    if strategy:
        builder.add_weigher(_STRATEGIES[strategy], *plugin)
        builder.set_resource_weights("allocation_resources", strategy_fields)
        if strategy == "RequestedToCapacityRatio":
            builder.set_utilization_curve(
                strategy_fields.get_map("requestedToCapacityRatio") if name == _FIT else strategy_fields
            )
    elif name in _WEIGHERS:
        builder.add_weigher(_WEIGHERS[name], *plugin)
        if name == _BALANCED:
            builder.set_resource_weights("balanced_allocation_resources", arguments)
