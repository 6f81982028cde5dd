"""The HTTP extender, against a server on loopback."""

import contextlib
import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness.deployments import host, hosts_of, request
from shardsched.api import ErrorCode, InvalidInput, Placed, Refused

VERBS = "".join(f"extender_{verb}_verb = {verb}\n" for verb in ("filter", "prioritize", "bind"))


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.heard.append((self.path, message))
        answer = self.server.answers[self.path.rpartition("/")[2]]
        with contextlib.suppress(OSError):
            if callable(answer):
                answer(self)
            else:
                self.reply(200, json.dumps(answer).encode())

    def reply(self, status, body, length=None):
        self.send_response(status)
        self.send_header("Content-Length", str(length or len(body)))
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.heard, server.answers = [], {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def extended(using, server):
    def make(options, port=server.server_port):
        url = f"http://127.0.0.1:{port}/ext/"
        return using(config=f"[filter_scheduler]\nplugins = HTTPExtender\nextender_url = {url}\n{options}")

    return make


def test_the_extender_filters_scores_and_binds_with_kube_schedulers_messages(extended, server):
    cloud = extended(VERBS + "extender_weight = 5\n")
    cloud.client.report({"hosts": [host("c", vcpu=64)]})
    server.answers = {
        "filter": {"Nodes": {"items": [{"metadata": {"name": name}} for name in "bc"]}, "NodeNames": None, "Error": ""},
        "prioritize": [{"Host": "b", "Score": 10}, {"Host": "c", "Score": 1}],
        "bind": {"Error": ""},
    }
    sent = request("web-1", "web-2", project="shop") | {"resources": {"VCPU": 3, "MEMORY_MB": 512}}
    assert hosts_of(cloud.client.schedule(sent)) == ["b", "c"]
    paths, (filtering, scoring, *binds) = zip(*server.heard, strict=True)
    assert paths == ("/ext/filter", "/ext/prioritize", "/ext/bind", "/ext/bind")
    pod, [a, *_] = filtering["Pod"], filtering["Nodes"]["items"]
    assert pod["spec"]["containers"][0]["resources"]["requests"] == {"cpu": "3", "memory": "512Mi"}
    assert a["metadata"] == {"name": "a", "labels": {"kubernetes.io/hostname": "a", "rack": "r1"}}
    assert a["status"]["allocatable"] == {"cpu": "4", "memory": "16384Mi"}
    assert [node["metadata"]["name"] for node in scoring["Nodes"]["items"]] == ["b", "c"]
    assert binds[0] == {"PodName": "web-1", "PodNamespace": "shop", "PodUID": pod["metadata"]["uid"], "Node": "b"}
    assert (binds[1]["PodName"], binds[1]["Node"]) == ("web-2", "c")


def test_the_extenders_reasons_reach_the_caller_and_it_is_called_only_for_its_resources(extended, server):
    options = "extender_node_cache_capable = true\nextender_managed_resources = VGPU:nvidia.com/gpu\n"
    cloud = extended(VERBS + options)
    cloud.client.report({"hosts": [{"name": name, "resources": {"VGPU": 1}} for name in ("g1", "g2")]})
    assert hosts_of(cloud.client.schedule(request("plain")))
    server.answers["filter"] = {
        "nodenames": [],
        "failedNodes": {"g1": "hot"},
        "failedAndUnresolvableNodes": {"g2": "hot"},
    }
    refusal = cloud.client.schedule({"instances": ["gpu"], "resources": {"VGPU": 1}})
    assert refusal.message.endswith("HTTPExtender removed the last 2 hosts: hot (2)")
    [(_, message)] = server.heard
    assert (message["Nodes"], sorted(message["NodeNames"])) == (None, ["g1", "g2"])
    assert message["Pod"]["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "1"}


@pytest.mark.parametrize(("is_cache_capable", "expected"), [(False, "a"), (True, "b")])
def test_node_names_take_precedence_only_from_a_node_cache_capable_extender(
    extended, server, is_cache_capable, expected
):
    cloud = extended(f"extender_filter_verb = filter\nextender_node_cache_capable = {is_cache_capable}\n")
    server.answers["filter"] = {"Nodes": {"items": [{"metadata": {"name": "a"}}]}, "NodeNames": ["b", ""]}
    assert hosts_of(cloud.client.schedule(request("vm"))) == [expected]


def drip(handler):
    handler.reply(200, b"", length=1000)
    for _ in range(1000):
        handler.wfile.write(b" ")
        time.sleep(0.05)


FAULTS = [
    ({"Error": "my cache is cold"}, "my cache is cold"),
    ({"NodeNames": ["mars"]}, "'mars' was not in the request"),
    ([1], "response is invalid"),
    (lambda handler: handler.reply(200, b"<html>"), "response is invalid"),
    (lambda handler: handler.reply(307, b""), "HTTP status 307"),
]
DELAYS = [(lambda handler: None, "did not answer within 0.5 s"), (drip, "did not answer within 0.5 s")]


@pytest.mark.parametrize("fail_open", [False, True])
@pytest.mark.parametrize(("faults", "seconds"), [(FAULTS, 30), (DELAYS, 0.5)], ids=["nonsense", "silence"])
def test_the_extender_fails_open_or_closed(extended, server, fail_open, faults, seconds):
    cloud = extended(f"extender_filter_verb = filter\nextender_timeout = {seconds}\nextender_fail_open = {fail_open}\n")
    for number, (server.answers["filter"], cause) in enumerate(faults):
        decision = cloud.client.schedule(request(f"vm-{number}"))
        assert isinstance(decision, Placed) if fail_open else cause in decision.message
    assert cloud.used() == len(faults) * fail_open
    assert {path for path, _ in server.heard} == {"/ext/filter"}


def test_a_bind_that_cannot_be_sent_frees_its_capacity_and_hides_the_address(extended):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        cloud = extended("extender_bind_verb = bind\n", deaf.getsockname()[1])
        failure = cloud.client.schedule(request("vm"))
    assert (failure.error, cloud.used()) == (ErrorCode.PLUGIN_FAILED, 0)
    assert failure.message.endswith("on bind, it cannot be reached")


def test_failing_open_does_not_override_a_rejected_bind(extended, server):
    cloud = extended("extender_bind_verb = bind\nextender_fail_open = true\n")
    server.answers["bind"] = {"Error": "the device is gone"}
    refusal = cloud.client.schedule(request("vm"))
    assert (type(refusal), refusal.message[-18:], cloud.used()) == (Refused, "the device is gone", 0)


def test_a_url_with_a_password_is_refused_and_not_shown(deploy):
    with pytest.raises(InvalidInput, match="no user, password or query") as raised:
        deploy(config="[filter_scheduler]\nextender_url = http://me:hunter2@127.0.0.1/\n")
    assert "hunter2" not in str(raised.value)
