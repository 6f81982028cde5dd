"""Requests for nested and sharing providers, sent to the running service by Nova's own client."""

import itertools
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from differential import machines
from nova import exception, objects
from oslo_serialization import jsonutils

from shardsched.adapters.nova.rpc.sync_wakeup import SyncWakeupServer
from shardsched.model.providers import SHARING_TRAIT
from stack.clients import eventually
from stack.fleet import Host, Instance, uuid_of
from stack.placement_proxy import PlacementProxy
from stack.provider_trees import ExtraProvider, add_providers
from stack.rpc import SchedulerClient, plain_transport, request_spec
from stack.shardsched_service import Shardsched

CARD = machines.CARD_CLASS
ALIAS = {"name": "card", "vendor_id": "10de", "product_id": "20b0", "device_type": "type-PCI"}
SIZE = {"VCPU": 2, "MEMORY_MB": 2048, "DISK_GB": 20}


def numa_host():
    """Return a host with a card in each of two NUMA cells. Only the second cell has free memory."""
    cells = [
        objects.NUMACell(
            id=number,
            cpuset={2 * number, 2 * number + 1},
            pcpuset=set(),
            siblings=[],
            pinned_cpus=set(),
            cpu_usage=0,
            memory=4096,
            memory_usage=used,
            mempages=[objects.NUMAPagesTopology(size_kb=4, total=2**20, used=256 * used, reserved=0)],
            socket=0,
        )
        for number, used in enumerate([4096, 0])
    ]
    card = {"vendor_id": "10de", "product_id": "20b0", "dev_type": "type-PCI", "count": 1}
    pools = [card | {"numa_node": number, "rp_uuid": uuid_of(f"numa_card{number}")} for number in range(2)]
    devices = objects.PciDevicePoolList(objects=list(map(objects.PciDevicePool.from_dict, pools)))
    reported = machines.columns(objects.NUMATopology(cells=cells), devices)
    return Host("numa", children={"card0": {CARD: 1}, "card1": {CARD: 1}}, compute_node=reported)


@pytest.fixture(scope="module")
def running(fleet):
    cards = {f"gpu{number}": {"PGPU": 1} for number in range(8)}
    fleet.seed(
        [
            Host("eight1", children=cards),
            Host("eight2", children=cards),
            Host("sliced", children={"small": {"VGPU": 2}, "large": {"VGPU": 4}}),
            Host("fpga1", children={"card": {"FPGA": 2}}, instances=[Instance(uuid_of("vm"), SIZE | {"FPGA": 1})]),
            Host("fpga2", children={"card": {"FPGA": 2}}),
            Host("diskless", resources={"VCPU": 64, "MEMORY_MB": 65536}),
            numa_host(),
        ]
    )
    pool = ExtraProvider("pool", None, {"DISK_GB": 10_000}, (SHARING_TRAIT,), ("storage",))
    add_providers(fleet, [pool, ExtraProvider("diskless", aggregates=("storage",))])
    with PlacementProxy(fleet.placement.url) as relay, SchedulerClient(fleet) as client:
        placement = {"endpoint": relay.url, "endpoint_override": relay.url}
        filters = {"enabled_filters": "ComputeFilter,NUMATopologyFilter,PciPassthroughFilter"}
        settings = {
            "placement": placement,
            "filter_scheduler": filters | {"pci_in_placement": True},
            "pci": {"alias": jsonutils.dumps(ALIAS)},
            "status": {"listen": "127.0.0.1:0"},
        }
        with Shardsched(fleet, settings=settings) as ours:
            yield SimpleNamespace(fleet=fleet, relay=relay, ours=ours, client=client)


@pytest.fixture
def nova(running):
    """The running service. Afterwards the test's allocations are gone, and Placement must have listed no candidates."""
    before = running.fleet.placement.all_allocations()
    yield running
    for consumer in running.fleet.placement.all_allocations().keys() - before.keys():
        running.fleet.placement.release(consumer)
    assert "allocation_candidates" not in repr(running.relay.calls)


def boot(nova, spec):
    """Return the new server's allocations by provider name, or None if it was refused."""
    try:
        nova.client.select(spec)
    except exception.NoValidHost:
        return None
    return nova.fleet.placement.allocations(spec.instance_uuid)


