"""Servers that a test may stop, and deployments that can be paused in the middle of a request."""

import contextlib

import pytest

from shardsched.api.validation.inventory import parse_inventory


@pytest.fixture(scope="package")
def _breakable(server_classes, rabbitmq, mariadb, postgresql):
    """Return a fixture for a private server.

    It requests the shared server only to be skipped if that is not installed.
    """
    with contextlib.ExitStack() as stack:
        servers = {kind: server_class() for kind, server_class in server_classes.items()}
        for server in servers.values():
            stack.callback(server.close)

        def started(kind):
            servers[kind].start()
            return servers[kind]

        yield started


@pytest.fixture
def own_broker(_breakable):
    return _breakable("rabbitmq")


@pytest.fixture
def own_mariadb(_breakable):
    return _breakable("mariadb")


@pytest.fixture
def own_postgresql(_breakable):
    return _breakable("postgresql")


@pytest.fixture(scope="session")
def make_deployment(tmp_path_factory, rabbitmq, mariadb):
    """Make a PausableDeployment, whose audit must find no fault at the end of the test."""
    # This import is late for the same reason as in the `deploy` fixture.
    from harness.pausable import PausableDeployment

    @contextlib.contextmanager
    def make(config, inventory):
        with PausableDeployment(
            tmp_path_factory.mktemp("stage"), mariadb.new_database(), rabbitmq.new_vhost(), config
        ) as deployment:
            deployment.ledger.apply_inventory_report(parse_inventory(inventory))
            yield deployment
            assert [found for found in deployment.findings() if found.level == "fault"] == []

    return make
