"""Tests SIGHUP under load, and the processes that supervise workers."""

import functools

import psutil
import pytest

from harness.deployments import host, hosts_of, shard, wait_until
from harness.pausable import HUGE_VCPU, SteadyLoad, flavor_request, fleet, routes
from shardsched.api import Placed

CONFIG = routes(blue=None, green=None)
REROUTED = CONFIG.replace("shard = blue", "shard = green")
STACKING = "[shard:{}]\nram_weight_multiplier = -1\n"
KEPT = "Not reloading, and keeping the old settings"
on_blue = functools.partial(flavor_request, "blue")


def inventory():
    """In each shard, the default weighers choose NAME-big and stacking weighers choose NAME-small."""
    sizes = {"big": 1 << 20, "small": 1 << 10}
    names = ("blue", "green")
    return {
        "hosts": [host(f"{name}-{size}", HUGE_VCPU, memory) for name in names for size, memory in sizes.items()],
        "aggregates": [shard(name, [f"{name}-{size}" for size in sizes]) for name in names],
    }


@pytest.fixture
def deployment(make_deployment):
    with make_deployment(CONFIG, inventory()) as deployment:
        yield deployment


def write_invalid_config(deployment, config):
    """Write a file that has both a valid change and an error."""
    deployment.configure(config)
    with deployment.config_file.open("a") as file:
        file.write("[scheduler]\nmax_atempts = 2\n")


def test_a_router_and_a_worker_load_a_valid_file_and_ignore_an_invalid_one(deployment):
    deployment.reset(blue=1, green=1)
    with SteadyLoad(deployment, on_blue) as load:
        assert hosts_of(load.wait_for_replies()) == ["blue-big"]
        write_invalid_config(deployment, REROUTED + STACKING.format("blue"))
        deployment.send_sighup(deployment.running(), KEPT)
        assert all("max_atempts" in process.log.read_text() for process in deployment.running())
        assert hosts_of(load.wait_for_replies()) == ["blue-big"]

        deployment.configure(CONFIG + "[shard:blue]\nplugins = HTTPExtender\n")
        deployment.send_sighup(deployment.running("blue"), "set extender_url")
        assert hosts_of(load.wait_for_replies()) == ["blue-big"]

        deployment.reload(CONFIG + STACKING.format("blue"), deployment.running("blue"))
        assert hosts_of(load.wait_for_replies()) == ["blue-small"]
        deployment.reload(REROUTED, deployment.running("router"))
        assert hosts_of(load.wait_for_replies()) == ["green-big"]


def test_serve_reloads_its_children_grows_with_the_fleet_and_stops_in_order(deployment):
    serve = deployment.start("serve")
    wait_until(lambda: serve.log.read_text().count("Serving the ") == 4, "a router and three shards' workers")
    with SteadyLoad(deployment, on_blue) as load:
        write_invalid_config(deployment, REROUTED)
        deployment.send_sighup([serve], KEPT)
        assert hosts_of(load.wait_for_replies()) == ["blue-big"]

        deployment.configure(REROUTED + STACKING.format("green") + "[route:spare]\nshard = default\n")
        deployment.send_sighup([serve], "Reloaded the configuration", times=4)
        assert serve.log.read_text().count("[route:spare] is not used") == 1
        assert hosts_of(load.wait_for_replies()) == ["green-small"]

        deployment.client.report(fleet("new"))
        wait_until(lambda: deployment.live_workers("new"), "a worker for the new shard")
        wait_until(
            lambda: isinstance(deployment.client.schedule(flavor_request("any", "newcomer", host="new-1")), Placed),
            "its use",
        )

    # A call that the router has not yet passed on still needs the workers.
    answer, _ = deployment.block_request(on_blue("last"), "matcher")
    children = psutil.Process(serve.pid).children()
    serve.terminate()
    assert psutil.wait_procs(children, timeout=2)[0] == []
    deployment.open_gates()
    assert hosts_of(answer.result()) == ["green-small"]
    assert serve.wait(90) == 0
    assert not any(child.is_running() for child in children)


@pytest.mark.timeout(200)
def test_a_parent_replaces_a_dead_worker_and_its_workers_end_with_it(deployment):
    # The router starts first, and reports the shard as unavailable until there is a worker.
    deployment.reset()
    assert deployment.client.schedule(on_blue("early")).error == "shard_unavailable"
    parent = deployment.start("worker", "--shard", "blue", "--workers", "2")
    wait_until(lambda: parent.log.read_text().count("Serving the shard") == 2, "two workers")
    children = psutil.Process(parent.pid).children

    with SteadyLoad(deployment, on_blue):
        dead, spared = children()
        dead.kill()
        wait_until(lambda: parent.log.read_text().count("Serving the shard") == 3, "another worker")
        assert len(children()) == 2
        assert spared in children()

    orphans = children()
    parent.kill()
    wait_until(lambda: not any(map(is_alive, orphans)), "the orphans to end")


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
