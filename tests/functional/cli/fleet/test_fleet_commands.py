import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from shardsched.db.schema import claims

pytestmark = pytest.mark.usefixtures("fleet")

ON_SMALL = [{"instances": ["a"], "resources": {"VCPU": 4}, "host": "small"}]


def hosts(run, field):
    return {row["name"]: row[field] for row in run("host list --format json").rows}


def aggregates(run):
    return {each.pop("name"): each for each in run("inventory dump --format json").rows[0]["aggregates"]}


@pytest.mark.parametrize("form", ["yaml", "json"])
def test_a_dump_makes_the_same_fleet_in_another_database(run, form):
    run("host disable small")
    dumped = run(f"inventory dump --format {form}").out
    Path("other.conf").write_text("[database]\nconnection = sqlite:///other.db\n")
    assert run("--config-file other.conf inventory load", file=dumped).status == 0
    assert run("--config-file other.conf host list -f json").rows == run("host list -f json").rows
    assert run(f"inventory dump --config-file other.conf --format {form}").out == dumped


def test_a_csv_dump_says_what_it_leaves_out_and_loading_it_changes_nothing(run):
    dumped = run("inventory dump --format csv")
    assert "CSV cannot hold the metadata of these aggregates: 'fast'" in dumped.err
    assert run("inventory load -f json", file=dumped.out).rows[0]["changed"] == 0


def test_a_csv_row_changes_only_its_own_host(run):
    run("inventory load", file="name,VCPU,shard,aggregates\nssd-2,8,ssd,fast\ngpu-1,8,gpu,\n")
    run("inventory load", file="name;VCPU;shard\ngpu-2;8;gpu\n")
    assert aggregates(run) == {
        "fast": {"hosts": ["ssd-1", "ssd-2"], "metadata": {"shard": "ssd", "availability_zone": "az1"}},
        "gpu": {"hosts": ["gpu-1", "gpu-2"], "metadata": {"shard": "gpu"}},
    }
    moved = run("inventory load", file="name,VCPU,shard\nssd-2,8,gpu\ngpu-1,8,\n")
    assert "availability_zone" in moved.err
    run("inventory load", file="name,VCPU\ngpu-2,16\n")
    shards = hosts(run, "shard")
    assert [shards[name] for name in ("ssd-1", "ssd-2", "gpu-1", "gpu-2")] == ["ssd", "gpu", "default", "gpu"]


NEW_HOST = "hosts: [{name: new, resources: {VCPU: 1}}]\naggregates:\n- name: x\n"


@pytest.mark.parametrize(
    ("file", "line", "cause"),
    [
        (NEW_HOST + "  hosts:\n  - new\n  - smal\n", 6, "did you mean 'small'"),
        (NEW_HOST + "  metadata:\n    shard: x\n    conf:ram_weight_multiplier: lots\n", 6, "'lots'"),
        ("name,VCPU,shard,aggregates\nnew,1,,\nnewer,1,gpu,fast\n", 3, "in the shard ssd"),
    ],
)
def test_an_error_found_by_the_ledger_names_its_line_and_changes_nothing(run, file, line, cause):
    before = run("inventory dump").out
    ran = run("inventory load", file=file)
    assert (ran.status, ran.out) == (2, "")
    assert f"input, line {line}: " in ran.err
    assert cause in ran.err
    assert run("inventory dump").out == before


def test_hosts_can_be_disabled_enabled_and_removed(run):
    run("schedule", file=ON_SMALL)
    assert run("host disable small large").status == 0
    assert run("host enable large").status == 0
    assert run("host disable large ssd1").status == 2
    assert hosts(run, "enabled") == {"small": False, "large": True, "ssd-1": True}
    assert run("host remove small large").status == 1
    assert run("host remove large gone -f json").rows[0]["unknown"] == ["gone"]
    assert hosts(run, "instances") == {"small": 1, "ssd-1": 0}


def test_host_list_shows_usage_and_can_filter_by_shard(run):
    run("schedule", file=ON_SMALL)
    assert run("host list").out.splitlines()[2].split()[:6] == ["small", "default", "enabled", "1", "4/4", "100%"]
    assert [row["name"] for row in run("host list --shard ssd -f json").rows] == ["ssd-1"]
    assert "did you mean 'ssd'" in run("host list --shard sssd").err


