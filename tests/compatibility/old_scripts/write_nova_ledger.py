"""Write a Nova-mode ledger through the first release's database layer."""

import json
import sys
import time
from contextlib import closing

import msgspec
from msgspec.structs import replace
from nova_calls import CALLS, uuid_of

from shardsched.adapters.nova import node_facts
from shardsched.adapters.nova.mirror.lookups import LedgerCloud
from shardsched.adapters.nova.objects import read_spec
from shardsched.adapters.nova.spec import translate
from shardsched.api import Aggregate, Group, Placed, Resource
from shardsched.api.guests import HostCell, Networks, Pages, PciPool, Report, as_text
from shardsched.api.request import foreign_group_key
from shardsched.api.terms import Terms
from shardsched.cli.wiring import open_ledger
from shardsched.conf.loading import load
from shardsched.db import mirror_claims, mirror_fleet
from shardsched.db.documents import Facts, encode
from shardsched.db.mirror_claims import Membership, Sighting
from shardsched.db.mirror_state import Findings
from shardsched.router.router import Router
from shardsched.shards.local import LocalWorkers

DAY = 86_400
SIZE = {"VCPU": 2, "MEMORY_MB": 1024}
FINDINGS = Findings(
    dead_cells={uuid_of("cell-2"): "the cell cell-2, whose database does not answer"},
    warnings=("the aggregate 'broken' has a bad shard name",),
    off_root_classes=("VGPU",),
    oldest_compute_version=73,
    pins_on_vcpu=True,
)
AGGREGATES = [
    Aggregate("east", ("compute-1", "compute-2", "compute-3"), {"availability_zone": "east"}),
    Aggregate("ironic", ("ironic",), {"shard": "ironic", "conf:max_attempts": "2"}),
]
REPORT = Report(
    cells=(
        HostCell(
            0,
            8192,
            shared=0b1111,
            dedicated=0b1111_1111_0000,
            cores=(0b11 << 4, 0b11 << 6, 0b11 << 8, 0b11 << 10),
            pinned=0b11 << 4,
            shared_used=1,
            memory_used=1024,
            pages=(Pages(4, 1_048_576, 1_048_576), Pages(2048, 2048, 1536)),
            socket=0,
            networks=Networks(("physnet1",), tunneled=True),
        ),
    ),
    pools=(
        PciPool(1, (("product_id", "1520"), ("vendor_id", "8086")), 0),
        PciPool(1, (("product_id", "1520"), ("rp_uuid", uuid_of("compute-1 device")), ("vendor_id", "8086")), 0),
    ),
    cpu_ratio=4.0,
    ram_ratio=1.5,
)


def node(name, vcpus, *, host=None, cell="cell-1", enabled=True, cell_disabled=False, traits=("OWNER_NOVA",)):
    """Return the record and the gauges that a sync would make of a row of `compute_nodes`."""
    host = host or name
    row = dict.fromkeys(node_facts.COLUMNS) | {
        "uuid": uuid_of(name),
        "host": host,
        "hypervisor_hostname": f"{name}.example",
        "hypervisor_type": "QEMU",
        "hypervisor_version": 9_000_000 + vcpus,
        "vcpus": vcpus,
        "vcpus_used": 2,
        "memory_mb": 1024 * vcpus,
        "free_ram_mb": 900 * vcpus,
        "local_gb": 100,
        "free_disk_gb": vcpus,
        "stats": json.dumps({"num_instances": "1", "io_workload": "1"}),
        "supported_instances": json.dumps([["x86_64", "kvm", "hvm"]]),
    }
    member_of = [uuid_of(aggregate.name) for aggregate in AGGREGATES if host in aggregate.hosts]
    attributes = node_facts.attributes(
        row,
        member_of=member_of,
        cell_uuid=uuid_of(cell),
        cell_disabled=cell_disabled,
        service={"disabled": not enabled},
    )
    facts = Facts(frozenset({"HW_CPU_X86_AVX2", *traits}), {"rack": name}, attributes)
    resources = {
        "VCPU": Resource(vcpus, allocation_ratio=4.0),
        "PCPU": Resource(8),
        "MEMORY_MB": Resource(1024 * vcpus),
    }
    columns = uuid_of(name), host, f"{name}.example", uuid_of(cell), enabled, encode(resources), encode(facts)
    return mirror_fleet.NodeRecord(*columns), node_facts.gauges(row, allocated=SIZE, consumers=1)


NODES = [
    node("compute-1", 64),
    node("compute-2", 51),
    node("compute-3", 43),
    node("service-disabled", 70, enabled=False),
    node("without-owner-trait", 71, traits=()),
    node("in-dead-cell", 72, cell="cell-2"),
    node("in-disabled-cell", 73, cell="cell-3", cell_disabled=True),
    node("metal-1", 8, host="ironic"),
    node("metal-2", 9, host="ironic"),
]


