"""The audit and rebalancing see every placed instance, however its claim was made."""

import json

from harness.deployments import host, hosts_of, request
from shardsched.cli.main import main
from shardsched.engine import Plugin
from shardsched.model import plugins


class Binder(Plugin):
    def bind(self, _reservation):
        return None


def test_audit_checks_the_constraints_of_a_leased_instance(deploy, database_url):
    cloud = deploy(database_url)
    cloud.client.report({"hosts": [host("a", labels={"rack": "r1"})]})
    assert hosts_of(cloud.client.schedule(request("vm", host_selector="rack=r1", lease=600))) == ["a"]
    assert cloud.findings() == ()
    cloud.client.report({"hosts": [host("a", labels={"rack": "r2"})]})
    assert [(found.level, found.check, found.subject) for found in cloud.findings()] == [
        ("notice", "host_selector", "vm")
    ]


def test_audit_counts_a_leased_instance_for_the_affinity_of_another(deploy):
    cloud = deploy()
    cloud.client.report({"hosts": [host("a")]})
    assert hosts_of(cloud.client.schedule(request("db", labels={"app": "db"}, lease=600))) == ["a"]
    assert hosts_of(cloud.client.schedule(request("web", affinity=[{"selector": "app=db"}]))) == ["a"]
    assert cloud.findings() == ()


def test_rebalance_moves_an_instance_that_a_bind_plugin_has_accepted(monkeypatch, deploy, capsys):
    monkeypatch.setitem(plugins.installed(plugins.PLUGINS).classes, "Binder", Binder)
    cloud = deploy(config="[profile:bound]\nplugins = Binder\n")
    cloud.client.report({"hosts": [host("a")]})
    assert hosts_of(cloud.client.schedule(request("vm", profile="bound"))) == ["a"]
    cloud.client.report({"hosts": [host("b")]})
    status = main(cloud.arguments("rebalance", "--no-pack", "--drain", "a", "-f", "json"))
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert (status, [(row["instance"], row.get("to")) for row in rows]) == (0, [("vm", "b")])
