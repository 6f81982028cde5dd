"""A simple, slow implementation of the placement rules, which shares no code with the engine."""

from collections import Counter

from harness import reference_constraints as constraints


class Reference:
    def __init__(self, nodes, rules):
        self.nodes, self.rules = nodes, rules
        self.placed = []

    def add(self, node, request):
        self.placed.append((node, request))

    def used(self, node, name):
        return sum(request.resources.get(name, 0) for on, request in self.placed if on.id == node.id)

    def instances(self, node):
        return sum(on.id == node.id for on, _ in self.placed)

    def members(self, request):
        def identity(of):
            return of.group and (of.project, of.group.name)

        return Counter(on.host for on, other in self.placed if request.group and identity(other) == identity(request))

    def passing(self, request):
        return [node for node in self.nodes if all(check(self, node, request) for check in CHECKS)]

    def scores(self, request):
        nodes = self.passing(request)
        totals = dict.fromkeys((node.id for node in nodes), 0.0)
        for name in {*self.rules.weighers, *constraints.PREFERENCE_WEIGHERS} if nodes else ():
            option, has_minval, weigh = WEIGHERS[name]
            raw = {node.id: weigh(self, node, request) for node in nodes}
            if has_minval:
                raw = {key: max(value, 0) for key, value in raw.items()}
            low, high = 0 if has_minval else min(raw.values()), max(raw.values())
            for node in nodes if high != low else ():
                totals[node.id] += self.number(node, option, float) * (raw[node.id] - low) / (high - low)
        return totals

    def can_place(self, request, count):
        """Return whether `count` instances fit, by trying every assignment."""
        if not count:
            return True
        for node in self.passing(request):
            self.add(node, request)
            rest_fit = self.can_place(request, count - 1)
            self.placed.pop()
            if rest_fit:
                return True
        return False

    def number(self, node, key, kind):
        try:
            return min(kind(value) for value in node.metadata.get(key, ()))
        except ValueError:
            return self.rules.options[key]


def meets_requirements(_, node, request):
    return (
        node.enabled
        and request.host in (None, node.host)
        and node.host not in request.exclude
        and (request.zone is None or request.zone in node.metadata.get("availability_zone", ()))
        and all(trait in node.traits for trait in request.traits.required)
        and not any(trait in node.traits for trait in request.traits.forbidden)
    )


def fits(state, node, request):
    for name, amount in request.resources.items():
        has = node.resources.get(name)
        if amount == 0:
            continue
        if has is None or amount < has.min_unit or amount > (has.max_unit or has.total) or amount % has.step_size:
            return False
        if state.used(node, name) + amount > (has.total - has.reserved) * has.allocation_ratio:
            return False
    return True


def is_not_overfull(state, node, _):
    def capacity(name):
        has = node.resources.get(name)
        return (has.total - has.reserved) * has.allocation_ratio if has else 0

    return all(state.used(node, name) <= capacity(name) for _, request in state.placed for name in request.resources)


def passes_group(state, node, request):
    if request.group is None:
        return True
    members = state.members(request)
    if request.group.policy == "affinity" and request.group.over == "host" and members and node.host not in members:
        return False
    limit = request.group.max_per_host or (1 if request.group.policy == "anti-affinity" else float("inf"))
    return members[node.host] < limit


def values(node, key):
    return [item.strip() for value in node.metadata.get(key, ()) for item in value.split(",")]


def meets(value, spec):
    if spec.startswith(">= "):
        return value.isdigit() and int(value) >= int(spec[3:])
    if spec.startswith("<or> "):
        return value in spec.replace("<or>", "").split()
    return value == spec


def passes_filters(state, node, request):
    tenants = [item for key in node.metadata if key.startswith("filter_tenant_id") for item in values(node, key)]
    flavors = values(node, "instance_type")
    specs = {
        key.replace("aggregate_instance_extra_specs:", ""): spec for key, spec in request.flavor.extra_specs.items()
    }
    results = {
        "NumInstancesFilter": state.instances(node) < state.rules.options["max_instances_per_host"],
        "AggregateNumInstancesFilter": state.instances(node) < state.number(node, "max_instances_per_host", int),
        "AggregateMultiTenancyIsolation": not tenants or request.project in tenants,
        "AggregateTypeAffinityFilter": not flavors or request.flavor.name in flavors,
        "AggregateInstanceExtraSpecsFilter": all(
            ":" in key or any(meets(value, spec) for value in values(node, key)) for key, spec in specs.items()
        ),
    }
    return all(results[name] for name in state.rules.filters)


def unused(name, *, overcommit=False):
    def weigh(state, node, _):
        has = node.resources.get(name)
        ceiling = has.total * (has.allocation_ratio if overcommit else 1) - has.reserved if has else 0
        return ceiling - state.used(node, name)

    return weigh


def soft(policy, sign):
    def weigh(state, node, request):
        if not request.group or request.group.policy != policy:
            return 0
        members = constraints.matching_domains(state, request, request.group.over)
        return constraints.last_if_unlabelled(state, node, request.group.over, lambda it: sign * members.count(it))

    return weigh


CHECKS = (
    meets_requirements,
    fits,
    is_not_overfull,
    passes_group,
    passes_filters,
    constraints.passes_labels,
    constraints.passes_affinity_and_spread,
)
FILTERS = (
    "NumInstancesFilter",
    "AggregateNumInstancesFilter",
    "AggregateMultiTenancyIsolation",
    "AggregateTypeAffinityFilter",
    "AggregateInstanceExtraSpecsFilter",
)
WEIGHERS = {
    **constraints.PREFERENCE_WEIGHERS,
    **constraints.ALLOCATION_WEIGHERS,
    "RAMWeigher": ("ram_weight_multiplier", True, unused("MEMORY_MB")),
    "CPUWeigher": ("cpu_weight_multiplier", True, unused("VCPU", overcommit=True)),
    "DiskWeigher": ("disk_weight_multiplier", True, unused("DISK_GB")),
    "NumInstancesWeigher": ("num_instances_weight_multiplier", False, lambda state, node, _: state.instances(node)),
    "ServerGroupSoftAffinityWeigher": ("soft_affinity_weight_multiplier", False, soft("soft-affinity", 1)),
    "ServerGroupSoftAntiAffinityWeigher": (
        "soft_anti_affinity_weight_multiplier",
        False,
        soft("soft-anti-affinity", -1),
    ),
}
