"""Logs in with a password and calls the compute API. A small server stands in for both Keystone and Nova."""

import json
import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness.silent_proxy import SilentProxy
from shardsched.adapters.nova.migration import compute_api
from shardsched.adapters.nova.migration.compute_api import ComputeApi
from shardsched.model.errors import InvalidInput, Unreachable

PASSWORD = "right-password"
TOKEN = "issued-token"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"])).decode()
        if self.path == "/v3/auth/tokens":
            server.logins += 1
            endpoint = {"interface": "public", "url": f"{server.url}/v2.1"}
            token = {"expires_at": "2999-01-01T00:00:00Z", "methods": []}
            token["catalog"] = [{"type": "compute", "endpoints": [endpoint]}]
            self._reply(*((201, {"token": token}) if PASSWORD in body else (401, {})))
        else:
            server.calls.append((self.headers["X-Auth-Token"], self.headers["OpenStack-API-Version"], json.loads(body)))
            self._reply(server.statuses.pop(0), {})

    def do_GET(self):
        links = [{"rel": "self", "href": f"{self.server.url}/v2.1"}]
        version = {"id": "v2.1", "status": "CURRENT", "min_version": "2.1", "version": "2.95", "links": links}
        self._reply(200, {"version": version})

    def _reply(self, status, document):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("X-Subject-Token", TOKEN)
        self.send_header("X-OpenStack-Request-Id", "req-1")
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def cloud(monkeypatch, tmp_path, caplog):
    """The only credentials that the library can find lead to this server. No test may log a secret."""
    caplog.set_level(logging.DEBUG)
    for name in [name for name in os.environ if name.startswith("OS_")]:
        monkeypatch.delenv(name)
    for name, file in (("OS_CLIENT_CONFIG_FILE", "clouds.yaml"), ("OS_CLIENT_SECURE_FILE", "secure.yaml")):
        (tmp_path / file).write_text("clouds: {}")
        monkeypatch.setenv(name, str(tmp_path / file))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.logins, server.calls, server.statuses = f"http://127.0.0.1:{server.server_port}", 0, [], []
        login = {"AUTH_TYPE": "v3password", "AUTH_URL": f"{server.url}/v3", "USER_ID": "admin", "PASSWORD": PASSWORD}
        for name, value in login.items():
            monkeypatch.setenv(f"OS_{name}", value)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
    logged = "".join(record.getMessage() for record in caplog.get_records("call"))
    assert [secret for secret in (PASSWORD, TOKEN) if secret in logged] == []


def migrate():
    with closing(ComputeApi(None)) as api:
        return api.migrate("vm", "b", live=True)


def test_an_expired_token_is_renewed_and_the_migration_is_never_forced(cloud):
    cloud.statuses = [401, 202]
    assert (migrate(), cloud.logins) == ("req-1", 2)
    assert cloud.calls == [(TOKEN, "compute 2.68", {"os-migrateLive": {"host": "b", "block_migration": "auto"}})] * 2


def test_a_call_whose_outcome_is_unknown_is_not_repeated(cloud):
    cloud.statuses = [503, 202]
    with pytest.raises(Unreachable, match="status 503"):
        migrate()
    assert len(cloud.calls) == 1


def test_a_wrong_password_is_bad_input(cloud, monkeypatch):
    monkeypatch.setenv("OS_PASSWORD", "wrong")
    with pytest.raises(InvalidInput, match="cannot use the OpenStack credentials"):
        migrate()


@pytest.mark.parametrize("file", ["clouds.yaml", "secure.yaml"])
def test_a_password_that_is_not_valid_yaml_is_not_quoted(cloud, tmp_path, file):
    (tmp_path / file).write_text(f"clouds: {{admin: {{auth: {{password: *{PASSWORD}}}}}}}")
    with pytest.raises(InvalidInput, match=f"{file}, line 1 is not valid YAML") as raised:
        ComputeApi(None)
    assert PASSWORD not in str(raised.value)


def test_a_silent_keystone_does_not_hold_the_command_for_ever(cloud, monkeypatch):
    monkeypatch.setattr(compute_api, "_CALL_TIMEOUT_SECONDS", 0.2)
    with ThreadPoolExecutor() as pool, SilentProxy(cloud.server_port) as proxy:
        monkeypatch.setenv("OS_AUTH_URL", proxy.url_for(f"{cloud.url}/v3"))
        proxy.silences_new_connections = True
        assert isinstance(pool.submit(migrate).exception(30), Unreachable)
