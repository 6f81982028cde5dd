"""Each extension point, profiles and drivers, through the client."""

import numpy as np
import pytest

from harness.deployments import host, hosts_of, request, shard, wait_until
from shardsched.api import ErrorCode, Placed, Refused
from shardsched.engine import Advice, HostWeigher, Plugin, Reject, Wait
from shardsched.model import plugins


def slow(*instances, **fields):
    return request(*instances, profile="slow", **fields)


def test_extension_points_run_in_order_and_a_repeat_runs_none_with_side_effects(using):
    calls = []

    def recording(name, result=None):
        return lambda self, *arguments: calls.append(name) or result

    names = ["pre_filter", "pre_score", "reserve", "unreserve", "permit", "pre_bind", "bind", "observe"]
    cloud = using(type("Everywhere", (Plugin,), {name: recording(name) for name in names}))
    first = cloud.client.schedule(slow("vm"))
    wait_until(lambda: "observe" in calls, "the observer")
    assert calls == [name for name in names if name != "unreserve"]
    calls.clear()
    assert cloud.client.schedule(slow("vm")) == first
    assert wait_until(lambda: calls, "the observer") == ["observe"]
    assert cloud.client.why("vm")[0].choices[0].host == hosts_of(first)[0]


def test_a_pre_filter_narrows_or_rejects_and_a_post_filter_adds_advice(using):
    class Rejecting(Plugin):
        def pre_filter(self, hosts, request):
            return Reject("it has no project") if request.project is None else hosts.named(["b"])

        def post_filter(self, hosts, request, refusal):
            return f"ask for less than {request.resources['VCPU']}"

    cloud = using(Rejecting)
    assert hosts_of(cloud.client.schedule(slow("1", "2", "3", project="p"))) == ["b"] * 3
    refusal = cloud.client.schedule(slow("4"))
    assert refusal.funnel[-1].step == "Rejecting"
    assert refusal.message.endswith("it has no project. Rejecting: ask for less than 1")


def test_a_per_host_weigher_can_normalise_for_itself(using):
    class Backwards(HostWeigher):
        def score(self, host, request):
            return 5.0 if host.name == "a" else 3.0

        def normalise(self, raw, passed):
            return np.where(raw == 3, 0.75, 0.25)

    best = using(Backwards, config="weight_classes =\n").client.explain(slow("vm")).best
    assert [(each.host, each.score) for each in best] == [("b", 0.75), ("a", 0.25)]


@pytest.mark.parametrize("point", ["reserve", "permit", "pre_bind", "bind"])
def test_a_plugin_that_rejects_or_raises_frees_the_capacity_and_undoes_each_reservation(using, point):
    held = []

    class Counting(Plugin):
        def reserve(self, binding):
            held.append(binding)

        def unreserve(self, binding):
            held.remove(binding)

    def step(self, binding):
        return {"no": Reject("not today"), "nonsense": 7, "yes": None}[binding.request.instances[0]]

    undo = {"unreserve": lambda self, binding: None} if point == "reserve" else {}
    cloud = using(Counting, type("Fussy", (Plugin,), {point: step} | undo))
    refused, nonsense, broken, placed = (
        cloud.client.schedule(slow(name, f"{name}-2", vcpu=4)) for name in ("no", "nonsense", "raises", "yes")
    )
    assert isinstance(refused, Refused)
    assert (refused.funnel[-1].step, refused.message[-9:]) == ("Fussy", "not today")
    for failure, cause in ((nonsense, "cannot return int"), (broken, "KeyError")):
        assert failure.error is ErrorCode.PLUGIN_FAILED
        assert "Fussy" in failure.message
        assert cause in failure.message
    assert [{name: node.host for name, node in binding.nodes.items()} for binding in held] == [cloud.placed()]
    assert (sorted(hosts_of(placed)), cloud.used()) == (["a", "b"], 8)


FILE_NAME = b"caf\xe9".decode(errors="surrogateescape")


def fail_to_read(*_arguments):
    raise OSError(f"cannot read {FILE_NAME}")


@pytest.mark.parametrize(
    "methods",
    [
        pytest.param({"pre_filter": fail_to_read}, id="exception"),
        pytest.param({"pre_filter": lambda *_: Reject(FILE_NAME)}, id="pre_filter"),
        pytest.param({"pre_filter": lambda *_: Reject("no"), "post_filter": lambda *_: FILE_NAME}, id="post_filter"),
        pytest.param({"advise": lambda *_: Advice({"a": FILE_NAME, "b": FILE_NAME})}, id="advise"),
        pytest.param({"permit": lambda *_: Wait(0, FILE_NAME)}, id="permit"),
        pytest.param({"bind": lambda *_: Reject(FILE_NAME)}, id="bind"),
    ],
)
def test_a_plugins_text_that_is_not_valid_unicode_is_escaped_in_the_answer_and_the_history(using, methods, caplog):
    caplog.set_level("CRITICAL", "shardsched")  # pytest-xdist cannot report a log that has the plugin's own traceback.
    cloud = using(type("Volumes", (Plugin,), methods))
    unplaced, placed = cloud.client.schedule_many([slow("vm"), request("other")])
    assert r"caf\udce9" in unplaced.message
    assert isinstance(placed, Placed)
    assert cloud.client.why("vm")[0].decision == unplaced


