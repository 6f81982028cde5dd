"""Tests what the differential test cannot: refusals, multi-create, holds, and data that must not be stored."""

import json

import msgspec
import pytest
from msgspec.structs import replace

from shardsched.adapters.nova.mirror import node_attributes
from shardsched.adapters.nova.mirror.readers.cell_database import NODE_COLUMNS
from shardsched.adapters.nova.objects.request_spec import read_legacy_spec, read_spec
from shardsched.adapters.nova.refusals import Refusal, Unsupported
from shardsched.adapters.nova.request_spec.cloud import CloudOverview, NamedNode
from shardsched.adapters.nova.request_spec.translation import translate
from shardsched.adapters.nova.scheduling.operations import infer_operation
from shardsched.api.validation.requests import parse_request
from shardsched.conf import loading, rules
from shardsched.conf.settings import NovaRequestSettings
from shardsched.constraints.registry import CONSTRAINTS
from shardsched.engine.framework.cycle import Engine
from shardsched.engine.framework.profile import Framework
from shardsched.engine.table.host_table import HostTable
from shardsched.engine.table.images import IN_USE
from shardsched.model.decision import Refused
from shardsched.model.errors import InvalidInput
from shardsched.model.hosts.fleet import Node, NodeUsage, ShardDelta
from shardsched.model.providers import Provider
from shardsched.model.requests.request import Request
from shardsched.model.resources import Resource

ROW = dict.fromkeys(NODE_COLUMNS) | {
    "vcpus": 8,
    "memory_mb": 8192,
    "free_ram_mb": 8192,
    "cpu_allocation_ratio": 1,
}
STOCK = {"VCPU": Resource(8), "MEMORY_MB": Resource(8192)}


def wrapped(**fields):
    return {"nova_object.name": "Object", "nova_object.data": fields}


def spec(extra_specs=None, **fields):
    return read_spec(wrapped(flavor=wrapped(vcpus=1, memory_mb=1024, extra_specs=extra_specs), **fields))


class Cloud:
    """A fleet of nodes named HOST or HOST/NODE, each given with the columns that differ from the default row."""

    def __init__(self, folder, rows, config="", host_by_instance=None):
        (folder / "rules.conf").write_text(f"[filter_scheduler]\n{config}")
        settings = loading.load([str(folder / "rules.conf")], [str(folder)]).settings
        self.host_by_instance, self.hosts = host_by_instance or {}, HostTable()
        nodes, usage = [], {}
        for number, (name, columns) in enumerate(rows.items()):
            row, host = ROW | columns, name.partition("/")[0]
            facts = node_attributes.build_attributes(row)
            nodes.append(Node(number, host, STOCK, name=name, uuid=name, attributes=facts))
            usage[number] = NodeUsage(gauges=node_attributes.build_gauges(row))
        self.hosts.apply(ShardDelta(tuple(nodes), usage))
        self.engine = Engine(
            "default", self.hosts, Framework(rules.resolve(settings.rules, "default", ()).rules, CONSTRAINTS)
        )

    def overview(self):
        return CloudOverview(non_root_classes=frozenset({"VGPU"}))

    def nodes_named(self, host, node):
        return [NamedNode(each.host, each.name, each.uuid) for each in self.hosts.nodes if each.host == host]

    def hosts_of(self, instances):
        return {instance: host for instance, host in self.host_by_instance.items() if instance in instances}

    def translate(self, sent, count=1, request_id="req", **switches):
        uuids = [f"vm{number}" for number in range(count)]
        return translate(sent, uuids, request_id=request_id, cloud=self, settings=NovaRequestSettings(**switches))

    def place(self, translation):
        outcome = self.engine.decide(translation.request)
        return outcome if isinstance(outcome, Refused) else [pick.node.name for pick in outcome.selections]


@pytest.fixture
def cloud(tmp_path):
    return lambda *arguments, **more: Cloud(tmp_path, *arguments, **more)


@pytest.mark.parametrize(
    ("sent", "named"),
    [
        (spec({"shardsched:sprinkle": "rack"}), "shardsched:sprinkle"),
        (spec(scheduler_hints={"shardsched:near": ["a"]}), "shardsched:near"),
        (spec(instance_group=wrapped(policy="sociable")), "sociable"),
        (spec(requested_networks=wrapped(objects=[wrapped(network_id="net")])), "Neutron"),
    ],
)
def test_an_unsupported_feature_is_refused_by_name(cloud, sent, named):
    with pytest.raises(Unsupported, match=named):
        cloud({"a": {}}).translate(sent, query_placement_for_routed_network_aggregates=True)


def test_a_numa_guest_can_be_rebuilt_on_its_full_host(cloud):
    full = cloud({"a": {}, "b": {}})
    assert full.place(full.translate(spec(force_hosts=["a"]), 8)) == ["a"] * 8
    hints = {"_nova_check_type": ["rebuild"]}
    rebuild = full.translate(spec(numa_topology=wrapped(cells=[{}]), force_hosts=["a"], scheduler_hints=hints))
    assert (full.place(rebuild), rebuild.overrides.claim_mode, rebuild.allocation_request("a", ())) == (
        ["a"],
        "none",
        None,
    )


