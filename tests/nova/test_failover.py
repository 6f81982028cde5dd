"""`failover` and `capacity` predict what the running service then does with Nova's evacuations and boots."""

import json
from types import SimpleNamespace

import pytest
from differential import machines
from nova import exception, objects

from harness.deployments import wait_until
from harness.monitoring import program
from harness.servers.prometheus import Prometheus
from stack.fleet import Aggregate, Host, Instance, uuid_of
from stack.rpc import SchedulerClient, primitive_of, request_spec, server_group
from stack.shardsched_service import Shardsched
from stack.stored_servers import delete_stored, store_flavors, store_specs

SIZE = {"VCPU": 2, "MEMORY_MB": 2048, "DISK_GB": 20}
FPGA, ONE_CELL = {"resources1:FPGA": "1"}, {"hw:numa_nodes": "1"}
FLAVORS = {"small": {}, "fpga": FPGA, "alias": {"pci_passthrough:alias": "card:1"}}
SETTINGS = {
    "router": {"routes": "windows"},
    "route:windows": {"image_properties": "os_distro=windows", "shard": "windows"},
    "filter_scheduler": {"enabled_filters": "ComputeFilter,NUMATopologyFilter"},
    "status": {"listen": "127.0.0.1:0"},
}
ZONES = {"az1": ["full", "other"], "cards": ["fpga1", "fpga2"], "cells": ["numa1", "numa2"], "pair": ["p1", "p2"]}


def numa_columns(*used):
    """Return the columns of a compute node whose NUMA cells of 3 GB have this much memory in use."""
    cells = [
        objects.NUMACell(
            id=number,
            cpuset=set(range(4 * number, 4 * number + 4)),
            pcpuset=set(),
            siblings=[],
            pinned_cpus=set(),
            cpu_usage=0,
            memory=3072,
            memory_usage=megabytes,
            mempages=[objects.NUMAPagesTopology(size_kb=4, total=256 * 3072, used=256 * megabytes, reserved=0)],
            socket=0,
        )
        for number, megabytes in enumerate(used)
    ]
    return machines.columns(objects.NUMATopology(cells=cells), None)


def stored_specs():
    """Return the specs of each host's servers, by name."""
    apart, together = server_group("anti-affinity"), server_group("affinity")
    in_pair = {"availability_zone": "pair"}
    return {
        "full": {f"web-{number}": request_spec(availability_zone="az1") for number in range(8)},
        "fpga1": {f"card-{number}": request_spec(extra_specs=FPGA) for number in range(2)},
        "numa1": {f"cell-{number}": request_spec(extra_specs=ONE_CELL) for number in range(2)},
        "w1": {"windows": request_spec(image_properties={"os_distro": "windows"}), "stray": request_spec()},
        "p1": {"db-1": request_spec(instance_group=apart, **in_pair), "free": request_spec(**in_pair)},
        "p2": {"db-2": request_spec(instance_group=apart, **in_pair)},
        "plain": {"bound": request_spec(instance_group=together)},
    }


def store_servers(fleet, specs):
    with fleet.connect("cell1") as cell:
        for name, spec in specs.items():
            spec.instance_uuid = uuid_of(name)
            cell.exec_driver_sql("UPDATE instances SET display_name = %s WHERE uuid = %s", (name, uuid_of(name)))
            if spec.instance_group:
                spec.instance_group.members.append(uuid_of(name))
    store_specs(fleet, map(primitive_of, specs.values()))


@pytest.fixture(scope="module")
def nova(fleet):
    specs = stored_specs()

    def host(name, vcpu=16, **fields):
        size = SIZE | {"FPGA": 1} if name == "fpga1" else SIZE
        names = [*specs.get(name, ()), *(["no-spec"] if name == "plain" else [])]
        instances = [Instance(uuid_of(each), size) for each in names]
        return Host(name, resources={"VCPU": vcpu, "MEMORY_MB": 65536, "DISK_GB": 1000}, instances=instances, **fields)

    hosts = [host("full"), host("other", 4), host("w1"), host("p1"), host("p2"), host("plain", 64)]
    hosts += [host("fpga1", children={"card": {"FPGA": 2}}), host("fpga2", children={"card": {"FPGA": 1}})]
    hosts += [host("numa1", compute_node=numa_columns(2048, 2048)), host("numa2", compute_node=numa_columns(2048, 0))]
    aggregates = [Aggregate(zone, names, {"availability_zone": zone}) for zone, names in ZONES.items()]
    fleet.seed(hosts, [*aggregates, Aggregate("windows", ["w1"], {"shard": "windows", "shardsched:isolated": "true"})])
    delete_stored(fleet)
    store_flavors(fleet, {name: (SIZE, extra_specs) for name, extra_specs in FLAVORS.items()})
    store_servers(fleet, {name: spec for on_host in specs.values() for name, spec in on_host.items()})
    with SchedulerClient(fleet) as client, Shardsched(fleet, settings=SETTINGS) as ours:
        yield SimpleNamespace(fleet=fleet, ours=ours, client=client, specs=specs)
    delete_stored(fleet)


