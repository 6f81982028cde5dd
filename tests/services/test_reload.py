"""SIGHUP under load, and the parents that look after workers."""

import functools

import psutil
import pytest

from harness.deployments import host, hosts_of, shard, wait_until
from harness.stage import ROOMY, SteadyLoad, fleet, routes, to
from shardsched.api import Placed

CONFIG = routes(blue=None, green=None)
REROUTED = CONFIG.replace("shard = blue", "shard = green")
STACKING = "[shard:{}]\nram_weight_multiplier = -1\n"
KEPT = "Not reloading, and keeping the old settings"
on_blue = functools.partial(to, "blue")


def inventory():
    """In each shard, the usual rules choose NAME-big and stacking ones NAME-small."""
    sizes = {"big": 1 << 20, "small": 1 << 10}
    names = ("blue", "green")
    return {
        "hosts": [host(f"{name}-{size}", ROOMY, memory) for name in names for size, memory in sizes.items()],
        "aggregates": [shard(name, [f"{name}-{size}" for size in sizes]) for name in names],
    }


@pytest.fixture
def stage(make_stage):
    with make_stage(CONFIG, inventory()) as stage:
        yield stage


def spoil(stage, config):
    """A good change and a mistake in one file."""
    stage.configure(config)
    with stage.config_file.open("a") as file:
        file.write("[scheduler]\nmax_atempts = 2\n")


def test_a_router_and_a_worker_take_a_good_file_and_leave_a_bad_one(stage):
    stage.reset(blue=1, green=1)
    with SteadyLoad(stage, on_blue) as load:
        assert hosts_of(load.go_on()) == ["blue-big"]
        spoil(stage, REROUTED + STACKING.format("blue"))
        stage.hang_up(stage.running(), KEPT)
        assert all("max_atempts" in process.log.read_text() for process in stage.running())
        assert hosts_of(load.go_on()) == ["blue-big"]

        stage.configure(CONFIG + "[shard:blue]\nplugins = HTTPExtender\n")
        stage.hang_up(stage.running("blue"), "set extender_url")
        assert hosts_of(load.go_on()) == ["blue-big"]

        stage.reload(CONFIG + STACKING.format("blue"), stage.running("blue"))
        assert hosts_of(load.go_on()) == ["blue-small"]
        stage.reload(REROUTED, stage.running("router"))
        assert hosts_of(load.go_on()) == ["green-big"]


def test_serve_reloads_its_children_grows_with_the_fleet_and_stops_in_order(stage):
    serve = stage.start("serve")
    wait_until(lambda: serve.log.read_text().count("Serving the ") == 4, "a router and three shards' workers")
    with SteadyLoad(stage, on_blue) as load:
        spoil(stage, REROUTED)
        stage.hang_up([serve], KEPT)
        assert hosts_of(load.go_on()) == ["blue-big"]

        stage.configure(REROUTED + STACKING.format("green"))
        stage.hang_up([serve], "Reloaded the configuration", times=4)
        assert hosts_of(load.go_on()) == ["green-small"]

        stage.client.report(fleet("new"))
        wait_until(lambda: stage.live_workers("new"), "a worker for the new shard")
        wait_until(lambda: isinstance(stage.client.schedule(to("any", "newcomer", host="new-1")), Placed), "its use")

    # A call that the router has not yet passed on still needs the workers.
    answer, _ = stage.hold(on_blue("last"), "matcher")
    children = psutil.Process(serve.pid).children()
    serve.terminate()
    assert psutil.wait_procs(children, timeout=2)[0] == []
    stage.open_gates()
    assert hosts_of(answer.result()) == ["green-small"]
    assert serve.wait(90) == 0
    assert not any(child.is_running() for child in children)


@pytest.mark.timeout(200)
def test_a_parent_replaces_a_dead_worker_and_its_workers_end_with_it(stage):
    # The router comes first, and says so until there is a worker.
    stage.reset()
    assert stage.client.schedule(on_blue("early")).error == "shard_unavailable"
    parent = stage.start("worker", "--shard", "blue", "--workers", "2")
    wait_until(lambda: parent.log.read_text().count("Serving the shard") == 2, "two workers")
    children = psutil.Process(parent.pid).children

    with SteadyLoad(stage, on_blue):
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
