import dataclasses

import msgspec
import pytest
import sqlalchemy as sa

from harness.deployments import host, request, shard
from harness.servers import MariaDB
from shardsched.api import Aggregate, Inventory
from shardsched.cli.main import main
from shardsched.conf import summaries
from shardsched.conf.settings import RuleOptionValue
from shardsched.db.mirror.state import SyncFindings
from shardsched.db.services.processes import ProcessInfo
from shardsched.router.status import warnings
from shardsched.shards.state.framework_cache import FrameworkCache
from shardsched.shards.state.shard_state import ShardState

ROUTE = "[router]\nroutes = ssd\n[route:ssd]\nflavor = ssd.*\nshard = ssd\n"


@pytest.fixture
def cloud(deploy):
    cloud = deploy(config=ROUTE)
    cloud.client.report({"hosts": [host("a"), host("s"), host("t")], "aggregates": [shard("ssd", ["s", "t"])]})
    return cloud


def found(cloud, **options):
    settings = cloud.loaded.settings
    listed = warnings.find(warnings.DeploymentStatus.of(cloud.ledger, settings), settings, **options)
    return [(mistake.kind, mistake.subject) for mistake in listed]


def assert_commands_say(cloud, capsys, text):
    for command in (["status"], ["status", "--format", "json"], ["config", "check"]):
        assert main(cloud.arguments(*command)) == 0
        assert "".join(capsys.readouterr()).count(text) == 1


def announce(cloud, *profiles):
    for number, profile in enumerate(profiles):
        cloud.ledger.processes.renew(str(number), profile)


def test_a_healthy_deployment_has_no_warnings(cloud):
    assert found(cloud) == []


def test_a_small_ledger_has_no_warning_on_any_database(deploy, database_url):
    assert found(deploy(database_url)) == []


class SmallMariaDB(MariaDB):
    def _options(self):
        return [*super()._options(), "--innodb-buffer-pool-size=8M"]


@pytest.fixture
def small_mariadb(mariadb):
    """A server of its own. It depends on `mariadb` to be skipped where that is not installed."""
    with SmallMariaDB() as server:
        yield server


def test_an_account_with_few_privileges_is_warned_of_a_small_buffer_pool(small_mariadb, deploy, capsys):
    cloud = deploy(small_mariadb.new_database("ledger"))
    cloud.client.report({"hosts": [host("a", vcpu=1000)]})
    assert found(cloud) == []
    flavor = {"name": "large", "extra_specs": {f"key{number}": "x" * 250 for number in range(40)}}
    cloud.client.adopt([request(*(f"vm{number}" for number in range(1000)), host="a", flavor=flavor)])
    # The server would otherwise update its statistics a few seconds later.
    cloud.run_sql(sa.text("ANALYZE TABLE claims"))
    cloud.run_sql(sa.text("CREATE USER reader@'127.0.0.1'"))
    cloud.run_sql(sa.text("GRANT SELECT ON ledger.* TO reader@'127.0.0.1'"))
    cloud.database_url = cloud.database_url.replace("root@", "reader@")
    cloud.configure("")
    assert found(cloud) == [("small_buffer_pool", "database")]
    assert_commands_say(cloud, capsys, "buffer pool of 8 MB cannot hold the hosts and claims")


@pytest.mark.parametrize(
    ("config", "expected", "text"),
    [
        ("", [("unreached_shard", "ssd")], "no route reaches the shard ssd"),
        (ROUTE + "fallback = sdd\n", [("empty_shard", "sdd")], "sdd, which has no hosts; did you mean 'ssd'?"),
        (ROUTE.replace("flavor = ssd.*\n", ""), [("unreached_shard", "default")], "reaches the shard default"),
    ],
)
def test_routes_that_do_not_match_the_shards_are_reported(cloud, capsys, config, expected, text):
    cloud.configure(config)
    assert found(cloud) == expected
    assert_commands_say(cloud, capsys, text)


def test_a_host_in_two_shards_is_reported(cloud, capsys):
    cloud.client.report({"aggregates": [shard("gpu", ["t"])]})
    assert found(cloud) == [("host_in_several_shards", "t")]
    assert_commands_say(cloud, capsys, "the host t is in the shards gpu and ssd")


def test_many_hosts_in_two_shards_are_counted_rather_than_listed(cloud, capsys):
    names = [f"h{number}" for number in range(25)]
    cloud.client.report({"hosts": list(map(host, names)), "aggregates": [shard("x", names), shard("y", names)]})
    assert_commands_say(cloud, capsys, "15 more hosts are in several shards")