@pytest.mark.parametrize("raw", [None, [], wrapped(), wrapped(flavor=wrapped(vcpus="many", memory_mb=1))])
def test_a_malformed_spec_is_a_refusal(raw):
    with pytest.raises(Refusal):
        read_spec(raw)
    with pytest.raises(Refusal):
        read_legacy_spec(raw, raw)


def test_a_flavor_and_an_image_that_disagree_are_refused(cloud):
    sent = spec({"hw:tpm_version": "2.0"}, image=wrapped(properties=wrapped(hw_tpm_version="1.2")))
    with pytest.raises(Refusal, match="hw:tpm_version"):
        cloud({"a": {}}).translate(sent)


def test_legacy_request_dicts_carry_a_group_and_devices(cloud):
    old = {"instance_type": {"vcpus": 1, "memory_mb": 1}, "instance_properties": {"uuid": "vm"}, "num_instances": 2}
    group = {"group_updated": True, "group_policies": ["affinity"], "group_hosts": ["b"], "group_members": []}
    two = cloud({"a": {}, "b": {}})
    translation = two.translate(read_legacy_spec(old, group), 0)
    assert (two.place(translation), translation.overrides.claim_mode) == (["b", "b"], "none")
    old["instance_properties"]["pci_requests"] = '[{"count": 1}]'
    assert [wanted.count for wanted in two.translate(read_legacy_spec(old, {})).overrides.guest.devices] == [1]


def test_a_cells_passwords_are_not_stored(cloud):
    cell = wrapped(uuid="cell1", transport_url="rabbit://u:hunter2@h/", database_connection="mysql://u:hunter2@h/c")
    translation = cloud({"a": {}}).translate(spec(requested_destination=wrapped(cell=cell)))
    assert [rule.values for rule in translation.overrides.node_rules if rule.step_name == "cell"] == [("cell1",)]
    assert "hunter2" not in repr(translation)


def test_overrides_reach_a_worker_but_callers_cannot_set_them(cloud):
    request = cloud({"a": {}}).translate(spec(force_hosts=["a"])).request
    sent = msgspec.json.encode(request)
    assert msgspec.json.decode(sent, type=Request) == request
    for overrides in (json.loads(sent)["overrides"], {}, 7):
        with pytest.raises(InvalidInput, match="unknown field 'overrides'"):
            parse_request({"instances": ["vm"], "resources": {"VCPU": 1}, "overrides": overrides})


def test_a_repeat_is_recognised_by_its_id_and_spec_regardless_of_lookups(cloud):
    one, sent = cloud({"a": {}}), spec(scheduler_hints={"same_host": ["friend"]})
    first = one.translate(sent).request.fingerprint
    one.host_by_instance["friend"] = "a"
    assert one.translate(sent).excluding(["a"]).request.fingerprint == first
    assert one.translate(sent, request_id="other").request.fingerprint != first
    assert one.translate(spec()).request.fingerprint != first


def test_each_instance_counts_earlier_ones_that_the_compute_has_not_yet_reported(cloud):
    three = cloud({"a": {}, "b": {}, "c": {"free_ram_mb": 1024}}, "weight_classes = RAMWeigher")
    assert sorted(three.place(three.translate(spec(), 6))) == ["a"] * 3 + ["b"] * 3
    busy = cloud({"a": {"stats": '{"io_workload": "6"}'}}, "enabled_filters = IoOpsFilter")
    assert busy.place(busy.translate(spec(), 3)).funnel[-1].step == "IoOpsFilter"
    assert busy.place(busy.translate(spec(), 2)) == ["a", "a"]


def test_the_instance_limit_uses_the_count_that_the_compute_reports(cloud):
    nearly = cloud({"a": {"stats": '{"num_instances": "49"}'}}, "enabled_filters = NumInstancesFilter")
    assert nearly.engine.decide(nearly.translate(spec()).request).selections[0].instance_limit == 1
    assert nearly.place(nearly.translate(spec())).funnel[-1].step == "NumInstancesFilter"


def test_group_members_listed_in_the_request_are_counted_with_its_own_selections(cloud):
    two = cloud({"a": {}, "b": {}}, host_by_instance={"old": "a"})
    group = wrapped(uuid="g", policy="anti-affinity", members=["old"], _rules={"max_server_per_host": "2"})
    assert isinstance(two.place(two.translate(spec(instance_group=group), 4)), Refused)
    assert sorted(two.place(two.translate(spec(instance_group=group), 3))) == ["a", "b", "b"]


def test_a_hosts_other_nodes_are_alternates(cloud):
    ironic = cloud({f"ironic/{number}": {} for number in range(4)})
    [placement] = ironic.engine.decide(ironic.translate(spec()).request).placements
    assert (placement.alternates, len(set(placement.nodes))) == (("ironic", "ironic"), 3)


