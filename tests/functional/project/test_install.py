"""The package works once installed by pip, the Containerfile or the DevStack plugin, away from the checkout."""

import getpass
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[3]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def link_dependencies(folder):
    """Link every package of this environment into the folder, except shardsched."""
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "shardsched" not in package.name:
            (folder / package.name).symlink_to(package)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Return a repository of the current files, committed or not, without those that git ignores."""
    if not shutil.which("git"):
        pytest.skip("git is not installed; on Debian or Ubuntu: sudo apt-get install git")
    folder = tmp_path_factory.mktemp("repository")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    run(*git, "init", cwd=folder)
    run(*git, f"--git-dir={folder / '.git'}", f"--work-tree={CHECKOUT}", "add", ".", cwd=CHECKOUT)
    run(*git, "commit", "--no-verify", "--message=Snapshot", cwd=folder)
    run(*git, "checkout", ".", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Return a wheel built from the source distribution, which tests that too."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", f"--outdir={folder}", repository, cwd=folder)
    [built] = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, repository, tmp_path_factory):
    """Return the command, installed in a new environment that shares every package of this one except shardsched."""
    folder = tmp_path_factory.mktemp("venv")
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    link_dependencies(packages)
    source = request.getfixturevalue("wheel") if request.param == "wheel" else f"git+{repository.as_uri()}"
    offline = ["--no-index", "--no-build-isolation", "--no-compile"]
    run(folder / "bin/python", "-I", "-m", "pip", "install", *offline, source, cwd=folder)
    return folder / "bin/shardsched"


@pytest.fixture
def shardsched(installed, tmp_path):
    return lambda *arguments: run(installed, *arguments, cwd=tmp_path, env={"HOME": str(tmp_path), "PATH": os.defpath})


@pytest.fixture
def source_folder(wheel, tmp_path):
    """Return the unpacked source distribution, in a folder named shardsched."""
    [built] = wheel.parent.glob("*.tar.gz")
    with tarfile.open(built) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Python has it from 3.11.4.
        archive.extractall(tmp_path)
    return (tmp_path / built.name.removesuffix(".tar.gz")).rename(tmp_path / "shardsched")


@pytest.fixture
def offline_variables(tmp_path):
    """Return environment variables under which pip finds every dependency installed, and downloads nothing."""
    (tmp_path / "dependencies").mkdir()
    link_dependencies(tmp_path / "dependencies")
    # pip reads the second variable as the value of `build_isolation`.
    pip = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    return {"HOME": str(tmp_path), "PATH": os.defpath, "PYTHONPATH": str(tmp_path / "dependencies"), **pip}


def test_the_wheel_contains_exactly_the_files_of_the_source_folders(wheel, repository):
    folders = [marker.parent.name for marker in repository.glob("*/py.typed")]
    sources = {f"shardsched/{name}" for name in run("git", "ls-files", *folders, cwd=repository).splitlines()}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == sources


def test_demo_places_and_refuses(shardsched):
    assert "VGPU" in shardsched("demo")
    decisions = map(json.loads, shardsched("demo", "--format", "json").splitlines())
    assert {decision["status"] for decision in decisions} == {"placed", "refused"}


def test_db_sync_creates_the_schema(shardsched, tmp_path):
    (tmp_path / "my.conf").write_text(f"[database]\nconnection = sqlite:///{tmp_path}/ledger.db\n")
    shardsched("--config-file", "my.conf", "db", "sync")
    with closing(sqlite3.connect(tmp_path / "ledger.db")) as ledger:
        tables = {name for [name] in ledger.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
    assert any("version" in name for name in tables)
    assert any("claim" in name for name in tables)


@pytest.mark.slow
def test_the_steps_of_the_containerfile_replace_nova_scheduler_but_not_python(
    source_folder, offline_variables, tmp_path
):
    base = tmp_path / "base"
    base.mkdir()
    for name in ("nova-scheduler", "python"):
        (base / name).write_text(f"#!/bin/sh\necho {name} of the base image\n")
        (base / name).chmod(0o755)
    text = (source_folder / "Containerfile").read_text().replace("\\\n", "")
    [mount] = re.findall(r"--mount=type=bind,target=([^,]+)", text)
    text = text.replace(mount, str(source_folder)).replace("/opt/", f"{tmp_path}/opt/")
    defaults = dict(re.findall(r"(?m)^ARG (\w+)=(.*)", text))
    arguments = {"PYTHON": sys.executable, "RUN_AS": getpass.getuser()}
    variables = offline_variables | defaults | arguments | {"PATH": f"{base}:{os.defpath}"}
    for command in re.findall(r"(?m)^RUN (?:--mount=\S+)?(.*)", text):
        run("sh", "-c", command, env=variables, cwd=tmp_path)
    shutil.rmtree(source_folder)

    def in_container(command):
        exports = "".join(f"export {it}; " for it in re.findall(r"(?m)^ENV (.*)", text))
        return run("sh", "-c", exports + command, env=variables, cwd=tmp_path)

    assert in_container("nova-scheduler --help").startswith("usage: shardsched-nova-scheduler")
    assert in_container("shardsched --version").startswith("shardsched ")
    assert in_container("python") == "python of the base image\n"


@pytest.mark.slow
def test_the_devstack_plugin_runs_shardsched_only_where_nova_scheduler_would_run(
    source_folder, offline_variables, tmp_path
):
    data, conf, nova_conf = tmp_path / "data", tmp_path / "etc/shardsched.conf", tmp_path / "nova.conf"
    data.mkdir()
    nova_conf.write_text(
        "[DEFAULT]\ntransport_url = rabbit://127.0.0.1:1/\n[api_database]\nconnection = sqlite:///api.db\n"
        "[database]\nconnection = sqlite:///cell0.db\n"
    )
    paths = {"DEST": tmp_path, "DATA_DIR": data, "NOVA_CONF": nova_conf, "SHARDSCHED_CONF": conf}
    pythons = {"PYTHON": sys.executable, "SHARDSCHED_PYTHON": sys.executable}
    variables = offline_variables | paths | pythons | {"STACK_USER": getpass.getuser()}

    def devstack(services, *phases):
        script = CHECKOUT / "tests/harness/devstack.sh"
        run("bash", script, *phases, env=variables | {"ENABLED_SERVICES": services}, cwd=tmp_path)
        return sorted(path.name for path in data.iterdir())

    stack = [f"stack {phase}" for phase in ("pre-install", "install", "post-config", "extra", "test-config")]
    assert devstack("n-cpu", *stack) == []
    assert devstack("n-api,n-sch", *stack) == ["shardsched-venv", "shardsched.db", "shardsched.service"]
    assert conf.stat().st_mode & 0o077 == 0
    assert "[placement]" in nova_conf.read_text()

    command, *files = (data / "shardsched.service").read_text().split()
    assert run(command, "--help", env=variables).startswith("usage: shardsched-nova-scheduler")
    run(Path(command).with_name("shardsched"), *files, "db", "sync", env=variables, cwd=tmp_path)
    assert (data / "shardsched.db").stat().st_size > 0

    assert devstack("n-api,n-sch", "unstack", "clean") == ["shardsched.db"]
    assert not conf.exists()
