"""Converts kube-scheduler's legacy Policy file, a list of predicates and priorities, to a shardsched profile."""

from typing import Final

from shardsched.adapters.kubernetes.config_builder import ProfileBuilder
from shardsched.adapters.kubernetes.config_fields import FieldReader
from shardsched.model.errors import quoted

_WEIGHERS: Final = {
    "LeastRequestedPriority": "LeastAllocatedWeigher",
    "MostRequestedPriority": "MostAllocatedWeigher",
    # Without a `shape` argument, this priority's score falls linearly with utilization, as LeastAllocated's does.
    "RequestedToCapacityRatioPriority": "LeastAllocatedWeigher",
    "BalancedResourceAllocation": "BalancedAllocationWeigher",
    "ImageLocalityPriority": "ImageLocalityWeigher",
    "TaintTolerationPriority": "TaintTolerationWeigher",
    "NodeAffinityPriority": "HostPreferenceWeigher",
    "InterPodAffinityPriority": "InstanceAffinityWeigher",
    "EvenPodsSpreadPriority": "SpreadWeigher",
}
_DISABLED_BY_DEFAULT: Final = ("MostRequestedPriority", "RequestedToCapacityRatioPriority")
# The constraints that shardsched always enforces, each with the predicates that enable it in kube-scheduler.
_ALWAYS_ENFORCED: Final = {
    "resources": ("PodFitsResources", "GeneralPredicates"),
    "named hosts": ("HostName", "PodFitsHost", "GeneralPredicates"),
    "host selectors": ("MatchNodeSelector", "PodMatchNodeSelector", "GeneralPredicates"),
    "taints": ("PodToleratesNodeTaints", "PodToleratesNodeNoExecuteTaints"),
    "affinity": ("MatchInterPodAffinity",),
    "spread": ("EvenPodsSpread",),
}
_PRESSURE_PREDICATES: Final = ("CheckNodeMemoryPressure", "CheckNodeDiskPressure", "CheckNodePIDPressure")
_NODE_CONDITION_PREDICATES: Final = ("CheckNodeUnschedulable", "CheckNodeCondition", *_PRESSURE_PREDICATES)


def translate(policy: FieldReader, builder: ProfileBuilder) -> None:
    if "predicates" in policy:
        _check_predicates(policy, builder)
    else:
        # An empty path reports the omission for the whole file.
        builder.report_omission((), "the default predicates on ports and volumes have no equivalent")
    if "priorities" in policy:
        for priority in policy.get_maps("priorities"):
            _translate_priority(priority, builder)
        return
    for name, weigher in _WEIGHERS.items():
        if name not in _DISABLED_BY_DEFAULT:
            # These are kube-scheduler's default weights.
            builder.add_weigher(weigher, 2 if weigher == "SpreadWeigher" else 1, ())
    builder.report_omission(
        (), "the default priorities SelectorSpreadPriority and NodePreferAvoidPodsPriority have no equivalent"
    )


def _check_predicates(policy: FieldReader, builder: ProfileBuilder) -> None:
    supported = {*_NODE_CONDITION_PREDICATES, *(name for names in _ALWAYS_ENFORCED.values() for name in names)}
    listed_names = set()
    for predicate in policy.get_maps("predicates"):
        name = predicate.require_text("name")
        listed_names.add(name)
        if name not in supported or "argument" in predicate:
            builder.report_omission(predicate.path, f"the predicate {quoted(name)} has no equivalent")
            predicate.ignore_all()
        elif name == "GeneralPredicates":
            builder.report_omission(predicate.path, "the port check in GeneralPredicates has no equivalent")
    if unlisted_rules := [rule for rule, names in _ALWAYS_ENFORCED.items() if listed_names.isdisjoint(names)]:
        reason = (
            f"shardsched always enforces these rules, although no predicate lists them: {', '.join(unlisted_rules)}"
        )
        builder.report_omission(policy.path_of("predicates"), reason)


def _translate_priority(priority: FieldReader, builder: ProfileBuilder) -> None:
    name, weight, argument = priority.require_text("name"), priority.get("weight", int, 1), priority.get_map("argument")
    if "requestedToCapacityRatioArguments" in argument:
        ratio = argument.get_map("requestedToCapacityRatioArguments")
        builder.add_weigher("UtilizationCurveWeigher", weight, priority.path)
        builder.set_utilization_curve(ratio)
        builder.set_resource_weights("allocation_resources", ratio)
    elif name in _WEIGHERS:
        builder.add_weigher(_WEIGHERS[name], weight, priority.path)
    elif name != "EqualPriority":
        builder.report_omission(priority.path, f"the priority {quoted(name)} has no equivalent")
        priority.ignore_all()
