"""Measured load from agents' reports: LoadFilter, LoadWeigher, `host load` and `rebalance --level`."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest
import sqlalchemy as sa

from harness.deployments import host, request

PLUGINS = "[filter_scheduler]\nenabled_filters = LoadFilter\nweight_classes = LoadWeigher\n"
SIZE = {"VCPU": {"total": 8, "allocation_ratio": 8}, "MEMORY_MB": 16384}


class Cloud:
    """Three hosts with 8 CPUs each. Time passes by making the stored samples older."""

    def __init__(self, run, folder):
        self.run, self.url = run, f"sqlite:///{folder / 'ledger.db'}"
        self.configure(PLUGINS)
        assert run("db sync").status == 0
        assert run("inventory load", file=[{"hosts": [host(name, resources=SIZE) for name in "abc"]}]).status == 0

    def configure(self, text):
        Path("shardsched.conf").write_text(f"[database]\nconnection = {self.url}\n{text}")

    def report(self, **hosts):
        """Each host has its busy CPUs, or else those of each of its instances."""
        samples = []
        for name, cpus in hosts.items():
            instances = {key: {"cpus": value} for key, value in cpus.items()} if isinstance(cpus, dict) else {}
            total = sum(cpus.values()) if isinstance(cpus, dict) else cpus
            samples.append({"host": name, "cpus": total, "memory_mb": 1024, "instances": instances})
        ran = self.run("inventory load", file=[{"load": samples}])
        assert ran.status == 0, ran.err

    def age(self, seconds):
        with sa.create_engine(self.url, poolclass=sa.NullPool).begin() as connection:
            for row in connection.exec_driver_sql("SELECT node_id, history FROM node_loads").all():
                history = json.loads(row.history)
                history["since"] -= seconds
                for entry in (*history["instances"].values(), *history["departures"]):
                    entry[0] -= seconds
                connection.exec_driver_sql(
                    "UPDATE node_loads SET measured_at = measured_at - ?, expires_at = expires_at - ?, history = ?"
                    " WHERE node_id = ?",
                    (seconds, seconds, json.dumps(history), row.node_id),
                )

    def watch(self, minutes, **hosts):
        for _ in range(minutes // 4):
            self.age(240)
            self.report(**hosts)

    def adopt(self, name, *instances, vcpu=4):
        assert self.run("adopt", file=[request(*instances, vcpu=vcpu, host=name)]).status == 0

    def boot(self, *instances, **fields):
        rows = self.run("schedule -f json", file=[request(name, **fields) for name in instances]).rows
        return [row["placements"][0]["host"] if row["status"] == "placed" else row["message"] for row in rows]

    def level(self, *options):
        ran = self.run("rebalance --level -f json", *options)
        assert ran.status == 0, ran.err
        return [(move["instance"], move["to"]) for move in ran.rows]


@pytest.fixture
def cloud(run, tmp_path):
    return Cloud(run, tmp_path)


def test_the_idlest_host_is_chosen_although_it_has_the_most_allocations(cloud):
    cloud.adopt("b", "idle", vcpu=40)
    cloud.report(a=5, b=1, c=3)
    assert cloud.boot("x") == ["b"]
    cloud.configure("")
    assert cloud.boot("y") != ["b"]


def test_a_hot_host_is_refused_until_it_cools_and_the_limit_can_be_raised(cloud):
    cloud.report(a=7.5)
    assert "LoadFilter removed the last host: each uses at least 90% of its CPUs" in cloud.boot("x", host="a")[0]
    cloud.configure(PLUGINS + "max_cpu_load = 0.95\n")
    assert cloud.boot("x", host="a") == ["a"]
    cloud.configure(PLUGINS)
    cloud.report(a=2)
    assert cloud.boot("y", host="a") == ["a"]


def test_explain_gives_a_hot_hosts_load_with_its_recent_placements(cloud):
    cloud.report(a=6)
    cloud.adopt("a", "recent", vcpu=8)
    ran = cloud.run("explain --host a", file=[request("x")])
    assert ran.status == 1
    assert re.search(r"LoadFilter +it uses 100% of its CPUs and \d+% of its memory, counting recent", ran.out)
    assert "the limits are 90% and 95%" in " ".join(ran.out.split())
    assert cloud.run("explain --host b", file=[request("x")]).status == 0


def test_a_host_that_is_short_of_memory_is_hot(cloud):
    cloud.run("inventory load", file=[{"load": [{"host": "a", "cpus": 0, "memory_mb": 16000}]}])
    assert "LoadFilter" in cloud.boot("x", host="a")[0]


def test_a_burst_is_spread_and_counts_as_load_until_it_has_warmed_up(cloud):
    cloud.report(a=0.1, b=2.15, c=2.2)
    assert Counter(cloud.boot(*"rstuvwxy", vcpu=4)) == {"a": 4, "b": 2, "c": 2}
    cloud.adopt("a", "big", vcpu=16)
    for _ in range(2):
        cloud.watch(4, a=0.1)
        assert "LoadFilter" in cloud.boot("z", host="a")[0]
    cloud.watch(4, a=0.1)
    assert cloud.boot("z", host="a") == ["a"]


def test_stale_load_falls_back_to_allocations(cloud):
    cloud.adopt("b", "idle-1", vcpu=40)
    cloud.adopt("c", "idle-2", vcpu=20)
    cloud.report(a=8, b=0, c=1)
    assert cloud.boot("x") == ["b"]
    cloud.age(301)
    assert cloud.boot("y") == ["a"]


def test_host_load_lists_fresh_stale_and_missing_hosts(cloud):
    cloud.report(b=8)
    cloud.age(400)
    cloud.report(a=2)
    rows = cloud.run("host load -f json").rows
    assert [(row["name"], row["state"], row["cpu"]) for row in rows] == [
        ("a", "fresh", 0.25),
        ("b", "stale", 1),
        ("c", "missing", None),
    ]
    assert "25%" in cloud.run("host load").out


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"host": "aa"}, "no host is named 'aa'"),
        ({"cpus": -1}, "load[1].cpus: expected a number from 0"),
        ({"cpus": "NaN"}, "load[1].cpus: expected a number"),
        ({"memory_mb": None}, "'memory_mb' is missing"),
        ({"instances": {"x": {"cpu": 1}}}, "did you mean 'cpus'"),
        ({"host": "b"}, "'b' is listed twice"),
    ],
)
def test_a_bad_sample_is_refused_and_nothing_of_its_report_is_stored(cloud, sample, message):
    good = {"host": "b", "cpus": 1, "memory_mb": 1}
    ran = cloud.run("inventory load", file=[{"hosts": [host("d")], "load": [good, good | {"host": "a"} | sample]}])
    assert (ran.status, message in ran.err) == (2, True), ran.err
    assert [row["state"] for row in cloud.run("host load -f json").rows] == ["missing"] * 3


def test_a_host_that_stays_hot_is_relieved_once_and_the_instance_does_not_move_back(cloud):
    cloud.adopt("a", "busy", "half", "idle")
    cloud.adopt("b", *"stuvwxyz")
    cloud.adopt("c", "other")
    hot = {"a": {"busy": 4, "half": 3.5, "idle": 0.1}, "b": 0.5, "c": 4}
    cloud.watch(32, **hot)
    assert cloud.level() == []
    cloud.watch(36, **hot)
    assert cloud.level("--apply") == [("half", "b")]
    assert cloud.level() == []
    assert cloud.run("confirm", "half").status == 0
    # The first sample after the move still includes the instance.
    cloud.watch(4, **hot | {"a": 7.6})
    assert cloud.level() == []
    cloud.watch(72, a={"busy": 4, "idle": 0.1}, b=4, c=4)
    assert cloud.level() == []


def test_a_spike_a_host_that_has_cooled_and_uneven_load_move_nothing(cloud):
    cloud.adopt("a", "x", "y")
    cloud.adopt("b", "v", "w")
    cloud.watch(64, a={"x": 2, "y": 2}, b={"v": 4, "w": 4}, c=0)
    cloud.watch(4, a={"x": 4, "y": 4}, b={"v": 2, "w": 2}, c=0)
    assert cloud.level() == []


def test_a_spike_in_the_first_sample_after_an_outage_moves_nothing(cloud):
    cloud.adopt("a", "x", "y")
    cloud.watch(64, a={"x": 2, "y": 2}, b=0, c=0)
    cloud.age(7200)
    cloud.report(a={"x": 4, "y": 4}, b=0, c=0)
    assert cloud.level() == []
    cloud.watch(20, a={"x": 4, "y": 4}, b=0, c=0)
    assert len(cloud.level()) == 1


def test_an_absurd_sample_does_not_keep_new_instances_off_an_idle_host(cloud):
    cloud.adopt("a", "x")
    cloud.watch(60, a={"x": 0}, b=7, c=7)
    cloud.watch(4, a={"x": 1e9}, b=7, c=7)
    assert cloud.run("host load -f json").rows[0]["cpu"] == 2
    cloud.watch(40, a={"x": 0}, b=7, c=7)
    assert cloud.boot("y") == ["a"]


def test_no_move_makes_its_destination_hot(cloud):
    cloud.adopt("a", "x", "y")
    cloud.watch(68, a={"x": 4, "y": 4}, b=3.5, c=3.5)
    assert cloud.level() == []


def test_without_samples_of_instances_a_hosts_load_is_shared_by_their_sizes(cloud):
    cloud.adopt("a", "large", vcpu=6)
    cloud.adopt("a", "small", vcpu=2)
    cloud.watch(68, a=8, b=3, c=6)
    assert cloud.level() == [("small", "b")]


def test_stale_hosts_are_levelled_by_allocations_only_on_request(cloud):
    cloud.adopt("a", *"stuvwxyz")
    assert cloud.level() != []
    cloud.report(a=1, b=1, c=1)
    cloud.age(400)
    ran = cloud.run("rebalance --level -f json")
    assert (ran.rows, "the load of 3 hosts is stale" in ran.err) == ([], True)
    assert cloud.level("--by-allocations") != []
