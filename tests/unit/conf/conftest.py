import sys
import textwrap

import pytest
from oslo_config import cfg
from stevedore import ExtensionManager

from shardsched.conf import loading
from shardsched.conf.parsing import sources
from shardsched.model import plugins


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Give the test an empty home and working folder, so that it cannot read this machine's configuration."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    search = cfg._get_config_dirs
    monkeypatch.setattr(cfg, "_get_config_dirs", lambda project: [d for d in search(project) if str(tmp_path) in d])
    return tmp_path


@pytest.fixture
def write(home):
    def write(content, name="s.conf"):
        path = home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return write


@pytest.fixture
def load(write):
    return lambda content: loading.load([write(content)])


@pytest.fixture
def check_files():
    return lambda files, folders=(): loading.check_in_order(sources.with_defaults(files, folders))


@pytest.fixture
def problems(write, check_files):
    return lambda content: check_files([write(content)])[1]


@pytest.fixture
def install(home, monkeypatch):
    """Put a real distribution, with one module named `extra`, on the path."""

    def forget():
        plugins.installed.cache_clear()
        ExtensionManager.ENTRY_POINT_CACHE.clear()
        sys.modules.pop("extra", None)

    def install(entry_points, source):
        site = home / "site"
        (site / "extra-1.0.dist-info").mkdir(parents=True)
        (site / "extra-1.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: extra\nVersion: 1.0\n")
        (site / "extra-1.0.dist-info/entry_points.txt").write_text(entry_points)
        (site / "extra.py").write_text("from shardsched.api import Option\n" + textwrap.dedent(source))
        monkeypatch.syspath_prepend(site)
        forget()

    yield install
    forget()
