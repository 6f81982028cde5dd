"""shardsched keeps isolated shards apart, and so does nova-scheduler after the commands that `nova check` prints."""

import configparser
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from nova import exception, objects

from stack.deployment import environment, write_conf
from stack.fleet import Aggregate, Host, Instance, uuid_of
from stack.rpc import SchedulerClient, request_spec
from stack.schedulers import stock_scheduler
from stack.shardsched_service import Shardsched

BANK = "7" * 32
SIZE = {"VCPU": 2, "MEMORY_MB": 2048, "DISK_GB": 20}
FLAVORS = {"small": {}, "sap.small": {}, "pinned it's": {"hw:cpu_max_sockets": "1"}}
IMAGES = {"linux": {"os_distro": "ubuntu"}, "windows": {"os_distro": "windows"}}
SETTINGS = {
    "scheduler": {"max_attempts": 20},
    "router": {"routes": "bank, windows, sap, socket", "timeout": 300},
    "route:bank": {"project": BANK, "shard": "bank"},
    "route:windows": {"image_properties": "os_distro=windows", "shard": "windows"},
    "route:sap": {"flavor": "sap.*", "shard": "sap"},
    "route:socket": {"extra_specs": "hw:cpu_max_sockets=1", "shard": "socket"},
}
STRAY = uuid_of("stray")


def isolated(shard, hosts, name=None):
    return Aggregate(name or shard, hosts, {"shard": shard, "shardsched:isolated": "true"})


class IsolatedFleet:
    """Four isolated shards, each with another kind of route. The host `both` is in windows and in ssd."""

    def __init__(self, fleet, client, folder):
        self.fleet, self.client, self.folder = fleet, client, folder
        self._images = folder / "images.json"
        self._images.write_text(json.dumps(IMAGES))
        hosts = [Host(name) for name in ("general", "w2", "both", "b1", "sap1", "socket1")]
        aggregates = [
            isolated("windows", ["w1", "both"]),
            Aggregate("-more; $(windows)", ["w2"], {"shard": "windows"}),
            Aggregate("ssd", ["both"], {"shard": "ssd"}),
            isolated("bank", ["b1"], "the bank's hosts"),
            isolated("sap", ["sap1"]),
            isolated("socket", ["socket1"]),
        ]
        fleet.seed([*hosts, Host("w1", traits=("CUSTOM_KEPT",), instances=[Instance(STRAY, SIZE)])], aggregates)
        self.delete_flavors()
        with fleet.connect("api") as api:
            for number, (name, extra_specs) in enumerate(FLAVORS.items(), 1):
                columns = "id, flavorid, name, vcpus, memory_mb, root_gb, ephemeral_gb, swap"
                api.exec_driver_sql(
                    f"INSERT flavors ({columns}) VALUES (%s, %s, %s, 2, 2048, 20, 0, 0)", (number, name, name)
                )
                for entry in extra_specs.items():
                    api.exec_driver_sql(
                        "INSERT flavor_extra_specs (flavor_id, `key`, value) VALUES (%s, %s, %s)", (number, *entry)
                    )

    def delete_flavors(self):
        with self.fleet.connect("api") as api:
            for table in ("flavor_extra_specs", "flavors"):
                api.exec_driver_sql(f"DELETE FROM {table}")

    def hosts_for(self, flavor="small", image="linux", **fields):
        """Return every host that the scheduler offers to a request for the flavor and the image as they are now."""
        query = "SELECT `key`, value FROM flavor_extra_specs JOIN flavors AS f ON f.id = flavor_id WHERE name = %s"
        with self.fleet.connect("api") as api:
            extra_specs = dict(api.exec_driver_sql(query, (flavor,)).all())
        properties = json.loads(self._images.read_text())[image]
        spec = request_spec(flavor=flavor, extra_specs=extra_specs, image_properties=properties, **fields)
        try:
            [selections] = self.client.select(spec)
        except exception.NoValidHost:
            return set()
        return {selection.service_host for selection in selections}

    def run_script(self, script):
        program = shlex.join([sys.executable, "-I", str(Path(__file__).parent / "stack/openstack_command.py")])
        (self.folder / "openstack").write_text(f'#!/bin/sh\nexec {program} "$@"\n')
        (self.folder / "openstack").chmod(0o755)
        variables = environment(
            PLACEMENT_URL=self.fleet.placement.url, API_DATABASE=self.fleet.databases["api"], IMAGES=str(self._images)
        )
        variables["PATH"] = f"{self.folder}:{variables['PATH']}"
        done = subprocess.run(["sh", "-e", "-c", script], env=variables, capture_output=True, text=True, check=False)
        assert (done.returncode, done.stderr) == (0, "")


