"""Audits a running Nova cloud, and mends its leaks with the real `openstack` and `nova-manage` commands."""

import shlex
import shutil
import subprocess
import uuid

import pytest
import sqlalchemy

from harness.servers import free_port
from stack.clients import eventually
from stack.cloud import Cloud
from stack.deployment import environment
from stack.fleet import PROJECT, USER, Host, uuid_of
from stack.schedulers import stock_scheduler
from stack.shardsched_service import Shardsched

HOSTS = (Host("a", children={"card0": {"FPGA": 2}}), Host("b"), Host("c", "cell2"))
SMALL = {"VCPU": 1, "MEMORY_MB": 512, "DISK_GB": 1}


@pytest.fixture
def cloud(rabbitmq, mariadb, tmp_path):
    with Cloud(tmp_path, rabbitmq, mariadb, hosts=HOSTS) as running, stock_scheduler(running):
        yield running


def allocate(cloud, consumer, by_provider):
    path = f"/allocations/{consumer}"
    body = {
        "allocations": {uuid_of(name): {"resources": amounts} for name, amounts in by_provider.items()},
        "consumer_generation": cloud.placement.get(path).get("consumer_generation"),
    }
    cloud.placement.call("PUT", path, body | {"project_id": PROJECT, "user_id": USER, "consumer_type": "INSTANCE"})


def run_printed_command(cloud, command):
    program, *arguments = shlex.split(command)
    if program == "nova-manage":
        cloud.manage(*arguments)
        return
    login = {"OS_AUTH_TYPE": "admin_token", "OS_TOKEN": "admin", "OS_ENDPOINT": cloud.placement.url}
    subprocess.run([shutil.which(program), *arguments], env=environment(**login), cwd=cloud.folder, check=True)


def point_cell2_at(cloud, url):
    with cloud.connect("api") as api:
        api.execute(
            sqlalchemy.text("UPDATE cell_mappings SET database_connection = :u WHERE name = 'cell2'"), {"u": url}
        )


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(not shutil.which("openstack"), reason="python-openstackclient and osc-placement are not installed")
def test_the_audit_finds_only_real_leaks_and_its_commands_mend_them(cloud):
    nova, ours = cloud.compute, Shardsched(cloud)
    small, with_card = nova.new_flavor(), nova.new_flavor(extra_specs={"resources:FPGA": "1"})
    names = ("missing", "too big", "elsewhere", "twice", "deleted", "shelved", "moved", "resized", "moving")
    servers = {name: nova.boot(small, name=name, host="a") for name in names}
    servers["card"] = nova.boot(with_card, name="card")
    evacuated = nova.boot(small, host="b")
    nova.boot(small, host="c")
    refused = nova.boot(nova.new_flavor(vcpus=999))
    nova.delete(servers["deleted"])
    nova.shelve(servers["shelved"])
    nova.live_migrate(servers["moved"], "b")
    assert nova.resize(servers["resized"], nova.new_flavor(vcpus=2)).status == "VERIFY_RESIZE"
    cloud.hold_migrations(servers["moving"])
    nova.call(
        "POST", f"/servers/{servers['moving'].id}/action", {"os-migrateLive": {"host": "b", "block_migration": "auto"}}
    )
    eventually(lambda: "b" in cloud.placement.allocations(servers["moving"].id))
    [report] = ours.rows("audit")
    assert (report["findings"], report["in_flight"]) == ([], 2)
    cloud.release_migrations(servers["moving"])
    nova.wait(servers["moving"].id)
    eventually(lambda: nova.migrations(servers["moving"])[-1]["status"] == "completed")

    cloud.kill("b")
    nova.update_service("b", forced_down=True)
    nova.evacuate(evacuated)
    assert cloud.placement.allocations(evacuated.id).keys() == {"a", "b"}
    point_cell2_at(cloud, f"mysql+pymysql://nobody@127.0.0.1:{free_port()}/cell2")
    [report] = ours.rows("audit")
    assert [(it["level"], it["check"], it["subject"]) for it in report["findings"]] == [("notice", "cell", "cell2")]
    point_cell2_at(cloud, cloud.databases["cell2"])

    correct = cloud.placement.all_allocations()
    ghost, ended_migration = str(uuid.uuid4()), nova.migrations(servers["moved"])[-1]["uuid"]
    leaked = [ghost, ended_migration, refused.id, servers["deleted"].id, servers["shelved"].id]
    for consumer in leaked:
        allocate(cloud, consumer, {"c": {"DISK_GB": 700} if consumer == ghost else SMALL})
    cloud.placement.release(servers["missing"].id)
    cloud.placement.release(servers["card"].id)
    allocate(cloud, servers["too big"].id, {"a": SMALL | {"VCPU": 8}})
    allocate(cloud, servers["elsewhere"].id, {"c": SMALL})
    allocate(cloud, servers["twice"].id, {"a": SMALL, "c": SMALL})
    # The compute itself removes a deleted server's allocation within a minute, so it is stopped.
    cloud.kill("c")
    allocate(cloud, servers["deleted"].id, {"c": SMALL})
    [report] = ours.rows("audit", status=1)
    wrong = {"missing": "missing_allocation", "card": "missing_allocation", "too big": "wrong_size"}
    wrong |= {"elsewhere": "wrong_host", "twice": "wrong_host"}
    expected = dict.fromkeys(leaked, "leaked_allocation") | {servers[name].id: check for name, check in wrong.items()}
    assert {finding["subject"]: finding["check"] for finding in report["findings"]} == expected
    printed = ours.run("audit").stdout
    for finding in report["findings"]:
        [command] = finding["commands"]
        assert command in printed
        run_printed_command(cloud, command)
    assert cloud.placement.all_allocations() == correct
    assert ours.rows("audit")[0]["findings"] == []
