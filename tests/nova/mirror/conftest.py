import contextlib

import pytest

from stack.mirrored import Mirrored


@pytest.fixture
def mirror_on(fleet, tmp_path):
    """Seeds the fleet and mirrors it once. At the end the audit must find no fault."""
    with contextlib.ExitStack() as stack:
        made = []

        def make(ledger_url, hosts, aggregates=(), settings=None, *, filled=True):
            fleet.seed(hosts, aggregates)
            made.append(stack.enter_context(Mirrored(fleet, tmp_path, ledger_url, settings)))
            if filled:
                made[-1].run_pass()
            return made[-1]

        yield make
        assert [fault for mirror in made for fault in mirror.faults()] == []


@pytest.fixture
def ledger_url(request, tmp_path):
    """The ledger is on MariaDB, like Nova's own databases, unless the test is marked `on_every_database`."""
    kind = getattr(request, "param", "mariadb")
    return f"sqlite:///{tmp_path / 'ledger.db'}" if kind == "sqlite" else request.getfixturevalue(kind).new_database()


@pytest.fixture
def mirror_of(mirror_on, ledger_url):
    return lambda *arguments, **options: mirror_on(ledger_url, *arguments, **options)


@pytest.fixture
def quick_mirror_of(mirror_on, tmp_path):
    """A mirror on SQLite, for tests that do not depend on the ledger's database."""
    return lambda *arguments, **options: mirror_on(f"sqlite:///{tmp_path / 'ledger.db'}", *arguments, **options)
