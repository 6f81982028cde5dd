"""Nova's own client calls shardsched, which claims in real Placement. Each test has hosts of its own, by a trait."""

import contextlib
import json
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import urlsplit

import amqp
import oslo_messaging
import pytest
import sqlalchemy
from nova import baserpc, context, exception, objects

from stack.clients import TOKEN, eventually
from stack.fleet import PROJECT, USER, Aggregate, Host, Instance, uuid_of
from stack.placement_proxy import PlacementProxy
from stack.rpc import SchedulerClient, request_spec, server_group
from stack.shardsched_service import Shardsched, trial_router

SIZE = {"VCPU": 2, "MEMORY_MB": 2048, "DISK_GB": 20}
OTHER_PROJECT = "7" * 32
EVACUEE, EXISTING_SERVER = uuid_of("evacuee"), uuid_of("existing")


def pool(name, count, cells=("cell1",), **fields):
    traits = (f"CUSTOM_{name.upper()}",)
    return [Host(f"{name}{n}", cells[n % len(cells)], traits=traits, **fields) for n in range(count)]


def spec_for(name, extra_specs=None, **fields):
    return request_spec(extra_specs={f"trait:CUSTOM_{name.upper()}": "required"} | (extra_specs or {}), **fields)


def new_uuids(count):
    return [str(uuid.uuid4()) for _ in range(count)]


def new_context():
    return context.RequestContext(USER, PROJECT, is_admin=False, auth_token=TOKEN, overwrite=False)


def in_cell(name, **fields):
    return objects.Destination(cell=objects.CellMapping(uuid=uuid_of(name), **fields))


@pytest.fixture(scope="module")
def running(fleet):
    moving, staying = pool("move", 2), pool("stay", 2)
    moving[0].instances = [Instance(EVACUEE, SIZE)]
    staying[0].instances = [Instance(EXISTING_SERVER, SIZE)]
    hosts = [
        *pool("any", 8, ("cell1", "cell2")),
        *pool("apart", 20, ("cell1", "cell2")),
        *pool("tight", 2, resources=SIZE),
        *pool("race", 2, resources=SIZE),
        *pool("doomed", 1, resources=SIZE),
        *pool("off", 2),
        *pool("private", 2),
        *pool("nic", 1, children={"pf": {"NET_BW_EGR_KILOBIT_PER_SEC": 1000}}),
        *pool("gpu", 1, children={"card": {"VGPU": 1}}),
        *pool("rack", 5),
        *moving,
        *staying,
    ]
    aggregates = [
        Aggregate("edge", ["any0", "any2"], {"availability_zone": "edge"}),
        Aggregate("theirs", ["private0", "private1"], {"filter_tenant_id": OTHER_PROJECT}),
        Aggregate("rack-a", ["rack0", "rack1", "rack2"], {"shardsched:label:rack": "a"}),
        Aggregate("rack-b", ["rack3"], {"shardsched:label:rack": "b"}),
        Aggregate("ml", ["rack4"], {"shardsched:taints": "dedicated=ml:NoSchedule"}),
    ]
    fleet.seed(hosts, aggregates)
    filters = "ComputeFilter, AggregateMultiTenancyIsolation, ServerGroupAntiAffinityFilter, ServerGroupAffinityFilter"
    with PlacementProxy(fleet.placement.url) as relay:
        settings = {
            "DEFAULT": {"debug": True},
            "router": {"timeout": 300, "detailed_faults": True},
            "runtime_class:kata": {"overhead": "MEMORY_MB:256"},
            "placement": {"endpoint": relay.url, "endpoint_override": relay.url},
            "filter_scheduler": {"enabled_filters": filters},
        }
        with Shardsched(fleet, settings=settings) as scheduler, SchedulerClient(fleet) as client:
            yield SimpleNamespace(
                fleet=fleet, placement=fleet.placement, relay=relay, scheduler=scheduler, client=client
            )


@pytest.fixture
def nova(running):
    yield running
    running.relay.reset()


