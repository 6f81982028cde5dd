"""Images and start-up time, through the client."""

import random
import time
import types

import msgspec
import pytest

from harness.deployments import host, hosts_of, request, shard
from shardsched.api import InvalidInput
from shardsched.cli.wiring import open_scheduler
from shardsched.db.ledger import Ledger
from shardsched.model.hosts.images import architecture_name, image_name

MB = 1_000_000
WEB, API = "docker.io/library/web:latest", "docker.io/library/api:latest"
BASE = {"digest": "sha256:base", "size": 400 * MB}
IMAGES = [
    {"name": "web", "size": {"x86_64": 500 * MB}, "layers": {"amd64": [BASE]}},
    {"name": "api", "size": {"amd64": 600 * MB, "aarch64": 100 * MB}, "layers": {"amd64": [BASE]}},
]


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The workers' wall clock, which only the test advances."""
    stopped = types.SimpleNamespace(
        now=time.time() + 600,
    )
    monkeypatch.setitem(Ledger.__init__.__kwdefaults__, "clock", lambda: stopped.now)
    return stopped


def starts(decision):
    return [(each.needed_images, each.startup_seconds) for each in decision.placements]


def ask(client, *instances, images=("web",), **fields):
    return client.schedule(request(*instances, images=list(images), **fields))


@pytest.mark.parametrize(
    ("written", "full"),
    [
        ("web", WEB),
        ("library/web", WEB),
        ("index.docker.io/web", WEB),
        ("shop/web:2", "docker.io/shop/web:2"),
        ("localhost/web", "localhost/web:latest"),
        ("registry:5000/a/web", "registry:5000/a/web:latest"),
        ("web:2@sha256:ab", "docker.io/library/web@sha256:ab"),
    ],
)
def test_image_names_are_normalised_as_in_docker(written, full):
    assert image_name(written) == image_name(full) == full


def test_architectures_take_dockers_names():
    written = ["X86_64", "linux/arm64/v8", "aarch64", "armv7l", "linux/arm/v7", "arm/v6", "i686", "riscv64"]
    assert list(map(architecture_name, written)) == [
        "amd64",
        "arm64",
        "arm64",
        "arm",
        "arm",
        "arm/v6",
        "386",
        "riscv64",
    ]


def test_images_are_added_by_a_placement_and_kept_until_a_report_omits_them(deploy, database_url):
    cloud = deploy(database_url)
    client, one = cloud.client, host("a", architecture="x86_64", bandwidth_mbps=80)
    client.report({"hosts": [one], "images": IMAGES})
    # 2 s of base, 50 s on the link and 10 s of unpacking. The second instance waits for the same pull.
    first = ask(client, "w1", "w2")
    assert starts(first) == [((WEB,), 62), ((), 62)]
    assert ask(client, "w1", "w2") == first
    with open_scheduler(cloud.loaded) as other_worker:
        # This pull queues behind the first one, and needs only the 200 MB that the images do not share.
        assert starts(ask(other_worker, "p", images=["api"])) == [((API,), 62 + 24)]
    client.release(["p"])
    client.report({"hosts": [one]})
    assert cloud.ledger.dump().hosts[0].images == (API, WEB)
    # This report may be older than the placement of w1, which still waits for its image.
    assert client.report({"hosts": [one | {"images": []}]}).changed == 1
    assert cloud.ledger.dump().hosts[0].images == (WEB,)
    client.report({"hosts": [one | {"images": ["web"]}]})
    assert starts(ask(client, "w3")) == [((), 2)]
    client.report({"hosts": [one | {"images": []}]})
    assert starts(ask(client, "both", images=["web", "api", "unknown"])) == [((WEB, API), 2 + 70 + 14)]


def test_a_pull_counts_as_finished_after_its_estimated_time(deploy, clock):
    client = deploy(config="[filter_scheduler]\nstartup_base_seconds = 7").client
    client.report({"hosts": [host("a")], "images": [{"name": "web", "size": {"amd64": MB}}]})
    assert ask(client, "w1").placements[0].startup_seconds == 7.028
    clock.now += 1
    assert ask(client, "w2").placements[0].startup_seconds == 7


def test_a_refused_request_leaves_no_image_behind(deploy):
    client = deploy().client
    client.report({"hosts": [host("a", vcpu=1)], "images": IMAGES})
    assert client.explain(request("x", images=["web"])).fits
    assert ask(client, "w1", "w2").error == "no_valid_host"
    assert ask(client, "w1").placements[0].needed_images == (WEB,)