def test_capacity_counts_every_flavor_in_every_zone(nova):
    done = nova.ours.run("capacity", "--by", "zone")
    assert done.returncode == 0, done.stderr
    assert "the flavor 'alias' is left out" in done.stderr
    rows = [line.split()[:3] for line in done.stdout.splitlines()[1:11]]
    assert {zone: int(fits) for flavor, zone, fits in rows if flavor == "fpga" and fits != "0"} == {"cards": 1}
    # The default zone has the host `plain`. It also has w1, which is isolated.
    expected = {"az1": 2, "cards": 14, "cells": 14, "nova": 30, "pair": 13}
    assert {zone: int(fits) for flavor, zone, fits in rows if flavor == "small"} == expected


def test_a_files_request_is_also_counted_in_the_default_zone(nova, tmp_path):
    (file := tmp_path / "request.json").write_text(json.dumps({"instances": ["vm"], "resources": SIZE}))
    rows = nova.ours.rows("capacity", str(file), "--zone", "nova", "--zone", "az1")
    assert [(row["zone"], row["fits"]) for row in rows] == [("nova", 30), ("az1", 2)]


@pytest.mark.parametrize(
    "command", ["capacity", *(pytest.param(it, marks=pytest.mark.slow) for it in ("explain", "plan"))]
)
def test_an_unknown_zone_is_an_error(nova, command):
    done = nova.ours.run(command, "--flavor", "small", "--zone", "az9")
    assert (done.returncode, done.stdout) == (2, "")
    assert "no zone is named 'az9'; the zones are az1, cards, cells, nova, pair" in done.stderr


def test_prometheus_gets_the_zones_and_novas_state(nova):
    program("prometheus")
    with Prometheus([nova.ours.status_client().port]) as prometheus:
        wait_until(lambda: prometheus.dashboard()["Age of the mirror"], "a scrape")
        panels = prometheus.dashboard()
        assert panels["Readable cells"] == {"cell1": 1, "cell2": 1}
        assert list(panels["Placement"].values()) == [1]
        assert panels["Instances by zone"] == {"az1": 8, "cards": 2, "cells": 2, "nova": 4, "pair": 3}
        assert panels["Use by zone"]["cards FPGA"] == 2 / 3


def test_failover_strands_the_servers_that_an_evacuation_cannot_place(nova):
    rows = {row["domain"]: row for row in nova.ours.rows("failover", status=1)}
    assert {domain: row["ran_out"] for domain, row in rows.items() if row["stranded"]} == {
        "full": {"VCPU": 6},
        "fpga1": {"providers": 1},
        "numa1": {"NUMATopologyFilter": 1},
        "w1": {"hosts": 1},
        "p1": {"group": 1},
        "p2": {"group": 1},
        "plain": {"group": 1, "request": 1},
    }
    assert f"Losing w1 strands windows ({uuid_of('windows')})" in nova.ours.run("failover", "w1").stdout

    def is_refused(spec, source):
        cell = objects.CellMapping(uuid=uuid_of("cell1"))
        spec.ignore_hosts, spec.requested_destination = [source], objects.Destination(cell=cell)
        if spec.instance_group:
            spec.instance_group.hosts = [source]
        try:
            nova.client.select(spec)
        except exception.NoValidHost:
            return True
        return False

    # No server that finds a host here takes the room of a later host's server.
    for source, specs in nova.specs.items():
        refused = {name for name in sorted(specs, key=uuid_of) if is_refused(specs[name], source)}
        stranded = rows[source]["stranded_instances"]
        assert refused == {each["name"] for each in stranded if each["instance"] != uuid_of("no-spec")}


def test_the_status_page_takes_and_shows_the_names_of_servers(nova):
    names = {"web-0": "<img src=x> web", "web-1": "twin", "web-2": "twin", "no-spec": "unscheduled"}
    with nova.fleet.connect("cell1") as cell:
        for server, name in names.items():
            cell.exec_driver_sql("UPDATE instances SET display_name = %s WHERE uuid = %s", (name, uuid_of(server)))
    spec = request_spec(extra_specs={"resources:VCPU": "1000"})
    spec.instance_uuid = uuid_of("web-0")
    with pytest.raises(exception.NoValidHost):
        nova.client.select(spec)
    site, label = nova.ours.status_client(), f"<img src=x> web ({spec.instance_uuid})"
    wait_until(lambda: label in site.section("refusals"), "the refusal, with the server's name")
    for text in (names["web-0"], spec.instance_uuid):
        assert label in site.section("found", id=text)
    twins = " ".join(sorted(map(uuid_of, ("web-1", "web-2"))))
    assert f"2 servers have this name. Choose one: {twins}" in site.section("found", id="twin")
    assert f"The server {uuid_of('no-spec')} is not in the history" in site.section("found", id="unscheduled")
    assert "No request or instance has this id" in site.section("found", id="tw%")