def refusal(nova, spec, instances=None):
    with pytest.raises(exception.NoValidHost) as caught:
        nova.client.select(spec, instances)
    return caught.value.kwargs["reason"]


def fill(nova, host):
    """Use up a small host's capacity as a compute or a conductor would, without telling the scheduler."""
    consumer = str(uuid.uuid4())
    owner = {"project_id": PROJECT, "user_id": USER, "consumer_generation": None, "consumer_type": "INSTANCE"}
    nova.placement.call(
        "PUT", f"/allocations/{consumer}", {"allocations": {uuid_of(host): {"resources": SIZE}}} | owner
    )
    return consumer


def test_a_boot_gets_selections_for_one_call_to_placement(nova):
    spec = spec_for("any")
    nova.relay.reset()
    [selections] = nova.client.select(spec)
    assert [call[:2] for call in nova.relay.calls] == [("POST", "/allocations")]
    assert nova.placement.allocations(spec.instance_uuid) == {selections[0].service_host: SIZE}
    assert len({selection.service_host for selection in selections}) == 3
    for selection in selections:
        host, node = selection.service_host, uuid_of(selection.service_host)
        assert (selection.nodename, selection.compute_node_uuid) == (host, node)
        assert selection.cell_uuid == selections[0].cell_uuid == uuid_of(f"cell{int(host[-1]) % 2 + 1}")
        assert selection.availability_zone == ("edge" if host in ("any0", "any2") else "nova")
        assert selection.limits.to_dict() == {}
        assert selection.allocation_request_version == "1.36"
        wanted = {"allocations": {node: {"resources": SIZE}}, "mappings": {"": [node]}}
        assert json.loads(selection.allocation_request) == wanted


def test_a_ports_request_group_is_mapped_to_its_provider(nova):
    port, bandwidth = str(uuid.uuid4()), {"NET_BW_EGR_KILOBIT_PER_SEC": 400}
    spec = spec_for("nic", requested_resources=[objects.RequestGroup(requester_id=port, resources=bandwidth)])
    [[selection]] = nova.client.select(spec)
    assert json.loads(selection.allocation_request)["mappings"] == {"": [uuid_of("nic0")], port: [uuid_of("nic0_pf")]}
    assert nova.placement.allocations(spec.instance_uuid) == {"nic0": SIZE, "nic0_pf": bandwidth}


@pytest.mark.parametrize("version", ["4.0", "4.3", "4.4", "4.5"])
def test_each_version_is_answered_and_claims_only_with_uuids(nova, version):
    spec = spec_for("any", availability_zone="edge", ignore_hosts=["any0"])
    arguments = {
        "4.0": {
            "request_spec": spec.to_legacy_request_spec_dict(),
            "filter_properties": spec.to_legacy_filter_properties_dict(),
        },
        "4.3": {"spec_obj": spec},
    }.get(version, {"spec_obj": spec, "instance_uuids": [spec.instance_uuid]})
    answer = nova.client.api.client.prepare(version=version).call(new_context(), "select_destinations", **arguments)
    assert answer == [{"host": "any2", "nodename": "any2", "limits": {}}]
    assert nova.placement.allocations(spec.instance_uuid) == ({"any2": SIZE} if version >= "4.4" else {})


def test_casts_and_ping_are_accepted_and_a_later_version_is_rejected(nova):
    api, ctxt = nova.client.api, new_context()
    aggregate = objects.Aggregate(id=99, uuid=str(uuid.uuid4()), name="new", hosts=[], metadata={})
    api.update_aggregates(ctxt, [aggregate])
    api.delete_aggregate(ctxt, aggregate)
    api.update_instance_info(ctxt, "any0", objects.InstanceList(objects=[]))
    api.delete_instance_info(ctxt, "any0", EXISTING_SERVER)
    api.sync_instance_info(ctxt, "any0", [EXISTING_SERVER])
    assert baserpc.BaseAPI("scheduler").ping(ctxt, {"a": 1}) == {"service": "scheduler", "arg": {"a": 1}}
    assert nova.client.select(spec_for("any"))
    # A cast has no answer, so the same methods are called as well.
    assert api.client.prepare(version="4.1").call(ctxt, "update_aggregates", aggregates=[aggregate]) is None
    assert api.client.prepare(version="4.2").call(ctxt, "sync_instance_info", host_name="a", instance_uuids=[]) is None
    assert " ERROR " not in nova.scheduler.log.read_text()
    with pytest.raises(oslo_messaging.RemoteError, match="UnsupportedVersion"):
        api.client.prepare(version="4.6", version_cap="4.6").call(ctxt, "select_destinations")


