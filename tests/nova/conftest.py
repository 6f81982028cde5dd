"""Real Nova and Placement. These tests need them installed: `tools/test -e nova`."""

import pytest

from stack.cloud import Cloud
from stack.schedulers import stock_scheduler
from stack.seeded import SeededFleet
from stack.shardsched_service import Shardsched

# Each factory takes a deployment and returns a `stack.schedulers.Scheduler` that is not yet started.
SCHEDULERS = {"stock": stock_scheduler, "shardsched": Shardsched}


@pytest.fixture(scope="module")
def cloud(rabbitmq, mariadb, tmp_path_factory):
    """A running cloud with no scheduler. It is slow to start, and its services are busy even when idle."""
    with Cloud(tmp_path_factory.mktemp("cloud"), rabbitmq, mariadb) as running:
        yield running


@pytest.fixture(scope="session")
def fleet(rabbitmq, mariadb, tmp_path_factory):
    """Nova's databases and Placement, for the test to `seed`."""
    with SeededFleet(tmp_path_factory.mktemp("fleet"), rabbitmq, mariadb) as running:
        yield running


@pytest.fixture(params=SCHEDULERS)
def make_scheduler(request):
    return SCHEDULERS[request.param]
