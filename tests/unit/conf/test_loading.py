"""Tests where settings are read from, and which options are passed to the libraries."""

import socket
import subprocess
import sys

import oslo_messaging
import pytest
from oslo_config import cfg
from sqlalchemy import make_url

from shardsched.conf import loading
from shardsched.conf.settings import DatabaseSettings, RouterSettings
from shardsched.model.errors import InvalidInput


def test_without_a_config_file_the_defaults_are_local_and_nothing_is_created(home, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(home / "data"))
    settings = loading.load().settings
    assert settings.transport_url is None
    assert settings.host == socket.gethostname()
    assert settings.database == DatabaseSettings(f"sqlite:///{home}/data/shardsched/shardsched.sqlite")
    assert settings.router == RouterSettings()
    assert not (home / "data").exists()


def test_a_data_folder_that_looks_like_an_escape_is_kept(home, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(home / "a%20b"))
    assert make_url(loading.load().settings.database.url).database == f"{home}/a%20b/shardsched/shardsched.sqlite"


@pytest.mark.parametrize(
    ("files", "dirs"), [([], []), (["a.conf"], []), ([], ["d"]), (["b.conf", "a.conf"], []), (["a.conf"], ["d"])]
)
def test_files_are_found_and_ordered_as_in_oslo_config(write, files, dirs):
    for name in (
        *(".shardsched/shardsched.conf", ".shardsched/shardsched.conf.d/x.conf"),
        *("a.conf", "b.conf", "d/2.conf", "d/1.conf", "d/3.conf.bak", "d/.4.conf"),
    ):
        write(f"[oslo_messaging_notifications]\ndriver = {name}\n[router]\ntopic = {name.replace('/', '-')}", name)
    oslo = cfg.ConfigOpts()
    oslo.register_opt(cfg.MultiStrOpt("driver"), "oslo_messaging_notifications")
    oslo.register_opt(cfg.StrOpt("topic"), "router")
    oslo([f"--config-file={file}" for file in files] + [f"--config-dir={d}" for d in dirs], project="shardsched")
    loaded = loading.load(files, dirs)
    assert loaded.oslo_conf.oslo_messaging_notifications.driver == oslo.oslo_messaging_notifications.driver
    assert loaded.settings.router.topic == oslo.router.topic


def test_every_error_is_listed_in_order_even_if_it_is_overridden(write):
    write("[router]\ntimeout = soon\nnonsense\n[databse]", "a.conf")
    write("[router]\ntimeout = 1\nroutes = x", "d/b.conf")
    with pytest.raises(InvalidInput) as raised:
        loading.load(["a.conf"], ["d"])
    places = [line.partition(": ")[0] for line in str(raised.value).splitlines()]
    assert places == ["a.conf:2", "a.conf:3", "a.conf:4", "d/b.conf:3"]


@pytest.mark.parametrize(
    ("files", "dirs", "says"),
    [
        (["mian.conf"], [], "mian.conf: there is no such file; did you mean 'main.conf'?"),
        ([], ["nowhere"], "nowhere: there is no such folder"),
        (["d"], [], "d: this is a folder; pass it with --config-dir"),
        ([], ["main.conf"], "main.conf: this is a file; pass it with --config-file"),
    ],
)
def test_a_wrong_path_is_named(write, check_files, files, dirs, says):
    write("", "main.conf")
    write("", "d/a.conf")
    loaded, problems = check_files(files, dirs)
    assert (loaded, [str(problem) for problem in problems]) == (None, [says])


def test_the_environment_overrides_files_and_is_checked(load, problems, monkeypatch):
    monkeypatch.setenv("OS_ROUTER__TIMEOUT", "3")
    monkeypatch.setenv("OS_ROUTER__TOPPIC", "a")
    monkeypatch.setenv("OS_KEYSTONE_AUTHTOKEN__PASSWORD", "another program's")
    loaded = load("[router]\ntimeout = 9")
    assert loaded.settings.router.timeout == 3
    assert [warning.file for warning in loaded.warnings] == ["$OS_ROUTER__TOPPIC"]
    monkeypatch.setenv("OS_ROUTER__TIMEOUT", "soon")
    assert [problem.file for problem in problems("") if problem.is_error] == ["$OS_ROUTER__TIMEOUT"]


@pytest.mark.parametrize(
    ("written", "meant"), [("pa$$word", "pa$word"), (r"pa\$host", "pa$host"), ("a$$$$b", "a$$b"), ("a;1$", "a;1$")]
)
def test_a_password_reaches_the_library_unchanged(load, written, meant):
    loaded = load(f"[DEFAULT]\ntransport_url = rabbit://me:{written}@127.0.0.1:1,me:b@[::1]:2/")
    assert loaded.oslo_conf.transport_url == loaded.settings.transport_url
    assert oslo_messaging.TransportURL.parse(loaded.oslo_conf).hosts[0].password == meant
    assert meant not in repr(loaded)


def test_library_options_go_into_a_private_config_object(load):
    loaded = load("""
        [DEFAULT]
        host = node-1
        transport_url = fake:///
        debug = yes
        log_file = $host.${router.topic}.log
        default_log_levels = amqp=WARN, kombu=INFO
        [oslo_messaging_rabbit]
        rabbit_quorum_queue = true
    """)
    oslo = loaded.oslo_conf
    oslo_messaging.get_rpc_transport(oslo)
    assert (oslo.control_exchange, oslo.debug, oslo.log_file) == ("nova", True, "node-1.scheduler.log")
    assert oslo.default_log_levels == ["amqp=WARN", "kombu=INFO"]
    assert oslo.oslo_messaging_rabbit.rabbit_quorum_queue is True
    assert load("[DEFAULT]\ncontrol_exchange = ours").oslo_conf.control_exchange == "ours"
    assert load("").oslo_conf.debug is False
    assert oslo.control_exchange == "nova"


def test_a_failed_reload_keeps_the_earlier_settings(load):
    first = load("[DEFAULT]\ndebug = true\n[router]\ntimeout = 1")
    with pytest.raises(InvalidInput):
        load("[DEFAULT]\ndebug = perhaps")
    assert load("[router]\ntimeout = 2").settings.router.timeout == 2
    assert (first.settings.router.timeout, first.oslo_conf.debug) == (1, True)


@pytest.mark.parametrize(("query", "joined"), [("", "?b=2"), ("?a=1", "?a=1&b=2")])
def test_database_options_are_read_and_checked(load, query, joined):
    url = "mysql+pymysql://me:p/w#?@127.0.0.1:3306/db"
    database = load(f"[database]\nconnection = {url}{query}\nconnection_parameters = b=2\nmax_pool_size = 9")
    assert (database.settings.database.url, database.settings.database.max_pool_size) == (url + joined, 9)


def test_loading_our_own_options_imports_no_heavy_library(write):
    write("[DEFAULT]\ntransport_url = rabbit://127.0.0.1/\n[database]\nconnection = sqlite:///a\n[shard:a]")
    program = "import sys; from shardsched.conf.loading import load; load(['s.conf']); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"sqlalchemy", "oslo_messaging", "oslo_log.log"} & set(modules)
