"""Tests the advice for isolated shards in the cases that tests/nova/test_isolated_shards.py does not run."""

from shardsched.adapters.nova.check.stock_commands import StockIsolationCheck
from shardsched.conf.settings import Route, StockSettings
from shardsched.model.hosts.inventory import Aggregate

PROJECTS = tuple(str(digit) * 32 for digit in range(8))


def isolated(shard, hosts=("a",), **metadata):
    return Aggregate(shard, hosts, {"shard": shard, "shardsched:isolated": "true", **metadata})


def advice(aggregates, *matches, fallback=(), **stock):
    routes = [Route(f"r{number}", match, ("x",), fallback) for number, match in enumerate(matches)]
    return list(StockIsolationCheck(aggregates, routes, StockSettings(**stock), {}, lambda host: [host]).findings())


def test_a_trait_that_the_route_already_matches_is_only_required_on_the_aggregate():
    [found] = advice([isolated("x")], {"traits": ("CUSTOM_A",)})
    assert found.commands == ("openstack aggregate set --property trait:CUSTOM_A=required -- x",)
    assert found.nova_conf == {"scheduler": {"enable_isolated_aggregate_filtering": "true"}}


def test_an_aggregate_that_has_the_key_needs_only_the_filter():
    [found] = advice([isolated("x", filter_tenant_id="p")], {"project": ("p",)}, enabled_filters=("ComputeFilter",))
    assert found.commands == ()
    assert found.nova_conf == {"filter_scheduler": {"enabled_filters": "ComputeFilter,AggregateMultiTenancyIsolation"}}


def test_projects_are_split_over_keys_that_nova_can_store_and_read():
    [found] = advice([isolated("x")], {"project": PROJECTS})
    assert f"filter_tenant_id={','.join(PROJECTS[:7])} --property filter_tenant_id1={PROJECTS[7]} " in found.commands[0]
    [found] = advice([isolated("x")], {"project": PROJECTS}, limit_tenants_to_placement_aggregate=True)
    assert found.commands[0].count("--property") == 8


def test_a_shard_that_stock_cannot_close_gets_a_note_and_no_commands():
    for routes, note in (([{"project": ("p*",)}], "No command can close"), ([], "No route leads")):
        [found] = advice([isolated("x")], *routes)
        assert (found.commands, found.nova_conf, found.notes[0][: len(note)]) == ((), {}, note)


def test_a_host_in_two_isolated_shards_is_not_removed_from_both():
    findings = advice([isolated("x"), isolated("y")], {"traits": ("CUSTOM_A",)})
    assert not any("remove" in command for found in findings for command in found.commands)
    assert findings[0].notes == ("Remove the host 'a' from either this shard or the shard y.",)


def test_the_notes_say_what_the_commands_leave_undone():
    [found] = advice([isolated("x")], {"image": ("win*",)}, fallback=("default",))
    assert found.notes[0].startswith("Give the route r0 flavors or images of its own")
    assert any("routed to default" in note for note in found.notes)
