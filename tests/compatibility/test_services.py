"""The current routers and workers serve the first release's callers, on a ledger which that release wrote."""

import contextlib
from types import SimpleNamespace

import oslo_messaging
import pytest
from oslo_config import cfg

from compatibility.answers import find_differences
from compatibility.command_line import CommandLine, request
from compatibility.installations import FOLDER
from compatibility.ledger_contents import CONFIG
from compatibility.old_ledger import write_ledger
from harness.deployments import wait_until


@pytest.fixture(scope="module")
def upgraded(old, current, rabbitmq, tmp_path_factory):
    """A running `serve` of the current code, with what the first release reported about the ledger."""
    folder, transport_url = tmp_path_factory.mktemp("deployment"), rabbitmq.new_vhost()
    config = CONFIG.format(url=f"sqlite:///{folder}/ledger.db")
    report = write_ledger(CommandLine(old, folder / "old", config))
    cli = CommandLine(current, folder / "new", config)
    cli.override(f"[DEFAULT]\ntransport_url = {transport_url}\n")
    cli("db sync")

    conf = cfg.ConfigOpts()
    conf([], default_config_files=[])
    transport = oslo_messaging.get_rpc_transport(conf, url=transport_url)
    with contextlib.ExitStack() as stack:
        stack.callback(transport.cleanup)
        process = stack.enter_context(current.service(*cli.options, "serve", log=folder / "serve.log"))

        def is_serving():
            assert process.poll() is None, (folder / "serve.log").read_text()
            return all(row["workers"] and row["routers"] for row in cli("status"))

        def call(method, context, arguments, **target):
            target = oslo_messaging.Target(exchange="nova", topic="scheduler", **target)
            return oslo_messaging.get_rpc_client(transport, target).call(context, method, **arguments)

        wait_until(is_serving, "the router and the workers")
        yield SimpleNamespace(cli=cli, conf=conf, transport_url=transport_url, call=call, **report)
        assert cli("audit")[0]["faults"] == 0


def test_the_old_client_can_call_every_method(old, upgraded):
    old.run_python(FOLDER / "old_scripts/use_client.py", upgraded.transport_url)


def test_a_program_for_the_old_client_runs_on_the_current_client(current, upgraded):
    current.run_python(FOLDER / "old_scripts/use_client.py", upgraded.transport_url)


def test_repeats_of_novas_calls_get_the_same_hosts_and_claim_nothing(upgraded):
    """The first call left a final claim, and the second a hold, which its repeat confirms."""
    used_before = upgraded.cli.used_vcpus()
    assert len(upgraded.nova_calls) == 2
    for call in upgraded.nova_calls:
        answer = upgraded.call("select_destinations", call["context"], call["arguments"], version="4.5")
        assert find_differences(call["answer"], answer) == []
    assert upgraded.cli.used_vcpus() == used_before
    assert "held" not in {row["state"] for row in upgraded.cli("allocations")}


def test_a_call_that_was_cancelled_before_the_upgrade_claims_nothing(upgraded):
    context, arguments = {"shardsched_call": "cancelled-call"}, {"request": request("late")}
    assert upgraded.call("schedule", context, arguments, namespace="shardsched")["status"] == "error"
    assert "late" not in upgraded.cli.hosts_by_instance()


def test_stored_notifications_are_sent(upgraded):
    received = []

    class Endpoint:
        def info(self, _context, _publisher, event, payload, _metadata):
            received.append((event, payload))

    transport = oslo_messaging.get_notification_transport(upgraded.conf, url=upgraded.transport_url)
    targets = [oslo_messaging.Target(exchange="nova", topic="notifications")]
    listener = oslo_messaging.get_notification_listener(transport, targets, [Endpoint()], executor="threading")
    listener.start()
    try:
        assert len({event for event, _ in upgraded.notifications}) == 7
        for event, payload in upgraded.notifications:
            wait_until(lambda expected=(event, payload): expected in received, f"{event} of {payload['id']}")
    finally:
        listener.stop()
        listener.wait()
        transport.cleanup()
