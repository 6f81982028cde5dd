"""The package works once installed, away from the checkout."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import sysconfig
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
    for borrowed in Path(sysconfig.get_path("purelib")).iterdir():
        if "shardsched" not in borrowed.name:
            (packages / borrowed.name).symlink_to(borrowed)
    source = request.getfixturevalue("wheel") if request.param == "wheel" else f"git+{repository.as_uri()}"
    offline = ["--no-index", "--no-build-isolation", "--no-compile"]
    run(folder / "bin/python", "-I", "-m", "pip", "install", *offline, source, cwd=folder)
    return folder / "bin/shardsched"


@pytest.fixture
def shardsched(installed, tmp_path):
    return lambda *arguments: run(installed, *arguments, cwd=tmp_path, env={"HOME": str(tmp_path), "PATH": os.defpath})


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
