"""Tests that a silent connection is replaced, and that a slow statement or a slow caller is left alone."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
import sqlalchemy as sa

from harness.silent_proxy import SilentProxy
from shardsched.db.sql import watchdog
from shardsched.db.sql.database import Database
from shardsched.db.sql.dialects import read_clock
from shardsched.db.sql.pipeline import fetch
from shardsched.db.sql.prepared import BoundStatement
from shardsched.model.errors import Unreachable

# This is longer than the watchdog waits for a silent connection.
SLOW_SECONDS = 8


@pytest.fixture
def urls(mariadb, postgresql, pgbouncer):
    """A database for each driver, and one behind PgBouncer."""
    psycopg2_url = postgresql.new_database().replace("+psycopg:", "+psycopg2:")
    urls = [mariadb.new_database(), postgresql.new_database(), psycopg2_url, pgbouncer.new_database()]
    for url in urls:
        with closing(Database(url)) as database:
            database.execute(sa.text("CREATE TABLE counter AS SELECT 0 AS value"))
    return urls


def run_together(scenarios, urls):
    """Run each scenario on each database through a proxy of its own. They mostly wait, so they all run at once."""

    def run(scenario, url):
        with SilentProxy(sa.make_url(url).port) as proxy, closing(Database(proxy.url_for(url))) as database:
            try:
                scenario(database, proxy)
            except BaseException as error:
                error.add_note(f"in {scenario.__name__} on {url}")
                raise

    with ThreadPoolExecutor(len(scenarios) * len(urls)) as pool:
        for future in [pool.submit(run, scenario, url) for scenario in scenarios for url in urls]:
            future.result()


def count_attempts(run, work):
    attempts = []
    run(lambda connection: (attempts.append(None), work(connection)))
    return len(attempts)


def sleep_on_server(connection):
    sleep = sa.func.sleep if connection.dialect.name == "mysql" else sa.func.pg_sleep
    connection.execute(sa.select(sleep(SLOW_SECONDS)))


def one_silent_connection_replaces_those_of_every_pool(database, proxy):
    others = (database.write, database.write_long, database.snapshot)
    for run in (database.read, *others):
        run(read_clock)
    proxy.silence_open_connections()
    assert count_attempts(database.read, lambda connection: fetch(connection, BoundStatement("SELECT 1", ()))) == 2
    assert [count_attempts(run, read_clock) for run in others] == [1, 1, 1]


def a_silent_commit_is_repeated(database, proxy):
    is_first = iter([True, False])

    def work(connection):
        read_clock(connection)
        if next(is_first):
            proxy.silence_open_connections()

    assert count_attempts(database.write_long, work) == 2


def a_silent_login_fails(database, proxy):
    proxy.silences_new_connections = True
    with pytest.raises(Unreachable, match="cannot reach the database"):
        database.read(read_clock)
    proxy.silences_new_connections = False
    assert database.read(read_clock)


def a_slow_read_ends(database, _proxy):
    assert count_attempts(database.read, sleep_on_server) == 1


def a_slow_write_ends(database, _proxy):
    assert count_attempts(database.write, sleep_on_server) == 1


def a_slow_statement_ends_while_new_connections_fail(database, proxy):
    database.read(read_clock)
    proxy.silences_new_connections = True
    assert count_attempts(database.read, sleep_on_server) == 1


def compute_between_statements(connection, seconds=SLOW_SECONDS):
    # MariaDB starts a transaction only when a statement uses a table.
    connection.execute(sa.text("SELECT * FROM counter"))
    time.sleep(seconds)
    read_clock(connection)


def a_slow_caller_keeps_its_snapshot(database, _proxy):
    assert count_attempts(database.snapshot, compute_between_statements) == 1


def a_write_that_proves_long_is_repeated_with_more_time(database, _proxy):
    assert count_attempts(database.write_probably_short, lambda it: compute_between_statements(it, 4)) == 2


def an_idle_pool_still_works(database, _proxy):
    database.write(read_clock)
    time.sleep(4)
    assert count_attempts(database.write, read_clock) == 1


def test_silent_connections_are_replaced_and_slow_work_ends(urls, caplog):
    silent = [one_silent_connection_replaces_those_of_every_pool, a_silent_commit_is_repeated]
    slow = [a_slow_read_ends, a_slow_write_ends, a_slow_statement_ends_while_new_connections_fail]
    idle = [a_slow_caller_keeps_its_snapshot, a_write_that_proves_long_is_repeated_with_more_time]
    run_together([*silent, *slow, *idle, an_idle_pool_still_works, a_silent_login_fails], urls)
    assert caplog.text.count("the server is not running its statement") == len(silent) * len(urls)


@pytest.mark.parametrize("seconds", [2.0, pytest.param(watchdog.UNREACHABLE_SECONDS, marks=pytest.mark.slow)])
def test_a_server_that_answers_no_connection_is_unreachable(urls, monkeypatch, seconds):
    def everything_goes_silent(database, proxy):
        database.read(read_clock)
        proxy.silences_new_connections = True
        proxy.silence_open_connections()
        with pytest.raises(Unreachable, match="it has not answered for"):
            database.read(read_clock)

    monkeypatch.setattr(watchdog, "UNREACHABLE_SECONDS", seconds)
    run_together([everything_goes_silent], urls)


@pytest.mark.slow
def test_a_slow_statement_ends_behind_a_balancer_that_takes_galera_servers_in_turn(galera):
    urls = galera.new_database()
    with (
        SilentProxy(*(sa.make_url(url).port for url in urls)) as proxy,
        closing(Database(proxy.url_for(urls[0]))) as it,
    ):
        assert count_attempts(it.write, sleep_on_server) == 1


def test_a_process_that_freezes_in_a_batch_of_statements_loses_its_locks_on_postgresql(postgresql):
    update, locked, thawed = "UPDATE counter SET value = value + %s", threading.Event(), threading.Event()

    def rows():
        yield (1,)
        locked.set()
        thawed.wait()

    def freeze(connection):
        connection.connection.driver_connection.cursor().executemany(update, rows())

    with ExitStack() as stack:
        database = stack.enter_context(closing(Database(postgresql.new_database())))
        database.execute(sa.text("CREATE TABLE counter AS SELECT 0 AS value"))
        frozen = stack.enter_context(ThreadPoolExecutor()).submit(database.write, freeze)
        stack.callback(thawed.set)
        assert locked.wait(60)
        database.write(lambda connection: connection.exec_driver_sql(update, (10,)))
        assert database.read(lambda connection: connection.scalar(sa.text("SELECT value FROM counter"))) == 10
    assert frozen.exception()