def test_names_are_shown_whole_and_as_text(run):
    name = "[bold red]:smile:" + "x" * 200 + "\u202e"
    run("inventory load", file=[{"hosts": [{"name": name, "resources": {"VCPU": 1}}]}])
    assert name[:-1] + "\\u202e " in run("host list").out
    assert name in hosts(run, "shard")


def test_status_has_a_row_per_shard_and_is_no_failure_without_workers(run):
    run("schedule", file=ON_SMALL)
    ran = run("status --format json")
    assert [
        (row["shard"], row["hosts"], row["workers"], row["capacity"]["VCPU"], row["used"]["VCPU"]) for row in ran.rows
    ] == [
        ("default", 2, 0, 20, 4),
        ("ssd", 1, 0, 8, 0),
    ]
    table = run("status")
    assert (ran.status, table.status) == (0, 0)
    assert "4/20  20%" in table.out


def test_audit_passes_a_shrunken_host_and_fails_a_damaged_ledger(run):
    run("schedule", file=ON_SMALL)
    run("inventory load", file="name,VCPU\nsmall,2\n")
    noticed = run("audit")
    assert noticed.status == 0
    assert "notice" in noticed.out.splitlines()[1]
    with closing(sqlite3.connect("data/shardsched/shardsched.sqlite")) as database, database:
        database.execute(f"DELETE FROM {claims.name}")
    failed = run("audit --format json")
    assert (failed.status, failed.rows[0]["faults"]) == (1, 1)


@pytest.mark.usefixtures("fleet")
def test_a_plugin_that_cannot_be_built_fails_the_config_check_but_not_requests_if_set_in_metadata(run):
    sent = [{"instances": ["a"], "resources": {"VCPU": 1}, "host": "ssd-1"}]
    run("inventory load", file="aggregates: [{name: x, metadata: {shard: ssd, 'conf:plugins': HTTPExtender}}]")
    assert (run("schedule", file=sent).status, run("config check").status) == (0, 2)
    Path("shardsched.conf").write_text("[filter_scheduler]\nplugins = HTTPExtender\n")
    ran = run("schedule", file=sent)
    assert (ran.status, "set extender_url" in ran.err, "Traceback" in ran.err) == (2, True, False)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--host small --host ssd-1", ["small", "ssd-1"]),
        ("--aggregate fast", ["ssd-1"]),
        ("--zone az1", ["ssd-1"]),
        ("--zone az1 --host small", []),
    ],
)
def test_hosts_and_allocations_are_selected_by_host_aggregate_and_zone(run, options, expected):
    run("adopt", file=[{"instances": [name], "resources": {"VCPU": 1}, "host": name} for name in hosts(run, "name")])
    assert [row["name"] for row in run(f"host list -f json {options}").rows] == expected
    assert [row["host"] for row in run(f"allocations -f json {options}").rows] == expected


def test_a_filter_that_names_nothing_is_an_error(run):
    for option, typo, name in (("host", "smal", "small"), ("aggregate", "fats", "fast"), ("zone", "az9", "az1")):
        ran = run(f"allocations --{option} {typo}")
        assert (ran.status, ran.err) == (
            2,
            f"error: --{option}: no {option} is named {typo!r}; did you mean {name!r}?\n",
        )


def test_an_inventory_that_lists_nothing_is_a_warning(run):
    assert "lists no hosts" in run("inventory load", file="hosts: []").err


def test_a_misspelt_shard_key_is_a_warning(run):
    assert "did you mean 'shard'" in run("inventory load", file="aggregates: [{name: x, metadata: {Shrad: ssd}}]").err


def test_a_database_only_command_does_not_run_the_queue_while_routers_are_running(run, deploy):
    cloud = deploy()
    cloud.client.submit([{"instances": ["a"], "resources": {"VCPU": 1}}])
    assert cloud.ledger.queue.try_lead("a router", is_leading=False)
    assert run("inventory load", "--config-file", str(cloud.config_file), file="name,VCPU\nh,8\n").status == 0
    assert cloud.placed() == {}
