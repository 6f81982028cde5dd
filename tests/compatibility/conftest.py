"""Fixtures that run the first release, taken from git history, and the current code."""

import subprocess
import sys

import pytest

from compatibility.installations import CHECKOUT, OLD_COMMIT, Installation, create_environment, pip_install


@pytest.fixture(scope="session")
def old_source(tmp_path_factory):
    """A folder with the files of the first release."""
    archive = subprocess.run(["git", "archive", OLD_COMMIT], cwd=CHECKOUT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"commit {OLD_COMMIT} is not in this checkout; use a full clone, or run `git fetch --unshallow`")
    folder = tmp_path_factory.mktemp("source")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return folder


@pytest.fixture(scope="session")
def old(old_source, tmp_path_factory):
    """The installation of the first release."""
    site = tmp_path_factory.mktemp("site")
    pip_install(old_source, site)
    python = create_environment(tmp_path_factory.mktemp("environment"), site)
    with Installation(python, tmp_path_factory.mktemp("home")) as installation:
        paths = installation.run_python("-c", "import json, shardsched; print(json.dumps([*shardsched.__path__]))")
        assert paths == [str(site / "shardsched")]
        yield installation


@pytest.fixture(scope="session")
def current(tmp_path_factory):
    """The installation of the code under test."""
    with Installation(sys.executable, tmp_path_factory.mktemp("home")) as installation:
        yield installation
