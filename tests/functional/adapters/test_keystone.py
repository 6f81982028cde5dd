"""`config check` says what to change in [placement] and [neutron]. A small server stands in for Keystone."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness.deployments import wait_until
from harness.silent_proxy import SilentProxy
from harness.tls_proxy import make_certificate, tls_proxy
from shardsched.adapters.nova.placement.client import PlacementClient, PlacementRejected
from shardsched.cli.main import main
from shardsched.conf.loading import load
from shardsched.model.errors import Unreachable

NOVA_CONF = """\
[DEFAULT]
transport_url = fake:///
[api_database]
connection = mysql+pymysql://nova@127.0.0.1:{closed_port}/nova_api?charset=utf8&plugin=dbcounter
[database]
connection = mysql+pymysql://nova@127.0.0.1:{closed_port}/nova_cell0
[placement_database]
connection = mysql+pymysql://nova@127.0.0.1:{closed_port}/placement
[shardsched_database]
connection = mysql+pymysql://nova@127.0.0.1:{closed_port}/shardsched
"""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        if b"right-password" not in self.rfile.read(int(self.headers["Content-Length"])):
            return self._reply(401, {})
        endpoint = {"interface": "internal", "region_id": self.server.region}
        catalog = [
            {"type": kind, "endpoints": [endpoint | {"url": f"{self.server.url}/{kind}"}]}
            for kind in ("placement", "compute")
        ]
        return self._reply(201, {"token": {"expires_at": "2999-01-01T00:00:00Z", "methods": [], "catalog": catalog}})

    def do_GET(self):
        self._reply(200 if self.path == "/placement/resource_classes/VCPU" else 404, {})

    def _reply(self, status, document):
        self.send_response(status)
        self.send_header("X-Subject-Token", "token")
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def keystone(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.region = f"http://127.0.0.1:{server.server_port}", "RegionOne"
        server.login = (
            f"auth_type = v3password\nauth_url = {server.url}/v3\nuser_id = nova\npassword = right-password\n"
        )
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def nova_conf(tmp_path, closed_port):
    def nova_conf(text):
        (tmp_path / "nova.conf").write_text(NOVA_CONF.format(closed_port=closed_port) + text)
        return str(tmp_path / "nova.conf")

    return nova_conf


@pytest.fixture
def errors(nova_conf, capsys):
    def errors(text):
        main(["--config-file", nova_conf(text), "config", "check", "--format", "json"])
        rows = map(json.loads, capsys.readouterr().out.splitlines())
        return [row["message"] for row in rows if row.get("severity") == "error"]

    return errors


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("region_name = regionOne", "in the region 'regionOne'; set [placement] region_name to 'RegionOne'"),
        ("valid_interfaces = admin", "it has the interfaces internal"),
        ("password = wrong", "refused the credentials in [placement]"),
        ("cafile = missing.pem", "[placement] cafile: the file is missing"),
        (
            "[scheduler]\nquery_placement_for_routed_network_aggregates = true\n[neutron]\nauth_section = placement",
            "has no network endpoint; register one, or set [neutron] endpoint_override",
        ),
    ],
)
def test_the_check_names_the_option_to_change(keystone, errors, options, advice):
    [error] = errors(f"[placement]\n{keystone.login}{options}\n")
    assert advice in error


def test_an_untrusted_certificate_is_an_error(keystone, errors, tmp_path):
    with tls_proxy(keystone.server_port, *make_certificate(tmp_path, "keystone.test")) as port:
        options = f"[placement]\n{keystone.login}auth_url = https://127.0.0.1:{port}/v3\n"
        assert "check [placement] cafile" in errors(options)[0]


def test_an_auth_section_supplies_only_the_login(keystone, errors):
    shared = f"[keystone_authtoken]\n{keystone.login}service_type = compute\nregion_name = Other\n"
    assert errors(f"{shared}[placement]\nauth_section = keystone_authtoken\nregion_name = RegionOne\ncafile =\n") == []


@pytest.mark.parametrize("auth_type", ["password", "v3password"])
def test_a_silent_keystone_holds_no_call_beyond_its_own_timeout(keystone, nova_conf, auth_type):
    with ThreadPoolExecutor() as pool, SilentProxy(keystone.server_port) as proxy:
        options = f"[placement]\n{proxy.url_for(keystone.login)}auth_type = {auth_type}\n"
        client = PlacementClient(load([nova_conf(options)]).settings.nova.placement)
        proxy.silences_new_connections = True
        assert isinstance(pool.submit(client.check, 0.2).exception(30), Unreachable)

        # This call is in the middle of its login for as long as the proxy is open.
        count = proxy.connection_count
        patient = pool.submit(client.check, 200)
        wait_until(lambda: proxy.connection_count > count, "the login")
        assert isinstance(pool.submit(client.check, 0.2).exception(30), Unreachable)
        assert not patient.done()


def test_an_endpoint_that_is_registered_later_is_found_without_a_restart(keystone, nova_conf):
    settings = load([nova_conf(f"[placement]\n{keystone.login}region_name = Two\n")]).settings
    client = PlacementClient(settings.nova.placement)
    with pytest.raises(PlacementRejected, match="region_name"):
        client.check()
    keystone.region = "Two"
    client.check()
