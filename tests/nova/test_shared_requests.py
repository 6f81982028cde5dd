"""Plans translate alike RequestSpecs only once, but each server still follows its own project's and group's rules."""

import pytest

from stack.fleet import Aggregate, Host, Instance, uuid_of
from stack.rpc import primitive_of, request_spec, server_group
from stack.shardsched_service import Shardsched
from stack.stored_servers import delete_stored, store_specs

SIZE = {"VCPU": 2, "MEMORY_MB": 2048, "DISK_GB": 20}
RED, BLUE = "a" * 32, "b" * 32
# With either of these, a project may use only the hosts of its own aggregate.
BY_FILTER = {"filter_scheduler": {"enabled_filters": "ComputeFilter,AggregateMultiTenancyIsolation"}}
BY_PREFILTER = {"scheduler": {"limit_tenants_to_placement_aggregate": True}}


@pytest.fixture(scope="module")
def seeded(fleet):
    group = server_group("soft-anti-affinity")
    spread = {"project_id": RED, "instance_group": group, "scheduler_hints": {"shardsched:spread": ["rack"]}}
    specs = {
        "red1": {name: request_spec(project_id=project) for name, project in (("red", RED), ("stray", BLUE))},
        "red2": {name: request_spec(**spread) for name in ("member-1", "member-2")},
        "red3": {},
        "blue1": {"blue": request_spec(project_id=BLUE)},
    }
    hosts = [
        Host(host, instances=[Instance(uuid_of(name), SIZE, spec.project_id) for name, spec in on_host.items()])
        for host, on_host in specs.items()
    ]
    aggregates = [
        Aggregate("red", ["red1", "red2", "red3"], {"filter_tenant_id": RED}),
        Aggregate("blue", ["blue1"], {"filter_tenant_id": BLUE}),
        Aggregate("r1", ["red1", "red2", "blue1"], {"shardsched:label:rack": "r1"}),
        Aggregate("r2", ["red3"], {"shardsched:label:rack": "r2"}),
    ]
    fleet.seed(hosts, aggregates)
    delete_stored(fleet)
    by_name = {name: spec for on_host in specs.values() for name, spec in on_host.items()}
    for name, spec in by_name.items():
        spec.instance_uuid = uuid_of(name)
    store_specs(fleet, map(primitive_of, by_name.values()))
    yield fleet
    delete_stored(fleet)


@pytest.mark.parametrize(
    ("settings", "rule"),
    [(BY_PREFILTER, "tenant"), pytest.param(BY_FILTER, "AggregateMultiTenancyIsolation", marks=pytest.mark.slow)],
)
def test_rebalance_moves_only_the_servers_that_break_a_rule_of_their_project_or_group(seeded, settings, rule):
    with Shardsched(seeded, settings=settings) as ours:
        rows = ours.rows("rebalance", "--no-pack")
    first_member = min(map(uuid_of, ("member-1", "member-2")))
    assert [(row["instance"], row.get("to"), row["reason"]) for row in rows] == [
        (uuid_of("stray"), "blue1", rule),
        (first_member, "red3", "spread"),
    ]