def test_heartbeats_keep_a_slow_call_alive(nova):
    silence = 4

    def slowly(_body, forward):
        threading.Event().wait(silence + 1)
        return forward()

    nova.relay.on_write = slowly
    spec = spec_for("any")
    monitored = nova.client.api.client.prepare(version="4.4", call_monitor_timeout=silence, timeout=120)
    assert monitored.call(new_context(), "select_destinations", spec_obj=spec, instance_uuids=[spec.instance_uuid])


def test_a_detailed_refusal_names_its_step_but_no_host_or_tenant(nova):
    assert refusal(nova, spec_for("private")).startswith(
        "AggregateMultiTenancyIsolation removed the last 2 hosts in the shard default. (Request req-"
    )
    assert refusal(nova, spec_for("any", ram=2**20)).startswith("MEMORY_MB removed the last ")
    assert "nowhere" not in refusal(nova, spec_for("any", force_hosts=["nowhere"]))
    assert "PCPU removed the last 8 hosts" in refusal(nova, spec_for("any", {"hw:cpu_policy": "dedicated"}))
    assert "must be a list of uuids" in refusal(nova, spec_for("any"), ["../resource_providers"])


def test_twenty_at_once_in_one_anti_affinity_group_get_twenty_hosts(nova):
    instances = new_uuids(21)
    # As the conductor sends it while none of the members has reached a host.
    group = server_group("anti-affinity", members=instances)
    specs = [spec_for("apart", instance_uuid=instance, instance_group=group) for instance in instances]
    together = threading.Barrier(20)

    def boot(spec):
        together.wait()
        return nova.client.select(spec)[0][0].service_host

    with ThreadPoolExecutor(20) as threads:
        hosts = list(threads.map(boot, specs[:20]))
    assert sorted(hosts) == sorted(f"apart{n}" for n in range(20))
    assert [nova.placement.allocations(instance) for instance in instances[:20]] == [{host: SIZE} for host in hosts]
    assert "removed the last 20 hosts" in refusal(nova, specs[20])


def test_a_server_group_is_spread_over_racks(nova):
    instances = new_uuids(6)
    fields = {"instance_group": server_group("soft-affinity", members=instances)}
    fields["scheduler_hints"] = {"shardsched:spread": ["rack"]}
    specs = [spec_for("rack", instance_uuid=instance, **fields) for instance in instances]
    with ThreadPoolExecutor(6) as threads:
        hosts = [selections[0].service_host for [selections] in threads.map(nova.client.select, specs)]
    assert (hosts.count("rack3"), hosts.count("rack4")) == (3, 0)


def test_a_flavor_tolerates_a_taint_and_its_overhead_is_claimed_in_placement(nova):
    specs = {"shardsched:host_selector": "!rack"}
    assert "taints" in refusal(nova, spec_for("rack", specs))
    spec = spec_for("rack", specs | {"shardsched:tolerations": "dedicated=ml", "shardsched:runtime_class": "kata"})
    nova.client.select(spec)
    assert nova.placement.allocations(spec.instance_uuid) == {"rack4": SIZE | {"MEMORY_MB": 2304}}


def test_a_failed_multi_create_leaves_nothing_and_a_release_is_noticed_at_once(nova):
    instances = new_uuids(3)
    refusal(nova, spec_for("tight"), instances)
    assert [nova.placement.allocations(instance) for instance in instances] == [{}] * 3
    assert {ranked[0].service_host for ranked in nova.client.select(spec_for("tight"), instances[:2])} == {
        "tight0",
        "tight1",
    }
    refusal(nova, spec_for("tight"))
    nova.placement.release(instances[0])
    assert nova.client.select(spec_for("tight"))


