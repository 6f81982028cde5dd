"""Servers that a test may stop, and deployments that can be held in mid-request."""

import contextlib

import pytest

from harness.servers import MariaDB, PostgreSQL, RabbitMQ
from shardsched.api.validation.requests import parse_inventory


@pytest.fixture(scope="package")
def _breakable(rabbitmq, mariadb, postgresql):
    """It asks for the shared servers only to be skipped as they are, when one is not installed."""
    with contextlib.ExitStack() as stack:
        servers = {kind: kind() for kind in (RabbitMQ, MariaDB, PostgreSQL)}
        for server in servers.values():
            stack.callback(server.close)

        def started(kind):
            servers[kind].start()
            return servers[kind]

        yield started


@pytest.fixture
def own_broker(_breakable):
    return _breakable(RabbitMQ)


@pytest.fixture
def own_mariadb(_breakable):
    return _breakable(MariaDB)


@pytest.fixture
def own_postgresql(_breakable):
    return _breakable(PostgreSQL)


@pytest.fixture(scope="session")
def make_stage(tmp_path_factory, rabbitmq, mariadb):
    """Makes a Stage, which checks as it ends that its audit has no fault."""
    # Late, for the reason that `deploy` gives.
    from harness.stage import Stage

    @contextlib.contextmanager
    def make(config, inventory):
        with Stage(tmp_path_factory.mktemp("stage"), mariadb.new_database(), rabbitmq.new_vhost(), config) as stage:
            stage.ledger.report(parse_inventory(inventory))
            yield stage
            assert [found for found in stage.findings() if found.level == "fault"] == []

    return make
