"""Servers and settings for every test. A test that stops or kills a server starts one of its own."""

import contextlib
import functools
import gc
import os
import socket

import hypothesis
import pytest

pytest.register_assert_rewrite("harness")

from harness.servers import Galera, MariaDB, MySQL, NotInstalled, PgBouncer, PostgreSQL, RabbitMQ, RabbitMQ4  # noqa: E402

gc.set_threshold(50_000)

# These override any file, so an operator's own would point the tests at a real cloud.
for _name in [name for name in os.environ if name.startswith("OS_")]:
    del os.environ[_name]

hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")
    parser.addoption(
        "--other-servers",
        metavar="CONDA_ENVIRONMENT",
        help="use this environment's MySQL for MariaDB and its RabbitMQ 4, and reach PostgreSQL through PgBouncer",
    )


def pytest_itemcollected(item):
    if "rabbitmq" in item.fixturenames:
        item.add_marker("broker")


def _fail_if_skipped(report, config):
    if report.skipped and not hasattr(report, "wasxfail") and config.getoption("--no-skips"):
        report.outcome = "failed"
        report.longrepr = f"{report.longrepr[-1]} (--no-skips makes this a failure)"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped((yield), collector.config)


def _installed(server_class, **options):
    try:
        return server_class(**options)
    except NotInstalled as missing:
        pytest.skip(str(missing))


@pytest.fixture(scope="session")
def server_classes(pytestconfig):
    """The class that makes the server of each of the next three fixtures."""
    if (environment := pytestconfig.getoption("--other-servers")) is None:
        return {"rabbitmq": RabbitMQ, "mariadb": MariaDB, "postgresql": PostgreSQL}
    rabbitmq4, mysql = functools.partial(RabbitMQ4, environment), functools.partial(MySQL, environment)
    return {"rabbitmq": rabbitmq4, "mariadb": mysql, "postgresql": PgBouncer}


@pytest.fixture(scope="session")
def rabbitmq(server_classes):
    with _installed(server_classes["rabbitmq"], vhosts=16) as server:
        yield server


@pytest.fixture(scope="session")
def mariadb(server_classes):
    with _installed(server_classes["mariadb"]) as server:
        yield server


@pytest.fixture(scope="session")
def postgresql(server_classes):
    with _installed(server_classes["postgresql"]) as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer():
    with _installed(PgBouncer) as server:
        yield server


@pytest.fixture
def galera():
    with _installed(Galera) as cluster:
        yield cluster


@pytest.fixture
def transport_url(rabbitmq):
    """The oslo.messaging URL of an unused virtual host."""
    return rabbitmq.new_vhost()


@pytest.fixture(params=["sqlite", "mariadb", "postgresql"])
def database_url(request, tmp_path_factory):
    """The SQLAlchemy URL of an empty database, of each kind in turn."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path_factory.mktemp('sqlite') / 'test.db'}"
    return request.getfixturevalue(request.param).new_database()


@pytest.fixture
def closed_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield unused.getsockname()[1]


@pytest.fixture
def deploy(tmp_path_factory):
    """Makes a Deployment, by default on SQLite with no broker, and checks at the end that its audit has no fault."""
    # Late, because oslo.messaging loads eventlet if it is installed, and the Nova tests must rule that out first.
    from harness.deployments import Deployment

    with contextlib.ExitStack() as stack:
        made = []

        def make(database_url=None, transport_url=None, config="", *, audited=True):
            folder = tmp_path_factory.mktemp("deployment")
            database_url = database_url or f"sqlite:///{folder / 'ledger.db'}"
            deployment = stack.enter_context(Deployment(folder, database_url, transport_url, config))
            if audited:
                made.append(deployment)
            return deployment

        yield make
        assert [found for deployment in made for found in deployment.findings() if found.level == "fault"] == []