def gpus(count):
    groups = {f"resources{number}:PGPU": "1" for number in range(1, count + 1)}
    return request_spec(extra_specs=groups | {"group_policy": "isolate"})


def add_flavor(nova, name, extra_specs):
    columns = "name, flavorid, vcpus, memory_mb, root_gb, ephemeral_gb, swap, is_public"
    with nova.fleet.connect("api") as api:
        insert = f"INSERT INTO flavors ({columns}) VALUES (%s, %s, 2, 2048, 20, 0, 0, 1)"
        key = api.exec_driver_sql(insert, (name, name)).lastrowid
        rows = [(key, *pair) for pair in extra_specs.items()]
        api.exec_driver_sql("INSERT INTO flavor_extra_specs (flavor_id, `key`, value) VALUES (%s, %s, %s)", rows)


def test_concurrent_requests_take_different_devices_and_placement_rejects_no_claim(nova):
    with ThreadPoolExecutor(10) as pool:
        booted = [each for each in pool.map(lambda _: boot(nova, gpus(2)), range(10)) if each]
    taken = [provider for allocations in booted for provider in allocations if "_gpu" in provider]
    assert (len(booted), len(taken), len(set(taken))) == (8, 16, 16)
    assert "409" not in nova.ours.log.read_text().split()


def test_a_multi_create_and_its_alternates_have_whole_mappings(nova):
    spec, instances = gpus(4), [str(uuid.uuid4()) for _ in range(2)]
    spec.num_instances = 2
    for instance, selections in zip(instances, nova.client.select(spec, instances), strict=True):
        chosen = jsonutils.loads(selections[0].allocation_request)
        assert chosen["allocations"].keys() == set(map(uuid_of, nova.fleet.placement.allocations(instance)))
        for selection in selections:
            mappings = jsonutils.loads(selection.allocation_request)["mappings"]
            cards = {uuid_of(f"{selection.nodename}_gpu{number}") for number in range(8)}
            assert len({card for suffix in "1234" for card in mappings[suffix]} & cards) == 4


def test_a_small_request_leaves_the_large_device_whole(nova):
    assert boot(nova, request_spec(extra_specs={"resources:VGPU": "2"}))["sliced_small"] == {"VGPU": 2}
    assert boot(nova, request_spec(extra_specs={"resources:VGPU": "4"}))["sliced_large"] == {"VGPU": 4}


def test_the_chosen_card_is_in_the_numa_cell_that_has_room_for_the_guest(nova):
    spec, name = request_spec(extra_specs={"hw:numa_nodes": "1", "hw:mem_page_size": "small"}), str(uuid.uuid4())
    wanted = [{"vendor_id": "10de", "product_id": "20b0"}]
    request = objects.InstancePCIRequest(count=1, spec=wanted, request_id=name, alias_name="a", numa_policy="required")
    spec.pci_requests.requests.append(request)
    spec.requested_resources = [objects.RequestGroup(requester_id=f"{name}-0", resources={CARD: 1})]
    assert boot(nova, spec).keys() == {"numa", "numa_card1"}


def test_a_sharing_provider_supplies_the_disk_until_it_is_full(nova):
    booted = [boot(nova, request_spec(disk=4000)) for _ in range(3)]
    assert booted == [{"diskless": {"VCPU": 2, "MEMORY_MB": 2048}, "pool": {"DISK_GB": 4000}}] * 2 + [None]


def test_concurrent_writes_to_a_sharing_provider_never_overlap(nova, monkeypatch):
    spans = []

    def record_span(_body, forward):
        started = time.monotonic()
        response = forward()
        spans.append((started, time.monotonic()))
        return response

    monkeypatch.setattr(nova.relay, "on_write", record_span)
    with ThreadPoolExecutor(4) as pool:
        booted = list(pool.map(lambda _: boot(nova, request_spec(disk=2100)), range(4)))
    assert [allocations["pool"] for allocations in booted] == [{"DISK_GB": 2100}] * 4
    # A write stops waiting for a call that takes over two seconds, which can happen on a busy machine.
    assert all(later >= min(end, start + 1.5) for (start, end), (later, _) in itertools.pairwise(sorted(spans)))


def test_a_device_that_was_just_freed_is_not_refused(nova):
    for _ in range(3):
        spec = request_spec(extra_specs={"resources:VGPU": "4"})
        assert boot(nova, spec)
        nova.fleet.placement.release(spec.instance_uuid)


