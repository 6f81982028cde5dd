"""kube-scheduler's legacy Policy file: lists of predicates and priorities."""

from typing import Final

from shardsched.adapters.kubernetes.config_draft import Draft
from shardsched.adapters.kubernetes.config_fields import Fields
from shardsched.model.errors import quoted

_WEIGHERS: Final = {
    "LeastRequestedPriority": "LeastAllocatedWeigher",
    "MostRequestedPriority": "MostAllocatedWeigher",
    # With no shape of its own, its curve falls in a straight line.
    "RequestedToCapacityRatioPriority": "LeastAllocatedWeigher",
    "BalancedResourceAllocation": "BalancedAllocationWeigher",
    "ImageLocalityPriority": "ImageLocalityWeigher",
    "TaintTolerationPriority": "TaintTolerationWeigher",
    "NodeAffinityPriority": "HostPreferenceWeigher",
    "InterPodAffinityPriority": "InstanceAffinityWeigher",
    "EvenPodsSpreadPriority": "SpreadWeigher",
}
_NOT_BY_DEFAULT: Final = ("MostRequestedPriority", "RequestedToCapacityRatioPriority")
# What is always enforced here, each with the predicates that ask for it.
_ENFORCED: Final = {
    "resources": ("PodFitsResources", "GeneralPredicates"),
    "named hosts": ("HostName", "PodFitsHost", "GeneralPredicates"),
    "host selectors": ("MatchNodeSelector", "PodMatchNodeSelector", "GeneralPredicates"),
    "taints": ("PodToleratesNodeTaints", "PodToleratesNodeNoExecuteTaints"),
    "affinity": ("MatchInterPodAffinity",),
    "spread": ("EvenPodsSpread",),
}
_HOST_STATE: Final = (
    "CheckNodeUnschedulable",
    "CheckNodeCondition",
    "CheckNodeMemoryPressure",
    "CheckNodeDiskPressure",
    "CheckNodePIDPressure",
)


def translate(policy: Fields, draft: Draft) -> None:
    if "predicates" in policy:
        _predicates(policy, draft)
    else:
        draft.omit((), "the default predicates on ports and volumes have no counterpart")
    if "priorities" in policy:
        for priority in policy.maps("priorities"):
            _priority(priority, draft)
        return
    for name, weigher in _WEIGHERS.items():
        if name not in _NOT_BY_DEFAULT:
            draft.weigh(weigher, 2 if weigher == "SpreadWeigher" else 1, ())
    draft.omit((), "the default priorities SelectorSpreadPriority and NodePreferAvoidPodsPriority have no counterpart")


def _predicates(policy: Fields, draft: Draft) -> None:
    known = {*_HOST_STATE, *(name for names in _ENFORCED.values() for name in names)}
    listed = set()
    for predicate in policy.maps("predicates"):
        listed.add(name := predicate.text("name"))
        if name not in known or "argument" in predicate:
            draft.omit(predicate.path, f"the predicate {quoted(name)} has no counterpart")
            predicate.skip()
        elif name == "GeneralPredicates":
            draft.omit(predicate.path, "of GeneralPredicates, the check of ports has no counterpart")
    if unlisted := [rule for rule, names in _ENFORCED.items() if listed.isdisjoint(names)]:
        draft.omit(policy.at("predicates"), f"these are not listed, but are always enforced: {', '.join(unlisted)}")


def _priority(priority: Fields, draft: Draft) -> None:
    name, weight, argument = priority.text("name"), priority.get("weight", int, 1), priority.map("argument")
    if "requestedToCapacityRatioArguments" in argument:
        ratio = argument.map("requestedToCapacityRatioArguments")
        draft.weigh("UtilizationCurveWeigher", weight, priority.path)
        draft.curve(ratio)
        draft.resources("allocation_resources", ratio)
    elif name in _WEIGHERS:
        draft.weigh(_WEIGHERS[name], weight, priority.path)
    elif name != "EqualPriority":
        draft.omit(priority.path, f"the priority {quoted(name)} has no counterpart")
        priority.skip()
