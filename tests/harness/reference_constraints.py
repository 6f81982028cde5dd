"""A simple, slow implementation of selectors, taints, affinity and spread, which shares no code with the engine."""

import re
import statistics


def matches(selector, labels):
    if isinstance(selector, dict):
        return all(labels.get(key) == value for key, value in selector.items())
    return all(holds(part.strip(), labels) for part in re.split(r",(?![^(]*\))", selector))


def holds(part, labels):
    if found := re.fullmatch(r"(\w+) (in|notin) \((.*)\)", part):
        return (labels.get(found[1]) in found[3].split(",")) == (found[2] == "in")
    if not (found := re.fullmatch(r"(\w+)(!=|=|>|<)(\w+)", part)):
        return (part.lstrip("!") in labels) != part.startswith("!")
    value = labels.get(found[1])
    if found[2] in "<>":
        is_number = value is not None and value.isdigit()
        return is_number and (int(value) > int(found[3]) if found[2] == ">" else int(value) < int(found[3]))
    return (value == found[3]) == (found[2] == "=")


def selected(node, request):
    any_of = request.host_selector if isinstance(request.host_selector, tuple) else [request.host_selector or {}]
    return any(matches(selector, node.labels) for selector in any_of)


def untolerated(node, request):
    """Return the effects of the taints that no toleration matches."""
    effects = []
    for taint in node.taints:
        pair, effect = taint.split(":")
        stems = (pair, pair.split("=")[0], "*")
        if not {*stems, *(f"{stem}:{effect}" for stem in stems)} & set(request.tolerations):
            effects.append(effect)
    return effects


def domain(node, topology_key):
    return node.host if topology_key == "host" else node.labels.get(topology_key)


def matching_domains(state, request, topology_key, selector=None):
    """Return the domain of each placed instance that matches the selector, or else is in the request's group."""

    def counts(other):
        if selector is None:
            return other.group and other.group.name == request.group.name
        return matches(selector, other.labels)

    domains = [
        domain(on, topology_key) for on, other in state.placed if other.project == request.project and counts(other)
    ]
    return [each for each in domains if each is not None]


def skew(state, node, request, rule):
    def is_eligible(other):
        return (
            other.enabled
            and (passes_labels(state, other, request) if rule.honor_taints else selected(other, request))
            and (request.zone is None or request.zone in other.metadata.get("availability_zone", ()))
            and set(request.traits.required) <= other.traits
            and not other.traits & set(request.traits.forbidden)
            and all(domain(other, each.over) for each in request.spread if each == rule or not each.soft)
        )

    counted = matching_domains(state, request, rule.over, rule.selector)
    eligible = {domain(other, rule.over) for other in state.nodes if is_eligible(other)}
    fewest = min(map(counted.count, eligible)) if len(eligible) >= rule.min_domains else 0
    itself = rule.selector is None or matches(rule.selector, request.labels)
    return counted.count(domain(node, rule.over)) + itself - fewest


def passes_labels(_, node, request):
    return selected(node, request) and set(untolerated(node, request)) <= {"PreferNoSchedule"}


def passes_affinity_and_spread(state, node, request):
    def joins(topology_key, selector=None):
        others = matching_domains(state, request, topology_key, selector)
        begins = not others and (selector is None or matches(selector, request.labels))
        return domain(node, topology_key) is not None and (begins or domain(node, topology_key) in others)

    results = [joins(rule.over, rule.selector) for rule in request.affinity if not rule.weight]
    results += [
        domain(node, rule.over) not in matching_domains(state, request, rule.over, rule.selector)
        for rule in request.anti_affinity
        if not rule.weight
    ]
    results += [
        domain(on, rule.over) is None or domain(on, rule.over) != domain(node, rule.over)
        for on, other in state.placed
        for rule in other.anti_affinity
        if not rule.weight and other.project == request.project and matches(rule.selector, request.labels)
    ]
    results += [
        domain(node, rule.over) is not None and skew(state, node, request, rule) <= rule.max_skew
        for rule in request.spread
        if not rule.soft
    ]
    group = request.group
    if group and group.over != "host" and group.policy == "affinity":
        results.append(joins(group.over))
    if group and group.over != "host" and group.policy == "anti-affinity":
        results.append(domain(node, group.over) not in (None, *matching_domains(state, request, group.over)))
    return all(results)


def last_if_unlabelled(state, node, topology_key, value):
    """Score a host without the topology label one point below the worst domain and below an empty domain."""
    if domain(node, topology_key) is not None:
        return value(domain(node, topology_key))
    return min(map(value, [None, *(domain(other, topology_key) for other in state.nodes)])) - 1


def by_taints(_, node, request):
    return -untolerated(node, request).count("PreferNoSchedule")


def by_host_preferences(_, node, request):
    return sum(rule.weight for rule in request.host_preferences if matches(rule.selector, node.labels))


def by_affinity(state, node, request):
    return sum(
        sign * rule.weight * matching_domains(state, request, rule.over, rule.selector).count(domain(node, rule.over))
        for sign, rules in ((1, request.affinity), (-1, request.anti_affinity))
        for rule in rules
        if rule.weight
    )


def by_spread(state, node, request):
    def score(rule):
        counted = matching_domains(state, request, rule.over, rule.selector)
        rest = skew(state, node, request, rule) - counted.count(domain(node, rule.over)) - rule.max_skew
        return last_if_unlabelled(state, node, rule.over, lambda each: -max(0, counted.count(each) + rest))

    return sum(score(rule) for rule in request.spread if rule.soft)


def by_fullness(score):
    def weigh(state, node, request):
        shares = []
        for name in ("VCPU", "MEMORY_MB"):
            has = node.resources[name]
            capacity = int((has.total - has.reserved) * has.allocation_ratio)
            shares.append(min(1, (state.used(node, name) + request.resources[name]) / capacity))
        return 100 * score(shares)

    return weigh


def peak_at_half(shares):
    return statistics.mean(1 - abs(2 * share - 1) for share in shares)


OPTIONS = {
    "allocation_resources": ("VCPU", "MEMORY_MB"),
    "balanced_allocation_resources": ("VCPU", "MEMORY_MB"),
    "utilization_curve": ("0:0", "50:10", "100:0"),
}
PREFERENCE_WEIGHERS = {
    "TaintTolerationWeigher": ("taint_toleration_weight_multiplier", False, by_taints),
    "HostPreferenceWeigher": ("host_preference_weight_multiplier", True, by_host_preferences),
    "InstanceAffinityWeigher": ("instance_affinity_weight_multiplier", False, by_affinity),
    "SpreadWeigher": ("spread_weight_multiplier", False, by_spread),
}
ALLOCATION_WEIGHERS = {
    "LeastAllocatedWeigher": (
        "least_allocated_weight_multiplier",
        True,
        by_fullness(lambda it: 1 - statistics.mean(it)),
    ),
    "MostAllocatedWeigher": ("most_allocated_weight_multiplier", True, by_fullness(statistics.mean)),
    "UtilizationCurveWeigher": ("utilization_curve_weight_multiplier", True, by_fullness(peak_at_half)),
    "BalancedAllocationWeigher": (
        "balanced_allocation_weight_multiplier",
        True,
        by_fullness(lambda it: 1 - abs(it[0] - it[1]) / 2),
    ),
}
