"""A call whose caller has gone claims nothing, and a call from an old API request is still served."""

import datetime
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from nova import context

from stack.clients import eventually
from stack.cloud import Cloud
from stack.deployment import environment
from stack.fleet import PROJECT, USER, Host
from stack.rpc import SchedulerClient, request_spec
from stack.shardsched_service import Shardsched

TIMEOUT = 10
CALL_AND_EXIT = """
import sys, types, stack.rpc, oslo_messaging
with stack.rpc.SchedulerClient(types.SimpleNamespace(nova_conf=sys.argv[1])) as client:
    caller = client.api.client.prepare(version="4.5", call_monitor_timeout=2, timeout=1800)
    spec = stack.rpc.request_spec()
    try:
        ctxt = stack.rpc._context(spec.project_id)
        caller.call(ctxt, "select_destinations", spec_obj=spec, instance_uuids=[spec.instance_uuid])
    except oslo_messaging.MessagingTimeout:
        print(spec.instance_uuid)
"""


@pytest.fixture(scope="module")
def cloud(rabbitmq, mariadb, tmp_path_factory):
    options = {"hosts": (Host("a"), Host("b")), "settings": {"DEFAULT": {"rpc_response_timeout": TIMEOUT}}}
    with Cloud(tmp_path_factory.mktemp("impatient"), rabbitmq, mariadb, **options) as running:
        yield running


@pytest.mark.slow
def test_only_the_calls_that_nobody_waits_for_are_dropped(cloud):
    nova, ours = cloud.compute, Shardsched(cloud, db_sync=False)
    flavor = nova.new_flavor()
    with ours:
        migrating, live_migrating, shelved = nova.boot_many(flavor, 3)
        nova.shelve(shelved)
    before = eventually(cloud.placement.all_allocations, lambda found: shelved.id not in found)

    with ThreadPoolExecutor() as pool:
        command = [sys.executable, "-P", "-c", CALL_AND_EXIT, cloud.nova_conf]
        same_imports = environment(PYTHONPATH=os.pathsep.join(sys.path))
        exited = pool.submit(subprocess.check_output, command, env=same_imports, text=True, timeout=120)
        nova.call("POST", f"/servers/{migrating.id}/action", {"migrate": None})
        anywhere = {"host": None, "block_migration": "auto"}
        nova.call("POST", f"/servers/{live_migrating.id}/action", {"os-migrateLive": anywhere})
        nova.call("POST", f"/servers/{shelved.id}/action", {"unshelve": None})
        failed_boot = nova.boot(flavor)
        assert failed_boot.status == "ERROR"
        for server in (migrating, live_migrating, shelved):
            eventually(
                lambda it=server: nova.get(f"/servers/{it.id}/os-instance-actions")["instanceActions"][0]["message"]
            )
        dropped = [failed_boot.id, migrating.id, live_migrating.id, shelved.id, exited.result().strip()]

    with ours, SchedulerClient(cloud) as client:
        eventually(lambda: ours.log.read_text().count("failed: the call waited in the queue") == len(dropped))
        assert cloud.placement.all_allocations() == before
        causes = [ours.rows("why", server)[-1]["decision"]["message"].partition("because ")[2] for server in dropped]
        assert causes == [
            "Nova has already failed the boot",
            *["Nova has already failed the operation"] * 3,
            "no process reads its caller's reply queue",
        ]
        an_hour_ago = datetime.datetime.now(datetime.UTC).replace(tzinfo=None) - datetime.timedelta(hours=1)
        old_context, spec = context.RequestContext(USER, PROJECT, False, timestamp=an_hour_ago), request_spec(disk=1)
        assert client.api.select_destinations(old_context, spec, [spec.instance_uuid], True, True)
        assert cloud.placement.allocations(spec.instance_uuid)
