"""Tests tools/run on a small project that installs offline, and tests the private servers."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import sqlalchemy

from harness.servers import MariaDB, PostgreSQL

TESTS = Path(__file__).resolve().parents[2]

PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'

# This build backend counts its builds, and hangs or fails while a marker file exists.
BACKEND = """
import time, zipfile
from pathlib import Path

def build_editable(folder, config_settings=None, metadata_directory=None):
    with open("builds", "a") as builds:
        builds.write("x")
    while Path("hang").exists():
        time.sleep(0.02)
    assert not Path("fail").exists()
    name, info = "shardsched-1-py3-none-any.whl", "shardsched-1.dist-info"
    with zipfile.ZipFile(Path(folder, name), "w") as wheel:
        wheel.write("program.py")
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\\nName: shardsched\\nVersion: 1\\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr(f"{info}/entry_points.txt", "[console_scripts]\\nshardsched = program:main\\n")
        wheel.writestr(f"{info}/RECORD", "")
    return name

build_wheel = build_editable
"""

PROGRAM = """
import json, os, sys

def main():
    print(json.dumps({"arguments": sys.argv[1:], "cwd": os.getcwd(), "pid": os.getpid(), "stdin": sys.stdin.read()}))
    return 7
"""


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Project:
    def __init__(self, folder):
        self.root = folder / "a checkout"
        self.elsewhere = folder / "some other place"
        self.elsewhere.mkdir()
        shutil.copytree(TESTS.parent / "tools", self.root / "tools")
        files = {"pyproject.toml": PYPROJECT, "backend.py": BACKEND, "program.py": PROGRAM}
        for name, text in (files | {"setup.cfg": "", "builds": ""}).items():
            (self.root / name).write_text(text)

    @property
    def builds(self):
        return len((self.root / "builds").read_text())

    def start(self, *arguments, script=None, path=None):
        return subprocess.Popen(
            [script or self.root / "tools/run", *arguments],
            cwd=self.elsewhere,
            env=os.environ | {"PIP_NO_INDEX": "1", "PATH": path or f"{Path(sys.executable).parent}:{os.defpath}"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def becomes_the_program(self, process):
        """Check that the process exec'd the program with all its arguments, and return its stderr."""
        stdout, stderr = process.communicate("some input")
        assert process.returncode == 7, stderr
        given = {"arguments": process.args[1:], "cwd": str(self.elsewhere), "pid": process.pid, "stdin": "some input"}
        assert json.loads(stdout) == given
        return stderr

    def refuses(self, process):
        stdout, stderr = process.communicate()
        assert (process.returncode, stdout) == (2, "")
        return stderr

    def path_with_python(self, script):
        """A PATH on which the only Python is this shell script."""
        for program in ("cat", "cmp", "dirname"):
            (self.elsewhere / program).symlink_to(shutil.which(program))
        (self.elsewhere / "python3").write_text(f"#!/bin/sh\n{script}\n")
        (self.elsewhere / "python3").chmod(0o755)
        return str(self.elsewhere)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.mark.slow
def test_run_installs_once_and_again_after_a_setup_cfg_change_or_a_failed_install(project):
    """This is one long test, because each new environment takes many seconds to create."""
    for process in [project.start("two words", "", "*"), project.start("--help")]:
        project.becomes_the_program(process)
    assert project.builds == 1

    (project.elsewhere / "relative").symlink_to("../a checkout/tools/run")
    (project.elsewhere / "absolute").symlink_to(project.elsewhere / "relative")
    assert project.becomes_the_program(project.start("-x", script="./absolute")) == ""
    assert project.builds == 1

    (project.root / "setup.cfg").write_text("[metadata]\n")
    assert "setup.cfg has changed" in project.becomes_the_program(project.start())
    assert project.builds == 2

    (project.root / "setup.cfg").write_text("[options]\n")
    (project.root / "hang").touch()
    with project.start() as interrupted:
        wait_until(lambda: project.builds == 3)
        installers = psutil.Process(interrupted.pid).children(recursive=True)
        interrupted.terminate()
        assert interrupted.wait() == 128 + signal.SIGTERM
        (project.root / "hang").unlink()
        wait_until(lambda: all(map(has_ended, installers)))
    assert "this happens once" in project.becomes_the_program(project.start())

    (project.root / "setup.cfg").write_text("")
    (project.root / "fail").touch()
    assert "pip failed" in project.refuses(project.start())
    assert not (project.root / ".venv-run/stamp").exists()


def test_run_names_a_python_that_is_too_old(project):
    path = project.path_with_python('[ "$1" = --version ] && echo Python 3.9.2')
    assert "needs Python 3.11 or later, but PATH has Python 3.9.2" in project.refuses(project.start(path=path))


def test_run_says_how_to_get_the_venv_module(project):
    crippled = "import runpy, sys; sys.modules['ensurepip'] = None; runpy.run_path(sys.argv.pop(1), None, '__main__')"
    path = project.path_with_python(f'[ "$1" = -c ] || {{ shift; exec "{sys.executable}" -c "{crippled}" "$@"; }}')
    assert "-venv" in project.refuses(project.start(path=path)).partition("apt-get install python3")[2]


@pytest.mark.parametrize("kind", [MariaDB, PostgreSQL])
def test_a_database_server_keeps_its_data_through_a_crash_and_leaves_nothing(kind, request):
    request.getfixturevalue(kind.__name__.lower())  # This skips the test if the server is not installed.
    before = set(psutil.Process().children(recursive=True))
    with kind() as server:
        engine = sqlalchemy.create_engine(server.new_database(), poolclass=sqlalchemy.NullPool)
        with engine.begin() as connection:
            connection.exec_driver_sql("CREATE TABLE kept AS SELECT 5 AS n")
        server.kill()
        with pytest.raises(sqlalchemy.exc.OperationalError):
            engine.connect()
        server.restart()
        with engine.begin() as connection:
            assert connection.exec_driver_sql("SELECT n FROM kept").scalar() == 5
        started = set(psutil.Process().children(recursive=True)) - before
    assert started
    assert all(map(has_ended, started))
    assert not server.folder.exists()


def test_a_background_program_ends_when_the_tests_are_killed(tmp_path):
    code = "from harness.servers import Process; p = Process(['sleep', '100'], 'log'); print(p.pid); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", code], cwd=tmp_path, env={"PYTHONPATH": TESTS}, **pipes) as tests:
        program = psutil.Process(int(tests.stdout.readline()))
        tests.kill()
    wait_until(lambda: has_ended(program))


@pytest.mark.parametrize(("options", "status"), [([], 0), (["--no-skips"], 1)])
def test_a_missing_server_is_a_skip_that_ci_counts_as_a_failure(tmp_path, options, status):
    shutil.copy(TESTS / "conftest.py", tmp_path)
    (tmp_path / "test_it.py").write_text("import shutil\nshutil.which = lambda *a, **k: None\ndef test(rabbitmq): ...")
    command = [sys.executable, "-m", "pytest", "-ra", *options]
    done = subprocess.run(command, cwd=tmp_path, env={"PYTHONPATH": TESTS}, capture_output=True, text=True, check=False)
    assert done.returncode == status
    assert "apt-get install rabbitmq-server" in done.stdout