def test_instances_get_different_devices_and_no_more_than_there_are(cloud):
    two, sent = cloud({"a": {}, "b": {}}), spec({"resources:VGPU": "1"})
    assert two.place(two.translate(sent)).funnel[-1].step == "providers"
    card = Provider((("VGPU", Resource(1)),))
    with_cards = replace(two.hosts.nodes[0], children=(card, card), child_uuids=("x", "y"))
    two.hosts.apply(ShardDelta((with_cards,), {0: two.hosts.usage(0)}))
    assert two.place(two.translate(sent, 3)).funnel[-1].step == "providers"
    pair = two.translate(sent, 2)
    selections = two.engine.decide(pair.request).selections
    requests = [pair.allocation_request("a", each.assignment.allocations) for each in selections]
    assert [each["mappings"] for each in requests] == [{"": ["a", "x"]}, {"": ["a", "y"]}]
    assert requests[1]["allocations"]["y"] == {"resources": {"VGPU": 1}}


@pytest.mark.parametrize("query", ["{", '["xor", 1]', '"text"', "[" * 5000, '["not",' * 40 + "1" + "]" * 40])
def test_a_malformed_query_is_named_and_passes_no_host(cloud, query):
    one = cloud({"a": {}}, "enabled_filters = JsonFilter")
    assert "malformed" in one.place(one.translate(spec(scheduler_hints={"query": [query]}))).message


def test_a_boot_changes_a_nodes_gauges_and_not_its_facts():
    stats = {"num_instances": "1", "io_workload": "1", "num_proj_p": "1", "num_vm_building": "1"}
    after = ROW | {"stats": json.dumps(stats), "free_ram_mb": 1, "vcpus_used": 1, "local_gb_used": 1, "free_disk_gb": 1}
    assert node_attributes.build_attributes(after) == node_attributes.build_attributes(ROW)
    assert node_attributes.build_gauges(after)["num_io_ops"] == 1


def test_novas_weighers_stay_out_of_a_native_explanation(cloud):
    two = cloud({"a": {}, "b": {}})

    def weighers(request):
        return {share.weigher for share in two.engine.explain(request).best[0].shares}

    assert weighers(Request(("vm",), {"VCPU": 1})) == {"RAMWeigher", "CPUWeigher", "DiskWeigher"}
    assert "BuildFailureWeigher" in weighers(two.translate(spec()).request)


@pytest.mark.parametrize("weigher", ["StartupTimeWeigher", "ImageLocalityWeigher"])
def test_the_images_of_a_hosts_instances_count_as_present(cloud, weigher):
    three = cloud({"a": {}, "b": {}, "c": {}}, f"weight_classes = {weigher}")
    three.hosts.apply(ShardDelta(usage={1: NodeUsage(gauges={f"{IN_USE}debian": 1})}))
    assert three.place(three.translate(spec(image=wrapped(id="debian", size=10**9)), count=4)) == ["b"] * 4


def test_a_flavor_can_choose_a_profile_but_a_tenants_hint_cannot(cloud):
    one = cloud({"a": {}})
    assert one.translate(spec({"shardsched:profile": "pack"})).request.profile == "pack"
    with pytest.raises(Unsupported, match="shardsched:profile"):
        one.translate(spec(scheduler_hints={"shardsched:profile": ["pack"]}))


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"availability_zone": "az1"}, "zone removed the last 2 hosts: none is in the zone 'az1'"),
        ({"ignore_hosts": ["a", "b"]}, "is leaving a, and Nova has already tried b; see nova-conductor's log"),
        ({"ignore_hosts": ["a"], "force_hosts": ["a"]}, "exclude removed the last host: the server is leaving a"),
        ({"project_id": "shop"}, "none is in an aggregate whose filter_tenant_id is the project 'shop'"),
    ],
)
def test_a_refusal_names_the_zone_source_or_project(cloud, fields, ending):
    two = cloud({"a": {}, "b": {}})
    aggregates = (("agg-1", {"availability_zone": "az1"}), ("agg-2", {"filter_tenant_id": "shop"}))
    two.overview = lambda: CloudOverview(aggregates)
    refusal = two.place(two.translate(spec(**fields), limit_tenants_to_placement_aggregate=True))
    assert refusal.message.endswith(ending)


IN_ITS_CELL = {"requested_destination": wrapped(cell=wrapped(uuid="cell-1"))}


@pytest.mark.parametrize(
    ("fields", "wants_alternates", "operation"),
    [
        ({}, True, ("boot", None)),
        ({"requested_destination": wrapped(host="a")}, True, ("boot", None)),
        ({"scheduler_hints": {"_nova_check_type": ["rebuild"]}, "force_hosts": ["a"]}, False, ("rebuild", "a")),
        (IN_ITS_CELL, False, ("unshelve", None)),
        (IN_ITS_CELL, True, ("move", None)),
        (IN_ITS_CELL | {"ignore_hosts": ["a", "b"]}, False, ("move", "a")),
    ],
)
def test_novas_operation_is_inferred_from_its_call(fields, wants_alternates, operation):
    assert infer_operation(spec(**fields), wants_alternates=wants_alternates) == operation
