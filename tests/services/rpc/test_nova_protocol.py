"""Nova's methods outside Nova mode, called with a bare oslo.messaging client."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import oslo_messaging
import psutil
import pytest
from oslo_config import cfg

from harness.deployments import host, shard, wait_until

ROUTED = "[router]\nnova_protocol = true\nroutes = ssd\n[route:ssd]\nflavor = ssd.*\nshard = ssd\n"
SIZE = {"VCPU": 2, "MEMORY_MB": 512}


def nova_object(kind, **fields):
    return {"nova_object.name": kind, "nova_object.namespace": "nova", "nova_object.data": fields}


def spec(flavor="small", vcpus=2, **fields):
    sizes = {"vcpus": vcpus, "memory_mb": 512, "root_gb": 0, "ephemeral_gb": 0, "swap": 0}
    return nova_object("RequestSpec", flavor=nova_object("Flavor", name=flavor, **sizes), project_id="shop", **fields)


@pytest.fixture
def conductor(transport_url):
    conf = cfg.ConfigOpts()
    conf([], default_config_files=[])
    transport = oslo_messaging.get_rpc_transport(conf, url=transport_url)
    target = oslo_messaging.Target(exchange="nova", topic="scheduler", version="4.5")
    yield oslo_messaging.get_rpc_client(transport, target, timeout=100, call_monitor_timeout=60)
    transport.cleanup()


def select(conductor, spec_obj, instance, request_id=None):
    arguments = {"spec_obj": spec_obj, "instance_uuids": [instance], "return_objects": True, "return_alternates": True}
    [selections] = conductor.call({"request_id": request_id}, "select_destinations", **arguments)
    return [selection["nova_object.data"] for selection in selections]


def test_with_nova_protocol_the_ledger_places_moves_and_refuses(deploy, transport_url, conductor):
    cloud = deploy(transport_url=transport_url, config=ROUTED)
    # The first router must not mistake a second one for nova-scheduler.
    cloud.start_all(default=1)
    cloud.start_all()
    cloud.client.report({"hosts": [host("a"), host("b"), host("fast")], "aggregates": [shard("ssd", ["fast"])]})
    instance = str(uuid.uuid4())

    chosen, alternate = select(conductor, spec(), instance, "req-1")
    assert {chosen["service_host"], alternate["service_host"]} == {"a", "b"}
    assert json.loads(chosen["allocation_request"])["allocations"] == {chosen["compute_node_uuid"]: {"resources": SIZE}}
    assert select(conductor, spec(), instance, "req-1") == [chosen, alternate]
    assert cloud.placed() == {instance: chosen["service_host"]}

    cell = nova_object("Destination", cell=nova_object("CellMapping", uuid=chosen["cell_uuid"]))
    [moved] = select(conductor, spec(ignore_hosts=[chosen["service_host"]], requested_destination=cell), instance)
    assert cloud.placed() == {instance: moved["service_host"]} == {instance: alternate["service_host"]}

    with pytest.raises(oslo_messaging.RemoteError, match=r"has enough free VCPU\. \(Request req-big\)") as caught:
        select(conductor, spec(vcpus=9), str(uuid.uuid4()), "req-big")
    assert caught.value.exc_type == "NoValidHost"
    # The request was decided twice, and Nova got one reply.
    [account] = wait_until(lambda: cloud.client.why("req-big"), "the history")
    assert account.decision.funnel[-1].step == "VCPU"

    # Nova never retries, so its call waits for the shard's first worker.
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(select, conductor, spec("ssd.small"), str(uuid.uuid4()))
        cloud.start_all(routers=0, ssd=1)
        assert waiting.result()[0]["service_host"] == "fast"


def test_a_refusals_reason_reaches_the_log_and_the_history_but_not_the_tenant(deploy, transport_url, conductor):
    cloud = deploy(transport_url=transport_url, config="[router]\nnova_protocol = true\n")
    processes = cloud.start_all(default=1)
    cloud.client.report({"hosts": [host("a")]})
    with pytest.raises(oslo_messaging.RemoteError, match=r"\(Request req-gone\)") as caught:
        select(conductor, spec(force_hosts=["compute-17"]), str(uuid.uuid4()), "req-gone")
    assert "compute-17" not in str(caught.value)
    [account] = wait_until(lambda: cloud.client.why("req-gone"), "the history")
    log = "".join(process.log.read_text() for process in processes)
    assert ("compute-17" in account.decision.message, "compute-17" in log) == (True, True)


@pytest.mark.parametrize(
    ("detailed", "cause"), [(True, "The shard default "), (False, "The scheduler is temporarily unavailable")]
)
def test_at_the_deadline_a_failure_arrives_as_no_valid_host(deploy, transport_url, conductor, detailed, cause):
    config = f"[router]\nnova_protocol = true\ntimeout = 2\ndetailed_faults = {detailed}\n"
    deploy(transport_url=transport_url, config=config).start_all()
    with pytest.raises(oslo_messaging.RemoteError, match=rf"No valid host was found\. {cause}") as caught:
        select(conductor, spec(), str(uuid.uuid4()))
    assert caught.value.exc_type == "NoValidHost"


def test_without_nova_protocol_novas_calls_are_rejected_and_leave_no_thread(deploy, transport_url, conductor):
    [router] = deploy(transport_url=transport_url).start_all()
    calls = 40
    before = psutil.Process(router.pid).num_threads()
    for _ in range(calls):
        with pytest.raises(oslo_messaging.RemoteError, match="UnsupportedVersion"):
            select(conductor, spec(), str(uuid.uuid4()))
    wait_until(lambda: psutil.Process(router.pid).num_threads() < before + calls / 2, "the heartbeats to end", 10)
