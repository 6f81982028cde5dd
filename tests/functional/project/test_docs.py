"""The manual's examples run, its links resolve, and its list of public names matches the code."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.markdown import blocks
from shardsched.cli.main import main

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
# The shell examples of the other pages need a server or a cloud, or depend on steps that are not shown.
SELF_CONTAINED = ("README", "constraints", "queue", "planning", "changes")


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "etc", "etc", ignore=shutil.ignore_patterns("local.conf"))

    def run(*arguments, text=""):
        Path("example").write_text(text)
        return main(["example" if each == "-" else each for each in arguments])

    return run


def run_script(run, script):
    options = []
    for line in script.splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["alias"]:
            options = words[1].split()[1:]
        elif words[:1] == ["echo"]:
            assert run(*words[4:], text=words[1]) == 0, line
        elif words[:1] in (["sched"], ["shardsched"]):
            assert run(*(options if words[0] == "sched" else ()), *words[1:]) == ("too-big" in line), line


def is_runnable(page, kind, text):
    if kind == "sh":
        return page.stem in SELF_CONTAINED and "serve " not in text.replace("server ", "")
    if kind == "ini":
        return page.stem not in ("start", "deploying", "nova", "out-of-tree", "plugins")
    starts = {"yaml": ("hosts:", "images:", "daemon_sets:"), "csv": ("name,",), "json": ('{"instances"', '{"id"')}
    return text.startswith(starts.get(kind, ()))


EXAMPLES = {page.stem: found for page in PAGES if (found := [it for it in blocks(page) if is_runnable(page, *it)])}


def test_each_page_with_examples_is_covered():
    with_none = {"CONTRIBUTING", "architecture", "commands", "interface", "performance", "providers", "release-notes"}
    # These pages' examples need servers, a cloud or an installed package, which tests/nova and tests/services set up.
    tested_elsewhere = {"start", "deploying", "nova", "out-of-tree", "plugins"}
    assert {page.stem for page in PAGES} - EXAMPLES.keys() == with_none | tested_elsewhere


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_work(run, page):
    for kind, text in EXAMPLES[page]:
        if kind in ("yaml", "csv"):
            assert run("inventory", "load", "-", text=text) == 0
        elif kind == "json":
            is_placeable = page in ("constraints", "topology")
            assert run("schedule" if is_placeable else "submit", "-", "-f", "json", text=text) == 0, text
        elif kind == "ini":
            assert run("--config-file", "-", "config", "check", text=text) == 0, text
        else:
            run_script(run, text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_all_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_public_interface_is_the_one_that_is_listed():
    """To add a name, paste the tool's output into the page. Nothing may be removed or renamed."""
    listed = subprocess.check_output([sys.executable, "-I", ROOT / "tools/list_interface.py"], text=True)
    page = (ROOT / "docs/interface.md").read_text()
    assert page[page.index("\n## ") :].splitlines() == listed.splitlines()