def test_a_multi_create_that_loses_a_host_in_placement_leaves_nothing(nova):
    taken = []

    def lose_race(_body, forward):
        taken.extend(() if taken else [fill(nova, "race0")])
        return forward()

    nova.relay.on_write = lose_race
    instances = new_uuids(2)
    refusal(nova, spec_for("race"), instances)
    assert taken
    assert [nova.placement.allocations(instance) for instance in instances] == [{}, {}]
    assert nova.client.select(spec_for("race"))[0][0].service_host == "race1"


def test_waiting_claims_go_together_and_one_loser_fails_no_other(nova):
    gate = threading.Event()
    nova.relay.reset()
    nova.relay.on_write = lambda _body, forward: gate.wait(120) and forward()
    specs, loser = [spec_for("any") for _ in range(10)], spec_for("doomed")

    def are_held(some):
        ledger = nova.scheduler.ledger_text()
        return all(spec.instance_uuid in ledger for spec in some)

    with ThreadPoolExecutor(11) as threads:
        try:
            # The first two claims occupy both connections to Placement, so that the others have to wait.
            answers = []
            for spec in specs[:2]:
                answers.append(threads.submit(nova.client.select, spec))
                eventually(lambda: len(nova.relay.calls) == len(answers))
            lost = threads.submit(refusal, nova, loser)
            eventually(lambda: are_held([loser]))
            answers += [threads.submit(nova.client.select, spec) for spec in specs[2:]]
            eventually(lambda: are_held(specs))
            fill(nova, "doomed0")
        finally:
            gate.set()
        hosts = [answer.result()[0][0].service_host for answer in answers]
        assert "removed the last" in lost.result()
    assert [nova.placement.allocations(spec.instance_uuid) for spec in specs] == [{host: SIZE} for host in hosts]
    assert nova.placement.allocations(loser.instance_uuid) == {}
    assert any(loser.instance_uuid in body and len(body) > 1 for _, _, body in nova.relay.calls if body)


@pytest.mark.parametrize("lands", [True, False])
def test_a_claim_whose_response_is_lost_allocates_one_host(nova, lands):
    def hang_up_once(_body, forward):
        nova.relay.reset()
        if lands:
            forward()

    nova.relay.on_write = hang_up_once
    spec = spec_for("any")
    [[chosen, *_]] = nova.client.select(spec)
    assert nova.placement.allocations(spec.instance_uuid) == {chosen.service_host: SIZE}
    assert [call[0] for call in nova.relay.calls] == (["GET"] if lands else ["GET", "POST"])


@pytest.mark.parametrize(("name", "extra_specs"), [("any", {}), ("gpu", {"resources:VGPU": "1"})])
def test_a_repeat_gets_the_same_host_before_and_after_a_mirror_pass(nova, name, extra_specs):
    spec, ctxt = spec_for(name, extra_specs), new_context()

    def ask():
        [[chosen, *_]] = nova.client.api.select_destinations(ctxt, spec, [spec.instance_uuid], True, True)
        return chosen.service_host, json.loads(chosen.allocation_request)["allocations"]

    first = ask()
    held = nova.placement.allocations(spec.instance_uuid)
    assert ask() == first
    refusal(nova, spec_for("private"))  # This call waits for a mirror pass.
    assert ask() == first
    # The first release did not record a claim's providers.
    with sqlalchemy.create_engine(nova.scheduler.ledger_url, poolclass=sqlalchemy.NullPool).begin() as ledger:
        ledger.exec_driver_sql(
            "UPDATE claims SET assignment = JSON_REMOVE(assignment, '$.allocations') WHERE instance = %s",
            (spec.instance_uuid,),
        )
    assert ask() == first
    assert nova.placement.allocations(spec.instance_uuid) == held