@pytest.fixture
def nova(fleet, tmp_path):
    original_conf = fleet.nova_conf.read_text()
    with SchedulerClient(fleet) as client:
        running = IsolatedFleet(fleet, client, tmp_path)
        yield running
    running.delete_flavors()
    fleet.nova_conf.write_text(original_conf)


def open_shards(scheduler):
    rows = map(json.loads, scheduler.run("nova", "check", "--format", "json").stdout.splitlines())
    return {row["shard"]: row for row in rows if row["problem"] == "open_under_stock"}


def test_shardsched_gives_isolated_hosts_only_to_the_requests_that_are_routed_there(nova):
    def named(host):
        return {"requested_destination": objects.Destination(host=host, node=host)}

    rebuild = {"scheduler_hints": {"_nova_check_type": ["rebuild"]}, "force_hosts": ["w1"], "force_nodes": ["w1"]}
    with Shardsched(nova.fleet, settings=SETTINGS):
        assert nova.hosts_for() == {"general"}
        assert nova.hosts_for(image="windows") == {"w1", "w2"}
        assert (nova.hosts_for(**named("w2")), nova.hosts_for(image="windows", **named("w2"))) == (set(), {"w2"})
        assert nova.hosts_for(force_hosts=["w2"]) == {"w2"}
        assert nova.hosts_for(force_hosts=["both"]) == nova.hosts_for(image="windows", **named("both")) == set()
        assert (nova.hosts_for(**rebuild), nova.hosts_for(image="windows", **rebuild)) == (set(), {"w1"})
        assert nova.hosts_for(instance_uuid=STRAY, ignore_hosts=["w1"]) == {"general"}


@pytest.mark.slow
def test_the_printed_commands_make_nova_scheduler_keep_the_shards_apart(nova):
    fleet, ours = nova.fleet, Shardsched(nova.fleet, settings=SETTINGS)
    every_host = {"scheduler": SETTINGS["scheduler"]}
    with stock_scheduler(fleet, settings=every_host):
        assert nova.hosts_for() == {"general", "w1", "w2", "both", "b1", "sap1", "socket1"}
    found = open_shards(ours)
    assert list(found) == ["bank", "sap", "socket", "windows"]

    printed = ours.run("nova", "check")
    assert printed.returncode == 1
    nova.run_script(printed.stdout[printed.stdout.index("# The isolated shard") :])
    assert "CUSTOM_KEPT" in fleet.placement.get(f"/resource_providers/{uuid_of('w1')}/traits")["traits"]
    nova_conf = configparser.RawConfigParser(default_section="none")
    nova_conf.read(fleet.nova_conf)
    write_conf(fleet.nova_conf, nova_conf, found["windows"]["nova_conf"])

    assert open_shards(ours) == {}
    with stock_scheduler(fleet, settings=every_host):
        assert nova.hosts_for() == {"general"}
        assert nova.hosts_for(image="windows") == {"w1", "w2", "both"}
        assert nova.hosts_for("pinned it's") == {"socket1"}
        # These two limits keep other requests out, but do not keep the shard's own requests in.
        assert nova.hosts_for("sap.small") == {"general", "sap1"}
        assert nova.hosts_for(project_id=BANK) == {"general", "b1"}