def test_a_known_image_rules_out_other_architectures(deploy):
    client = deploy(config="[filter_scheduler]\nenabled_filters =").client
    client.report({"hosts": [host("arm", architecture="aarch64")]})
    unknown = client.schedule(request("early", image={"name": "web"}))
    assert msgspec.to_builtins(unknown.placements[0]) == {"instance": "early", "host": "arm", "alternates": ()}
    client.report({"images": IMAGES})
    refusal = client.schedule(request("w", image={"name": "web"}, images=["api"]))
    reason = f"each host's architecture is arm64, and {WEB} is built for amd64"
    assert refusal.message.endswith(f"architecture removed the last host: {reason}")
    assert starts(ask(client, "p", images=["api"])) == [((API,), 4.8)]
    client.report({"hosts": [host("unstated")]})
    assert hosts_of(ask(client, "w")) == ["unstated"]
    client.report({"images": [{"name": "web"}]})
    assert hosts_of(ask(client, "forgotten", host="arm")) == ["arm"]


def test_the_default_weighers_prefer_a_short_start_but_not_at_any_price(deploy):
    client = deploy().client
    slow = {"name": "slow", "hosts": ["warm-but-slow"], "metadata": {"startup_base_seconds": "30"}}
    hosts = [host("cold", vcpu=10), host("warm", images=["web"]), host("warm-but-slow", vcpu=10, images=["web"])]
    client.report({"hosts": hosts, "images": IMAGES, "aggregates": [slow]})
    assert hosts_of(ask(client, "w1")) == ["warm"]
    assert hosts_of(ask(client, "other", images=["unknown"])) != ["warm"]
    client.schedule(request("big", host="warm") | {"resources": {"VCPU": 6, "MEMORY_MB": 12000}})
    assert hosts_of(ask(client, "w2")) != ["warm"]


def test_image_locality_gives_kube_schedulers_score(deploy):
    client = deploy(config="[filter_scheduler]\nweight_classes = ImageLocalityWeigher").client
    hosts = [host(name, images=["web"] * (name < "c")) for name in "abcd"]
    client.report({"hosts": hosts, "images": [{"name": "web", "size": {"amd64": 500 * 2**20}}]})
    scores = {each.host: each.score for each in client.explain(request("w", images=["web"])).best}
    assert scores == {"a": 0.23, "b": 0.23, "c": 0, "d": 0}


def test_an_adopted_instance_has_its_image_and_a_host_keeps_its_images_in_another_shard(deploy):
    client = deploy(config="[router]\nroutes = r\n[route:r]\nimage = docker.io/library/web:*\nshard = s").client
    client.report({"hosts": [host("a")], "images": IMAGES})
    client.adopt([request("old", host="a", image={"name": "web"})])
    assert ask(client, "early").shard == "s"
    client.report({"aggregates": [shard("s", ["a"])]})
    assert starts(ask(client, "w")) == [((), 2)]


def test_missing_bytes_are_those_of_the_layers_that_no_held_image_has(deploy):
    rng, client = random.Random(1), deploy(config="[filter_scheduler]\nstartup_base_seconds = 0").client
    layers = {f"l{number}": rng.randint(1, 50) * MB for number in range(8)}
    images = {f"i{number}": rng.sample(sorted(layers), 3) for number in range(6)}
    known = [
        {"name": name, "layers": {"amd64": [{"digest": each, "size": layers[each]} for each in its]}}
        for name, its in images.items()
    ]
    client.report({"images": known})
    for _ in range(15):
        held = {name: rng.sample(sorted(images), rng.randint(0, 3)) for name in rng.sample("abcde", 5)}
        client.remove(hosts=[rng.choice("abcde")])
        client.report({"hosts": [host(name, images=has) for name, has in held.items()]})
        wanted = rng.sample(sorted(images), 2)
        for candidate in client.explain(request("x", images=wanted)).best:
            have = {layer for name in held[candidate.host] for layer in images[name]}
            missing = sum(layers[layer] for layer in {it for name in wanted for it in images[name]} - have)
            [share] = [each for each in candidate.shares if each.weigher == "StartupTimeWeigher"]
            assert -share.raw == pytest.approx(missing / MB * (1 / 125 + 1 / 50))


@pytest.mark.parametrize(
    ("inventory", "cause"),
    [
        ({"images": [{"name": "web"}, {"name": WEB}]}, "listed twice"),
        ({"images": [{"name": "web", "size": {"amd64": 1, "x86_64": 2}}]}, "architecture amd64 is listed twice"),
        ({"images": [{"name": "web", "size": {"amd64": -1}}]}, "from 0 to"),
        ({"images": [{"name": "web", "size": 5}]}, "expected a map"),
        ({"images": [{"name": "web", "size": {"amd64": 1}, "layers": {"x86_64": [BASE]}}]}, "more than the image's"),
        ({"hosts": [host("a", bandwidth_mbps=0)]}, "Mbit/s"),
        ({"aggregates": [{"name": "a", "metadata": {"startup_unpack_mb_per_second": "0"}}]}, "at least 0.001"),
    ],
)
def test_bad_inventories_are_refused(deploy, inventory, cause):
    with pytest.raises(InvalidInput, match=cause):
        deploy().client.report(inventory)
