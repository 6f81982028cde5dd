"""One profile of a KubeSchedulerConfiguration: the default plugins, as its lists and arguments change them."""

from typing import Final, NamedTuple

from shardsched.adapters.kubernetes.config_draft import Draft
from shardsched.adapters.kubernetes.config_fields import Fields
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
# Until v1beta2, each strategy was a plugin.
_OLD_STRATEGIES: Final = {
    "NodeResourcesLeastAllocated": "LeastAllocated",
    "NodeResourcesMostAllocated": "MostAllocated",
    "RequestedToCapacityRatio": "RequestedToCapacityRatio",
}
_SINCE_V1BETA3: Final = dict.fromkeys((*_WEIGHERS, _FIT), 1) | {
    "TaintToleration": 3,
    "NodeAffinity": 2,
    "PodTopologySpread": 2,
    "InterPodAffinity": 2,
}
_EARLIER: Final = dict.fromkeys(_WEIGHERS, 1) | {"PodTopologySpread": 2}
DEFAULT_WEIGHTS: Final = {
    "v1": _SINCE_V1BETA3,
    "v1beta3": _SINCE_V1BETA3,
    "v1beta2": _EARLIER | {_FIT: 1},
    "v1beta1": _EARLIER | {"NodeResourcesLeastAllocated": 1},
}
_ENFORCED: Final = (
    _FIT,
    "NodeName",
    "NodeUnschedulable",
    "TaintToleration",
    "NodeAffinity",
    "PodTopologySpread",
    "InterPodAffinity",
)
_CARRIED: Final = {*_ENFORCED, *_WEIGHERS, *_OLD_STRATEGIES, "PrioritySort", "DefaultBinder"}
_POINTS: Final = (
    *("multiPoint", "preEnqueue", "queueSort", "preFilter", "filter", "postFilter"),
    *("preScore", "score", "reserve", "permit", "preBind", "bind", "postBind"),
)


class _Listed(NamedTuple):
    weight: int
    path: Path


class _Point(NamedTuple):
    enabled: dict[str, _Listed]
    disabled: set[str]

    def keeps(self, name: str) -> bool:
        return name in self.enabled or self.disabled.isdisjoint(("*", name))

    def applied_to(self, before: dict[str, _Listed]) -> dict[str, _Listed]:
        return {name: each for name, each in before.items() if self.keeps(name)} | self.enabled


def translate(profile: Fields, version: str, draft: Draft) -> None:
    listed = profile.map("plugins")
    points = {name: _point(listed.map(name)) for name in _POINTS}
    everywhere = points["multiPoint"]
    strangers = {
        name: each for point in points.values() for name, each in point.enabled.items() if name not in _CARRIED
    }
    for name, each in strangers.items():
        if name != "DefaultPreemption":
            draft.omit(each.path, f"the plugin {quoted(name)} has no counterpart")
    filters, post_filters = points["filter"], points["postFilter"]
    if off := [name for name in _ENFORCED if not _runs(name, everywhere, filters)]:
        draft.omit(listed.path, f"what a request states is always enforced, so these still filter: {', '.join(off)}")
    if "*" not in everywhere.disabled | filters.disabled:
        draft.omit((), "the default plugins for ports, volumes, claims and scheduling gates have no counterpart")
    if _runs("DefaultPreemption", everywhere, post_filters):
        draft.omit((), "DefaultPreemption is on, but here each shard turns preemption on for itself")
    defaults = {name: _Listed(weight, profile.path) for name, weight in DEFAULT_WEIGHTS[version].items()}
    scoring = points["score"].applied_to(everywhere.applied_to(defaults))
    arguments: dict[str, Fields] = {}
    for entry in profile.maps("pluginConfig"):
        arguments[name := entry.text("name")] = found = entry.map("args")
        found.take("apiVersion")
        found.take("kind")
        if name not in _CARRIED:
            draft.omit(entry.path, f"the arguments of {quoted(name)} have no counterpart")
            entry.skip()
    for name, each in scoring.items():
        _score(name, each, arguments.get(name) or Fields(None, each.path, bare=False), draft)
    if "PodTopologySpread" in scoring:
        draft.omit((), "PodTopologySpread's default constraints do not apply; a request states its own spread")


def _point(point: Fields) -> _Point:
    enabled = {each.text("name"): _Listed(each.get("weight", int, 0) or 1, each.path) for each in point.maps("enabled")}
    disabled = point.maps("disabled")
    for each in disabled:
        each.take("weight")
    return _Point(enabled, {each.text("name") for each in disabled})


def _runs(name: str, everywhere: _Point, point: _Point) -> bool:
    """Whether a plugin that is on by default is still on at the point."""
    return name in point.enabled or (everywhere.keeps(name) and point.keeps(name))


def _score(name: str, listed: _Listed, arguments: Fields, draft: Draft) -> None:
    if name == _FIT:
        holder = arguments.map("scoringStrategy")
        if (strategy := holder.get("type", str, "LeastAllocated")) not in _STRATEGIES:
            raise InvalidInput(f"{quoted(strategy)} is not one of {', '.join(_STRATEGIES)}", holder.at("type"))
    else:
        holder, strategy = arguments, _OLD_STRATEGIES.get(name, "")
    if strategy:
        draft.weigh(_STRATEGIES[strategy], *listed)
        draft.resources("allocation_resources", holder)
        if strategy == "RequestedToCapacityRatio":
            draft.curve(holder.map("requestedToCapacityRatio") if name == _FIT else holder)
    elif name in _WEIGHERS:
        draft.weigh(_WEIGHERS[name], *listed)
        if name == _BALANCED:
            draft.resources("balanced_allocation_resources", arguments)