@pytest.mark.parametrize(
    ("extra_specs", "reason"),
    [
        ({"resources_big:VGPU": "5"}, "the group _big with 5 VGPU free"),
        ({"resources_many:VCPU": "9000"}, "(the group _many asks for 9000)"),
        (
            {"resources_fast:VGPU": "1", "trait_fast:CUSTOM_FAST": "required"},
            "the group _fast with 1 VGPU free and with the trait CUSTOM_FAST",
        ),
        (
            {"resources1:VGPU": "3", "resources2:VGPU": "3", "group_policy": "isolate"},
            "together under group_policy=isolate: 1 (3 VGPU), 2 (3 VGPU)",
        ),
    ],
)
def test_a_refusal_names_the_group_and_the_class_and_the_trait(nova, extra_specs, reason):
    assert boot(nova, request_spec(extra_specs=extra_specs)) is None
    eventually(nova.ours.log.read_text, lambda log: reason in log, timeout=10)


def test_a_router_wakes_every_sync_before_it_refuses(nova):
    transport, woken = plain_transport(nova.fleet), threading.Event()
    standby = SyncWakeupServer(transport, "scheduler", "standby", woken.set)
    try:
        eventually(lambda: boot(nova, request_spec(extra_specs={"resources:VGPU": "5"})) is None and woken.is_set())
    finally:
        standby.stop()
        transport.cleanup()


def planned_hosts(nova, flavor, count):
    [plan] = nova.ours.rows("plan", "--flavor", flavor, "--count", str(count), "--empty", "0")
    assert plan["unplaced"] == []
    return {each["like"]: each["count"] for each in plan["add"]}


@pytest.mark.slow
def test_capacity_and_plan_take_a_flavor_with_a_pci_alias_and_numa_cells(nova):
    in_one_cell = {"hw:numa_nodes": "1", "hw:mem_page_size": "small", "hw:pci_numa_affinity_policy": "required"}
    add_flavor(nova, "any-card", {"pci_passthrough:alias": "card:1"})
    add_flavor(nova, "local-card", {"pci_passthrough:alias": " card : 1"} | in_one_cell)
    fits = [nova.ours.rows("capacity", "--flavor", flavor)[0]["fits"] for flavor in ("any-card", "local-card")]
    assert fits == [2, 1]
    # The example host has one cell that is full, but each new host has two empty cells with a card in each.
    assert planned_hosts(nova, "local-card", 5) == {"numa": 2}

    add_flavor(nova, "undefined", {"pci_passthrough:alias": "nic:1"})
    done = nova.ours.run("capacity", "--flavor", "undefined")
    assert (done.returncode, "no [pci] alias is named 'nic'" in done.stderr) == (2, True), done.stderr


@pytest.mark.slow
def test_plan_counts_the_devices_that_a_full_host_no_longer_reports(nova):
    add_flavor(nova, "two-cards", {"pci_passthrough:alias": "card:2"})
    update = "UPDATE compute_nodes SET pci_stats = %s WHERE host = 'numa'"
    with nova.fleet.connect("cell1") as cell:
        cell.exec_driver_sql(update, (None,))
    try:
        assert planned_hosts(nova, "two-cards", 3) == {"numa": 3}
    finally:
        with nova.fleet.connect("cell1") as cell:
            cell.exec_driver_sql(update, (numa_host().compute_node["pci_stats"],))


def test_reports_and_plans_count_the_resources_of_child_providers(nova):
    add_flavor(nova, "fpga", {"resources1:FPGA": "1"})
    [counted] = nova.ours.rows("capacity", "--flavor", "fpga")
    assert counted["fits"] == 3
    [plan] = nova.ours.rows("plan", "--flavor", "fpga", "--count", "7", "--empty", "0")
    assert (sum(each["count"] for each in plan["add"]), plan["unplaced"]) == (2, [])

    host = next(row for row in nova.ours.rows("host", "list") if row["name"] == "fpga1")
    assert (host["capacity"]["FPGA"], host["used"]["FPGA"]) == (2, 1)
    assert "FPGA" in nova.ours.run("status").stdout
    site = nova.ours.status_client()
    assert "FPGA" in site.fetch("/").text
    scraped = site.scrape()
    assert [scraped.total(name, resource="FPGA") for name in ("resource_capacity", "resource_used")] == [4, 1]