def test_an_advisor_is_asked_once_about_the_hosts_that_passed(using):
    sent = []

    class ScoringAdvisor(Plugin):
        def advise(self, request, nodes):
            sent.append(sorted(node.host for node in nodes))
            return Advice({"a": "too noisy"}, {"b": 9.0})

    cloud = using(ScoringAdvisor)
    cloud.client.report({"hosts": [host("c", vcpu=64), host("small", vcpu=1)]})
    assert hosts_of(cloud.client.schedule(slow("1", "2", "3", vcpu=2))) == ["b", "b", "c"]
    assert sent == [["a", "b", "c"]]
    assert "too noisy" in cloud.client.schedule(slow("4", host="a")).message
    assert cloud.client.explain(slow("5", vcpu=2)).funnel[-1].step == "ScoringAdvisor"


def test_an_observer_can_change_nothing_and_may_be_slow_or_broken(using, gate):
    class MutatingObserver(Plugin):
        def observe(self, request, decision):
            request.resources["VCPU"] = 99
            gate.pass_through(request.instances[0])
            raise RuntimeError

    class RecordingObserver(Plugin):
        def observe(self, request, decision):
            seen.append((request.resources["VCPU"], type(decision)))

    seen, cloud = [], using(MutatingObserver, RecordingObserver)
    assert [type(cloud.client.schedule(slow(name, vcpu=4))) for name in "xyz"] == [Placed, Placed, Refused]
    gate.open()
    wait_until(lambda: len(seen) == 3, "the observers")
    assert seen == [(4, Placed), (4, Placed), (4, Refused)]


def test_a_driver_picks_but_cannot_break_a_rule(using):
    class ScriptedDriver(Plugin):
        def propose(self, hosts, request, allowed):
            return request.hints["on"]

    cloud = using(ScriptedDriver, kind=plugins.DRIVERS)

    def propose(name, *hosts):
        return cloud.client.schedule(slow(f"{name}1", f"{name}2", vcpu=3, hints={"on": list(hosts)}))

    assert "proposed 'a', which does not pass VCPU" in propose("x", "a", "a").message
    assert "proposed 'mars', which is not in the shard" in propose("x", "a", "mars").message
    assert isinstance(propose("x", "a"), Refused)
    assert cloud.used() == 0
    assert hosts_of(propose("x", "b", "a")) == ["b", "a"]


PROFILES = """
[profile:pack]
cpu_weight_multiplier = -1
[profile:Spread]
cpu_weight_multiplier = 5
[shard:batch]
profile = pack
[router]
routes = jobs, batch
[route:jobs]
flavor = job
shard = default
profile = pack
[route:batch]
flavor = batch
shard = batch
"""


@pytest.mark.parametrize(
    ("fields", "profile", "chosen"),
    [
        ({}, None, "large"),
        ({"profile": "pack"}, "pack", "small"),
        ({"flavor": {"name": "job"}}, "pack", "small"),
        ({"flavor": {"name": "job"}, "profile": "spread"}, "spread", "large"),
        ({"flavor": {"name": "job"}, "host": "large"}, "pack", "large"),
        ({"flavor": {"name": "batch"}}, "pack", "batch-small"),
        ({"flavor": {"name": "batch"}, "profile": "SPREAD"}, "spread", "batch-large"),
    ],
)
def test_a_requests_profile_overrides_its_routes_which_overrides_its_shards(deploy, fields, profile, chosen):
    client = deploy(config=PROFILES).client
    hosts = [host(prefix + name, vcpu) for prefix in ("", "batch-") for name, vcpu in (("small", 4), ("large", 64))]
    client.report({"hosts": hosts, "aggregates": [shard("batch", ["batch-small", "batch-large"])]})
    assert client.explain(request("vm", **fields)).profile == profile
    assert hosts_of(client.schedule(request("vm", **fields))) == [chosen]


def test_an_unknown_profile_fails_alone_and_by_name(using):
    wrong, right = using(config=PROFILES).client.schedule_many([request("x", profile="pak"), request("y")])
    assert (wrong.error, type(right)) == (ErrorCode.INVALID_REQUEST, Placed)
    assert "did you mean 'pack'" in wrong.message


def test_the_queue_sort_plugin_decides_which_request_of_a_batch_gets_the_last_capacity(using):
    class LargestFirst(Plugin):
        def queue_key(self, request):
            return -request.resources["VCPU"]

    cloud = using(LargestFirst, config="[filter_scheduler]\nprofile = slow\n")
    decisions = cloud.client.schedule_many([request("small"), request("large-1", "large-2", vcpu=4)])
    assert [type(decision) for decision in decisions] == [Refused, Placed]


def test_a_plugin_is_built_once_for_its_settings(using):
    built = []

    class Counted(Plugin):
        def __init__(self, settings):
            super().__init__(settings)
            built.append(self)

        def bind(self, binding):
            pass

    cloud = using(Counted)
    assert hosts_of(cloud.client.schedule(request("first", profile="slow")))
    count = len(built)
    cloud.client.report({"hosts": [host("c")], "aggregates": [{"name": "rack", "hosts": ["c"]}]})
    assert hosts_of(cloud.client.schedule(request("second", profile="slow")))
    assert len(built) == count == 1
