"""On generated provider trees, shardsched finds the same hosts as Placement, and an allocation that Placement lists."""

import copy
import random
from collections import Counter

import pytest
from differential.provider_cases import as_query_string, make_case, make_fleet, without_each_feature
from msgspec.structs import replace

from shardsched.adapters.nova.request_spec.provider_queries import as_allocation_request, useful_sharing_providers
from shardsched.adapters.nova.request_spec.translation import NOVA_WAIVERS
from shardsched.conf import rules
from shardsched.constraints.registry import CONSTRAINTS
from shardsched.engine.framework.cycle import Engine
from shardsched.engine.framework.profile import Framework
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.fleet import ShardDelta
from shardsched.model.hosts.plan import Plan
from shardsched.model.requests.overrides import Overrides
from shardsched.model.requests.request import Request, Traits
from stack.clients import ApiError
from stack.fleet import uuid_of
from stack.mirrored import Mirrored
from stack.provider_trees import add_providers

TREES = 8
FEATURES = 15


class Solver:
    """The mirror of the fleet in a worker's table. `change` rewrites each inventory, to take a feature away."""

    def __init__(self, mirror, change=None, *, shares=True):
        delta, overview = mirror.ledger.shard_view("default").refresh(), mirror.cloud.overview()
        self._non_root, self._sharing = overview.non_root_classes, overview.sharing_providers if shares else ()
        nodes = tuple(with_inventories(node, change) for node in delta.nodes) if change else delta.nodes
        hosts = HostTable()
        hosts.apply(ShardDelta(nodes, copy.deepcopy(delta.usage)))
        framework = Framework(rules.resolve(mirror.settings.rules, "default", ()).rules, CONSTRAINTS)
        self._nodes, self._engine = nodes, Engine("default", hosts, framework)

    def request(self, case):
        totals = sum((Counter(dict(group.resources)) for group in case.query.groups), Counter())
        on_root = {name: amount for name, amount in totals.items() if name not in self._non_root}
        queries = (replace(case.query, root_classes=frozenset(on_root)),)
        overrides = Overrides(
            "hold",
            waivers=NOVA_WAIVERS,
            provider_queries=queries,
            provider_suffixes=tuple(map(str, range(1, len(case.query.groups)))),
            sharing_providers=useful_sharing_providers(queries, self._sharing),
        )
        return Request(("vm",), on_root, traits=Traits(case.root_required, case.root_forbidden), overrides=overrides)

    def hosts(self, case):
        passing = self._engine.passing_nodes(self.request(case))
        return {node.uuid for node, passes in zip(self._nodes, passing, strict=True) if passes}

    def allocations(self, case):
        """Return the allocation requests on the chosen host and its alternates."""
        request = self.request(case)
        if not isinstance(plan := self._engine.decide(request), Plan):
            return []
        self._engine.withdraw(plan)
        chosen = plan.selections[0].assignment.allocations
        return [as_allocation_request(each, request.overrides.provider_suffixes) for each in chosen]


def with_inventories(node, change):
    children = (replace(it, resources=tuple((k, change(v)) for k, v in it.resources)) for it in node.children)
    return replace(node, resources={k: change(v) for k, v in node.resources.items()}, children=tuple(children))


def in_order(candidate):
    return candidate | {"mappings": {suffix: sorted(uuids) for suffix, uuids in candidate["mappings"].items()}}


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("fleets", "queries", "min_answered", "min_decided"),
    [
        pytest.param(6, 80, 400, 2, id="48 trees"),
        pytest.param(250, 12, 2000, 20, id="2000 trees", marks=pytest.mark.slow),
    ],
)
def test_the_hosts_are_placements_and_each_allocation_is_one_of_its_candidates(
    fleet, tmp_path, fleets, queries, min_answered, min_decided
):
    decided, answered, compared = Counter(), 0, 0
    for seed in range(fleets):
        rng = random.Random(seed)
        hosts, providers = make_fleet(rng, TREES)
        fleet.seed(hosts)
        add_providers(fleet, providers)
        # Every host is an alternate, so that the allocation on each of them is compared.
        settings = {"scheduler": {"max_attempts": TREES}}
        with Mirrored(fleet, tmp_path, f"sqlite:///{tmp_path}/{seed}.db", settings) as mirror:
            mirror.run_pass()
            ours = Solver(mirror)
            in_other_clouds = {
                "units": Solver(mirror, lambda it: replace(it, min_unit=1, max_unit=99, step_size=1)),
                "ratios": Solver(mirror, lambda it: replace(it, allocation_ratio=1.0)),
                "sharing": Solver(mirror, shares=False),
            }
        roots = {uuid_of(host.name) for host in hosts}
        for case in (make_case(rng, providers) for _ in range(queries)):
            query = as_query_string(case)
            try:
                listed = fleet.placement.get(f"/allocation_candidates?{query}")["allocation_requests"]
            except ApiError as error:
                # Placement fails with a KeyError on some queries that use a sharing provider inside another tree.
                if error.status != 500:
                    raise
                continue
            answered += 1
            expected = roots & {uuid for candidate in listed for uuid in candidate["allocations"]}
            assert ours.hosts(case) == expected, f"fleet {seed}: {query}"
            allocations, candidates = ours.allocations(case), list(map(in_order, listed))
            assert len(allocations) == len(expected)
            assert [each for each in allocations if each not in candidates] == [], f"fleet {seed}: {query}"
            compared += len(allocations)
            decided.update(name for name, other in without_each_feature(case) if ours.hosts(other) != expected)
            decided.update(name for name, other in in_other_clouds.items() if other.hosts(case) != expected)
    print(f"{answered} queries, {compared} allocations; decided by {dict(decided)}")
    assert (len(decided), answered >= min_answered, compared >= min_answered) == (FEATURES, True, True)
    assert min(decided.values()) >= min_decided, decided
