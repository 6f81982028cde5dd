"""In Nova mode, the commands that read the ledger still answer when Nova's databases cannot be opened."""

from pathlib import Path

import pytest

from harness.servers import free_port

CONFIGURATION = """\
[DEFAULT]
transport_url = fake:///
[shardsched_database]
connection = sqlite:///ledger.db
[api_database]
connection = {url}
[database]
connection = {url}
[placement_database]
connection = {url}
[placement]
auth_type = none
"""


@pytest.fixture(params=["sqlite://", "mysql+pymysql://nobody@127.0.0.1:{port}/nova"], ids=["unusable", "down"])
def nova_mode(request, run):
    """The ledger has the instance vm-1, and Nova's databases have a URL that cannot be used or does not answer."""
    Path("shardsched.conf").write_text("[database]\nconnection = sqlite:///ledger.db\n")
    assert run("inventory load", file="hosts: [{name: a, resources: {VCPU: 4}}]").status == 0
    assert run("schedule", file=[{"instances": ["vm-1"], "resources": {"VCPU": 1}}]).status == 0
    Path("shardsched.conf").write_text(CONFIGURATION.format(url=request.param.format(port=free_port())))


def test_the_audit_checks_the_ledger_and_says_that_placement_was_not_compared(run, nova_mode):
    table = run("audit")
    assert table.status == 0
    assert table.out == "Audited 1 instance on 1 host: 0 faults, 0 notices. Placement was not checked for leaks.\n"
    assert "warning: Nova's servers were not compared with Placement" in table.err
    [report] = run("audit -f json").rows
    assert (report["instances"], report["servers"]) == (1, 0)
    assert "_database] connection" in report["placement_error"]


def test_a_simulated_inventory_may_name_an_out_of_tree_weigher(run, nova_mode):
    metadata = "{shard: default, 'conf:weight_classes': acme.PriceWeigher}"
    Path("fleet.yaml").write_text(
        f"hosts: [{{name: a, resources: {{VCPU: 4}}}}]\naggregates: [{{name: x, hosts: [a], metadata: {metadata}}}]"
    )
    trace = [{"at": 0, "instances": ["vm-2"], "resources": {"VCPU": 1}}]
    ran = run("simulate --inventory fleet.yaml -f json", file=trace)
    assert (ran.status, [row["placed"] for row in ran.rows]) == (0, [1]), ran.err


def test_instances_are_found_by_id_and_shown_without_names(run, nova_mode):
    listed = run("allocations -f json")
    assert (listed.status, [(row["instance"], row["name"]) for row in listed.rows]) == (0, [("vm-1", None)])
    assert "names are not shown: [api_database] connection" in listed.err
    why = run("why vm-1 -f json")
    assert (why.status, len(why.rows)) == (0, 1)
    assert "'vm-1' is taken as an id" in why.err
