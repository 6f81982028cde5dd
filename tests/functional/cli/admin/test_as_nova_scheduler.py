"""With `--as-nova-scheduler`, a command reads the files that `shardsched-nova-scheduler` runs on."""

import pytest

from shardsched.cli import nova_scheduler
from shardsched.cli.services import launchers

NOVA_CONF = """\
[DEFAULT]
transport_url = rabbit://127.0.0.1:{port}/
[shardsched_database]
connection = mysql+pymysql://127.0.0.1:{port}/shardsched
[api_database]
connection = mysql+pymysql://127.0.0.1:{port}/nova_api
[database]
connection = mysql+pymysql://127.0.0.1:{port}/nova_cell0
[placement_database]
connection = mysql+pymysql://127.0.0.1:{port}/placement
[placement]
auth_type = none
endpoint_override = http://127.0.0.1:{port}
"""
DEFAULT_FILES = (
    ".nova/nova.conf",
    ".nova/nova-scheduler.conf",
    ".nova/nova.conf.d/a.conf",
    ".nova/nova-scheduler.conf.d/a.conf",
    ".shardsched/shardsched.conf",
    ".shardsched/shardsched.conf.d/a.conf",
)


@pytest.fixture
def files(tmp_path, closed_port):
    for name in (*DEFAULT_FILES, "extra/a.conf", "extra.conf"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / DEFAULT_FILES[0]).write_text(NOVA_CONF.format(port=closed_port))


@pytest.fixture
def files_of_drop_in(monkeypatch):
    """Return a function that runs the drop-in command until it would start the services, and lists what it read."""

    def files_of_drop_in(arguments):
        read = []
        monkeypatch.setattr(launchers, "serve", lambda load, *_: read.extend(load().files))
        monkeypatch.setattr(nova_scheduler, "setproctitle", lambda _: None)
        nova_scheduler.main(arguments.split())
        return read

    return files_of_drop_in


@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        ("", 6),
        ("--config-file .nova/nova.conf", 4),
        ("--config-dir extra", 4),
        ("--config-file .nova/nova.conf --config-dir extra --config-file extra.conf", 3),
    ],
)
@pytest.mark.usefixtures("files")
def test_the_check_reads_the_files_of_the_drop_in_command_in_its_order(run, files_of_drop_in, arguments, count):
    expected = files_of_drop_in(arguments)
    assert len(expected) == count
    lines = run(f"--as-nova-scheduler {arguments} config check").out.splitlines()
    assert ["Files", ", ".join(expected)] in [line.split(maxsplit=1) for line in lines]


@pytest.mark.parametrize("name", DEFAULT_FILES[1:])
@pytest.mark.usefixtures("files")
def test_a_mistake_in_any_of_those_files_is_found(run, tmp_path, name):
    (tmp_path / name).write_text("[filter_scheduler]\nhost_subset_size = many\n")
    for command in ("config check", "db sync", "nova check"):
        ran = run(f"{command} --as-nova-scheduler")
        assert (ran.status, f"{name}:2" in ran.out + ran.err) == (2, True)


@pytest.mark.parametrize("command", ["config check", "db sync"])
def test_without_nova_conf_a_command_fails_as_the_drop_in_command_does(run, tmp_path, command):
    (tmp_path / "empty.conf").touch()
    ran = run(f"--as-nova-scheduler --config-dir . --config-file empty.conf {command}")
    assert (ran.status, "[api_database] connection is not set (read: empty.conf" in ran.out + ran.err) == (2, True)