class Mirror:
    """Writes what a sync would write."""

    def __init__(self, ledger):
        self.state, self.owner, self.ids = ledger.mirror, ledger.mirror.acquire(), {}

    def copy_fleet(self):
        during = self.state.begin(self.owner)
        uuids = {aggregate.name: uuid_of(aggregate.name) for aggregate in AGGREGATES}
        self.state.write(during, lambda it: mirror_fleet.put_aggregates(it, AGGREGATES, uuids, ()))
        records, gauges = [record for record, _ in NODES], {record.uuid: gauges for record, gauges in NODES}
        stored = self.state.write(during, lambda it: mirror_fleet.put_nodes(it, records, gauges))
        self.ids = {each.name.removesuffix(".example"): each.id for each in stored.values()}
        self.state.write(during, lambda it: mirror_fleet.put_reports(it, {self.ids["compute-1"]: as_text(REPORT)}))
        self.state.finish(during, FINDINGS)

    def copy_instances(self, seen):
        during = self.state.begin(self.owner)
        by_uuid = {uuid_of(name): sighting for name, sighting in seen.items()}
        self.state.write(during, lambda it: mirror_claims.write(it, by_uuid, during, ()))
        self.state.finish(during, FINDINGS)

    def sighting(self, *allocated_on, home=None, group=None):
        membership = group and Membership(foreign_group_key(group.name), group)
        allocations = {self.ids[name]: SIZE for name in allocated_on}
        return Sighting(allocations, home and self.ids[home], project="shop", membership=membership)


def translation_of(call):
    arguments = call["arguments"]
    translation = translate(
        read_spec(arguments["spec_obj"]),
        arguments["instance_uuids"],
        request_id=call["context"]["request_id"],
        cloud=LedgerCloud(ledger, kept_seconds=0),
        switches=settings.nova.requests,
    )
    return translation.offered([call["candidates"]]) if translation.queries else translation


def first_request(call):
    """Return the request of a call's first copy, with the terms that a Booking and a Translator would add."""
    translation = translation_of(call)
    if call["name"] == "retried":
        return translation.without([uuid_of("compute-1")]).request
    if call["name"] == "migrating":
        return replace(translation.request, terms=replace(translation.terms, present_host="compute-2"))
    return translation.request


def hold(requests):
    hosts = {}
    for name, request in requests.items():
        [decision] = router.schedule([request], time.monotonic() + DAY)
        assert isinstance(decision, Placed), (name, decision)
        hosts[name] = decision.placements[0].host
    return hosts


def write():
    mirror = Mirror(ledger)
    mirror.copy_fleet()
    sighting = mirror.sighting
    mirror.copy_instances(
        {
            "old": sighting("compute-1", home="compute-1", group=Group(uuid_of("web"), "anti-affinity", 1)),
            "member": sighting("compute-2", home="compute-2", group=Group(uuid_of("pair"), "soft-affinity")),
            "evacuated": sighting("compute-2", "compute-3", home="compute-3"),
            "arriving": sighting("compute-3", home="compute-2"),
            "bare-metal": sighting("metal-2", home="metal-2"),
        }
    )
    requests = {call["name"]: first_request(call) for call in CALLS}
    used = {field for request in requests.values() for field in msgspec.to_builtins(request.terms)}
    assert used == set(Terms.__struct_fields__), set(Terms.__struct_fields__) - used

    # The pass that follows makes a mirrored claim of one hold, and takes the charge off the other.
    hosts = hold({name: requests.pop(name) for name in ("running", "building")})
    ledger.holds.confirm_claimed([first_request(call) for call in CALLS if call["name"] in hosts], {})
    running = sighting(hosts["running"], home=hosts["running"])
    mirror.copy_instances({"running": running, "building": sighting(hosts["building"])})

    hold(requests)
    ledger.holds.confirm_claimed([requests["confirmed"]], {})
    ledger.holds.confirm_claimed([requests["pinned"]], {uuid_of("pinned"): {"PCPU": 3, "MEMORY_MB": 1024}})
    ledger.mirror.ask()
    ledger.mirror.fail(mirror.owner, "the API database does not answer")
    ledger.mirror.surrender(mirror.owner)


config_file, config_dir = sys.argv[1:]
settings = load([config_file], [config_dir]).settings
with (
    open_ledger(settings) as ledger,
    closing(LocalWorkers(ledger, settings)) as workers,
    closing(Router(settings.router, ledger, workers)) as router,
):
    write()