def test_conflicting_metadata_is_reported(cloud, capsys):
    option = "conf:ram_weight_multiplier"
    aggregates = [shard("ssd", [], **{option: value}) | {"name": f"with{value}"} for value in "12"]
    cloud.client.report({"aggregates": aggregates})
    assert found(cloud) == [("bad_conf_metadata", "ssd")]
    assert_commands_say(cloud, capsys, f"'with1' and aggregate 'with2' disagree on {option}")


def test_a_worker_logs_a_problem_in_the_metadata_only_when_it_appears(cloud, caplog):
    rules = cloud.loaded.settings.rules
    state = ShardState("ssd", cloud.ledger.shard_view("ssd"), rules, FrameworkCache(), None)

    def count_after_setting(second_value):
        values = {"first": "1", "second": second_value}
        aggregates = [shard("ssd", [], **{"conf:max_attempts": it}) | {"name": name} for name, it in values.items()]
        cloud.client.report({"aggregates": aggregates})
        caplog.clear()
        state.refresh()
        return caplog.text.count("disagree on conf:max_attempts")

    assert count_after_setting("2") == 1
    state.reconfigure(dataclasses.replace(rules, shards={"ssd": {"host_subset_size": RuleOptionValue(2, "a reload")}}))
    assert [count_after_setting(value) for value in "2312"] == [0, 0, 0, 1]
    assert state.engine().rules.host_subset_size == 2


def test_an_invalid_shard_name_in_the_ledger_is_reported(cloud, capsys):
    cloud.ledger.apply_inventory_report(Inventory(aggregates=(Aggregate("rack", ("a",), {"shard": "Big Ones"}),)))
    assert found(cloud) == [("bad_shard_name", "rack")]
    assert_commands_say(cloud, capsys, "'Big Ones' is not a shard name")


def test_the_mirrors_warnings_are_reported(cloud, capsys):
    mirror = cloud.ledger.mirror
    mirror.finish_pass(mirror.begin_pass(mirror.acquire_lease()), SyncFindings(warnings=("'SSD' is not a shard name",)))
    assert found(cloud) == [("bad_in_nova", "nova")]
    assert_commands_say(cloud, capsys, "'SSD' is not a shard name")


def test_settings_are_compared_between_peers_and_versions_between_all_processes(cloud, capsys):
    def worker(name, machine, size):
        return ProcessInfo("worker", machine, {"host_subset_size": size, "topic": "t"}, shard=name, pid=1)

    sound = worker("ssd", "m1", "1"), worker("default", "m2", "5")
    announce(cloud, *sound)
    assert found(cloud) == []
    announce(cloud, *sound, worker("ssd", "m3", "2"))
    assert found(cloud) == [("settings_differ", "ssd")]
    assert_commands_say(cloud, capsys, "host_subset_size is 1 on m1 (pid 1), but 2 on m3 (pid 1)")
    announce(cloud, *sound, msgspec.structs.replace(worker("ssd", "m3", "1"), version="9.9"))
    assert found(cloud) == [("versions_differ", "processes")]
    assert_commands_say(cloud, capsys, "9.9 on m3 (pid 1)")
    announce(cloud, *sound, ProcessInfo("router", "m4", {"topic": "other"}))
    assert found(cloud) == [("settings_differ", "processes")]


def test_status_without_configured_routes_uses_those_of_the_running_routers(cloud):
    announce(cloud, ProcessInfo("router", "m", {}, routes=warnings.route_shards(cloud.loaded.settings.router.routes)))
    cloud.configure("")
    assert found(cloud, use_running_routes=True) == []


@pytest.mark.parametrize(("name", "value"), [("api_token", "{}"), ("endpoint", "https://me:{}@inventory/")])
def test_a_plugins_credential_is_compared_but_not_shown(name, value):
    one, other = (summaries.format_value(name, value.format(secret)) for secret in ("hunter2", "hunter3"))
    assert one != other
    assert "hunter" not in one


def test_a_dead_cell_and_a_mirror_without_a_sync_process_are_reported(cloud):
    mirror = cloud.ledger.mirror
    owner = mirror.acquire_lease()
    mirror.finish_pass(mirror.begin_pass(owner), SyncFindings(dead_cells={"c2": "the cell c2, which does not answer"}))
    mirror.release_lease(owner)
    assert found(cloud) == [("dead_cell", "c2")]
    announce(cloud, ProcessInfo("worker", "m", {}, {}, "ssd"))
    assert found(cloud) == [("stale_mirror", "nova"), ("dead_cell", "c2")]
