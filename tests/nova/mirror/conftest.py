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
def mirror_of(mirror_on, database_url):
    """With the ledger on each kind of database in turn."""
    return lambda *arguments, **options: mirror_on(database_url, *arguments, **options)


@pytest.fixture
def quick_mirror_of(mirror_on, tmp_path):
    """For what does not depend on the kind of ledger."""
    return lambda *arguments, **options: mirror_on(f"sqlite:///{tmp_path / 'ledger.db'}", *arguments, **options)