def test_an_evacuation_keeps_the_sources_allocation(nova):
    spec = spec_for("move", instance_uuid=EVACUEE, ignore_hosts=["move0"], requested_destination=in_cell("cell1"))
    assert nova.client.select(spec)[0][0].service_host == "move1"
    assert nova.placement.allocations(EVACUEE) == {"move0": SIZE, "move1": SIZE}


def test_a_rebuild_claims_nothing(nova):
    forced = {"force_hosts": ["stay0"], "force_nodes": ["stay0"], "scheduler_hints": {"_nova_check_type": ["rebuild"]}}
    nova.relay.reset()
    [[selection]] = nova.client.select(spec_for("stay", instance_uuid=EXISTING_SERVER, **forced))
    assert (selection.service_host, selection.allocation_request) == ("stay0", "null")
    assert selection.allocation_request_version is None
    assert nova.relay.calls == []


@pytest.mark.parametrize("column", ["disabled", "forced_down"])
def test_a_host_disabled_just_before_the_request_is_never_chosen(nova, column):
    for out, other in (("off0", "off1"), ("off1", "off0")):
        with nova.fleet.connect("cell1") as cell:
            cell.exec_driver_sql("UPDATE services SET disabled = 0, forced_down = 0")
            cell.exec_driver_sql(f"UPDATE services SET {column} = 1 WHERE host = %s", (out,))
        [selections] = nova.client.select(spec_for("off"))
        assert [selection.service_host for selection in selections] == [other]


def test_placements_refusal_of_our_credentials_arrives_as_no_valid_host(nova):
    nova.relay.on_write = lambda _body, _forward: (403, b"{}")
    spec = spec_for("any")
    assert "refused the credentials in [placement]" in refusal(nova, spec)
    [account] = nova.scheduler.rows("why", spec.instance_uuid)
    assert "refused the credentials" in account["decision"]["message"]


@contextlib.contextmanager
def worker_messages(transport_url):
    """Return a function that returns the messages sent to workers since this call."""
    url = urlsplit(transport_url)
    with amqp.Connection(f"{url.hostname}:{url.port}", url.username, url.password, virtual_host=url.path[1:]) as broker:
        channel = broker.channel()
        queue = channel.queue_declare(exclusive=True).queue
        channel.queue_bind(queue, "nova", "scheduler.default.#")
        yield lambda: " ".join(str(message.body) for message in iter(lambda: channel.basic_get(queue, True), None))


def test_the_token_and_the_cells_passwords_are_not_logged_stored_or_sent_on(nova):
    urls = {"database_connection": "mysql://u:cell-db-word@db/x", "transport_url": "rabbit://u:cell-mq-word@mq/"}
    placed, refused, malformed = (
        spec_for(name, requested_destination=in_cell("cell1", **urls)) for name in ("any", "private", "any")
    )
    del malformed.flavor.vcpus
    nova.relay.reset()
    with worker_messages(nova.fleet.transport_url) as sent:
        nova.client.select(placed)
        with pytest.raises(exception.NoValidHost) as caught:
            nova.client.select(refused)
        assert "malformed" in refusal(nova, malformed)
        with pytest.raises(oslo_messaging.RemoteError):
            nova.client.api.client.call(new_context(), "no_such_method", spec_obj=placed)
        places = {"workers": sent(), "Placement": repr(nova.relay.calls), "ledger": nova.scheduler.ledger_text()}
    assert all(placed.instance_uuid in text for text in places.values())
    places |= {"log": nova.scheduler.log.read_text(), "error": str(caught.value)}
    assert " DEBUG " in places["log"]
    secrets = (TOKEN, "cell-db-word", "cell-mq-word")
    assert [(place, secret) for place, text in places.items() for secret in secrets if secret in text] == []


def test_a_router_without_nova_conf_will_not_start_on_the_clouds_topic(nova, tmp_path):
    done = trial_router(nova.fleet, tmp_path)
    assert done.returncode == 2
    assert "would take a share of that cloud's requests" in done.stderr
