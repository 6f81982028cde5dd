"""What the migrator does when Nova's state changes between its reads and its calls."""

from contextlib import closing
from unittest.mock import Mock

import pytest

from shardsched.adapters.nova.migration import migrator
from shardsched.adapters.nova.migration.compute_api import CallRejected
from shardsched.adapters.nova.migration.migrations import Migration, MigrationState, ServerProgress
from shardsched.adapters.nova.migration.start_order import PlannedMigration
from shardsched.db.migrations.migrate import sync
from shardsched.db.moves import MoveStore
from shardsched.db.sql.database import Database

COLD = PlannedMigration("vm", "a", "b", is_live=False)


@pytest.fixture
def moves(tmp_path):
    sync(url := f"sqlite:///{tmp_path}/ledger.db")
    with closing(Database(url)) as database:
        yield MoveStore(database)


@pytest.fixture
def servers(monkeypatch):
    servers = {"vm": ServerProgress("stopped", None)}
    monkeypatch.setattr(migrator, "read_migration_state", lambda *_: MigrationState([], servers, {}))
    return servers


def test_a_server_that_has_just_been_started_is_not_cold_migrated(moves, servers):
    run = migrator.Migrator(moves, None, None)
    seen = run.observe(0)
    for state in (ServerProgress("stopped", "powering-on"), ServerProgress("active", None)):
        servers["vm"] = state
        assert run.record(COLD, seen, 600) is None
    assert moves.since(0).records == []


def test_a_confirmation_that_nova_rejects_is_reported_and_the_move_stays_open(moves, servers):
    api = Mock(**{"confirm.side_effect": CallRejected("Service is unavailable at this time.")})
    run, warnings = migrator.Migrator(moves, None, api), []
    move = run.record(COLD, run.observe(0), 600)
    finished = Migration(1, "uuid", "vm", "migration", "finished", "a", "b", move.started_at)
    servers["vm"] = ServerProgress("resized", None, (finished,))
    assert not run.advance(run.observe(0), warnings.append)
    assert warnings == ["Nova did not confirm the move of vm: Service is unavailable at this time."]
    assert len(moves.since(0).open) == 1
